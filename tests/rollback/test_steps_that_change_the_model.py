"""A step may swap weights, sync a teacher, replace a layer or freeze one, from the start or only later."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs, sweeps

pytestmark = pytest.mark.any_device

STEPS, LATE = 12, 7


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.teacher = runs.network(), runs.network().requires_grad_(False)
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def loss(self, batch):
        outputs = self.network(batch[0]) * self.scale
        with torch.no_grad():
            targets = self.teacher(batch[0])
        return runs.token_loss(lambda _: outputs, batch) + F.mse_loss(outputs, targets)

    def pairs(self):
        return zip(self.teacher.parameters(), self.network.parameters(), strict=True)


# Each gets the model, the batch, the step's number, and a function that stands where the OOM comes.


def swaps_weights(model, batch, step, fail):
    kept = copy.deepcopy(model.network.state_dict())
    model.network.load_state_dict(model.teacher.state_dict())
    with torch.no_grad():
        fail()
        targets = model.network(batch[0])
    model.network.load_state_dict(kept)
    return F.mse_loss(model.network(batch[0]), targets)


def swaps_data(model, batch, step, fail):
    kept, model.network[2].weight.data = model.network[2].weight.data, model.teacher[2].weight.data
    with torch.no_grad():
        model.network(batch[0])
        fail()
        targets = model.network(batch[0])
    model.network[2].weight.data = kept
    return F.mse_loss(model.network(batch[0]), targets)


@torch.no_grad()
def merges_once(model, batch, step, fail):
    if not getattr(model, "is_merged", False):
        model.network[2].weight += model.teacher[2].weight
        model.is_merged = True
    fail()
    return model.loss(batch)


def rescales_once(model, batch, step, fail):
    """No rollback reaches a parameter's own attributes."""
    if not hasattr(weight := model.network[2].weight, "is_rescaled"):
        weight.data, weight.is_rescaled = weight.data * 2, True
    fail()
    return model.loss(batch)


def swaps_layers(model, batch, step, fail):
    model.network, model.teacher = model.teacher, model.network
    fail()
    targets = model.network(batch[0])
    model.network, model.teacher = model.teacher, model.network
    return F.mse_loss(model.network(batch[0]), targets)


def freezes_for_a_while(model, batch, step, fail):
    was_trained = model.network[2].weight.requires_grad
    model.network[2].weight.requires_grad = False
    fail()
    penalty = model.network(batch[0]).square().mean()
    model.network[2].weight.requires_grad = was_trained
    return model.loss(batch) + penalty


def freezes_at_the_end(model, batch, step, fail):
    loss = model.loss(batch)
    model.network[0].requires_grad_(step >= LATE)
    fail()
    return loss


def syncs_after_the_loss(model, batch, step, fail):
    loss = model.loss(batch)
    if step % LATE == 0:
        model.teacher.load_state_dict(model.network.state_dict())
    fail()
    return loss


def copies_after_the_loss(model, batch, step, fail):
    loss = model.loss(batch)
    if step % LATE == 0:
        model.teacher = copy.deepcopy(model.network).requires_grad_(False)
    fail()
    return loss


def clamps_through_data(model, batch, step, fail):
    model.scale.data.clamp_(0.97, 1.03)
    fail()
    return model.loss(batch)


def averages_late(model, batch, step, fail):
    if step >= LATE:
        for slow, fast in model.pairs():
            slow.data.lerp_(fast.data, 0.1)
    fail()
    return model.loss(batch)


def averages_last(model, batch, step, fail):
    loss = model.loss(batch)
    for slow, fast in model.pairs():
        slow.data.lerp_(fast.data, 0.1)
    fail()
    return loss


def scales_its_batch(model, batch, step, fail):
    batch[0].div_(2)
    fail()
    return model.loss(batch)


def syncs_late(model, batch, step, fail):
    loss = model.loss(batch)
    if step == LATE:
        for slow, fast in model.pairs():
            slow.data.copy_(fast.data)
    fail()
    return loss


def constrains(model, batch, step, fail):
    with torch.no_grad():
        model.network[2].weight.copy_(model.network[2].weight.clamp(-0.1, 0.1))
    fail()
    return model.loss(batch)


def makes_a_layer_anew(model, batch, step, fail):
    model.network[1] = nn.Tanh()
    fail()
    return model.loss(batch)


def unfreezes_once(model, batch, step, fail):
    """No rollback reaches a `Logger`."""
    done = vars(model).setdefault("logger", runs.CallLogger())
    if step in (0, LATE) and step not in done:
        done.append(step)
        model.network[0].requires_grad_(step == LATE)
    loss = model.loss(batch)
    fail()
    return loss


class Branching(nn.Sequential):
    def forward(self, inputs, is_late):
        return super().forward(inputs / 2 if is_late else inputs)


def branches_in_a_functional_call(model, batch, step, fail):
    weights = {name: one.detach() / 2 for name, one in model.network.named_parameters()}
    targets = torch.func.functional_call(Branching(*model.network), weights, (batch[0], step >= LATE))
    fail()
    return F.mse_loss(model.network(batch[0]), targets)


def train(recipe, device=None, fails_at=None, method="backward", steps=STEPS, **options):
    """Returns the weights and the losses, and the guard. It is on if there is a `device`."""
    torch.manual_seed(0)
    model, batches = Student(), runs.padded_batches(steps, 8)
    optimizer = runs.adamw([*model.network.parameters(), model.scale])
    guard = Guard(model, optimizer, enabled=device is not None, **{"grow": False, "wait": 0} | options)
    to_fail, losses = runs.CallLogger([fails_at]), []

    def fail():
        if step in to_fail:
            to_fail.clear()
            device.fail_in(0)

    for step, batch in enumerate(batches):
        losses.append(getattr(guard, method)(partial(recipe, model, step=step, fail=fail), batch))
        guard.step()
        optimizer.zero_grad()
    return (model.state_dict(), losses), guard


FROM_THE_START = [
    *(swaps_weights, swaps_layers, freezes_for_a_while, freezes_at_the_end),
    *(rescales_once, syncs_after_the_loss, copies_after_the_loss, clamps_through_data),
    *(averages_last, scales_its_batch),
]


@pytest.mark.parametrize(
    ("recipe", "fails_at"),
    [*((recipe, 0) for recipe in FROM_THE_START), *((recipe, 2) for recipe in (averages_late, syncs_late))],
)
def test_the_oom_and_the_split_batches_after_it_change_nothing(device, recipe, fails_at):
    result, guard = train(recipe, device, fails_at)

    torch.testing.assert_close(result, train(recipe)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.exact


@pytest.mark.parametrize(
    "recipe", [constrains, makes_a_layer_anew, unfreezes_once, branches_in_a_functional_call]
)
@pytest.mark.parametrize("fails_at", [2, LATE])
def test_what_is_harmless_to_repeat_is_still_split(device, recipe, fails_at):
    result, guard = train(recipe, device, fails_at)

    torch.testing.assert_close(result, train(recipe)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.remedies == ("split",)


@pytest.mark.parametrize(("part", "remedies"), [("network", ()), ("teacher", ("split",))])
def test_a_step_that_freezes_other_layers_in_each_call(device, part, remedies):
    """Each micro-batch draws anew, so only a choice that has no effect can equal the unguarded run's."""

    def freezes_at_random(model, batch, step, fail):
        for layer, draw in zip(getattr(model, part)[::2], torch.rand(3), strict=True):
            layer.requires_grad_(bool(draw < 0.5))
        fail()
        return model.loss(batch)

    result, guard = train(freezes_at_random, device, 2, remedies=remedies)

    torch.testing.assert_close(result, train(freezes_at_random)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.remedies == remedies


@pytest.mark.cuda
def test_weights_that_the_step_moves_to_the_host_leave_the_gpu():
    first, second = nn.Linear(1024, 1024).cuda(), nn.Linear(1024, 1024)
    guard, batch = Guard(nn.ModuleList([first, second]), remedies=[]), torch.ones(2, 1024, device="cuda")
    first(batch)
    in_use, held = torch.cuda.memory_allocated(), runs.CallLogger()

    def step(rows):
        hidden = first(rows)
        first.cpu()
        outputs = second.cuda()(hidden)
        held.append(torch.cuda.memory_allocated() - in_use)
        return outputs

    guard.run(step, batch)

    assert held[0] < first.weight.nbytes / 2


@pytest.mark.parametrize("recipe", FROM_THE_START)
def test_an_oom_in_a_steady_run_changes_nothing(device, recipe):
    result, guard = train(recipe, device, LATE)

    torch.testing.assert_close(result, train(recipe)[0], **runs.EXACT)
    assert guard.stats.ooms == 1


@pytest.mark.parametrize("recipe", [averages_last, scales_its_batch, swaps_weights])
def test_so_does_one_at_any_allocation_and_in_the_guards_copies(device, recipe):
    def run(guarded, limit=None):
        torch.manual_seed(0)
        model, batches = Student(), runs.padded_batches(3, 2)
        guard = Guard(model, enabled=guarded, remedies=[], checkpoint_dir=False)
        for batch in batches:
            with (batch is batches[-1] and limit) or nullcontext():
                guard.backward(partial(recipe, model, step=0, fail=lambda: None), batch)
        return (model.state_dict(), runs.gradients(model)), guard

    assert sweeps.sweep(run, atol=1e-9) > 10


@pytest.mark.parametrize("recipe", [averages_last, swaps_weights, syncs_after_the_loss])
def test_a_stop_saves_the_weights_from_before_its_batch(device, recipe):
    def never_fits(model, batch, step, fail):
        if step == LATE:
            before.append(copy.deepcopy(model.state_dict()))
        return recipe(model, batch, step, lambda: step == LATE and device.fail_in(0))

    before = runs.CallLogger()
    with pytest.raises(OutOfRemedies, match="Nothing that is allowed") as stop:
        train(never_fits, device, remedies=[])

    saved = torch.load(stop.value.checkpoint, map_location=device.DEVICE)["model"]
    torch.testing.assert_close(saved, before[0], rtol=0, atol=0)


def then_scales_its_batch(model, batch, step, fail):
    if step >= LATE:
        batch[0].div_(2)
    return averages_last(model, batch, step, fail)


def then_scales_its_batchs_data(model, batch, step, fail):
    if step >= LATE:
        batch[0].data.div_(2)
    return averages_last(model, batch, step, fail)


def assigns_and_then_averages(model, batch, step, fail):
    if step > 0:
        return averages_last(model, batch, step, fail)
    for slow, fast in model.pairs():
        slow.data = fast.data.clone()
    return model.loss(batch)


@pytest.mark.parametrize(
    "recipe", [then_scales_its_batch, then_scales_its_batchs_data, assigns_and_then_averages]
)
def test_a_step_that_overwrites_may_begin_to_write_in_another_way(device, recipe):
    result, guard = train(recipe, device, LATE)

    torch.testing.assert_close(result, train(recipe)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.exact


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_batch_is_not_written_back(device, tmp_path):
    def run(guarded):
        def fail():
            if guarded and step == 2 and not guard.stats.ooms:
                device.fail_in(0)

        torch.manual_seed(0)
        model, (inputs, labels) = Student(), runs.padded_batches(1, 8)[0]
        np.save(path := tmp_path / f"{guarded}.npy", inputs.cpu().numpy())
        batch = torch.from_numpy(np.load(path, mmap_mode="r")).to(device.DEVICE), labels
        guard = Guard(model, enabled=guarded)
        for step in range(3):
            guard.backward(partial(averages_last, model, step=step, fail=fail), batch)
        assert guard.stats.ooms == guarded
        return model.state_dict(), runs.gradients(model)

    torch.testing.assert_close(run(guarded=True), run(guarded=False), **runs.EXACT)


def test_a_first_write_beside_a_known_one_is_not_made_twice(device):
    def also_shrinks(model, batch, step, fail):
        if step == LATE:
            model.network[0].weight.data.mul_(0.9)
        return averages_last(model, batch, step, fail)

    if device.DEVICE == "cuda":  # There, a batch that is likely to fit is not watched.
        with pytest.raises(OutOfRemedies, match="changes the weights of"):
            train(also_shrinks, device, LATE)
        return

    result, guard = train(also_shrinks, device, LATE)

    torch.testing.assert_close(result, train(also_shrinks)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.exact


@pytest.mark.parametrize("recipe", [swaps_weights, swaps_data, swaps_layers, merges_once, rescales_once])
def test_evaluation_puts_back_what_it_had_swapped(device, recipe):
    result, guard = train(recipe, device, 0, "run")

    torch.testing.assert_close(result, train(recipe, method="run")[0], **runs.EXACT)
    assert guard.stats.ooms == 1


@pytest.mark.parametrize("recipe", [averages_late, syncs_late])
def test_a_first_write_just_before_the_oom_stops_the_run(device, recipe):
    with pytest.raises(OutOfRemedies, match="changes the weights of") as stop:
        train(recipe, device, LATE)

    assert stop.value.checkpoint is None


def syncs_now_and_then(model, batch, step, fail):
    loss = model.loss(batch)
    if step % 5 == 4:
        model.teacher.load_state_dict(model.network.state_dict())
    fail()
    return loss


@torch.compile(backend="aot_eager")
def compiled_average(slow, fast):
    slow.lerp_(fast, 0.1)


def averages_in_compiled_code(model, batch, step, fail):
    loss = model.loss(batch)
    compiled_average(model.teacher[2].weight, model.network[2].weight.detach())
    fail()
    return loss


@pytest.mark.parametrize(
    ("recipe", "fails_at"), [(syncs_now_and_then, 9), (averages_late, 20), (averages_in_compiled_code, 3)]
)
def test_a_write_that_a_healthy_batch_has_made_is_known_at_a_later_oom(device, recipe, fails_at):
    result, guard = train(recipe, device, fails_at, steps=fails_at + 2)

    torch.testing.assert_close(result, train(recipe, steps=fails_at + 2)[0], **runs.EXACT)
    assert guard.stats.ooms == 1 and guard.stats.exact


@pytest.mark.parametrize("write", [averages_last, syncs_after_the_loss])
def test_a_first_write_in_a_probe_that_fails_is_undone(device, write):
    def only_halves_fit(model, batch, step, fail):
        if is_guarded and len(batch[0]) == 8 and step > 2 and not probes:
            probes.append(step)
        if step in probes[:1]:
            return write(model, batch, 0, lambda: len(probes) == 1 and fails_once())
        fail()
        return model.loss(batch)

    def fails_once():
        probes.append(None)
        device.fail_in(0)

    probes, is_guarded = runs.CallLogger(), True
    result, guard = train(only_halves_fit, device, 2, steps=16, grow=True, remedies=["split"])
    is_guarded = False

    torch.testing.assert_close(result, train(only_halves_fit, steps=16)[0], **runs.EXACT)
    assert guard.stats.ooms == 2 and guard.stats.exact
