"""A run that stops while it evaluates other weights than it trains saves the trained ones, or says so."""

import copy
from functools import partial
from itertools import chain

import pytest
import torch
from peft import LoraConfig, get_peft_model
from pytorch_optimizer import ScheduleFreeAdamW
from torch import nn
from transformers import TrainerCallback

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.resume import parts
from tests.resume.loops import Script
from tests.resume.parts import Fit, Learner, squeezing
from tests.resume.test_lightning import AverageByHand, validation
from tests.resume.test_trainer import Job

STEPS, EVERY = 6, 2


class Plain:
    """What a loop does after each step, and around each evaluation."""

    optimizer_class = staticmethod(runs.adamw)
    steps_by_itself = False

    def __init__(self, model, optimizer=None):
        self.model, self.optimizer = model, optimizer

    def after_step(self): ...

    def swap_in(self): ...

    def swap_back(self): ...


class Averaged(Plain):
    def __init__(self, model, optimizer=None):
        super().__init__(model, optimizer)
        self.average = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def after_step(self):
        for average, own in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(own, 0.3)


class StateDict(Averaged):
    def swap_in(self):
        self.kept = {name: one.clone() for name, one in sorted(self.model.state_dict().items())}
        self.model.load_state_dict(self.average.state_dict())

    def swap_back(self):
        self.model.load_state_dict(self.kept)


class ThroughData(Averaged):
    """As torch-ema and Diffusers do it."""

    def swap_in(self):
        self.kept = [one.detach().cpu().clone() for one in self.model.parameters()]
        self.copy_in(self.average.parameters())

    def swap_back(self):
        self.copy_in(self.kept)

    def copy_in(self, values):
        for own, value in zip(self.model.parameters(), values, strict=True):
            own.data.copy_(value)


class OnlyTheMiddle(ThroughData):
    def __init__(self, model, optimizer=None):
        super().__init__(model[1], optimizer)


class InInferenceMode(ThroughData):
    swap_in = torch.inference_mode()(ThroughData.swap_in)


class Exchanged(Averaged):
    tensors = staticmethod(nn.Module.parameters)

    def swap_in(self):
        for own, average in zip(self.tensors(self.model), self.tensors(self.average), strict=True):
            own.data, average.data = average.data, own.data

    swap_back = swap_in


class ExchangedWithBuffers(Exchanged):
    tensors = staticmethod(lambda module: chain(module.parameters(), module.buffers()))


class ScheduleFree(Plain):
    optimizer_class = partial(ScheduleFreeAdamW, lr=0.05)

    def swap_in(self):
        self.optimizer.eval()

    def swap_back(self):
        self.optimizer.train()


class Clamped(Plain):
    @torch.no_grad()
    def after_step(self):
        for one in self.model.parameters():
            one.clamp_(-0.5, 0.5)
        super().after_step()


class ClampedThroughData(Plain):
    def after_step(self):
        for one in self.model.parameters():
            one.data.clamp_(-0.5, 0.5)


class Decayed(Plain):
    def after_step(self):
        for one in self.model.parameters():
            one.data.mul_(0.99)
        super().after_step()


class DecayedAndSwapped(Decayed, ThroughData):
    """Its copy does not have the values from just after the step."""


class Teacher(Averaged):
    def __init__(self, model, optimizer=None):
        super().__init__(model, optimizer)
        self.model, model[-1].teacher = nn.ParameterList(model.parameters()), self.average


class ClampedAndSwapped(Clamped, ThroughData): ...


class OwnStep(Plain):
    steps_by_itself = True


class OwnStepAndSwap(OwnStep, ThroughData): ...


class BackAgain(StateDict):
    """The evaluation that stops is of the trained weights."""

    def swap_in(self):
        super().swap_in()
        self.swap_back()


class AsAVector(Averaged):
    """The guard does not find this copy."""

    def swap_in(self):
        self.kept = nn.utils.parameters_to_vector(self.model.parameters()).detach()
        self.load(nn.utils.parameters_to_vector(self.average.parameters()))

    def swap_back(self):
        self.load(self.kept)

    def load(self, vector):
        nn.utils.vector_to_parameters(vector, self.model.parameters())


class DecayedAsAVector(Decayed, AsAVector):
    def load(self, vector):
        parameters = list(self.model.parameters())
        for own, values in zip(parameters, vector.split([one.numel() for one in parameters]), strict=True):
            own.data.copy_(values.view_as(own))


class Assigned(Averaged):
    def swap_in(self):
        self.model.load_state_dict(self.average.state_dict(), assign=True)


def values_of(model):
    """As one vector, which the guard does not take for a copy of the weights."""
    return torch.cat([one.flatten().double() for one in model.state_dict().values()])


def too_large(_):
    return torch.empty(2**45, dtype=torch.uint8)


def train(recipe, directory=None, stops_at=None, saved=None, window=1):
    """Returns the weights or the stop, and the guard. It evaluates after every other batch."""
    parts.seed(1)
    device = torch.get_default_device()
    batches = [[torch.arange(4) + index, torch.randn(4, 60).double().to(device)] for index in range(STEPS)]
    model = parts.network()
    model[3].p = 0
    optimizer = recipe.optimizer_class(model.parameters())
    code = recipe(model, optimizer)
    guard = Guard(model, optimizer, enabled=bool(directory), checkpoint_dir=directory, **parts.NO_REMEDIES)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizers"][0])
        guard.load_state_dict(saved["guard"])
    first = saved["batches_done"] if saved else 0
    for index in range(first - (stops_at == first - 1), STEPS):
        if index >= first:
            guard.backward(partial(parts.loss_of, model), batches[index])
            if index % window == window - 1:
                (optimizer if recipe.steps_by_itself else guard).step()
                optimizer.zero_grad()
                code.after_step()
        if index % EVERY == 0:
            code.swap_in()
            before = values_of(model)
            try:
                guard.run(too_large if index == stops_at else model.eval(), batches[0][1])
            except OutOfRemedies as stop:
                torch.testing.assert_close(values_of(model), before, **runs.EXACT)  # For a `finally`.
                return stop, guard
            model.train()
            code.swap_back()
    return {name: one for name, one in model.state_dict().items() if "teacher" not in name}, guard


SWAPS = [StateDict, ThroughData, InInferenceMode, Exchanged, ExchangedWithBuffers, ScheduleFree, BackAgain]
SWAPS += [OwnStepAndSwap, OnlyTheMiddle]
USUAL = [Plain, OwnStep, Clamped, ClampedThroughData, Teacher, ClampedAndSwapped]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("recipe", "stops_at", "window"),
    [(one, *place) for one in SWAPS for place in [(0, 1), (4, 1), (4, 2)]] + [(one, 4, 1) for one in USUAL],
)
def test_a_loop_resumes_with_the_trained_weights(tmp_path, recipe, stops_at, window):
    stop, _ = train(recipe, tmp_path, stops_at, window=window)

    resumed, guard = train(recipe, tmp_path, saved=torch.load(stop.checkpoint), window=window)

    torch.testing.assert_close(resumed, train(recipe, window=window)[0], **runs.EXACT)
    is_swapped = recipe in (*SWAPS, ClampedAndSwapped) and recipe not in (ScheduleFree, BackAgain)
    may_last = is_swapped and window == 1  # An open window is repeated, and the change with it.
    assert ("only for the evaluation" in str(stop)) == may_last != guard.stats.exact
    assert ("other_weights" in torch.load(stop.checkpoint)) == may_last


def test_a_loop_that_rewrites_all_weights_after_each_step_keeps_them(tmp_path):
    stop, _ = train(Decayed, tmp_path, stops_at=4)

    resumed, guard = train(Decayed, tmp_path, saved=torch.load(stop.checkpoint))

    torch.testing.assert_close(resumed, train(Decayed)[0], **runs.EXACT)
    assert guard.stats.verdict == "unchecked"  # A swap would look the same.


def test_no_hook_stays_on_an_optimizer_that_the_guard_steps():
    model = parts.network()
    optimizer = runs.adamw(model.parameters())
    guard = Guard(model, optimizer)

    guard.step()

    assert not optimizer._optimizer_step_post_hooks


class Shrunk(Plain):
    """The change lasts, and the loop has copies from before and after it."""

    def swap_in(self):
        self.before, self.alias = copy.deepcopy(self.model.state_dict()), self.model.state_dict()
        for one in self.model.parameters():
            one.data.mul_(0.9)
        self.after = copy.deepcopy(self.model.state_dict())


class Rewound(Averaged):
    def swap_in(self):
        self.teacher = copy.deepcopy(self.model)
        self.model.load_state_dict(self.average.state_dict())


class KeptAtLast(StateDict):
    """It swaps back after each evaluation but the third."""

    evaluations = 0

    def swap_back(self):
        self.evaluations += 1
        if self.evaluations != 3:
            super().swap_back()


@pytest.mark.parametrize("recipe", [Shrunk, Rewound, KeptAtLast])
def test_a_lasting_change_is_not_called_exact_and_is_not_lost(tmp_path, recipe):
    stop, _ = train(recipe, tmp_path, stops_at=4)
    saved = torch.load(stop.checkpoint)
    saved["model"].update(saved["other_weights"])

    resumed, guard = train(Plain, tmp_path, saved=saved)

    assert "`other_weights`" in str(stop) and guard.stats.verdict == "unchecked"
    torch.testing.assert_close(resumed, train(recipe)[0], **runs.EXACT)


@pytest.mark.parametrize(
    ("recipe", "stops_at"), [(AsAVector, 0), (Assigned, 0), (DecayedAndSwapped, 4), (DecayedAsAVector, 4)]
)
def test_it_says_so_if_the_trained_weights_are_not_found(tmp_path, recipe, stops_at):
    stop, _ = train(recipe, tmp_path, stops_at)

    _, guard = train(Plain, tmp_path, saved=torch.load(stop.checkpoint))

    assert "no copy of the trained ones was found" in str(stop) and guard.stats.verdict == "unchecked"


@pytest.mark.parametrize("merges", ["with PEFT", "by hand", "and unmerges", "with no room to unmerge"])
def test_adapters_that_are_merged_for_the_evaluation_are_saved_apart_or_it_says_so(tmp_path, merges):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    model = get_peft_model(layers, LoraConfig(r=2, target_modules=["1"])).double()
    batch = torch.randn(2, 4).double()
    optimizer = runs.adamw([one for one in model.parameters() if one.requires_grad])
    guard = Guard(model, optimizer, checkpoint_dir=tmp_path, **parts.NO_REMEDIES)
    guard.backward(lambda rows: model(rows).mean(), batch)
    guard.step()
    optimizer.zero_grad()
    trained = copy.deepcopy(model.state_dict())
    if merges == "by hand":
        layers[1].base_layer.weight.add_(layers[1].get_delta_weight("default").detach())
    else:
        model.merge_adapter()
    if merges == "and unmerges":
        model.unmerge_adapter()
    if merges == "with no room to unmerge":
        layers[1].get_delta_weight = too_large
    before = values_of(model)

    with pytest.raises(OutOfRemedies) as stop:
        guard.run(too_large, batch)

    torch.testing.assert_close(values_of(model), before, **runs.EXACT)
    assert layers[1].merged == merges.startswith("with")
    saved = torch.load(stop.value.checkpoint)
    guard.load_state_dict(saved["guard"])
    if merges in ("by hand", "with no room to unmerge"):
        assert "adapters are merged" in str(stop.value) and guard.stats.verdict == "unchecked"
    else:
        torch.testing.assert_close(saved["model"], trained, **runs.EXACT)
        assert guard.stats.exact


def test_a_teacher_that_every_batch_updates_is_not_doubted(tmp_path):
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)])
    guard = Guard(model, runs.adamw(model[0].parameters()), checkpoint_dir=tmp_path, **parts.NO_REMEDIES)

    def loss(rows):
        model[1].weight.lerp_(model[0].weight.detach(), 0.1)
        return (model[0](rows) - model[1](rows)).square().mean()

    for _ in range(2):  # The window stays open.
        guard.backward(loss, torch.randn(2, 4))

    with pytest.raises(OutOfRemedies) as stop:
        guard.run(too_large, torch.randn(2, 4))

    torch.testing.assert_close(torch.load(stop.value.checkpoint)["model"], model.state_dict(), **runs.EXACT)
    assert "Going on" not in str(stop.value)


@pytest.mark.parametrize("first", ["the average", "before the step"])
def test_a_second_evaluation_of_the_same_batch_count(tmp_path, first):
    model, batch = parts.network(), next(iter(parts.shuffled()))
    guard = Guard(model, runs.adamw(model.parameters()), checkpoint_dir=tmp_path, **parts.NO_REMEDIES)
    code, evaluate = StateDict(model), partial(guard.run, model, batch[1])
    guard.backward(partial(parts.loss_of, model), batch)
    model.eval()
    if first == "before the step":
        evaluate()
    guard.step()
    model.zero_grad()
    trained = copy.deepcopy(model.state_dict())
    code.swap_in()
    if first == "the average":
        evaluate()
        code.swap_back()

    with pytest.raises(OutOfRemedies) as stop:
        guard.run(too_large, batch)

    saved = torch.load(stop.value.checkpoint)
    torch.testing.assert_close(saved["model"], trained, rtol=0, atol=0)
    assert saved["batches_done"] == 1 and not saved["gradients"]
    assert ("Going on" in str(stop.value)) == (first == "before the step")  # No swap was undone yet.


def test_a_restart_that_stops_in_the_same_evaluation_keeps_the_checkpoint(tmp_path):
    first, _ = train(ThroughData, tmp_path, stops_at=2)

    second, _ = train(ThroughData, tmp_path, stops_at=2, saved=torch.load(first.checkpoint))

    assert second.checkpoint == first.checkpoint and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("recipe", [StateDict, ThroughData, Exchanged])
def test_accelerate_repeats_the_epochs_end_with_the_trained_weights(tmp_path, device, recipe):
    class Swapping(Script):
        def swap_in(self):
            self.code = recipe(self.model)
            for one in self.code.average.parameters():
                one.mul_(0.5)
            self.code.swap_in()

        def swap_back(self):
            self.code.swap_back()

    script = Swapping(tmp_path, "decay swap_in evaluate swap_back")

    script.stop((1, "evaluate"))

    script.finish_and_compare()


class SwapsAtStepEnd(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if control.should_evaluate:
            self.code = StateDict(model)
            for one in self.code.average.parameters():
                one.mul_(0.5)
            self.code.swap_in()

    def on_evaluate(self, *_, **__):
        self.code.swap_back()


class StopsInEvaluation(Job):
    """Each start gets through one evaluation."""

    def __init__(self, **options):
        super().__init__(eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=4, **options)

    def fails(self):
        return self.end == "stop" and not torch.is_grad_enabled() and next(self.forwards) > 1


def test_a_trainer_whose_callback_swaps_them(tmp_path):
    job = StopsInEvaluation(callbacks=lambda: [SwapsAtStepEnd()])

    job.assert_survives(tmp_path, "stop")


def test_a_trainer_with_a_schedule_free_optimizer(tmp_path, monkeypatch):
    optimizer = ScheduleFreeAdamW, {"lr": 0.05}
    monkeypatch.setattr(
        "transformers.Trainer.get_optimizer_cls_and_kwargs", lambda *_: copy.deepcopy(optimizer)
    )

    StopsInEvaluation().assert_survives(tmp_path, "stop")


class ScheduleFreeLearner(Learner):
    def configure_optimizers(self):
        return ScheduleFreeAdamW(self.parameters(), lr=0.05)

    def on_validation_start(self):
        self.trainer.optimizers[0].eval()

    def on_validation_end(self):
        super().on_validation_end()
        self.trainer.optimizers[0].train()


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "val_check_interval": 3}])
def test_lightning_with_a_schedule_free_optimizer(tmp_path, device, options):
    fit = Fit(tmp_path, module=ScheduleFreeLearner, validation=validation, **options)

    error = fit.stop(squeezing(1, 1, "on_validation_batch_start"))

    assert error.checkpoint and "Going on" not in str(error)
    fit.finish_and_compare(error)


class MergingLearner(Learner):
    def __init__(self, **options):
        super().__init__(**options)
        self.network = get_peft_model(self.network, LoraConfig(r=2, target_modules=["7"])).double()

    def on_validation_start(self):
        self.network.merge_adapter()

    def on_validation_end(self):
        super().on_validation_end()
        self.network.unmerge_adapter()


def test_lightning_with_adapters_that_are_merged_for_the_validation(tmp_path, device):
    fit = Fit(tmp_path, module=MergingLearner, validation=validation)

    error = fit.stop(squeezing(1, 1, "on_validation_batch_start"))

    assert error.checkpoint and "Going on" not in str(error)
    fit.finish_and_compare(error)


def test_lightning_with_a_hook_that_saves_before_it_swaps_back(tmp_path, device):
    class SavesFirst(AverageByHand):
        def on_validation_end(self, trainer, module):
            self.best.write_text(str(trainer.current_epoch))
            self.on_validation_start(trainer, module)

    best = tmp_path / "best.txt"
    fit = Fit(tmp_path / "run", validation=validation, callbacks=lambda: [SavesFirst(best)])

    error = fit.stop(squeezing(1, 1, "on_validation_batch_start"))

    assert error.checkpoint and best.read_text() == "0" and "Going on" not in str(error)
    fit.run(fit.guard(), checkpoint=error.checkpoint)
    average = fit.trainer.callbacks[1].average
    fit.finish_and_compare(error)
    torch.testing.assert_close(average, fit.trainer.callbacks[0].average, **runs.EXACT)
