"""`Adapter` keeps a run's work: it records restart points, adds one to each checkpoint, and returns to it.

Each framework's subclass says where the run is, and how to save it. Every stop ends here, whether for the
device's memory or the host's: with a whole checkpoint, or else with the path of the last good one.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import psutil
from torch import nn
from torch.optim import Optimizer

from oomguard.batches import tensors
from oomguard.caveats import Caveat
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.host_watch import HostWatch
from oomguard.diagnostics.journal import Journal
from oomguard.distributed import unwrapped
from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.ranks import Ranks
from oomguard.distributed.saving import CheckpointGroup, Part, remark_on_writer
from oomguard.distributed.sharded import whole
from oomguard.distributed.torchrun import forget_addresses
from oomguard.engine.core import Core
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.host_copies import keep_reserve, release_reserve
from oomguard.log import logger
from oomguard.patching import weakly
from oomguard.resume.counters import Counters, Freezing
from oomguard.resume.files import Checkpoint, Label, Lineage, Published, checkpoints_in, leave_pointer
from oomguard.resume.formats import PendingStep, Resumption, pack_record, trained_by_name
from oomguard.resume.metrics import find_metrics, restore_metrics
from oomguard.resume.points import NOT_BEGUN, Choice, Points, Position
from oomguard.resume.swaps import OTHER_WEIGHTS_KEY, Undone
from oomguard.resume.weights import WeightsMark
from oomguard.tensors import total_bytes

# A stop for host memory waits for the end of the open window, whose batches would run again, for at most
# this many batches.
_MOST_BATCHES_WAITED = 3

_ONE_RANK_SAVED = (
    "only one rank saved the checkpoint, so the others' random states and metrics are not in it. Save on "
    "every rank."
)
_UNCHECKED = "Going on from it is not known to be exact"
_NO_FURTHER = (
    "The run has got no further than that checkpoint, so no new one was written. Unless something changes, "
    "a restart will stop here again."
)
_NO_COMMON_BATCH = (
    "oomguard: host memory is about to run out, but the ranks did not come to one batch at which to stop, as "
    "when their numbers of batches differ. The run goes on, and may be killed."
)


class Adapter(ABC):
    """This is the base of each framework's adapter, which calls `note` at each place where it can resume.

    Args:
        directory, host_limit: The checked `checkpoint_dir` and `host_limit` options.
        stops_early: Whether the watch on host memory leaves a wide margin, as `HostMemoryGuard`'s does.

    Attributes:
        trains: Whether this run trains, so that all ranks come to the same batch boundaries.
        journal: The guard's. `HostMemoryGuard` has none.
        resumed_from: The checkpoint from which this start of the run went on, if the framework says.
        interrupted: The hook or function that a stop has cut short, and that a resumed run calls again.
    """

    _sees_steps = True  # A loop may step an optimizer of which the guard does not know.

    def __init__(
        self,
        directory: str | Literal[False] | None,
        host_limit: int | str | None,
        trains: bool,
        stops_early: bool = False,
    ) -> None:
        self._directory, self.trains = directory, trains
        self.journal: Journal | None = None
        self.resumed_from: str | None = None
        self.interrupted: str | None = None
        self._ranks, self._group = Ranks(), CheckpointGroup(None)
        self._has_group = False
        self._host = None if host_limit is None else _HostCheck(weakref.proxy(self), host_limit, stops_early)
        self._lineage, self._time_at_start = Lineage(), 0.0
        self._elsewhere: set[str] = set()  # The directories in which the framework has saved this run.
        self._points: Points | None = None
        self._noting = threading.RLock()  # A finalizer may note a point.
        self._metrics: Mapping[str, Any] = {}
        self._owners: Mapping[str, object] = {}
        self._freezing: Freezing | None = None
        self._batches_trained: Callable[[], int] = int
        self._trained_at_latest: int | None = None  # None if `.grad` may have changed unseen.
        self._catch_up: tuple[tuple[int, ...], Callable[[], None]] | None = None
        self._pending_step: PendingStep | None = None
        if directory is not False:
            keep_reserve()

    def serve(self, core: Core) -> None:
        """Write a checkpoint whenever this core stops the run."""
        core.stopper.on_stop, core.stopper.before_stop = weakly(self._on_stop), weakly(self._before_stop)
        weak = weakref.proxy(core)
        self._batches_trained = lambda: int(weak.batches_trained)
        self._ranks = core.ranks

    def close(self) -> None:
        self.step_was_made()
        self._group.close()
        self._points = None

    # Each framework says what its run consists of, and how to save it.

    @abstractmethod
    def model(self) -> nn.Module:
        """Return it with its DDP wrapper, if it has one."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def step_number(self) -> int:
        """Return the number by which messages name the current step."""

    def loaders(self) -> Sequence[Any]:
        """Return the loaders whose prefetching a diagnosis should describe."""
        return ()

    def bytes_to_save(self) -> int:
        """Return the host memory that `_write` takes. `torch.save` copies one tensor at a time."""
        return max((total_bytes([one]) for one in self.model().parameters()), default=0)

    def _users_objects(self) -> Mapping[str, object]:
        """Return the user's objects, besides the model, whose counters and metrics belong to the run."""
        return {}

    def _position_at_stop(self) -> Position | None:
        """Return where a run that stops is, if that is a place between two batches that is not noted yet."""
        return None

    def _has_work_to_keep(self) -> bool:
        return self.trains

    @abstractmethod
    def _default_directory(self) -> str:
        """Return where a stop's checkpoint goes if no option says. Raises `CannotRecover` if nowhere."""

    def _prepare_to_write(self) -> None:  # noqa: B027
        """Undo what must not be in a stop's checkpoint, or raise `CannotRecover`."""

    @abstractmethod
    def _write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Published:
        """Write the framework's checkpoint, with the record, the label's entry and the lineage's."""

    # While the run goes on.

    def note(self, position: Position | None, again: bool = False) -> None:
        """Record a restart point here. If there is one for this place already it stays, unless `again`."""
        if position is None:
            return
        with self._noting:
            group = self._joined_group()
            if self._points is None:
                self._points = Points(self._module(), group.is_alone, weakly(self.count_oom))
            is_known = position.tick == self._latest_tick()
            if is_known and position.is_evaluating == self._points.is_evaluating and not again:
                return
            if self._catch_up is not None and position.tick >= self._catch_up[0]:
                self._reload(self._catch_up[1])
                self._catch_up = None
            self._points.add(position, self.optimizers(), self._metrics, self._owners, self._freezing)
            self._trained_at_latest = self._batches_trained()

    def find_metrics(self, variables: Mapping[str, object] | None = None) -> None:
        """Look in the model, the user's objects and these variables. Each epoch's start may make new ones."""
        self._owners = {"model": self._module(), **self._users_objects()}
        self._metrics = find_metrics({**self._owners, **(variables or {})})

    def follow_freezing(self, model: nn.Module) -> None:
        self._freezing = Freezing(model)

    def check_host(self, batch: Any, place: object) -> None:
        """Stop all ranks at this training batch if any is short of host memory. All give the same `place`."""
        if self._host is not None:
            start = self._points and self._points.start
            window = start.position.tick if start else None
            self._raise(self._host.in_training(batch, self._joined_group(), place, window))

    def check_host_in_evaluation(self, batch: Any) -> None:
        """Ranks may evaluate different numbers of batches, so those that also train stop only in training."""
        if self._host is not None:
            self._raise(self._host.in_evaluation(batch, self._joined_group().is_alone))

    def was_interrupted(self, error: BaseException, place: str) -> None:
        """Call this when `error` has cut short code that the guard does not run."""
        self._trained_at_latest, self.interrupted = None, place

    def count_oom(self, error: BaseException) -> None:
        """Record that a copy for a restart point did not fit on the device."""
        if self.journal is not None:
            self.journal.oom(Failure.of(error, self.step_number(), "logging", training=True))

    def _module(self) -> nn.Module:
        return unwrapped(self.model())

    def _joined_group(self) -> CheckpointGroup:
        """The ranks join when training begins, by which time a Trainer has wrapped the model."""
        if self.trains and not self._has_group:
            self._group, self._has_group = CheckpointGroup(self.model(), weakly(self._part_at)), True
            self._group.announce(self._lineage)
            if not self._group.is_alone:
                self._points = None  # Any were noted for a rank that evaluates alone.
        return self._group

    def _latest_tick(self) -> tuple[int, ...] | None:
        return self._points.latest.position.tick if self._points and self._points.latest else None

    def _latest_weights(self) -> WeightsMark | None:
        return self._points.latest.weights if self._points and self._points.latest else None

    def _part_at(self, tick: str) -> Part | None:
        point = self._points and self._points.start_at(tick)
        return point.as_data(None) if point else None

    # Saving.

    def _entries_for_save(
        self, position: Callable[[], Position | None], directories: Sequence[str], is_writer: bool
    ) -> tuple[dict[str, Any], Any]:
        """Return the entries for one of the framework's own checkpoints, and its record if there is one.

        `directories` are those in which the framework keeps such checkpoints.
        """
        label, record = None, None
        try:
            self._trained_at_latest = None
            self.note(position(), again=True)
            if self._latest_tick() is not None:
                label, record = self._label_and_record(is_writer)
                self._point_to(directories, is_writer)
        except Exception as error:  # The user's own checkpoint must be written, whatever happens here.
            logger.warning(f"oomguard: this checkpoint will lack the run's place in its epoch ({error!r}).")
        return self._lineage.entry() | (label.entry() if label else {}), record

    def _label_and_record(self, is_writer: bool) -> tuple[Label, dict[str, Any] | None]:
        try:
            choice = self._choose()
        except CannotRecover:
            return replace(self._next_label(None, False), is_resumable=False), None
        own = choice.point.as_data(self._module())
        if (parts := self._group.gather_if_all_save(own, self._place_of(choice), is_writer)) is None:
            parts, choice = [own], choice._replace(caveat=_ONE_RANK_SAVED)
        return self._next_label(choice.point.position.tick, False), self._record(choice, parts, False)

    def _point_to(self, directories: Sequence[str], is_writer: bool) -> None:
        for directory in set(directories) - self._elsewhere:
            self._elsewhere.add(directory)
            if self._directory and is_writer:
                with suppress(Exception):  # A stop will report what is wrong with that directory.
                    leave_pointer(self._directory, self._lineage.run, directory)

    def _choose(self) -> Choice:
        if self._pending_step is not None:
            raise CannotRecover("the run has got no further than the step at which it had stopped before")
        if self._points is None:
            raise CannotRecover(NOT_BEGUN)
        return self._points.choose(self._trained_at_latest == self._batches_trained())

    def _place_of(self, choice: Choice) -> str:
        return f"{choice.point.position.tick} at {self._latest_tick()}"

    def _next_label(self, tick: object, is_from_a_stop: bool) -> Label:
        self._lineage = self._shared_lineage()
        label = self._lineage.next_label(tick, self._module(), is_from_a_stop)
        self._group.announce(self._lineage)
        return label

    def _shared_lineage(self) -> Lineage:
        """All ranks go by the first one's."""
        try:
            return self._joined_group().announced() or self._lineage
        except RuntimeError:  # The store may be gone.
            return self._lineage

    def _record(self, choice: Choice, parts: Sequence[Part], is_from_a_stop: bool) -> dict[str, Any]:
        reached = None if (latest := self._latest_tick()) == choice.point.position.tick else latest
        if self._catch_up is not None:  # The framework's state must hold the repeated batches once.
            reached = self._catch_up[0]
            self._reload(self._catch_up[1])
        named = trained_by_name(self._module(), self.optimizers()) if choice.needs_gradients else {}
        gradients = {name: one.grad.detach() for name, one in named.items() if one.grad is not None}
        return pack_record(parts, self._group.count, whole(gradients), reached, choice.caveat, is_from_a_stop)

    # Stopping.

    def _raise(self, error: OutOfRemedies | None) -> None:
        if error is not None:
            self._before_stop()
            self._on_stop(error, None)
            raise error

    def _before_stop(self) -> None:
        with suppress(Exception):  # It must not hide why the run stopped, and the last point may do.
            self.note(self._position_at_stop())  # The batch may have failed before it came to the guard.
            if start := self._points and self._points.start:
                start.computed.wait()  # A rank whose last step still waits for another must not save.

    def _on_stop(self, error: OutOfRemedies, why_not_saved: str | None) -> None:
        """Write a checkpoint unless there is a reason not to, and add the outcome to the error."""
        if not self._has_work_to_keep():
            return
        if why_not_saved is None:
            release_reserve()
            try:
                directory = self._stop_directory()
                with (
                    self._joined_group().at_a_stop(self._ranks, self.optimizers()) as group,
                    ExitStack() as undo,
                ):
                    undone = group.together(partial(self._undo_swap, undo))
                    error.checkpoint, *remarks = self._save_at_stop(directory, group, undone)
            except CannotRecover as refusal:
                why_not_saved = str(refusal)
            except Exception as failure:  # Whatever went wrong here must not hide why the run stopped.
                why_not_saved = f"writing it failed ({failure!r})"
            else:
                for line in (f"The last consistent state is saved in {error.checkpoint}", *remarks):
                    append_line(error, line)
                return
        append_line(error, f"No checkpoint was written, because {why_not_saved}.")
        error.checkpoint = newest.path if (newest := self._newest_checkpoint()) else self.resumed_from
        if error.checkpoint is not None:
            append_line(error, f"The last good checkpoint is {error.checkpoint}")

    def _stop_directory(self) -> str:
        if self._directory is False:
            raise CannotRecover("checkpoint_dir is False")
        return self._directory or self._default_directory()

    def _undo_swap(self, undo: ExitStack) -> Undone:
        was_cut_short = self.interrupted is not None
        return self._points.undo_swap(undo, self._sees_steps, was_cut_short) if self._points else Undone()

    def _save_at_stop(self, directory: str, group: ControlGroup, undone: Undone) -> list[str]:
        """Return the checkpoint's path, and what else the error should say."""
        doubt, other = (
            undone.doubts,
            {OTHER_WEIGHTS_KEY: undone.other_weights} if undone.other_weights else {},
        )
        group.together(self._prepare_to_write)
        choice = group.together(self._choose)
        label = group.share(group.together(partial(self._next_label, choice.point.position.tick, True)))[0]
        if group.rank == 0:
            forget_addresses()
        if earlier := group.share(self._same_checkpoint(label) if group.rank == 0 else None)[0]:
            return [earlier, _NO_FURTHER]
        parts = group.together(partial(self._parts_at_stop, choice))
        repeated = (
            self.interrupted and f"The run stopped in {self.interrupted}, which a resumed run calls again."
        )
        if self.journal is not None:
            self.journal.add(*(Caveat("resume_unchecked", one) for one in (repeated, doubt) if one))
        self._lineage.run, self._lineage.latest = label.run, label.name
        try:
            path, remark = self._write(directory, label, self._record(choice, parts, True) | other, group)
        except BaseException:
            self._lineage.latest = label.after
            raise
        cut_short = self.interrupted and f"{_UNCHECKED}: {self.interrupted} was cut short."
        inexact = choice.caveat and f"Going on from it is not exact: {choice.caveat}"
        remarks = (
            remark,
            remark_on_writer(self._ranks),
            cut_short,
            doubt and f"{_UNCHECKED}. {doubt}",
            inexact,
        )
        return [path, *filter(None, remarks)]

    def _parts_at_stop(self, choice: Choice) -> list[Part]:
        if self._ranks.is_saving_alone:
            return self._group.ask(repr(choice.point.position.tick))
        own = choice.point.as_data(self._module())
        return self._group.gather(own, self._place_of(choice), self._group.rank == 0)

    def _newest_checkpoint(self) -> Checkpoint | None:
        found, places, run = [], set(self._elsewhere), self._shared_lineage().run
        with suppress(CannotRecover):
            places.add(self._stop_directory())
        for place in places:
            with suppress(Exception):  # Each back end has its own errors, which writing reports.
                found += [one for one in checkpoints_in(place) if one.label and one.label.run == run]
        return max(found, key=Checkpoint.age_key, default=None)

    def _same_checkpoint(self, label: Label) -> str | None:
        """Return the checkpoint from which the run went on, if the run has not moved since."""
        newest = self._newest_checkpoint() if self._time_at_start else None
        if newest is None or newest.label is None or newest.label.time > self._time_at_start:
            return None
        return newest.path if newest.label.progress == label.progress else None

    # Resuming.

    def _load_lineage(self, saved: Mapping[str, Any]) -> None:
        self._lineage.load(saved)
        self._time_at_start = self._lineage.time
        self._group.announce(self._lineage)

    def return_to(self, resumption: Resumption, reload: Callable[[], None] | None = None) -> None:
        """Return the model to the restart point.

        The framework's state may be from later in the window. `reload` loads it again, and is called when
        the run has caught up with it, so that it holds the repeated batches once.
        """
        self.step_was_made()
        self._points, self._catch_up = None, None
        self._pending_step = resumption.restore(self._module(), self.optimizers())
        if self._freezing is not None:
            self._freezing.restore(resumption.own.get("freezing", {}))
        if resumption.reached is not None and reload is not None:
            self._catch_up = resumption.reached, reload

    def restore_metrics(self, own: Mapping[str, Any], variables: Mapping[str, object] | None = None) -> None:
        """Call this after whatever resets them at an epoch's start. It restores the counters too."""
        self.find_metrics(variables)
        if "metrics" in own:
            restore_metrics(self._metrics, own["metrics"])
        Counters.restore(self._owners, own.get("counters", {}))

    def step_was_made(self) -> None:
        if self._pending_step is not None:
            self._pending_step.close()
            self._pending_step = None

    def _reload(self, reload: Callable[[], None]) -> None:
        counters = Counters(self._owners)  # These were set back, and so are right as they are.
        reload()
        Counters.restore(self._owners, counters.since_changed())


class _HostCheck:
    """This reads host memory before each batch, and gives the error with which to stop before it runs out."""

    def __init__(self, adapter: Adapter, limit: int | str, stops_early: bool) -> None:
        self._adapter, self._size = adapter, limit if isinstance(limit, int) else None
        self._stops_early = stops_early or self._size is not None
        self._diagnosis: Diagnosis | None = None  # Why this rank wants to stop.
        self._checking = threading.Lock()
        self._is_on = True
        self._window: object = None
        self._into_window = self._ahead = self._waited = 0  # In batches.

    def in_evaluation(self, batch: Any, may_stop: bool) -> OutOfRemedies | None:
        self._check(batch)
        return self._error(None, self._diagnosis) if self._diagnosis and may_stop else None

    def in_training(
        self, batch: Any, group: CheckpointGroup, place: object, window: object
    ) -> OutOfRemedies | None:
        self._into_window = self._into_window + 1 if window is not None and window == self._window else 0
        self._window, self._ahead = window, min(max(self._ahead, self._into_window), _MOST_BATCHES_WAITED)
        self._check(batch)
        may_wait = _MOST_BATCHES_WAITED if self._into_window else 0
        if group.is_alone:
            self._waited += self._diagnosis is not None
            return self._error(None, self._diagnosis) if self._diagnosis and self._waited > may_wait else None
        if agreed := group.agree_to_stop(self._diagnosis, place, may_wait):
            return self._error(*agreed)
        if self._diagnosis is not None and group.vote.has_failed:
            self._diagnosis, self._is_on = None, False
            logger.warning(_NO_COMMON_BATCH)
        return None

    @cached_property
    def _watch(self) -> HostWatch:
        reserve = None if self._stops_early else self._adapter.bytes_to_save()
        return HostWatch(self._size, unwrapped(self._adapter.model()), reserve)

    def _check(self, batch: Any) -> None:
        # When several threads evaluate, it is enough that one of them checks.
        if self._is_on and self._diagnosis is None and self._checking.acquire(blocking=False):
            try:
                step, loaders = self._adapter.step_number(), self._adapter.loaders
                self._diagnosis = self._watch.check(
                    step, lambda: total_bytes(tensors(batch)), loaders, self._ahead
                )
            except (OSError, psutil.Error) as error:
                self._is_on = False
                logger.warning(f"oomguard: host memory cannot be read ({error}), so it is not watched.")
            finally:
                self._checking.release()

    def _error(self, rank: int | None, diagnosis: Diagnosis) -> OutOfRemedies:
        self._diagnosis, self._waited, step = None, 0, self._adapter.step_number()
        who, whose = ("stopped", "") if rank is None else ("every rank stopped", f" on rank {rank}")
        message = f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}"
        return OutOfRemedies(message, diagnosis)
