import logging
import random
from functools import partial

import lightning.pytorch as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, GradientAccumulationScheduler
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from oomguard import HostMemoryGuard, OOMGuard
from oomguard.resuming import seeking
from tests.resuming import parts
from tests.resuming.parts import BATCHES, ROWS, SAMPLES, Fit, Learner, Samples, Stream, shuffled, squeezing
from tests.runs import assert_same_weights, warnings_in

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


@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful"])
def test_it_can_stop_at_every_batch_in_turn(tmp_path, caplog, loader):
    fit, checkpoint = Fit(tmp_path, LOADERS[loader], accumulate_grad_batches=2, max_epochs=2), None

    for epoch, batch in [(0, 0), (0, 0), (0, 1), (0, 2), (0, 5), (0, BATCHES - 1), (1, 3), (1, 3)]:
        error = fit.stop(squeezing(epoch, batch), checkpoint=checkpoint)
        checkpoint = error.checkpoint

    metrics = fit.finish_and_compare(error)
    torch.testing.assert_close(metrics, fit.trainer.callback_metrics)  # The mean over the last epoch.
    assert len(list(tmp_path.iterdir())) == 6 and not warnings_in(caplog)  # Two stops got no further.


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
    monkeypatch.setattr(seeking, "PROGRESS_SECONDS", 0)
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


def test_other_weights_in_validation_are_admitted(tmp_path):
    class Swapping(Learner):
        def on_validation_start(self):
            self.network[-1].weight.data.neg_()

    error = Fit(tmp_path, module=Swapping, validation=validation).stop(
        squeezing(0, 1, "on_validation_batch_start")
    )

    assert "not exact: the run stopped in validation, for which a hook had changed the weights" in str(error)


def test_the_epochs_first_hooks_take_effect_exactly_once(tmp_path):
    class Annealed(Learner):
        def on_train_epoch_start(self):
            self.network[3].p = 0.1 * (self.current_epoch + 1)  # In no checkpoint.
            self.network[-1].bias.data.mul_(0.5)
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] *= 2

    fit = Fit(tmp_path, module=Annealed, callbacks=lambda: [GradientAccumulationScheduler({1: 3})])

    fit.finish_and_compare(fit.stop(squeezing(1, 4)))


class Manual(Learner):
    passes = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        guards = [callback for callback in self.trainer.callbacks if isinstance(callback, OOMGuard)]
        for done in range(self.passes):
            if done:
                parts.squeeze()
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


def test_a_batch_that_is_half_done_is_admitted(tmp_path, caplog):
    error = Fit(tmp_path, module=type("Twice", (Manual,), {"passes": 2})).stop()
    fit = Fit(tmp_path, module=Manual, max_epochs=1)

    fit.run(fit.guard(), checkpoint=error.checkpoint)

    assert "not exact: the run stopped in the middle of a batch" in str(error)
    assert "in the middle of a batch" in warnings_in(caplog)[0]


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
