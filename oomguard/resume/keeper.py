"""Keeps a run's work: notes its restart point, adds that to every checkpoint, and returns to it."""

from __future__ import annotations

import io
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.journal import Journal
from oomguard.distributed import unwrapped
from oomguard.distributed.control_group import ControlGroup
from oomguard.engine.core import Core
from oomguard.errors import CannotRecover
from oomguard.log import logger
from oomguard.paging.host_tensors import keep_reserve
from oomguard.patching import weakly
from oomguard.resume.files import Found, Label, Lineage, Written, checkpoints_in, leave_pointer
from oomguard.resume.formats import PendingStep
from oomguard.resume.points import (
    NOT_BEGUN,
    Allocator,
    Choice,
    Counters,
    Point,
    Points,
    Position,
    find_metrics,
    restore_metrics,
)
from oomguard.resume.record import Resumption, make_record, trained

# What a framework tells the `Keeper`: where the run is, and how to save it.


class Adapter(ABC):
    """Each framework has one. It calls its keeper's `note` at each place from which it can resume.

    Attributes:
        trains: Whether this run trains, so that all ranks come to the same batch boundaries.
        journal: The guard's. `HostMemoryGuard` has none.
    """

    trains: bool
    journal: Journal | None = None

    @abstractmethod
    def model(self) -> nn.Module:
        """With its DDP wrapper, if it has one."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def step_number(self) -> int:
        """The number by which messages name the current step."""

    @abstractmethod
    def directory(self) -> str:
        """Where a stop's checkpoint goes if no option says. Raises `CannotRecover` if none is wanted."""

    @abstractmethod
    def write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Written:
        """Write the framework's checkpoint, with the record, the label's entry and the lineage's."""

    def has_work_to_keep(self) -> bool:
        return self.trains

    def prepare_to_write(self) -> None:  # noqa: B027
        """Undo what must not be in a stop's checkpoint, or raise `CannotRecover`."""

    def position(self) -> Position | None:
        """Where a run that stops is, if that is a place between two batches that is not noted yet."""
        return None

    def owners(self) -> Mapping[str, object]:
        """The user's objects, besides the model, whose counters and metrics belong to the run."""
        return {}

    def loaders(self) -> Sequence[Any]:
        """The loaders whose prefetching a diagnosis should describe."""
        return ()

    def bytes_to_save(self) -> int:
        """The host memory that `write` takes. `torch.save` copies one tensor at a time."""
        parameters = [one for one in self.model().parameters() if not nn.parameter.is_lazy(one)]
        return max((one.numel() * one.element_size() for one in parameters), default=0)


# How long an ordinary save waits for the other ranks. They may not be saving at all, so it does so once.
GRACE_SECONDS = 10.0

_ONE_RANK_SAVED = (
    "only one rank saved the checkpoint, so the others' random states and metrics are not in it. Save on "
    "every rank."
)


class Keeper:
    """One run's keeper. `directory` is the checked `checkpoint_dir` option.

    Attributes:
        resumed_from: The checkpoint from which this start of the run went on, if the framework says.
        cut_short: The hook or function that a stop has interrupted, and that a resumed run calls again.
    """

    def __init__(self, adapter: Adapter, directory: str | Literal[False] | None) -> None:
        self.adapter: Adapter = weakref.proxy(adapter)  # It owns this keeper.
        self._directory = directory
        self.lineage, self._time_at_start = Lineage(), 0.0
        self.resumed_from: str | None = None
        self.cut_short: str | None = None
        self._group: ControlGroup | None = None
        self._points: Points | None = None
        self._backward_passes: Callable[[], int] = int
        self._passes_at_latest: int | None = None  # None if `.grad` may have changed unseen.
        self._metrics: Mapping[str, Any] = {}
        self._owners: Mapping[str, object] = {}
        self._catch_up: tuple[tuple[int, ...], Callable[[], None]] | None = None
        self._pending_step: PendingStep | None = None
        self._elsewhere: set[str] = set()  # Where the framework has saved this run.
        self.allocate = Allocator(weakly(self._count_oom))
        self._grace, self._noting = GRACE_SECONDS, threading.RLock()  # A finalizer may note.
        if directory is not False:
            keep_reserve()

    @property
    def group(self) -> ControlGroup:
        """It is built when training begins, by which time a Trainer has wrapped the model."""
        if self._group is None and self.adapter.trains:
            self._group = ControlGroup(self.adapter.model())
            if self._group.count > 1:
                self._group.questions.answer = weakly(self._answer)
                self._group.announce(self.lineage)
        return self._group or ControlGroup(None)

    def follow(self, core: Core) -> None:
        weak = weakref.proxy(core)
        self._backward_passes = lambda: int(weak.batches_trained)

    def close(self) -> None:
        self.step_was_made()
        if self._group is not None:
            self._group.close()

    # While the run goes on.

    def note(self, position: Position | None, again: bool = False) -> None:
        """Remember this place. If it is known already, the earlier note stays, unless `again`."""
        if position is None:
            return
        with self._noting:
            if self._points is None or self._points.is_alone != (self.group.count == 1):
                self._points = Points(self._model, self.group.count == 1, self.allocate)
            if (latest := self._points.latest) and latest.position.tick == position.tick and not again:
                return
            if self._catch_up is not None and position.tick >= self._catch_up[0]:
                self._reload(self._catch_up[1])
                self._catch_up = None
            self._points.note(position, self.adapter.optimizers(), self._metrics, self._owners)
            self._passes_at_latest = self._backward_passes()

    def find_metrics(self, variables: Mapping[str, object] | None = None) -> None:
        """Call this at each epoch's start, which may have made new ones."""
        self._owners = {"model": self._model, **self.adapter.owners()}
        self._metrics = find_metrics({**self._owners, **(variables or {})})

    def was_interrupted(self, place: str) -> None:
        """Call this when a stop has cut short code that the guard does not run."""
        self._passes_at_latest, self.cut_short = None, place

    def has_moved(self) -> bool:
        """Whether the weights have changed since the latest point."""
        return bool(self._points and self._points.latest and self._points.latest.weights.has_changed())

    def window(self) -> object:
        """Tells one accumulation window from the next. None if no points are noted."""
        return self._points.start.position.tick if self._points and self._points.start else None

    def wait_for_the_last_step(self) -> None:
        if self._points is not None:
            self._points.wait_for_the_last_step()

    # Checkpoints.

    def directory(self) -> str:
        """Where a stop's checkpoint goes. Raises `CannotRecover` if none is wanted."""
        if self._directory is False:
            raise CannotRecover("checkpoint_dir is False")
        return self._directory or self.adapter.directory()

    def checkpoints(self) -> list[Found]:
        """This run's, with the newest last."""
        found, places, run = [], set(self._elsewhere), self._first_ranks_lineage().run
        with suppress(CannotRecover):
            places.add(self.directory())
        for place in places:
            with suppress(Exception):  # Each back end has its own errors, which writing reports.
                found += checkpoints_in(place)
        return sorted((one for one in found if one.label and one.label.run == run), key=Found.age_key)

    def same_checkpoint(self, label: Label) -> str | None:
        """The checkpoint from which the run went on, if the run has not moved since."""
        for path, newest, _ in self.checkpoints()[-1:] if self._time_at_start else ():
            if newest and newest.progress == label.progress and newest.time <= self._time_at_start:
                return path
        return None

    def choose(self) -> Choice:
        if self._pending_step is not None:
            raise CannotRecover("the run has got no further than the step at which it had stopped before")
        if self._points is None:
            raise CannotRecover(NOT_BEGUN)
        return self._points.choose(self._passes_at_latest == self._backward_passes())

    def next_label(self, tick: object, is_from_a_stop: bool) -> Label:
        self.lineage = self._first_ranks_lineage()
        label = self.lineage.next_label(tick, self._model, is_from_a_stop)
        self.group.announce(self.lineage)
        return label

    def gather(self, point: Point, is_writer: bool, patience: float | None = None) -> list[Any]:
        """All ranks' parts of the record, for the rank that writes it. All ranks call this."""
        own = point.as_data(self._model)
        if self.group.count == 1:
            return [own]
        questions, question = self.group.questions, f"{point.position.tick} at {self._latest_tick()}"
        questions.offer(question, _to_bytes(own))
        return list(map(_from_bytes, questions.gather(question, patience))) if is_writer else [own]

    def ask(self, point: Point) -> list[Any]:
        """The same for a rank that saves alone, while the others are in a step."""
        return list(map(_from_bytes, self.group.questions.ask(repr(point.position.tick))))

    def record(self, choice: Choice, parts: Sequence[Any], is_from_a_stop: bool) -> dict[str, Any]:
        reached = None if (latest := self._latest_tick()) == choice.point.position.tick else latest
        if self._catch_up is not None:  # The framework's state must hold the repeated batches once.
            reached = self._catch_up[0]
            self._reload(self._catch_up[1])
        named = trained(self._model, self.adapter.optimizers()) if choice.needs_gradients else {}
        gradients = {name: one.grad.detach() for name, one in named.items() if one.grad is not None}
        return make_record(parts, self.group.count, gradients, reached, choice.caveat, is_from_a_stop)

    def before_saving(
        self, position: Callable[[], Position | None], directories: Sequence[str], is_writer: bool
    ) -> tuple[dict[str, Any], Any]:
        """Return the entries for one of the framework's own checkpoints, and its record if there is one.

        `directories` are those in which the framework keeps such checkpoints.
        """
        label, record = None, None
        try:
            self._passes_at_latest = None
            self.note(position(), again=True)
            if self._latest_tick() is not None:
                try:
                    record = self._ordinary_record(choice := self.choose(), is_writer)
                    label = self.next_label(choice.point.position.tick, False)
                except CannotRecover:
                    label = replace(self.next_label(None, False), is_resumable=False)
                self._point_to(directories, is_writer)
        except Exception as error:  # The user's own checkpoint must be written, whatever happens here.
            logger.warning(f"oomguard: this checkpoint will lack the run's place in its epoch ({error!r}).")
        return self.lineage.entry() | (label.entry() if label else {}), record

    # Resuming.

    def load_lineage(self, saved: Mapping[str, Any]) -> None:
        self.lineage.load(saved)
        self._time_at_start = self.lineage.time
        if self._group is not None:
            self._group.announce(self.lineage)

    def resume(self, resumption: Resumption, reload: Callable[[], None] | None = None) -> None:
        """Return the model to the restart point.

        The framework's state may be from later in the window. `reload` loads it again, and is called when
        the run has caught up with it, so that it holds the repeated batches once.
        """
        self.step_was_made()
        self._points, self._catch_up = None, None
        self._pending_step = resumption.restore(self._model, self.adapter.optimizers())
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

    @property
    def _model(self) -> nn.Module:
        return unwrapped(self.adapter.model())

    def _latest_tick(self) -> tuple[int, ...] | None:
        return self._points.latest.position.tick if self._points and self._points.latest else None

    def _first_ranks_lineage(self) -> Lineage:
        try:
            return self.group.announced() or self.lineage
        except RuntimeError:  # The store may be gone.
            return self.lineage

    def _ordinary_record(self, choice: Choice, is_writer: bool) -> dict[str, Any]:
        try:
            parts = self.gather(choice.point, is_writer, self._grace)
        except CannotRecover:
            parts, choice = [choice.point.as_data(self._model)], choice._replace(caveat=_ONE_RANK_SAVED)
            self._grace = GRACE_SECONDS / 20
        return self.record(choice, parts, is_from_a_stop=False)

    def _point_to(self, directories: Sequence[str], is_writer: bool) -> None:
        for directory in set(directories) - self._elsewhere:
            self._elsewhere.add(directory)
            if self._directory and is_writer:
                with suppress(Exception):  # A stop will report what is wrong with that directory.
                    leave_pointer(self._directory, self.lineage.run, directory)

    def _count_oom(self, error: BaseException) -> None:
        if (journal := self.adapter.journal) is not None:
            journal.oom(Failure.of(error, self.adapter.step_number(), "logging", training=True))

    def _answer(self, tick: str) -> bytes | None:
        point = self._points and self._points.start_at(tick)
        return _to_bytes(point.as_data(None)) if point else None

    def _reload(self, reload: Callable[[], None]) -> None:
        counters = Counters(self._owners)  # These were set back, and so are right as they are.
        reload()
        Counters.restore(self._owners, counters.since_changed())


def _to_bytes(part: Any) -> bytes:
    file = io.BytesIO()
    torch.save(part, file)
    return file.getvalue()


def _from_bytes(part: bytes) -> Any:
    return torch.load(io.BytesIO(part), map_location="cpu", weights_only=True)
