"""For a framework that owns the loop: one guard lives through many runs, and each run has its own core."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar

from oomguard.core import Core
from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.log import logger
from oomguard.options import Options
from oomguard.reporting.journal import Journal


class BaseRun(ABC):
    """One call of a Trainer, and the patches that route it through the core."""

    def __init__(self, options: Options, journal: Journal, learned: Mapping[str, Any]) -> None:
        self._options, self._journal, self._learned = options, journal, learned
        self._ooms_at_start = journal.ooms_by_phase.total()
        self._core: Core | None = None
        self._patches = ExitStack()

    def core(self) -> Core:
        """Built on first use, when the Trainer has wrapped the model and restored the guard's state."""
        if self._core is None:
            self._core = self._build_core()
            self._core.load_remedies_state(self._learned)
        return self._core

    @property
    def learned(self) -> Mapping[str, Any]:
        return self._learned if self._core is None else self._core.remedies_state()

    @learned.setter
    def learned(self, remedies: Mapping[str, Any]) -> None:
        self._learned = remedies
        if self._core is not None:
            self._core.load_remedies_state(remedies)

    @property
    def had_ooms(self) -> bool:
        return self._journal.ooms_by_phase.total() > self._ooms_at_start

    def other_ranks(self) -> Mapping[int, str]:
        return {} if self._core is None else self._core.ranks.summaries()

    def stop_behind(self, error: BaseException) -> OutOfRemedies | None:
        """Another rank's stop, if that is what broke one of the Trainer's own collectives."""
        return None if self._core is None else self._core.stopper.from_other_rank(error)

    def close(self) -> None:
        self._patches.close()
        if self._core is not None:
            self._core.ranks.close()

    def _bookkeeping(self) -> AbstractContextManager[object]:
        return self.core().bookkeeping()

    @abstractmethod
    def _build_core(self) -> Core: ...


RunT = TypeVar("RunT", bound=BaseRun)


class GuardOfRuns(BaseGuard, Generic[RunT]):
    """Carries what was counted and learned from one run to the next."""

    def _prepare(self, options: Options) -> None:
        self._options, self._journal = options, Journal()
        self._learned: Mapping[str, Any] = {}
        self._summaries: Mapping[int, str] = {}
        self._run: RunT | None = None

    def _end_run(self, reports: bool) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        self._learned, self._summaries = run.learned, run.other_ranks()
        run.close()
        if reports and (run.had_ooms or self._summaries):
            logger.info(self.report())

    def _other_ranks(self) -> Mapping[int, str]:
        return self._summaries if self._run is None else self._run.other_ranks()

    def _remedies_state(self) -> Mapping[str, Any]:
        return self._learned if self._run is None else self._run.learned

    def _load_remedies_state(self, remedies: Mapping[str, Any]) -> None:
        self._learned = remedies
        if self._run is not None:
            self._run.learned = remedies
