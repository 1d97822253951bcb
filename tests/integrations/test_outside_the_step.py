"""An OOM that the guard cannot retry still ends in a checkpoint, a place and a way out."""

import copy

import lightning.pytorch as L
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import WeightAveraging
from torch.utils.data import DataLoader

import oomguard
from oomguard.testing import memory_limit
from tests import runs, tinydevice
from tests.integrations import modules, trainers

pytestmark = pytest.mark.any_device(default_device=False)

ROOM = 2**20


def ask_for_too_much():
    torch.empty(128 * ROOM, dtype=torch.uint8, device=tinydevice.DEVICE)


def failing_in(hook, step=2, before=lambda module: None):
    def fail(self, trainer, module, *_, **__):
        if trainer.global_step >= step:
            before(module)
            ask_for_too_much()

    return type("Previews", (L.Callback,), {hook: fail})()


def stopped_fit(
    module, batches, directory, *callbacks, remedies=("split", "checkpointing", "chunking"), **options
):
    guard = oomguard.OOMGuard(checkpoint_dir=directory, remedies=remedies)
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        modules.fit(module, batches, *callbacks, guard, limit=tinydevice.free(ROOM), **options)
    return stop.value, guard


class Previews(L.Callback):
    def __init__(self, through_guard=False):
        self.noise, self.through_guard, self.previews = torch.randn(64, 40, 6).double(), through_guard, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        def sample(noise):
            return pl_module.network(noise.to(pl_module.device).repeat(1, 4, 1)).mean(1)

        if trainer.global_step == 2:
            with torch.no_grad():
                guard = oomguard.OOMGuard.of(pl_module) if self.through_guard else None
                self.previews.append((guard.run(sample, self.noise) if guard else sample(self.noise)).cpu())


def test_a_callback_is_named_and_its_way_out_works(device, tmp_path):
    module, batches, previews = modules.Tagger(), runs.padded_batches(4, 4), Previews()
    followed, unlimited = copy.deepcopy(previews), copy.deepcopy(previews)
    followed.through_guard = True

    error, guard = stopped_fit(module, batches, tmp_path, previews)
    failures = device.failures()
    guarded = modules.fit(module, batches, followed, oomguard.OOMGuard(), limit=device.free(ROOM))

    assert "on_train_batch_end` at step 2" in str(error) and "OOMGuard.of(pl_module).run" in str(error)
    assert error.__cause__.__traceback__ is not None
    # On CUDA the allocator's cache dwarfs this test's room, and is blamed as fragmentation.
    assert error.diagnosis.cause == "outside_step" or tinydevice.DEVICE == "cuda"
    assert "1 OOM caught" in guard.report() and "did not finish (OutOfRemedies)" in guard.report()
    assert device.failures() > failures
    modules.assert_same_fit(guarded, modules.fit(module, batches, unlimited))
    torch.testing.assert_close(followed.previews, unlimited.previews, **runs.EXACT)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    "hook",
    ["on_train_batch_start", "on_train_batch_end", "on_validation_start", "on_validation_epoch_end"],
)
def test_resuming_after_a_hook_is_unchecked_and_here_the_same(device, tmp_path, hook, window):
    module, batches = modules.Tagger(), runs.padded_batches(8, 4)
    options = {"accumulate_grad_batches": window, "max_epochs": 2}
    error, _ = stopped_fit(module, batches, tmp_path, failing_in(hook), validation=batches[:1], **options)

    guard = oomguard.OOMGuard()
    resumed = modules.trainer_with(guard, **options)
    loaders = modules.loader(batches), modules.loader(batches[:1])
    resumed.fit(copy.deepcopy(module), *loaders, ckpt_path=error.checkpoint)

    modules.assert_same_fit(resumed, modules.fit(module, batches, validation=batches[:1], **options))
    assert guard.stats.verdict == "unchecked" and "not known to be exact" in str(error)


class Plateaus(modules.Tagger):
    """It draws random numbers at both ends of an epoch, and halves its learning rate after each."""

    def on_train_epoch_end(self):
        torch.rand(3)

    on_train_epoch_start = on_train_epoch_end

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        halves = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": halves, "monitor": "loss"}


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_resuming_between_epochs_loses_no_epoch_shuffle_or_schedule(full_host, device, tmp_path, hook):
    module, rows = Plateaus(), list(zip(*runs.padded_batches(1, 12)[0], strict=True))

    def fit(*callbacks, checkpoint=None):
        torch.manual_seed(0 if checkpoint is None else 1)
        trainer = modules.trainer_with(*callbacks, max_epochs=4, accumulate_grad_batches=2)
        trainer.fit(copy.deepcopy(module), DataLoader(rows, 4, shuffle=True), ckpt_path=checkpoint)
        return trainer

    with device.free(ROOM), pytest.raises(oomguard.OutOfRemedies) as stop:
        fit(failing_in(hook, step=4), oomguard.OOMGuard(checkpoint_dir=tmp_path))
    resumed = fit(guard := oomguard.OOMGuard(), checkpoint=stop.value.checkpoint)

    modules.assert_same_fit(resumed, fit())
    assert guard.stats.verdict == "unchecked"


def test_the_checkpoint_has_the_trained_weights_and_not_their_average(device, tmp_path):
    module, batches = modules.Tagger(), runs.padded_batches(4, 4)
    callbacks = WeightAveraging(), failing_in("on_validation_epoch_end")

    error, _ = stopped_fit(module, batches, tmp_path, *callbacks[::-1], validation=batches[:1])

    trained = modules.fit(module, batches).lightning_module.state_dict()
    saved = torch.load(error.checkpoint, map_location="cpu")["current_model_state"]
    torch.testing.assert_close(saved, trained, **runs.EXACT)


@torch.no_grad()
def scale_a_middle_layer(module):
    module.network[2].weight.mul_(0.5)


@pytest.mark.parametrize(
    "change", [scale_a_middle_layer, lambda module: module.network[0].weight.data.zero_()]
)
def test_no_checkpoint_holds_weights_that_a_hook_was_changing(device, tmp_path, change):
    hook = failing_in("on_train_batch_end", before=change)

    error, _ = stopped_fit(modules.Tagger(), runs.padded_batches(4, 4), tmp_path, hook)

    assert error.checkpoint is None and "the weights had been changed" in str(error)
    assert not list(tmp_path.iterdir())


def test_no_checkpoint_holds_an_average_that_was_half_updated(device, tmp_path):
    average = failing_in("on_train_batch_end")
    average.state_dict = lambda: {"average": torch.ones(1)}

    error, _ = stopped_fit(modules.Tagger(), runs.padded_batches(4, 4), tmp_path, average)

    assert error.checkpoint is None and "may have updated the state of Previews" in str(error)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_a_hook_before_training_is_explained_too(device, tmp_path, hook):
    error, _ = stopped_fit(modules.Tagger(), runs.padded_batches(1, 4), tmp_path, failing_in(hook, step=0))

    assert "training had not begun" in str(error) and error.checkpoint is None


def test_a_hook_before_the_guards_own_setup_is_explained(device, tmp_path):
    class Loads(L.Callback):
        def setup(self, *_, **__):
            ask_for_too_much()

    error, guard = stopped_fit(modules.Tagger(), runs.padded_batches(1, 4), tmp_path, Loads())

    assert "setup`" in str(error) and "on the CPU" in str(error) and guard.stats.ooms == 1


class Norms(L.Callback):
    def on_before_optimizer_step(self, *_):
        ask_for_too_much()


class Peeks(L.Callback):
    def on_before_backward(self, *_):
        ask_for_too_much()


@pytest.mark.parametrize(
    ("kind", "hook"), [(Norms, "on_before_optimizer_step"), (Peeks, "on_before_backward")]
)
def test_a_hook_within_the_step_is_blamed_and_not_the_model(full_host, device, tmp_path, kind, hook):
    error, guard = stopped_fit(modules.Tagger(), runs.padded_batches(1, 2), tmp_path, kind())

    assert f"{hook}` at step 0" in str(error) and "one tensor at a time" in str(error)
    assert "optimizer with less state" not in str(error) and "fused" not in guard.report()


@pytest.mark.cuda
@pytest.mark.emulated
def test_a_model_that_cannot_move_to_the_device(full_host, device):
    module = modules.Tagger()
    module.table = torch.nn.Embedding(2**16, 2**9)

    with pytest.raises(oomguard.OutOfRemedies, match="the model's move to the device") as stop:
        modules.fit(module, runs.padded_batches(1, 4), oomguard.OOMGuard(), limit=memory_limit("24MiB"))

    assert stop.value.diagnosis.cause == "model_too_large" and "weights need 128" in str(stop.value)


class Generates(modules.Tagger):
    def validation_step(self, batch, batch_idx):
        scores = self.network(batch[0])
        self.log("size", scores.square().mean())
        return scores.argmax(-1)[:, : int((batch[1] >= 0).sum(1).max())]


class Reads(L.Callback):
    def on_validation_batch_end(self, trainer, pl_module, outputs, *_, **__):
        outputs.sum()


def test_outputs_that_cannot_be_joined_stop_only_a_run_that_reads_them(device, tmp_path):
    module, batches, validation = Generates(), runs.padded_batches(2, 4), runs.padded_batches(1, 128)
    validation[0][1][8:, 20:] = -100
    guard = oomguard.OOMGuard()

    guarded = modules.fit(module, batches, guard, validation=validation, limit=device.free(ROOM))
    error, _ = stopped_fit(module, batches, tmp_path, Reads(), remedies=["split"], validation=validation)

    assert guard.stats.ooms
    modules.assert_same_fit(guarded, modules.fit(module, batches, validation=validation))
    assert "the returned `output`" in str(error) and error.checkpoint


def trainer_hook(hook):
    def fail(self, args, state, control, **_):
        if state.global_step == 2:
            ask_for_too_much()

    return type("Samples", (transformers.TrainerCallback,), {hook: fail})()


def stopped_train(model, data, directory, hook):
    given, guard = {"callbacks": [trainer_hook(hook)]}, {"checkpoint_dir": directory}
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        trainers.fit(model, data, directory, guard=guard, limit=tinydevice.free(4 * ROOM), given=given)
    return stop.value


@pytest.mark.parametrize("hook", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_the_trainer_resumes_after_a_callback(device, tmp_path, hook):
    model = trainers.llama()
    data = trainers.samples(model, 64)

    error = stopped_train(model, data, tmp_path, hook)
    resumed = trainers.fit(model, data, tmp_path, guard={}, resume=error.checkpoint)

    assert error.checkpoint.endswith("checkpoint-2") and resumed.guard.stats.verdict == "unchecked"
    runs.assert_same_weights(resumed.model, trainers.fit(model, data, tmp_path).model)


def test_the_trainer_saves_no_step_that_it_has_not_counted(device, tmp_path):
    model = trainers.llama()

    error = stopped_train(model, trainers.samples(model, 64), tmp_path, "on_optimizer_step")

    assert error.checkpoint is None and "the weights had been changed" in str(error)


def test_compute_metrics_is_blamed_and_not_the_collected_logits(full_host, device, tmp_path):
    def judge(predictions):
        ask_for_too_much()

    model = trainers.llama()
    trainer = trainers.trainer_for(model, None, tmp_path, given={"compute_metrics": judge})
    oomguard.guard_trainer(trainer)

    with device.free(4 * ROOM), pytest.raises(oomguard.OutOfRemedies, match="in `judge`") as stop:
        trainer.evaluate(trainers.samples(model, 4))

    assert "preprocess_logits_for_metrics" not in str(stop.value)


def test_the_way_out_for_the_trainers_callbacks_works(device, tmp_path):
    model, scores = trainers.llama(), []
    data, prompts = trainers.samples(model, 32), torch.randint(2, 32, (256, 32))

    class Scores(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            score = oomguard.Guard(model).run(lambda ids: model(ids.to(model.device)).logits[:, -1], prompts)
            scores.append(score.cpu())

    plain = trainers.fit(model, data, tmp_path, given={"callbacks": [Scores()]})
    limit, failures = device.free(4 * ROOM), device.failures()
    guarded = trainers.fit(model, data, tmp_path, guard={}, limit=limit, given={"callbacks": [Scores()]})

    assert device.failures() > failures
    runs.assert_same_weights(guarded.model, plain.model)
    torch.testing.assert_close(scores[2:], scores[:2], **trainers.CLOSE)
