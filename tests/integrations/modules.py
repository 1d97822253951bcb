"""A LightningModule and a `fit` that the Lightning tests share."""

import copy
import logging
from contextlib import nullcontext
from operator import itemgetter

import lightning.pytorch as L
import torch
from torch.utils.data import DataLoader

from tests import runs, tinydevice

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

QUIET = {
    "accelerator": tinydevice.DEVICE,
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Steps:
    """The methods of a tagger, for a LightningModule of either namespace."""

    def __init__(self):
        super().__init__()
        self.network = runs.network()

    def training_step(self, batch, batch_idx):
        loss = runs.token_loss(self.network, batch)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        scores = self.network(batch[0])
        self.log("size", scores.square().mean())
        return {"scores": scores}

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.network(batch[0]).argmax(-1)

    def configure_optimizers(self):
        return runs.adamw(self.parameters())


class Tagger(Steps, L.LightningModule):
    pass


def loader(batches):
    """Yields the batches as they are, so that collating takes nothing from a limit."""
    return DataLoader(batches, collate_fn=itemgetter(0))


def trainer_with(*callbacks, namespace=L, **options):
    return namespace.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": 1} | options)


def fit(module, batches, *callbacks, limit=None, validation=None, **options):
    """Fit a copy of `module`, and return its Trainer."""
    trainer, module = trainer_with(*callbacks, **options), copy.deepcopy(module)
    with torch.random.fork_rng(), limit or nullcontext():
        trainer.fit(module, loader(batches), validation and loader(validation))
    return trainer


def assert_same_fit(trainer, other, **tolerance):
    runs.assert_same_weights(trainer.lightning_module, other.lightning_module, **tolerance)
    assert trainer.global_step == other.global_step
    torch.testing.assert_close(trainer.callback_metrics, other.callback_metrics, **(tolerance or runs.EXACT))
