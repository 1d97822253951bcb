"""Step hooks run once and as torch runs them, while the update between them runs bare."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.cuda.selection import NEEDS_A_HOST
from tests.optimizer import runs
from tests.optimizer.harness import (
    Run,
    active_modes,
    lower_the_capacity,
    refuse_each_allocation,
    step_with_room,
)

pytestmark = pytest.mark.any_device

FOREACH_ADAMW = partial(optim.AdamW, foreach=True)


class HookedWithClosure(runs.Hooked, runs.WithClosure):
    pass


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("run", [runs.Hooked, HookedWithClosure])
@pytest.mark.parametrize("optimizer", [FOREACH_ADAMW, optim.SGD], ids=["AdamW", "SGD"])
def test_each_allocation_of_a_step_and_its_hooks(device, optimizer, run, step):
    assert refuse_each_allocation(partial(run, optimizer), step) > 0


@NEEDS_A_HOST
def test_a_step_and_its_hooks_go_on_with_no_room_at_all(device):
    assert set(lower_the_capacity(partial(runs.Hooked, FOREACH_ADAMW), step=2)) == {"healthy", "recovered"}


def test_a_first_step_that_cannot_fit_rolls_back_what_its_pre_hook_wrote(full_host, device):
    run = runs.Hooked(FOREACH_ADAMW)
    run.prepare()
    before = [weight.tolist() for weight in run.weights]

    assert step_with_room(run, 2 * run.weights[0].nbytes) == "undone"
    assert run.hook_calls == ["before"] and [weight.tolist() for weight in run.weights] == before


def test_a_later_step_that_cannot_fit_is_partly_made_once_a_pre_hook_has_run(full_host, device):
    run = runs.FlatBuffers(partial(optim.SGD, weight_decay=0.1))  # Nothing can be offloaded.
    run.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.5))
    run.train(1).prepare()

    assert step_with_room(run, 0) == "partly updated"


def calls_in_four_steps(guarded, device):
    """What each hook and the closure saw. If they are guarded, all steps but the first meet an OOM."""
    run, calls = Run(FOREACH_ADAMW, guarded), []
    scheduler = optim.lr_scheduler.StepLR(run.optimizer, 1)

    def hook(name, optimizer, args, kwargs):
        assert optimizer is args[0] is run.optimizer
        calls.append((name, len(optimizer.param_groups), args[1:], dict(kwargs), run.weights[0].tolist()))
        return ((optimizer,), {"closure": replacement}) if name == "own pre" else None

    def replacement():
        assert torch.is_grad_enabled() and not active_modes()
        calls.append("closure")
        if guarded and run.steps > 1:
            device.fail_in(0)
        return "loss"

    run.optimizer.register_step_pre_hook(partial(hook, "own pre"))
    run.optimizer.register_step_post_hook(partial(hook, "own post"))
    run.update = lambda: calls.append(run.optimizer.step(pytest.fail))
    with (
        register_optimizer_step_pre_hook(partial(hook, "global pre")),
        register_optimizer_step_post_hook(partial(hook, "global post")),
    ):
        for _ in range(4):
            run.train(1)
            scheduler.step()
    assert run.ooms == 3 * guarded
    return repr(calls).replace(repr(replacement), "replacement")


@pytest.mark.filterwarnings("error")  # The scheduler warns if it has not seen the step.
def test_hooks_get_torchs_order_and_arguments_and_may_replace_them(device):
    assert calls_in_four_steps(True, device) == calls_in_four_steps(False, device)


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_global_hook_that_allocates_runs_once(device, register):
    def hook(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0].data
        weight.mul_(0.9).add_(weight.sin())

    with register(hook):
        assert refuse_each_allocation(partial(Run, FOREACH_ADAMW), step=1) > 0


def test_the_update_between_hooks_runs_bare(monkeypatch):
    run, modes, sqrt = runs.Hooked(partial(optim.AdamW, foreach=False)).train(1), [], torch.Tensor.sqrt
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda tensor: modes.append(active_modes()) or sqrt(tensor))

    run.train(1)

    assert modes and not any(modes)


def test_a_closure_knows_that_a_pre_hook_has_moved_the_parameters():
    run, seen = Run(optim.AdamW).train(1), []
    run.optimizer.register_step_pre_hook(lambda *_: [run.weights[0].detach().add_(1), None][1])

    with run.updates.protecting(run.optimizer):
        run.optimizer.step(lambda: seen.append(run.updates.parameters_have_moved))

    assert seen == [True] and not run.updates.parameters_have_moved
