"""`Training` and `Evaluation` share the interface `Runner`, through which the retry loop drives both."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from oomguard.compiling import room_to_compile
from oomguard.diagnostics.recognise import Failure
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.context import Outcome, RunContext
from oomguard.errors import RetryBatch
from oomguard.split.comparison import Attempter


class NeedsCheck(RetryBatch):
    """The batch starts again once the retry loop has run `check`."""

    def __init__(self, reason: str, check: Callable[[Attempter], None]) -> None:
        super().__init__(reason)
        self.check = check


class Runner(ABC):
    """Runs the passes of one batch. It calls the user's step through `run`, and never retries."""

    def __init__(self, context: RunContext, run: BatchRun) -> None:
        self._context, self.run = context, run
        self._offloads = run.profile.batches_to_offload > 0

    def run_plan(self) -> Outcome:
        """Run the batch once, with the remedies of its current plan."""
        plan = self.run.plan
        passes = self.run_whole if len(plan.sizes) == 1 else room_to_compile(plan.sizes)(self.run_split)
        if not plan.levels:
            return passes()
        with self.run.remedies_on(plan.levels):
            return passes()

    @abstractmethod
    def run_whole(self) -> Outcome: ...

    @abstractmethod
    def run_split(self) -> Outcome: ...

    @abstractmethod
    def release(self) -> None:
        """Let go of whatever an unfinished attempt holds beyond its gradients. Allocates nothing."""

    @abstractmethod
    def offload(self) -> bool:
        """From now on, keep what the runner collects in CPU memory. False if that frees nothing."""

    @abstractmethod
    def finish(self, skipped: bool) -> None:
        """The batch has succeeded, or has been rolled back for good."""

    def holds_the_memory(self, failure: Failure) -> bool:
        """Whether what the runner has collected took the memory, so that `offload` is the cure."""
        return False

    def checking(self) -> AbstractContextManager[object]:
        """Surrounds each attempt of a check."""
        return nullcontext()

    def abort(self) -> None:  # noqa: B027
        """Leave the gradients as they were before the batch, for a loop that catches the error."""

    def _keep_offloading(self, batches: int) -> None:
        """Offloading has made this batch fit, so the next ones begin with it too."""
        profile = self.run.profile
        profile.batches_to_offload = (profile.batches_to_offload or batches) - 1
