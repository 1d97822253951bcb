"""These base classes serve a Trainer, whose one guard lives through many runs with a core for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn

from oomguard.batches import tensors
from oomguard.diagnostics.diagnosis import Framework, Location
from oomguard.diagnostics.failure import Failure, clear_frames
from oomguard.diagnostics.host_limits import host_budget
from oomguard.diagnostics.journal import Journal
from oomguard.diagnostics.recognise import Kind, classify
from oomguard.distributed import ranks_for
from oomguard.engine.core import Core
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.guard import BaseGuard
from oomguard.log import logger
from oomguard.options import Options
from oomguard.paging.offloader import Caution
from oomguard.paging.pager import Pager
from oomguard.paging.scope import paging
from oomguard.patching import routed
from oomguard.resume.adapter import Adapter
from oomguard.resume.formats import Resumption


def _located(error: BaseException, framework: Framework, step: int) -> tuple[Location, Failure]:
    """Unlike an error that is retried, this one keeps its traceback, since the user needs the lines."""
    place, frames = Location.of(error, framework), error.__traceback__
    failure = Failure.of(error, step, place.name, training=True)
    error.__traceback__ = frames
    return place, failure


def _from_other_rank(error: BaseException) -> OutOfRemedies | None:
    """On a rank that has no core yet, return another rank's stop, if that is all that `error` means."""
    if not isinstance(error, OutOfRemedies):
        with suppress(RuntimeError), closing(ranks_for(nn.Module())) as ranks:  # The store may be gone.
            return ranks.reason_to_stop(error)
    return None


def size_of(batch: Any) -> tuple[int, int, int]:
    """Return the elements of a batch's tensors, the most that one row has, and the rows of the first."""
    shapes = [tensor.shape for tensor in tensors(batch) if tensor.ndim and not tensor.is_nested]
    width = max((shape[1:].numel() for shape in shapes), default=1)
    return sum(shape.numel() for shape in shapes) or 1, width, shapes[0][0] if shapes else 1


class BaseRun:
    """A run is one call of a Trainer. It holds the patches that route the Trainer's steps through a core.

    It patches the Trainer's own objects and never the model, which stays safe to pickle and copy.
    """

    _FRAMEWORK: ClassVar[Framework]
    adapter: Adapter

    def __init__(self, guard: GuardOfRuns[Any], device: torch.device, mixed_precision: bool) -> None:
        self._device, self._mixed_precision = device, mixed_precision
        self._guard, self._options, self._journal = guard, guard._options, guard._journal
        self._journal.has_run = True
        self._ooms_at_start = self._journal.ooms_by_phase.total()
        self._core: Core | None = None
        self._patches = ExitStack()
        host_budget.limit(self._patches, self._options.host_limit)
        self._cautions: defaultdict[str, Caution] = defaultdict(Caution)

    def core(self) -> Core:
        """The core is built on first use, when the Trainer has wrapped the model."""
        if self._core is None:
            core = Core(self.adapter.model(), [], self._options, self._journal, self._mixed_precision)
            self._core = self._guard._core = core
            core.step_number = self.adapter.step_number
            self.adapter.serve(core)
            self._journal.share_with(core.ranks)
            core.load_remedies_state(self._guard._learned)
        return self._core

    @property
    def had_ooms(self) -> bool:
        return self._journal.ooms_by_phase.total() > self._ooms_at_start

    def stop_behind(self, error: BaseException) -> OutOfRemedies | None:
        """Return the stop that explains an error from outside the guarded steps, if there is one.

        That error may be an OOM, the use of an output that could not be joined, or a collective that broke
        because another rank has stopped.
        """
        if classify(error) is Kind.OOM or isinstance(error, CannotRecover):
            return self._stop_outside_step(error)
        return _from_other_rank(error) if self._core is None else self._core.stopper.from_other_rank(error)

    def _stop_outside_step(self, error: BaseException) -> OutOfRemedies:
        core = self.core()
        place, failure = _located(error, self._FRAMEWORK, core.step_number())
        self.adapter.was_interrupted(error, place.name)
        clear_frames(error)  # The checkpoint needs the room.
        if isinstance(error, CannotRecover):
            lines = [f"stopped at step {failure.step}, in {place.name}.", str(error)]
            return core.stopper.stop(lines, Diagnosis(), None)
        self._journal.oom(failure)
        return core.stopper.outside_step(failure, place)

    def close(self) -> None:
        self._patches.close()
        if self._core is not None:
            self._core.close()

    def paged(self, place: str, stays_compiled: bool = False) -> AbstractContextManager[Pager | None]:
        """Surround code that runs seldom and cannot run twice, such as a hook at the end of an epoch."""
        is_sharded = self._core is not None and self._core.ranks.is_sharded
        if "offload" not in self._options.remedies or is_sharded or self._device.type != "cuda":
            return nullcontext()
        return paging(partial(self._note_paged, place), stays_compiled=stays_compiled)

    def paged_if_risky(self, place: str, batch: Any) -> AbstractContextManager[Pager | None]:
        """Surround such code that runs for each batch. It is paged for a new batch, or in tight memory."""
        if self._device.type != "cuda":
            return nullcontext()
        return self.paged_for_size(place, *size_of(batch)[:2])

    def paged_for_size(self, place: str, elements: int, width: int) -> AbstractContextManager[Pager | None]:
        risk = self._cautions[place].risk(elements, width, self._device)
        return nullcontext() if risk is None else self.paged(place, stays_compiled=risk == "tight")

    def _call_paged(self, place: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.paged(place):
            return function(*args, **kwargs)

    def _note_paged(self, place: str, error: BaseException) -> None:
        self._journal.paged(Failure.of(error, self.adapter.step_number(), place, training=True))

    def _bookkeeping(self) -> AbstractContextManager[object]:
        return (self._core or self.core()).bookkeeping()

    def _route(self, owner: object, name: str, through: Callable[..., Any], *first: object) -> None:
        self._patches.enter_context(routed(owner, name, through, *first))


RunT = TypeVar("RunT", bound=BaseRun)


class GuardOfRuns(BaseGuard, Generic[RunT]):
    """This is the base of a Trainer's guard, which carries its counts and learned sizes from run to run."""

    def _prepare(self, options: Options) -> None:
        self._options, self._journal = options, Journal()
        self._run: RunT | None = None

    def _stop_without_run(
        self, error: BaseException, model: nn.Module, step: int, framework: Framework
    ) -> OutOfRemedies | None:
        """Explain an OOM from before the framework has set the guard up, or after it has torn it down."""
        if classify(error) is not Kind.OOM:
            return _from_other_rank(error)
        place, failure = _located(error, framework, step)
        self._journal.oom(failure)
        core = Core(model, [], self._options, self._journal)
        with closing(core.ranks):
            stop = core.stopper.outside_step(failure, place)
        append_line(stop, "No checkpoint was written, because no run was under way.")
        return stop

    def _end_run(self, reports: bool) -> None:
        if self._run is None:
            return
        self._journal.catch_up()
        self._learned = self._remedies_state()
        self._other_ranks = {} if self._core is None else self._core.ranks.summaries()
        run, self._run, self._core = self._run, None, None
        run.close()
        if reports and (run.had_ooms or self._other_ranks):
            logger.info(self.report())


class EarlyStop:
    """This follows a request to end the run early, which no framework's checkpoint holds.

    It stands after a restart if it was a verdict on the run's results, as early stopping's is. Any other may
    be about this start alone, as at a time limit, and a restart that obeyed it would never train again.

    Args:
        limits: Returns the run's numbers of epochs and steps.
    """

    def __init__(self, limits: Callable[[], tuple[Any, ...]]) -> None:
        self._limits = limits
        self._request: dict[str, Any] | None = None

    def look(self, is_asked: bool, is_verdict: Callable[[], bool]) -> dict[str, Any] | None:
        """Return the request for the record. `is_verdict` says what it is, if it is new."""
        if not is_asked:
            self._request = None
        elif self._request is None:
            self._request = {"limits": self._limits(), "is_verdict": is_verdict()}
        return self._request

    def resume(self, resumption: Resumption) -> bool:
        """Whether it stands. A stop has only interrupted the ending, but other limits ask for more work."""
        request = resumption.first.get("ending")
        if request and request["limits"] == self._limits():
            self._request = request if request["is_verdict"] or resumption.is_from_a_stop else None
        return self._request is not None
