"""These base classes serve a Trainer, whose one guard lives through many runs with a core for each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer

from oomguard.core import Core
from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.log import logger
from oomguard.memory.host.budget import HostBudget
from oomguard.optimizer.state_tensors import loading
from oomguard.options import Options
from oomguard.reporting.journal import Journal


class BaseRun(ABC):
    """A run is one call of a Trainer. It holds the patches that route the Trainer's steps through a core."""

    def __init__(self, guard: GuardOfRuns[Any]) -> None:
        self._guard, self._options, self._journal = guard, guard._options, guard._journal
        self._ooms_at_start = self._journal.ooms_by_phase.total()
        self._core: Core | None = None
        self._patches = ExitStack()

    def core(self) -> Core:
        """The core is built on first use, when the Trainer has wrapped the model."""
        if self._core is None:
            self._core = self._guard._core = self._build_core()
            self._core.load_remedies_state(self._guard._learned)
        return self._core

    @property
    def had_ooms(self) -> bool:
        return self._journal.ooms_by_phase.total() > self._ooms_at_start

    def stop_behind(self, error: BaseException) -> OutOfRemedies | None:
        """Return another rank's stop, if that is what broke one of the Trainer's own collectives."""
        return None if self._core is None else self._core.stopper.from_other_rank(error)

    def close(self) -> None:
        self._patches.close()
        if self._core is not None:
            self._core.ranks.close()

    def _loading(self, optimizers: Callable[[], Sequence[Optimizer]]) -> AbstractContextManager[object]:
        """Surrounds the Trainer's loading of optimizer state, which may have to stay on the host."""
        is_allowed = "offload" in self._options.remedies
        return loading(optimizers, HostBudget(self._options.host_limit)) if is_allowed else nullcontext()

    def _bookkeeping(self) -> AbstractContextManager[object]:
        return (self._core or self.core()).bookkeeping()

    @abstractmethod
    def _build_core(self) -> Core: ...


RunT = TypeVar("RunT", bound=BaseRun)


class GuardOfRuns(BaseGuard, Generic[RunT]):
    """This is the base of a Trainer's guard, which carries its counts and learned sizes from run to run."""

    def _prepare(self, options: Options) -> None:
        self._options, self._journal = options, Journal()
        self._run: RunT | None = None

    def _end_run(self, reports: bool) -> None:
        if self._run is None:
            return
        self._learned = self._remedies_state()
        self._other_ranks = {} if self._core is None else self._core.ranks.summaries()
        run, self._run, self._core = self._run, None, None
        run.close()
        if reports and (run.had_ooms or self._other_ranks):
            logger.info(self.report())
