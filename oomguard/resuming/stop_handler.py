"""Every framework shares this policy: watch host memory, agree on a stop, and write the last checkpoint."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from oomguard.batches import bytes_of
from oomguard.core import Core
from oomguard.distributed import unwrapped
from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.restarts import forget_addresses
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.introspection.tensors import parameters_of
from oomguard.memory.host import HostWatch
from oomguard.memory.host_tensors import release_reserve
from oomguard.patching import patched, weakly
from oomguard.ranks import LEFT_TO_ANOTHER_RANK, Ranks
from oomguard.resuming.checkpoint import make_record
from oomguard.resuming.finding import last_checkpoints
from oomguard.resuming.labels import Label, Lineage
from oomguard.resuming.publishing import Written
from oomguard.resuming.storage import Directory
from oomguard.resuming.weights_mark import WeightsMark
from oomguard.resuming.windows import ResumePlace, Windows, WindowStart

_NOT_FROM_RANK_ZERO = (
    "A rank other than 0 wrote it, so it lacks what only rank 0 holds, such as a moving average kept there."
)
_NO_FURTHER = (
    "The run has got no further than that checkpoint, so no new one was written. Unless something changes, "
    "a restart will stop here again."
)


class StopHandler(ABC):
    """A stop handler ends a run before host memory runs out, and writes the last checkpoint at any stop.

    Each framework has a subclass, which knows its checkpoint format and when one is wanted.

    Args:
        host_limit: The checked option, or None to leave host memory unwatched.
        model: Returns the model, with its DDP wrapper if it has one. A Trainer wraps it late.
        step_number: Returns the number by which messages name the current step.
        trains: Whether this run trains, so that all ranks come to the same batch boundaries.
    """

    def __init__(
        self,
        host_limit: int | str | None,
        model: Callable[[], nn.Module],
        step_number: Callable[[], int],
        trains: bool,
    ) -> None:
        self._host_limit, self._trains = host_limit, trains
        self._model, self._step_number = model, step_number
        self._diagnosis: Diagnosis | None = None  # Why this rank wants to stop.
        self._checking = threading.Lock()
        self._weights: WeightsMark | None = None
        self.lineage = Lineage()
        self._ranks = Ranks()
        self._windows: Windows | None = None

    def serve(self, core: Core) -> None:
        """Write the last checkpoint when this core stops the run."""
        core.stopper.on_stop, core.stopper.before_stop = weakly(self.on_stop), weakly(self._before_stop)
        self._ranks = core.ranks
        self._windows = Windows(core) if self._repeats_windows() else None

    @cached_property
    def control_group(self) -> ControlGroup:
        return ControlGroup(self._model())

    def before_training(self, batch: Any) -> None:
        """Stop all ranks at the same batch, if any of them is short of host memory."""
        self.note_window()
        if self._host_limit is None:
            return
        group = self.control_group
        self._check_host(batch)
        if group.should_stop(self._diagnosis is not None):
            diagnoses = group.share(self._diagnosis)
            rank, diagnosis = next((rank, one) for rank, one in enumerate(diagnoses) if one)
            self._stop(diagnosis, rank if group.count > 1 else None)

    def before_evaluation(self, batch: Any) -> None:
        """Ranks may evaluate different numbers of batches, so those that also train stop in training."""
        if self._host_limit is None:
            return
        stops_alone = not self._trains or self.control_group.count == 1
        self._check_host(batch)
        if self._diagnosis is not None and stops_alone:
            self._stop(self._diagnosis, None)

    def note_window(self) -> None:
        """If the run is between two windows, remember its place."""
        if self._windows is None or not self._trains or self._target_directory() is None:
            return
        if (stage := self._stage_between_windows(self._windows.latest)) is not None:
            self._windows.note(self._counters(), stage, self._place)

    def mark_weights(self, optimizers: Sequence[Optimizer]) -> None:
        """Call when training begins, and after each optimizer step."""
        self._weights = WeightsMark(parameters_of(*optimizers), self._weights)

    def hook_obstacle(self) -> str | None:
        """Why no checkpoint may be written, now that a hook has been interrupted."""
        if self._weights is None:
            return "training had not begun"
        return (
            "a hook had changed the weights, and may not have finished"
            if self._weights.has_changed()
            else None
        )

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        """Write the last checkpoint unless there is an `obstacle`, and add the outcome to the error."""
        if obstacle == LEFT_TO_ANOTHER_RANK:
            return
        if obstacle is None:
            release_reserve()
            try:
                error.checkpoint, caveat, remark = self._leave_checkpoint()
            except CannotRecover as refusal:
                obstacle = str(refusal)
            except Exception as failure:  # Whatever went wrong here must not hide why the run stopped.
                obstacle = f"writing it failed ({failure!r})"
            else:
                append_line(error, f"The last consistent state is saved in {error.checkpoint}")
                if remark is not None:
                    append_line(error, remark)
                if self._ranks.is_saving_alone and self._ranks.rank != 0 and remark != _NO_FURTHER:
                    append_line(error, _NOT_FROM_RANK_ZERO)
                if caveat is not None:
                    append_line(error, f"Going on from it is not exact: {caveat}")
                return
        append_line(error, f"No checkpoint was written, because {obstacle}.")

    @abstractmethod
    def _target_directory(self) -> str | None:
        """Where the last checkpoint goes, if one is wanted."""

    @abstractmethod
    def _counters(self) -> object:
        """Plain values that differ between any two points from which the run could be resumed."""

    @abstractmethod
    def _write_checkpoint(self, directory: str, label: Label) -> Written:
        """All ranks call this together. The checkpoint must hold the label's entry, and the lineage's."""

    @abstractmethod
    def _stage_between_windows(self, latest: WindowStart | None) -> str | None:
        """None inside a window. Otherwise a word that tells apart the points with the same counters."""

    @abstractmethod
    def _place(self) -> ResumePlace:
        """Describe the point between two windows at which the run is."""

    def _repeats_windows(self) -> bool:
        """Whether a stop's checkpoint may be one that repeats the open window."""
        return self._ranks.can_save_alone

    def _start_to_repeat(self) -> WindowStart | None:
        """If this rank saves alone, the point from which the checkpoint goes on."""
        return self._windows.start_to_repeat() if self._windows and self._ranks.is_saving_alone else None

    def _record_at(self, start: WindowStart) -> dict[str, Any]:
        assert self._windows is not None
        caveat = self._windows.caveat(start)
        record = make_record(self._model(), [], self.control_group, dict, with_gradients=False, caveat=caveat)
        return record | {"ranks": self._windows.of_all_ranks(start)}

    def _before_stop(self) -> None:
        if self._windows is not None:
            with suppress(Exception):  # It must not hide why the run stopped, and the last start will do.
                self.note_window()  # The batch may have failed before it came to the guard.
                self._windows.wait_for_the_last_step()

    def _leave_checkpoint(self) -> Written:
        if not self._ranks.is_saving_alone:
            return self._write_if_further(self._counters())
        start = self._start_to_repeat()
        with patched(self, "control_group", ControlGroup(None)):
            return self._write_if_further(self._counters() if start is None else start.counters)

    def _write_if_further(self, counters: object) -> Written:
        group, directory = self.control_group, str(self._target_directory())
        own = group.together(lambda: self.lineage.next_label(counters, self._model()))
        label = group.share(own)[0]
        if group.rank == 0:
            forget_addresses()
        if earlier := group.share(_same_checkpoint(directory, label) if group.rank == 0 else None)[0]:
            return Written(earlier, remark=_NO_FURTHER)
        self.lineage.run, self.lineage.latest = label.run, label.name
        try:
            return self._write_checkpoint(directory, label)
        except BaseException:
            self.lineage.latest = label.after
            raise

    def _loaders(self) -> Sequence[Any]:
        """The loaders whose prefetching a diagnosis should describe."""
        return ()

    @cached_property
    def _watch(self) -> HostWatch:
        limit = self._host_limit if isinstance(self._host_limit, int) else None
        return HostWatch(limit, unwrapped(self._model()))

    def _check_host(self, batch: Any) -> None:
        # When several threads evaluate, it is enough that one of them checks.
        if self._diagnosis is None and self._checking.acquire(blocking=False):
            try:
                watch, step = self._watch, self._step_number()
                self._diagnosis = watch.check(step, lambda: bytes_of(batch), self._loaders)
            finally:
                self._checking.release()

    def _stop(self, diagnosis: Diagnosis, rank: int | None) -> NoReturn:
        self._diagnosis, step = None, self._step_number()
        who, whose = ("stopped", "") if rank is None else ("every rank stopped", f" on rank {rank}")
        message = f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}"
        error = OutOfRemedies(message, diagnosis)
        self.on_stop(error)
        raise error


def _same_checkpoint(directory: str, label: Label) -> str | None:
    """The checkpoint from which the run went on, if it is there and the run has not moved since."""
    if label.after is not None:
        with suppress(Exception):  # Each back end has its own errors. Writing will report them.
            for found in last_checkpoints(Directory(directory)):
                if (found.label.name, found.label.progress) == (label.after, label.progress):
                    return found.path
    return None
