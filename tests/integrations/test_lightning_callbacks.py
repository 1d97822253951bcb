"""The guard beside Lightning's own callbacks and loggers."""

import pytest
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import TensorBoardLogger

from oomguard import OOMGuard
from tests.integrations.modules import Tagger, assert_same_fit, fit
from tests.runs import padded_batches, room_for


class Tunable(Tagger):
    lr = 0.01

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.param_groups[0]["lr"] = self.lr
        return optimizer


COMPANY = {
    "checkpoints": lambda path: (
        [callbacks.ModelCheckpoint(path, monitor="size")],
        {"enable_checkpointing": True},
    ),
    "early stopping": lambda path: ([callbacks.EarlyStopping("size", patience=1, min_delta=10)], {}),
    "weight averaging": lambda path: ([callbacks.StochasticWeightAveraging(0.01, 2, device=None)], {}),
    "accumulation": lambda path: ([callbacks.GradientAccumulationScheduler({0: 1, 1: 3})], {}),
    "rate finder": lambda path: ([callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=15)], {}),
    "tqdm": lambda path: ([callbacks.TQDMProgressBar()], {"enable_progress_bar": True}),
    "rich": lambda path: ([callbacks.RichProgressBar()], {"enable_progress_bar": True}),
    "tensorboard": lambda path: ([], {"logger": TensorBoardLogger(path), "log_every_n_steps": 1}),
}


@pytest.mark.parametrize("name", COMPANY)
def test_with_another_callback(device, tmp_path, name):
    def run(path, *guards, limit=None):
        others, options = COMPANY[name](path)
        options |= {"validation": batches[:1], "max_epochs": 3, "default_root_dir": path}
        return fit(module, batches, *guards, *others, limit=limit, **options)

    module, batches, guard = Tunable(), padded_batches(5, 32), OOMGuard()

    guarded = run(tmp_path / "guarded", guard, limit=room_for(12, module.network, batches[0]))

    assert_same_fit(guarded, run(tmp_path / "plain"))
    assert guard.stats.ooms and guard.stats.exact
