import copy
import logging
import os
import random
from functools import partial, partialmethod
from types import SimpleNamespace

import fsspec
import lightning.pytorch as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    Checkpoint,
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric, MetricTracker, MinMaxMetric
from torchmetrics.wrappers import Running

from oomguard import HostMemoryGuard, OOMGuard, OutOfRemedies, last_checkpoint
from oomguard.diagnostics.host_limits import host_budget
from oomguard.resume import cursor
from tests import runs
from tests.effort import slow_except
from tests.resume import parts
from tests.resume.parts import BATCHES, ROWS, SAMPLES, Fit, Learner, Samples, Stream, shuffled, squeezing
from tests.runs import EXACT, assert_same_weights, warnings_in

pytestmark = pytest.mark.usefixtures("device")


class OwnShuffle(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng()
        self.generator.bit_generator.state = np.random.default_rng(random.getrandbits(32)).bit_generator.state

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(self.generator.permutation(SAMPLES).tolist())


LOADERS = {
    "shuffled": shuffled,
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(random.getrandbits(32))),
    "own sampler": lambda: DataLoader(Samples(), ROWS, sampler=OwnShuffle()),
    "workers": partial(shuffled, num_workers=2),
    "persistent workers": lambda: shuffled(dataset=Samples(noise=0), num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), ROWS),
    "stateful": partial(shuffled, StatefulDataLoader),
    "stateful workers": partial(shuffled, StatefulDataLoader, num_workers=1),
}


@pytest.mark.parametrize(
    ("loader", "place"), [("persistent workers", (0, 4)), *((loader, (1, 2)) for loader in LOADERS)]
)
def test_a_resumed_fit_ends_like_one_that_never_stopped(tmp_path, caplog, loader, place):
    fit = Fit(tmp_path, LOADERS[loader], accumulate_grad_batches=3)

    error = fit.stop(squeezing(*place))

    assert len(fit.seen) == place[0] * SAMPLES + place[1] * ROWS
    metrics = fit.finish_and_compare(error)
    torch.testing.assert_close(metrics, fit.trainer.callback_metrics)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("loader", slow_except(["shuffled"], ["shuffled", "stream", "stateful"]))
def test_it_can_stop_at_every_batch_in_turn(tmp_path, caplog, loader):
    fit, checkpoint = Fit(tmp_path, LOADERS[loader], accumulate_grad_batches=2, max_epochs=2), None

    for epoch, batch in [(0, 0), (0, 0), (0, 1), (0, 2), (0, 5), (0, BATCHES - 1), (1, 3), (1, 3)]:
        error = fit.stop(squeezing(epoch, batch), checkpoint=checkpoint)
        checkpoint = error.checkpoint

    metrics = fit.finish_and_compare(error)
    torch.testing.assert_close(metrics, fit.trainer.callback_metrics)  # The mean over the last epoch.
    assert len(list(tmp_path.iterdir())) == 5 and not warnings_in(caplog)  # Three stops got no further.


def test_the_other_namespace_resumed_by_the_other_callback(tmp_path):
    module = type("Old", (parts.Learning, pytorch_lightning.LightningModule), {})
    fit = Fit(tmp_path, module=module, namespace=pytorch_lightning, max_steps=17)

    error = fit.stop(squeezing(1, 3, namespace=pytorch_lightning))

    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        fit.finish_and_compare(error, HostMemoryGuard())


def test_a_loader_with_a_state_is_not_read_again(tmp_path):
    fit = Fit(tmp_path, LOADERS["stateful"], max_epochs=1)

    fit.run(fit.guard(), checkpoint=fit.stop(squeezing(0, 5)).checkpoint)

    assert fit.last_loader.dataset.reads == (BATCHES - 5) * ROWS


def test_a_long_fast_forward_shows_its_progress(tmp_path, caplog, monkeypatch):
    fit = Fit(tmp_path, max_epochs=1)
    monkeypatch.setattr(cursor, "PROGRESS_SECONDS", 0)
    caplog.set_level(logging.INFO, "oomguard")

    fit.run(fit.guard(), checkpoint=fit.stop(squeezing(0, 5)).checkpoint)

    assert "fast-forwarding the loader: 2 of 5 batches" in caplog.text


def test_an_order_that_cannot_be_reproduced_is_admitted(tmp_path, caplog):
    class Unseeded(OwnShuffle):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(SAMPLES), SAMPLES))

    fit = Fit(tmp_path, lambda: DataLoader(Samples(), ROWS, sampler=Unseeded()), max_epochs=1)
    guard = fit.guard()

    fit.run(guard, checkpoint=fit.stop(squeezing(0, 3)).checkpoint)

    assert "did not yield the same batch 3" in warnings_in(caplog)[0]
    assert not guard.stats.exact and len(fit.seen) == SAMPLES


def test_a_loader_that_has_become_too_short_is_refused(tmp_path):
    error = Fit(tmp_path).stop(squeezing(0, 5))
    fit = Fit(tmp_path, lambda: DataLoader(Samples(), 2 * ROWS))

    with pytest.raises(ValueError, match="stopped at batch 5 of its epoch, and the loader ends before"):
        fit.run(fit.guard(), checkpoint=error.checkpoint)


def test_several_loaders(tmp_path):
    class Twofold(Learner):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            (ids, inputs), (_, others) = batch
            return ids, inputs + others[0]

    fit = Fit(tmp_path, lambda: [shuffled(), DataLoader(Samples(), 3 * ROWS, shuffle=True)], Twofold)

    fit.finish_and_compare(fit.stop(squeezing(1, 4)))


@pytest.mark.parametrize("window", [1, 2])
def test_a_stop_in_the_optimizer_step(tmp_path, window):
    module = partial(Learner, parts.heavy_network)
    fit = Fit(tmp_path, module=module, accumulate_grad_batches=window, gradient_clip_val=0.1, max_epochs=2)
    squeeze = partial(squeezing, 0, room=parts.room_for_gradients(parts.heavy_network()))

    error = fit.stop(squeeze(window - 1))

    assert "in optimizer step" in str(error) and "not exact" not in str(error)
    again = fit.stop(squeezing(0, window - 1, room=6000), checkpoint=error.checkpoint)
    assert "in optimizer step" not in str(again)
    fit.finish_and_compare(again)


class Plateau(Learner):
    """Halves its rate at every epoch but the first, if the value that it watches is there."""

    watched = "validation"

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.9
        )
        return [optimizer], [{"scheduler": schedule, "monitor": self.watched}]


def validation(**options):
    return DataLoader(Samples(), 2 * ROWS, **options)


@pytest.mark.parametrize(
    ("loader", "watched", "options"),
    [
        ("shuffled", "validation", {}),
        ("own generator", "loss", {}),
        ("stream", "validation", {"val_check_interval": 2, "accumulate_grad_batches": 3}),
        ("stateful", "validation", {"num_sanity_val_steps": 1}),
    ],
)
def test_a_stop_in_validation(tmp_path, caplog, loader, watched, options):
    module = type("Watching", (Plateau,), {"watched": watched})
    fit, squeeze = Fit(tmp_path, LOADERS[loader], module, validation, **options), "on_validation_batch_start"

    first = fit.stop(squeezing(1, 1, squeeze))
    second = fit.stop(squeezing(1, 2, squeeze), checkpoint=first.checkpoint)

    fit.finish_and_compare(second)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("batch", [3, BATCHES - 1])
def test_validation_that_is_due_or_done_with_persistent_workers(tmp_path, batch):
    persistent = lambda: DataLoader(Samples(0), SAMPLES, num_workers=1, persistent_workers=True)  # noqa: E731
    fit = Fit(tmp_path, module=Plateau, validation=persistent, val_check_interval=3, num_sanity_val_steps=1)

    fit.finish_and_compare(fit.stop(squeezing(1, batch)))


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_persistent_workers_draw_no_second_seed_after_a_save_between_epochs(tmp_path):
    fit = Fit(None, LOADERS["persistent workers"], max_epochs=1, enable_checkpointing=True)
    fit.run(fit.guard(), ModelCheckpoint(tmp_path))
    fit.options |= {"max_epochs": 2, "enable_checkpointing": False}

    fit.finish_and_compare(SimpleNamespace(checkpoint=last_checkpoint(tmp_path)))


def test_the_same_trainer_and_module_can_go_on(tmp_path, device):
    fit, squeeze = Fit(tmp_path, validation=validation), squeezing(1, 1, "on_validation_batch_start")
    error = fit.stop(squeeze)
    trainer, module = fit.trainer, fit.trainer.lightning_module
    trainer.callbacks.remove(squeeze)

    trainer.fit(module, fit.last_loader, validation(), ckpt_path=error.checkpoint)

    assert_same_weights(module, fit.run())


def test_averaged_weights_are_swapped_back_before_they_are_saved(tmp_path):
    fit = Fit(tmp_path, validation=validation, callbacks=lambda: [EMAWeightAveraging(decay=0.7)])

    fit.finish_and_compare(fit.stop(squeezing(1, 1, "on_validation_batch_start")))


class AverageByHand(L.Callback):
    """It swaps its average with the weights for validation, and then saves the best."""

    def __init__(self, best):
        self.average, self.best = {}, best

    def on_train_batch_end(self, trainer, module, *_):
        for name, weight in module.named_parameters():
            self.average[name] = self.average.get(name, weight).detach().lerp(weight.detach(), 0.3)

    @torch.no_grad()
    def on_validation_start(self, trainer, module):
        for name, weight in module.named_parameters() if self.average else ():
            earlier = weight.clone()
            weight.copy_(self.average[name])
            self.average[name] = earlier

    def on_validation_end(self, trainer, module):
        self.on_validation_start(trainer, module)
        self.best.write_text(str(trainer.current_epoch))

    def state_dict(self):
        return dict(self.average)

    def load_state_dict(self, state):
        self.average = dict(state)


def test_weights_that_the_users_callback_has_swapped_are_swapped_back_too(tmp_path):
    best = tmp_path / "best.txt"
    fit = Fit(tmp_path / "run", validation=validation, callbacks=lambda: [AverageByHand(best)])

    error = fit.stop(squeezing(1, 1, "on_validation_batch_start"))

    assert best.read_text() == "0" and "not known to be exact" not in str(error)
    fit.run(fit.guard(), checkpoint=error.checkpoint)
    average = fit.trainer.callbacks[1].average
    fit.finish_and_compare(error)
    torch.testing.assert_close(average, fit.trainer.callbacks[0].average, **EXACT)


def test_only_the_hook_that_has_swapped_them_is_called(tmp_path):
    ends = []

    class Listening(L.Callback):
        def on_validation_epoch_start(self, *_): ...

        def on_validation_epoch_end(self, trainer, _):
            ends.append(trainer.current_epoch)

    fit = Fit(tmp_path, validation=validation, callbacks=lambda: [Listening(), EMAWeightAveraging(decay=0.7)])

    error = fit.stop(squeezing(1, 1, "on_validation_batch_start"))

    assert 1 not in ends and "not known to be exact" not in str(error)
    fit.finish_and_compare(error)


def test_layers_that_a_hook_has_exchanged_are_exchanged_again(tmp_path):
    class Exchanging(Learner):
        def __init__(self):
            super().__init__()
            self.other = parts.network().requires_grad_(False)

        def on_validation_start(self):
            self.network, self.other = self.other, self.network

        def on_validation_end(self):
            self.on_validation_start()

    fit = Fit(tmp_path, module=Exchanging, validation=validation)

    fit.finish_and_compare(fit.stop(squeezing(1, 1, "on_validation_batch_start")))


def test_a_constant_buffer_that_a_hook_first_replaces_in_the_stopped_batch(tmp_path):
    class Table(Learner):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.ones(2**14, dtype=torch.float64))

        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (2, 1):
                self.table = self.table / 2

    fit = Fit(tmp_path, module=Table)

    fit.finish_and_compare(fit.stop(squeezing(2, 1, room=2**17 + parts.LITTLE)))


def test_other_weights_in_validation_are_not_saved(tmp_path):
    class Swapping(Learner):
        def on_validation_start(self):
            self.network[-1].weight.data.neg_()

    error = Fit(tmp_path, module=Swapping, validation=validation).stop(
        squeezing(0, 1, "on_validation_batch_start")
    )

    assert error.checkpoint is None and "the weights had been changed" in str(error)


def test_the_epochs_first_hooks_take_effect_exactly_once(tmp_path):
    class Annealed(Learner):
        def on_train_epoch_start(self):
            self.network[3].p = 0.1 * (self.current_epoch + 1)  # In no checkpoint.
            self.network[-1].bias.data.mul_(0.5)
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] *= 2

    fit = Fit(tmp_path, module=Annealed, callbacks=lambda: [GradientAccumulationScheduler({1: 3})])

    fit.finish_and_compare(fit.stop(squeezing(1, 4)))


@pytest.mark.parametrize("factor", [0.5, 1])
def test_a_repeated_hook_is_admitted_if_there_is_no_room_to_undo_it(tmp_path, monkeypatch, factor):
    class Annealed(Learner):
        def on_train_epoch_start(self):
            self.network[-1].bias.data.mul_(factor)

    fit = Fit(tmp_path, module=Annealed)
    error, guard = fit.stop(squeezing(1, 4)), fit.guard()
    monkeypatch.setattr(host_budget, "take", lambda _: False)

    fit.run(guard, checkpoint=error.checkpoint)

    assert guard.stats.exact == (factor == 1)


class Manual(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        guards = [callback for callback in self.trainer.callbacks if isinstance(callback, OOMGuard)]
        if guards:
            guards[0].backward(partial(parts.loss_of, self.network), batch)
        else:
            self.manual_backward(parts.loss_of(self.network, batch))
        if batch_idx % 2:
            guards[0].step() if guards else self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def test_manual_optimization(tmp_path):
    fit = Fit(tmp_path, module=Manual)

    fit.finish_and_compare(fit.stop(squeezing(1, 3)))


class Twice(Manual):
    """It has two backward passes in each batch, and may step between them, as a GAN does."""

    stop_at, steps_between = None, False

    def training_step(self, batch, batch_idx):
        super().training_step(batch, self.steps_between)
        if (self.current_epoch, batch_idx) == self.stop_at:
            parts.squeeze()
        super().training_step(batch, batch_idx)


def test_a_batch_that_is_half_done_runs_again_with_its_window(tmp_path):
    fit = Fit(tmp_path, module=type("Stops", (Twice,), {"stop_at": (1, 3)}))
    error, fit.module = fit.stop(), Twice

    fit.finish_and_compare(error)


def test_a_batch_that_has_stepped_names_the_last_good_checkpoint(tmp_path):
    gan, saving = type("GAN", (Twice,), {"steps_between": True}), lambda: [ModelCheckpoint(tmp_path)]
    fit = Fit(
        None, module=type("Stops", (gan,), {"stop_at": (1, 3)}), callbacks=saving, enable_checkpointing=True
    )

    error, fit.module = fit.stop(), gan

    assert f"The last good checkpoint is {error.checkpoint}" in str(error) and "epoch=0" in error.checkpoint
    assert len(list(tmp_path.iterdir())) == 1
    fit.finish_and_compare(error)


class Momentum(Learner):
    """Each batch moves a teacher, so an open window cannot run again."""

    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(16, 3).double().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.teacher.weight.square().sum()

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.teacher.weight.data.lerp_(self.network[-1].weight.data, 0.3)


def test_a_window_that_has_moved_weights_keeps_its_gradients(tmp_path):
    fit = Fit(tmp_path, module=Momentum, accumulate_grad_batches=3)

    error = fit.stop(squeezing(1, 5))

    assert torch.load(error.checkpoint, weights_only=True)["oomguard"]["gradients"]
    fit.finish_and_compare(error)


class Annealing(L.Callback):
    """It counts batches, which sets the dropout rate, and keeps an average that each batch moves."""

    def __init__(self):
        self.batches, self.average = 0, torch.zeros(3, dtype=torch.float64)

    def on_train_batch_start(self, trainer, module, *_):
        self.batches += 1
        module.network[3].p = 1 / (1 + self.batches)

    def on_train_batch_end(self, trainer, module, *_):
        self.average.lerp_(module.network[-1].bias.detach(), 0.3)

    def state_dict(self):
        return {"batches": self.batches, "average": self.average}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_callbacks_state_holds_the_repeated_batches_once(tmp_path):
    made = []
    fit = Fit(tmp_path, callbacks=lambda: made.append(Annealing()) or made[-1:], accumulate_grad_batches=4)

    first = fit.stop(squeezing(2, 3))
    fit.finish_and_compare(fit.stop(squeezing(2, 6), checkpoint=first.checkpoint))

    torch.testing.assert_close(made[-2].state_dict(), made[-1].state_dict())


def test_a_later_format_is_refused(tmp_path):
    fit = Fit(tmp_path)
    path = fit.stop(squeezing(0, 1)).checkpoint
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["oomguard"]["version"] += 1
    torch.save(checkpoint, path)

    with pytest.raises(ValueError, match="Upgrade oomguard"):
        fit.run(fit.guard(), checkpoint=path)


def test_progress_bars_and_loggers_go_on(tmp_path):
    logger = L.loggers.CSVLogger(tmp_path / "logs")
    fit = Fit(tmp_path, validation=validation, enable_progress_bar=True, logger=logger, log_every_n_steps=1)

    fit.finish_and_compare(fit.stop(squeezing(1, 3)))


class Measured(Plateau):
    """It has metrics that Lightning resets, and draws a random number in each of its last hooks."""

    def __init__(self):
        super().__init__()
        self.trained, self.validated = MeanMetric(), MeanMetric()
        self.register_buffer("drawn", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.trained(loss := super().training_step(batch, batch_idx))
        self.log("trained", self.trained, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.validated(parts.loss_of(self.network, batch))
        self.log("validation", self.validated)

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.drawn += torch.rand(())

    def on_validation_end(self):
        super().on_validation_end()
        self.drawn += torch.rand(()) * self.trainer.callback_metrics["validation"]

    def on_train_epoch_end(self):
        self.drawn += torch.rand(()) * self.trainer.callback_metrics["trained"]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful"])
@pytest.mark.parametrize("kind", [L.Callback, Checkpoint])
def test_a_checkpoint_from_any_hook_resumes_exactly(tmp_path, caplog, loader, kind):
    hooks = ["train_epoch_start", "train_batch_start", "train_batch_end", "validation_start"]
    hooks += ["validation_epoch_end", "validation_end", "train_epoch_end"]

    def save(hook, self, trainer, *_):
        if trainer.current_epoch == 1 and trainer.fit_loop.batch_idx in (3, BATCHES - 1):
            trainer.save_checkpoint(tmp_path / f"{hook}-{trainer.fit_loop.batch_idx}.ckpt")

    saver = type("Saver", (kind,), {f"on_{hook}": partialmethod(partial(save, hook)) for hook in hooks})()
    options = {"accumulate_grad_batches": 3, "val_check_interval": 4, "num_sanity_val_steps": 0}
    fit = Fit(tmp_path, LOADERS[loader], Measured, validation, **options)
    fit.options["enable_checkpointing"] = kind is Checkpoint
    expected = fit.run(fit.guard(), saver)
    metrics, fit.options["enable_checkpointing"] = fit.trainer.callback_metrics, False

    for path in (paths := list(tmp_path.iterdir())):
        torch.testing.assert_close(
            fit.run(fit.guard(), checkpoint=path).state_dict(), expected.state_dict(), msg=path.name
        )
        torch.testing.assert_close(fit.trainer.callback_metrics, metrics, msg=path.name)
    assert len(paths) >= len(hooks) and not warnings_in(caplog)


def test_a_run_that_is_given_more_steps_goes_on_in_its_epoch(tmp_path):
    fit = Fit(None, max_steps=10, enable_checkpointing=True, default_root_dir=tmp_path)
    fit.run(fit.guard())
    fit.options["max_steps"] = 17

    fit.finish_and_compare(SimpleNamespace(checkpoint=last_checkpoint(tmp_path)))


def test_a_checkpoint_that_is_saved_for_an_error_resumes_exactly(tmp_path):
    class Interrupt(L.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.fit_loop.total_batch_idx == BATCHES + 4:
                raise ZeroDivisionError

    saving = ModelCheckpoint(tmp_path, save_on_exception=True)
    fit = Fit(
        None, enable_checkpointing=True, callbacks=lambda: [copy.copy(saving)], accumulate_grad_batches=3
    )
    with pytest.raises(ZeroDivisionError):
        fit.run(fit.guard(), Interrupt())

    path = last_checkpoint(tmp_path)

    assert "step=4" in path
    fit.finish_and_compare(SimpleNamespace(checkpoint=path))


class Killed(Exception):
    pass


class Killing(ModelCheckpoint):
    kills = False

    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        if self.kills:
            raise Killed


def killed_after_each_save(fit, folder, **saving):
    """Restart until a start finishes, and then twice more. Returns each one's module and Trainer."""
    finished, kills = [], 0
    fit.options["enable_checkpointing"] = True
    while len(finished) < 3 and kills < 30:
        (saver := Killing(save_last=bool(finished), **saving)).kills = not finished
        try:
            finished.append((fit.run(fit.guard(), saver, checkpoint=last_checkpoint(folder)), fit.trainer))
        except Killed:
            kills += 1
    fit.options["enable_checkpointing"] = False
    assert 1 < kills < 30
    return finished


def early_stopping(**options):
    """No gain is large enough, so the third check ends the run."""
    return lambda: [EarlyStopping("validation", min_delta=9, patience=2, **options)]


class Converging(Measured):
    def on_validation_epoch_end(self):
        self.trainer.should_stop |= self.current_epoch == 1


@pytest.mark.parametrize(
    ("module", "callbacks", "options"),
    [
        (Measured, early_stopping(), {}),
        (Measured, early_stopping(), {"val_check_interval": 3}),
        (Measured, early_stopping(), {"min_epochs": 4}),
        (Learner, early_stopping(check_on_train_epoch_end=True), {}),
        (Converging, list, {"val_check_interval": 3}),
    ],
)
@pytest.mark.parametrize("at_epochs_end", [False, True])
def test_a_run_that_has_decided_to_stop_early_does(tmp_path, module, callbacks, options, at_epochs_end):
    fit = Fit(None, shuffled, module, validation, callbacks, max_epochs=6, num_sanity_val_steps=0, **options)
    saving = {"dirpath": tmp_path, "save_on_train_epoch_end": at_epochs_end}
    expected, steps = fit.run(), fit.trainer.global_step

    for resumed, trainer in killed_after_each_save(fit, tmp_path, **saving):
        assert trainer.global_step == steps < 6 * BATCHES
        torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), **EXACT)


@pytest.mark.parametrize("epoch", [1, 2])
def test_a_validation_that_runs_again_counts_once_against_the_patience(tmp_path, epoch):
    class Failing(Learner):
        def on_validation_end(self):
            super().on_validation_end()
            if self.current_epoch == epoch:
                raise torch.OutOfMemoryError("CUDA out of memory.")

    callbacks = early_stopping(check_on_train_epoch_end=False)
    fit = Fit(tmp_path, shuffled, Failing, validation, callbacks, max_epochs=6)
    error, fit.module = fit.stop(), Learner

    fit.finish_and_compare(error)


def test_a_run_that_paused_itself_or_is_given_more_epochs_goes_on(tmp_path):
    class Pausing(Converging):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= self.global_step == 3

    def steps_with(epochs):
        fit = Fit(None, shuffled, Pausing, validation, enable_checkpointing=True, max_epochs=epochs)
        fit.run(fit.guard(), ModelCheckpoint(tmp_path), checkpoint=last_checkpoint(tmp_path))
        return fit.trainer.global_step

    assert list(map(steps_with, (3, 3, 3, 4))) == [3, 2 * BATCHES, 2 * BATCHES, 4 * BATCHES]


class Scoring(Learner):
    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 4.0, 2.0, 5.0][self.current_epoch])


@pytest.mark.parametrize("store", ["", "memory://"])
def test_the_best_checkpoints_outlast_a_new_version_of_the_logs(tmp_path, device, store):
    def start(version, *squeeze):
        saver = ModelCheckpoint(f"{store}{tmp_path}/version_{version}", monitor="score", save_top_k=2)
        fit.run(fit.guard(), saver, *squeeze, checkpoint=last_checkpoint(tmp_path / "stops"))
        return saver

    fit = Fit(tmp_path / "stops", module=Scoring, enable_checkpointing=True, max_epochs=5)
    for version, epoch in enumerate((2, 3)):
        with pytest.raises(OutOfRemedies):
            start(version, squeezing(epoch, 1))

    saver = start(2)

    best = {path.partition("version_")[2]: float(score) for path, score in saver.best_k_models.items()}
    assert best == {"0/epoch=1-step=14.ckpt": 1, "2/epoch=3-step=28.ckpt": 2}
    assert saver.best_model_score == 1 and "epoch=1" in saver.best_model_path
    files, root = fsspec.core.url_to_fs(f"{store}{tmp_path}/version_0")
    assert len(files.ls(root)) == 2  # Another job may have resumed from these, so none is deleted.


def test_a_best_checkpoint_that_is_gone_does_not_keep_others_from_being_saved(tmp_path):
    fit = Fit(tmp_path / "stops", module=Scoring, enable_checkpointing=True, max_epochs=3)
    first, second = (ModelCheckpoint(tmp_path / name, monitor="score") for name in "ab")
    error = fit.stop(first, squeezing(2, 1))
    os.remove(first.best_model_path)

    with pytest.warns(UserWarning, match="dirpath has changed"):
        fit.run(fit.guard(), second, checkpoint=error.checkpoint)

    assert os.path.exists(second.best_model_path)


class Wrapped(Learner):
    """Each of these wrappers keeps something outside the states that it declares."""

    def __init__(self):
        super().__init__()
        self.running, self.extremes = Running(MeanMetric(), 5), MinMaxMetric(MeanMetric())
        self.trained, self.validated = (MetricTracker(MeanMetric(), maximize=False) for _ in range(2))
        self.register_buffer("results", torch.zeros(3, 6))

    def on_train_epoch_start(self):
        self.trained.increment()

    def on_validation_start(self):
        self.validated.increment()

    def on_train_batch_end(self, outputs, *args):
        super().on_train_batch_end(outputs, *args)
        for metric in (self.running, self.extremes, self.trained):
            metric.update(outputs["loss"])

    def validation_step(self, batch):
        self.validated.update(parts.loss_of(self.network, batch))

    def on_train_epoch_end(self):
        sums = [tracker.compute_all().sum() for tracker in (self.trained, self.validated)]
        results = [self.running.compute(), *self.extremes.compute().values(), *sums]
        self.results[self.current_epoch] = torch.stack(results)
        self.extremes.reset()


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_metric_wrappers_go_on(tmp_path, end):
    options = {"val_check_interval": 4, "num_sanity_val_steps": 0, "accumulate_grad_batches": 2}
    fit = Fit(tmp_path, module=Wrapped, validation=validation, **options)

    if end == "stop":
        first = fit.stop(squeezing(1, 5))
        fit.finish_and_compare(
            fit.stop(squeezing(2, 1, "on_validation_batch_start"), checkpoint=first.checkpoint)
        )
    else:
        resumed, _ = killed_after_each_save(fit, tmp_path, dirpath=tmp_path, save_on_train_epoch_end=True)[0]
        torch.testing.assert_close(resumed.results, fit.run().results)


class Unfreezing(BackboneFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)


class Finetuned(Learner):
    backbone = property(lambda self: self.network[:3])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.network[-1].parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore:The provided params to be frozen")
@pytest.mark.parametrize("place", [(1, 3), (2, 0), (2, 3)])
def test_what_a_callback_has_unfrozen_stays_so(tmp_path, place):
    fit = Fit(tmp_path, module=Finetuned, callbacks=lambda: [Unfreezing(1)], max_epochs=4)

    fit.finish_and_compare(fit.stop(squeezing(*place)))


class OwnSchedule(parts.Learner):
    """Each batch steps the scheduler, decays the weight decay, and counts in containers that it saves."""

    def __init__(self):
        super().__init__()
        self.counts, self.notes = {"batches": 0}, ["note"]

    def on_train_batch_start(self, batch, batch_idx):
        self.lr_schedulers().step()
        self.optimizers().param_groups[0]["weight_decay"] *= 0.9
        self.counts["batches"] += 1
        self.notes.append("note")

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (
            1 + self.counts["batches"] % 3 + len(self.notes) % 4
        )

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.counts, self.notes

    def on_load_checkpoint(self, checkpoint):
        self.counts, self.notes = checkpoint["own"]


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_schedule_that_the_hooks_drive_counts_the_repeated_batches_once(tmp_path, window):
    fit = Fit(tmp_path, module=OwnSchedule, accumulate_grad_batches=window)

    fit.finish_and_compare(fit.stop(squeezing(1, 4)))


@pytest.mark.parametrize("batch", [2, BATCHES - 1])
def test_a_stop_in_the_hooks_at_a_batchs_end_keeps_the_schedulers_step(tmp_path, batch):
    class Failing(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, data, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, batch):
                torch.empty(2**45, dtype=torch.uint8)

    fit = Fit(tmp_path)
    error = fit.stop(Failing())

    resumed = fit.run(fit.guard(), checkpoint=error.checkpoint)
    runs.assert_same_weights(resumed, fit.run())
