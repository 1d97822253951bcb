"""With no OOM, a framework logs and accepts just what it does without a guard."""

from pathlib import Path

import pytest
from accelerate.tracking import GeneralTracker
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger as FabricLogger
from lightning.pytorch.loggers import CSVLogger

from oomguard import OOMGuard
from tests.integrations import trainers
from tests.integrations.fabrics import woven
from tests.integrations.loops import accelerated, fresh_accelerator
from tests.integrations.modules import Tagger, assert_same_fit, fit
from tests.runs import network, padded_batches


def names_in(folder):
    """The header of each CSV file, and its number of lines."""
    tables = (path.read_text().splitlines() for path in Path(folder).rglob("*.csv"))
    return [(lines[0], len(lines)) for lines in tables]


def lightning_logs(guard, folder):
    batches, callbacks = padded_batches(3, 4), [] if guard is None else [OOMGuard(**guard)]
    fit(Tagger(), batches, *callbacks, validation=batches, logger=CSVLogger(folder), log_every_n_steps=1)
    return names_in(folder)


def fabric_logs(guard, folder):
    logger = FabricLogger(folder)
    woven(Fabric(accelerator="cpu", loggers=logger), network(), padded_batches(4, 4), guard=guard)
    logger.save()
    return names_in(folder)


def accelerate_logs(guard, folder):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "memory", False, None

        def log(self, values, step=None):
            logged.append(values)

    logged, accelerator = [], fresh_accelerator(log_with=Tracker())
    accelerator.init_trackers("test")
    accelerated(network(), padded_batches(2, 4), guard=guard, accelerator=accelerator)
    return logged


def trainer_logs(guard, folder):
    model = trainers.causal()
    trainer = trainers.fit(model, trainers.samples(model, 32), folder, guard=guard).trainer
    return [sorted(entry) for entry in trainer.state.log_history]


@pytest.mark.parametrize("logs", [lightning_logs, fabric_logs, accelerate_logs, trainer_logs])
def test_the_logs_get_the_guards_figures_only_once_it_has_something_to_do(logs, tmp_path):
    assert logs({}, tmp_path / "idle") == logs(None, tmp_path / "unguarded")
    assert "oomguard/micro_batch_size" in str(logs({"micro_batch_size": 2}, tmp_path / "splitting"))


def test_a_lightning_module_may_switch_a_step_off_with_none():
    class OnlyTrains(Tagger):
        validation_step = None

    module, batches = OnlyTrains(), padded_batches(2, 4)

    assert_same_fit(fit(module, batches, OOMGuard()), fit(module, batches))
