"""The loggers, the progress bar and a notebook show what the guard is doing."""

import code
import copy
import logging
import sys
from types import SimpleNamespace

from accelerate.tracking import GeneralTracker
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oomguard
from oomguard.engine import batch_run
from tests import runs
from tests.integrations import trainers
from tests.integrations.loops import fresh_accelerator
from tests.integrations.modules import Tagger, fit

FIGURES = {"ooms", "micro_batch_size", "peak_memory_mib", "host_memory_mib", "slowdown"}
LEVELS = {"split", "checkpointing", "chunking", "offload", "paging", "bf16"}


class LogsEachStep(Tagger):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := runs.token_loss(self.network, batch))
        return loss


def test_tensorboard_gets_the_figures_at_the_steps_that_the_module_logs(device, tmp_path):
    """The long batch falls between two rows, and shows in the second."""
    module, logger = LogsEachStep(), TensorBoardLogger(tmp_path, default_hp_metric=False)
    batches = runs.padded_batches(8, 16, positions=4)
    batches[2] = runs.padded_batches(1, 16)[0]
    limit = runs.room_for(6, module.network, batches[2])

    fit(module, batches, oomguard.OOMGuard(), limit=limit, logger=logger, log_every_n_steps=2)

    events = EventAccumulator(logger.log_dir).Reload()
    curves = {tag: {one.step: one.value for one in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    assert curves.keys() == {"loss", "epoch", *(f"oomguard/{name}" for name in FIGURES | LEVELS)}
    assert list(curves["loss"]) == [1, 3, 5, 7] and list(curves["oomguard/split"]) == [3, 5, 7]
    assert curves["oomguard/split"][3] > 1 and curves["oomguard/micro_batch_size"][3] < 16
    assert (curves["oomguard/split"][7], curves["oomguard/micro_batch_size"][7]) == (0, 16)


def test_a_tracker_gets_a_remedy_that_keeps_the_batch_whole_in_the_loops_own_rows(device):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "memory", False, None

        def log(self, values, step=None):
            rows[step] = values

    rows, model, accelerator = {}, trainers.llama(layers=4), fresh_accelerator(log_with=Tracker())
    accelerator.init_trackers("test")
    model, optimizer = accelerator.prepare(model, runs.adamw(model.parameters()))
    guard = oomguard.AccelerateGuard(accelerator, model, optimizer, remedies=["checkpointing"])
    loss = runs.failing_once(device, trainers.own_loss, call=2)

    for step in (100, 200):
        guard.backward(lambda batch: loss(model, batch), trainers.text(model, 4))
        guard.step()
        accelerator.log({"loss": 1.0}, step=step)

    assert list(rows) == [100, 200] and rows[100] == {"loss": 1.0}
    assert rows[200]["oomguard/checkpointing"] and rows[200]["oomguard/micro_batch_size"] == 4
    assert rows[200]["loss"] == 1.0 and guard.status == "checkpointed"


def test_lightnings_progress_bar_names_the_remedy(device, capsys):
    module, batches, guard = Tagger(), runs.padded_batches(3, 16), oomguard.OOMGuard(grow=False)
    fit(module, batches, oomguard.OOMGuard(), TQDMProgressBar(), enable_progress_bar=True)
    assert "oomguard" not in capsys.readouterr().out

    limit = runs.room_for(5, module.network, batches[0])
    fit(module, batches, guard, TQDMProgressBar(), limit=limit, enable_progress_bar=True)

    assert f"oomguard=split to {guard.stats.micro_batch_size}" in capsys.readouterr().out


def test_the_trainers_progress_bar_names_the_remedy(device, tmp_path, capsys):
    model = trainers.causal()
    options = {"guard": {"grow": False}, "limit": trainers.room_for(6, model), "disable_tqdm": False}

    guard = trainers.fit(model, trainers.samples(model, 48), tmp_path, **options).guard

    assert f"oomguard: split to {guard.stats.micro_batch_size}" in capsys.readouterr().err


def test_a_long_recovery_shows_that_it_is_alive(device, caplog, monkeypatch):
    monkeypatch.setattr(batch_run, "SIGN_OF_LIFE_SECONDS", 0)
    model, batches = runs.network(), runs.padded_batches(1, 16)

    with caplog.at_level(logging.INFO, "oomguard"):
        runs.train(model, batches, guard={})
        assert "still at step" not in caplog.text
        runs.train(model, batches, guard={}, limit=runs.room_for(5, model, batches[0]))

    assert "still at step 0" in caplog.text and "checking that a split" in caplog.text


def test_a_notebook_runs_a_cell_again_and_shows_the_report_and_the_plot(device, monkeypatch, capsys):
    """Its first cell fails, and the interpreter keeps that error's frames."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        monkeypatch.setattr(sys, name, None, raising=False)
    model, batches, shown = runs.network(), runs.padded_batches(2, 16), []
    expected = runs.train(model, batches)
    names = {"oomguard": oomguard, "model": model, "batches": batches, "loss": runs.token_loss}
    notebook = code.InteractiveInterpreter(names | {"optimizer": runs.adamw(model.parameters())})
    cell = """
guard = oomguard.Guard(model, optimizer)
for batch in batches:
    guard.backward(lambda part: loss(model, part) {}, batch)
    guard.step()
    optimizer.zero_grad()
"""

    with runs.room_for(6, model, batches[0]):
        notebook.runsource(cell.format("* misspelt"), symbol="exec")
        notebook.runsource(cell.format(""), symbol="exec")

    guard = notebook.locals["guard"]
    guard._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert "NameError" in capsys.readouterr().err and guard.stats.ooms
    runs.assert_same_weights(model, expected.model)
    assert shown == [guard.report()] and guard.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_guard_of_which_only_a_copy_has_run_says_so(device):
    module, batches, guard = Tagger(), runs.padded_batches(2, 16), oomguard.OOMGuard()

    fit(module, batches, twin := copy.deepcopy(guard), limit=runs.room_for(5, module.network, batches[0]))

    assert twin.stats.ooms and "guarded no run" in guard.report() and "exact" not in guard.report()
