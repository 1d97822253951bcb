"""A run with shuffling, augmentation, dropout, BatchNorm and a schedule, and ways to make it stop."""

import gc
import random
import warnings

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from oomguard import OOMGuard, OutOfRemedies
from oomguard.diagnostics.processes import give_back, measure_holders
from oomguard.distributed.sharded import whole
from tests import runs, tinydevice
from tests.host.parts import MIB, fresh_pages
from tests.integrations.modules import trainer_with

SAMPLES, ROWS, POSITIONS = 28, 4, 60
BATCHES = SAMPLES // ROWS
# Too little for a forward pass.
LITTLE = 14_000
LEAK = 24 * MIB
# A split would draw other dropout masks than the run that it is compared with.
NO_REMEDIES = {"remedies": [], "wait": 0}

warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec|worker processes in total).*")


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


class Samples(Dataset):
    """Each read draws noise from all three global generators."""

    def __init__(self, noise=0.1):
        self.noise, self.reads = noise, 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.reads += 1
        shift = self.noise * (torch.rand(()).item() + random.random() + np.random.rand())
        return index, torch.arange(POSITIONS, dtype=torch.float64).mul(index + 1).sin() + shift


class Stream(IterableDataset):
    """Has no length, so that Lightning fetches a batch ahead."""

    def __init__(self):
        self.samples = Samples()

    def __iter__(self):
        return (self.samples[index] for index in torch.randperm(SAMPLES).tolist())


def shuffled(kind=DataLoader, dataset=None, **options):
    return kind(Samples() if dataset is None else dataset, ROWS, shuffle=True, **options)


def network(width=16):
    layers = [nn.Unflatten(1, (1, -1)), nn.Conv1d(1, width, 3), nn.BatchNorm1d(width), nn.Dropout(0.3)]
    return nn.Sequential(
        *layers, nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 3)
    ).double()


def heavy_network():
    """Its weights outweigh its activations, so that AdamW's state is what does not fit."""
    layers = [nn.Linear(POSITIONS, 40), nn.BatchNorm1d(40), nn.Dropout(0.3)]
    return nn.Sequential(*layers, *(nn.Linear(40, 40) for _ in range(8)), nn.Linear(40, 3)).double()


def room_for_gradients(model):
    return int(1.8 * sum(parameter.nbytes for parameter in model.parameters()))


def loss_of(model, batch):
    ids, inputs = batch
    return F.cross_entropy(model(inputs), ids % 3)


def squeeze(room=LITTLE):
    # Garbage freed later would add to the room, and a guard lets go of its model only when it is collected.
    gc.collect()
    gc.collect()
    tinydevice.set_capacity(tinydevice.live() + room)


class Learning:
    def __init__(self, network=network):
        super().__init__()
        self.network, self.seen, self.validations = network(), {}, set()

    def training_step(self, batch, batch_idx):
        loss = loss_of(self.network, batch)
        self.log("loss", loss, on_epoch=True, on_step=False, batch_size=ROWS)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen[self.current_epoch, batch_idx] = batch[0].tolist()

    def validation_step(self, batch, batch_idx):
        self.log("validation", loss_of(self.network, batch), batch_size=ROWS)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validations.add((self.current_epoch, self.trainer.fit_loop.batch_idx))

    def configure_optimizers(self):
        optimizer = runs.adamw(self.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Learner(Learning, L.LightningModule):
    pass


def squeezing(epoch, batch, hook="on_train_batch_start", room=LITTLE, namespace=L):
    """A callback that takes the device's memory away at one batch, and does not give it back."""

    def take(self, trainer, module, data, batch_idx, *_):
        if (trainer.current_epoch, batch_idx) == (epoch, batch) and not trainer.sanity_checking:
            squeeze(room)

    return type("Squeeze", (namespace.Callback,), {hook: take})()


def limit_with_room(batches):
    give_back(room=2**40)
    return measure_holders().total + batches * LEAK


class Leak(L.Callback):
    def __init__(self, hook="on_train_batch_end"):
        self.kept = []
        setattr(self, hook, self.keep)

    def keep(self, *_):
        self.kept.append(fresh_pages(LEAK))
        self.peak = measure_holders().total


class Fit:
    """One set-up, which can be run without a guard, stopped and resumed. Each run builds all anew."""

    def __init__(
        self, directory, loader=shuffled, module=Learner, validation=None, callbacks=list, **options
    ):
        self.directory, self.loader, self.module, self.validation = directory, loader, module, validation
        self.callbacks, self.options = callbacks, {"max_epochs": 3} | options
        self.batches, self.validations = {}, set()  # Of all its runs. A batch that runs again counts once.

    @property
    def seen(self):
        return [sample for batch in self.batches.values() for sample in batch]

    def guard(self):
        return OOMGuard(checkpoint_dir=self.directory, **NO_REMEDIES)

    def run(self, *callbacks, checkpoint=None):
        seed(1 if checkpoint is None else 2)  # Nothing may come from the new process's own seed.
        self.trainer = trainer_with(*callbacks, *self.callbacks(), **self.options)
        module, self.last_loader = self.module(), self.loader()
        try:
            self.trainer.fit(
                module, self.last_loader, self.validation and self.validation(), ckpt_path=checkpoint
            )
        finally:
            tinydevice.reset()
            self.batches |= module.seen
            self.validations |= module.validations
        return module

    def stop(self, *callbacks, checkpoint=None, guard=None):
        with pytest.raises(OutOfRemedies) as stop:
            self.run(guard or self.guard(), *callbacks, checkpoint=checkpoint)
        return stop.value

    def finish_and_compare(self, error, guard=None):
        resumed = self.run(guard or self.guard(), checkpoint=error.checkpoint)
        found = (self.seen, self.validations, self.trainer.global_step)
        metrics = dict(self.trainer.callback_metrics)
        self.batches, self.validations = {}, set()
        torch.testing.assert_close(whole(resumed.state_dict()), whole(self.run().state_dict()), **runs.EXACT)
        assert found == (self.seen, self.validations, self.trainer.global_step)
        return metrics
