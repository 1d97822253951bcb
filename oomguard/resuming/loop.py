"""Watches host memory and writes the last checkpoint for a training loop that the user writes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.amp import GradScaler

from oomguard import state
from oomguard.core import Core
from oomguard.errors import OutOfRemedies
from oomguard.memory.host_tensors import keep_reserve
from oomguard.ranks import NO_AGREEMENT
from oomguard.reporting.journal import Journal
from oomguard.resuming.checkpoint import file_name, make_record, save
from oomguard.resuming.gradients import whole
from oomguard.resuming.labels import LINEAGE_KEY, Label
from oomguard.resuming.publishing import Written, publish
from oomguard.resuming.randomness import Generators, storable
from oomguard.resuming.stop_handler import StopHandler
from oomguard.resuming.windows import ResumePlace, WindowStart
from oomguard.stopping import ErrorExplainer


class GuardedCalls:
    """This context manager counts the nested calls of a guard, and records an error that leaves one.

    There is no batch boundary inside a call, as when an optimizer's closure calls `backward`.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self.depth = journal, 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.depth -= 1
        if error is not None:
            self._journal.died(error)


class LoopStopHandler(StopHandler):
    """This is the stop handler of `Guard`. A framework with its own checkpoint format overrides `_write`."""

    _ending = ".pt"

    def __init__(self, core: Core, model: nn.Module, scaler: GradScaler | None = None) -> None:
        super().__init__(core.options.host_limit, lambda: model, core.step_number, trains=False)
        self._core, self._scaler, self._directory = core, scaler, core.options.checkpoint_dir
        self.in_call = GuardedCalls(core.journal)
        self._earlier_batches = 0  # Those of the run's earlier starts, which the core has not counted.
        self._is_training = False  # Whether the last batch was one of training.
        self._stepped_after = -1  # How many batches had been trained on at the last optimizer step.
        self.serve(core)
        if self._directory is not None:
            keep_reserve()

    def state_dict(self, start: WindowStart | None = None) -> dict[str, Any]:
        """Return what the guard's state must hold for a resumed run to be known as the same run."""
        if self._directory is None:
            return {}
        return {LINEAGE_KEY: self.lineage.entry()[LINEAGE_KEY] | {"batches": self._batches_done(start)}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.lineage.load(saved)
        if LINEAGE_KEY in saved:
            self._earlier_batches = saved[LINEAGE_KEY]["batches"] - self._core.batches_trained

    def before_training(self, batch: Any) -> None:
        """Call this inside `in_call`."""
        self._trains = self._is_training = True
        if (self._host_limit is not None or self._windows is not None) and self.in_call.depth == 1:
            with ErrorExplainer(self._core.stopper.from_other_rank):
                super().before_training(batch)

    def before_evaluation(self, batch: Any) -> None:
        if not self.in_call.depth:
            self._is_training = False
            self.note_window()
            super().before_evaluation(batch)

    def window_has_closed(self) -> None:
        self._stepped_after = self._core.batches_trained

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        self._core.journal.died(error)
        if self._core.ranks.count > 1 and not self._trains:  # A rank that only evaluates stops alone.
            obstacle = obstacle or NO_AGREEMENT
        if self._directory is not None:
            super().on_stop(error, obstacle)
        elif self._trains:
            super().on_stop(error, obstacle or "the guard has no checkpoint_dir")

    def _target_directory(self) -> str | None:
        return self._directory

    def _counters(self) -> object:
        return self._batches_done()

    def _write_checkpoint(self, directory: str, label: Label) -> Written:
        start = self._start_to_repeat()
        name = file_name(self._batches_done(start), self._ending)
        return publish(directory, name, label, partial(self._write, label), self.control_group)

    def _write(self, label: Label, path: Path) -> str | None:
        model_index, start = self._core.model_index, self._start_to_repeat()
        if start is None:
            contents = make_record(
                model_index.model,
                model_index.optimizers,
                self.control_group,
                lambda: self._place().own(),
                unstepped=self._core.unstepped,
            )
        else:
            contents = self._record_at(start)
        contents |= {
            "model": whole(model_index.model.state_dict()),
            "optimizers": [whole(optimizer.state_dict()) for optimizer in model_index.optimizers],
            "scaler": None if self._scaler is None else self._scaler.state_dict(),
            "guard": self._guard_state(start),
            "batches_trained": (start or self._core).batches_trained,
            "batches_done": self._batches_done(start),
            **label.entry(),
        }
        if self.control_group.rank == 0:
            save(contents, path)
        caveat: str | None = contents["caveat"]
        return caveat

    def _repeats_windows(self) -> bool:
        return self._directory is not None and super()._repeats_windows()

    def _stage_between_windows(self, latest: WindowStart | None) -> str | None:
        """The loop may step the optimizer by itself, so cleared gradients end a window too."""
        batches, parameters = self._core.batches_trained, self._core.model_index.parameters
        has_closed = latest is None or batches in (self._stepped_after, latest.batches_trained)
        if has_closed or all(parameter.grad is None for parameter in parameters()):
            return "training" if self._is_training else "evaluation"
        return None

    def _place(self) -> ResumePlace:
        random = Generators(self._core.model_index.device()).capture()
        return ResumePlace(
            lambda: {"random": storable(random)}, {}, self._stepped_after == self._core.batches_trained
        )

    def _guard_state(self, start: WindowStart | None) -> dict[str, Any]:
        return state.pack(self._core.journal.state_dict(), self._core.remedies_state()) | self.state_dict(
            start
        )

    def _batches_done(self, start: WindowStart | None = None) -> int:
        return self._earlier_batches + (start or self._core).batches_trained
