"""Lightning's order of hooks and its epoch lengths decide what counts as cleared in time."""

import lightning as L
import pytest
import torch
from torchmetrics.classification import BinaryAUROC

from oomguard.diagnostics.leaks import LeakWatch

CPU = torch.device("cpu")
MIB = 2**20


class Watching(L.Callback):
    def setup(self, trainer, module, stage):
        self.watch, self.kept = LeakWatch(module), []

    def on_train_batch_end(self, trainer, module, *_):
        if module.forgets == "callback":
            self.kept.append(torch.ones(2**13))
        self.watch.observe(CPU, True, trainer.global_step)

    def on_validation_batch_end(self, trainer, *_):
        self.watch.observe(CPU, False, trainer.global_step)

    def on_train_epoch_end(self, *_):
        self.watch.epoch_ended()


class Collector(L.LightningModule):
    """Gathers 2.5 MiB in training and as much in validation, and clears all that it does not forget."""

    def __init__(self, forgets):
        super().__init__()
        self.layer, self.auroc = torch.nn.Linear(1, 1), BinaryAUROC()
        self.forgets, self.trained, self.validated = forgets, [], []

    def training_step(self, batch, index):
        self.trained.append(torch.ones(2**15))
        return self.layer(batch).sum()

    def validation_step(self, batch, index):
        self.validated.append(torch.ones(2**16))
        self.auroc.update(torch.rand(256), torch.arange(256) % 2)

    def on_validation_epoch_end(self):
        if self.forgets != "outputs":
            self.validated.clear()
        if self.forgets != "metric":
            self.auroc.reset()

    def on_train_epoch_end(self):
        self.trained.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(forgets):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = L.Trainer(accelerator="cpu", max_epochs=4, callbacks=[Watching()], **quiet)
    loaders = (torch.utils.data.DataLoader(torch.ones(length, 1)) for length in (20, 10))
    trainer.fit(Collector(forgets), *loaders)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "oomguard"]


def test_no_alarm_for_lists_that_fill_most_of_the_device_and_are_cleared(device, caplog):
    with device.free(7 * MIB):
        fit(forgets=None)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("forgets", "free", "name"), [("outputs", 9, "Collector.validated"), (None, 2, "Collector.trained")]
)
def test_a_list_that_will_not_be_cleared_in_time_is_named(device, caplog, forgets, free, name):
    with device.free(free * MIB), pytest.raises(torch.OutOfMemoryError):
        fit(forgets)
    (warning,) = warnings_in(caplog)
    assert name in warning


@pytest.mark.parametrize(("forgets", "name"), [("metric", "Collector.auroc"), ("callback", "Watching.kept")])
def test_what_is_never_cleared_is_named_without_any_limit(caplog, forgets, name):
    fit(forgets)
    (warning,) = warnings_in(caplog)
    assert name in warning
