"""Free the memory that a batch does not need, which may spare it a remedy.

This never chooses how the batch runs. Once memory is freed, the planner forgets the batch's failures, and so
begins again with its fastest plan.
"""

from __future__ import annotations

import gc

from oomguard.diagnostics.device import defragment, in_use, release
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.figures import figures
from oomguard.engine.context import RunContext
from oomguard.engine.runner import Runner

_MAX_FRESH_STARTS = 16  # For one batch.


class IdleMemory:
    """The ways to free memory for one batch. Each returns whether the batch should start afresh."""

    def __init__(self, context: RunContext, runner: Runner) -> None:
        self._context, self._runner, self._run = context, runner, runner.run
        self._fresh_starts, self._has_collected = 0, False

    def offload_copies_ahead(self, failure: Failure) -> bool:
        """The guard's own copies must never be the reason for a remedy. The rollback moves them."""
        known = figures(failure.error)
        may_help = self._run.rollback.has_copies_on_gpu and (known.show_a_shortage or known.free is None)
        return self._acts_alone() and self._start_afresh(may_help)

    def free_likely_cause(self, failure: Failure) -> bool:
        """Free what explains this OOM by itself: collected outputs, or what has just come back to the GPU."""
        context, is_probe = self._context, self._run.plan.is_probe
        if self._runner.holds_the_memory(failure) and self._runner.offload():
            return True
        if (asked := figures(failure.error).asked) and self._acts_alone() and self._offload_results(asked):
            return True
        return context.training and self._start_afresh(context.offloader.undo_probe_or_move_state(is_probe))

    def defragment(self, failure: Failure) -> bool:
        return self._acts_alone() and self._start_afresh(defragment(failure.error))

    def offload_more(self) -> bool:
        """Move the next kind of idle tensor to CPU memory, the cheapest first."""
        if self._runner.offload():
            self.forget_failures()
            return True
        return self._offload_results() or self.offload_optimizer_state() or self._offload_snapshot()

    def offload_optimizer_state(self) -> bool:
        return self._start_afresh(self._context.offloader.move_state(self._context.training))

    def collect_garbage(self) -> bool:
        """Only once, since each failed attempt may leave some."""
        if self._has_collected:
            return False
        before, self._has_collected = in_use(self._run.device), True
        gc.collect()
        return self._start_afresh(in_use(self._run.device) < before)

    def forget_failures(self) -> None:
        if self._run.size is not None and self._run.failed_plans:
            with self._context.lock:
                self._context.planner.forget_failures(self._run.size)

    def _acts_alone(self) -> bool:
        """Whether this process may act on its own error. A probe is expected to fail, and proves nothing."""
        return self._context.ranks.decides_alone and not self._run.plan.is_probe

    def _offload_results(self, at_least: int = 1) -> bool:
        context, rollback = self._context, self._run.rollback
        # There may have been no room to take a snapshot.
        metrics = rollback.snapshot.metrics if rollback.is_saved else context.model_index.metrics
        if has_moved := context.offloader.move_results(metrics, context.training, at_least):
            context.journal.results_moved()
        return self._start_afresh(context.ranks.any(has_moved))

    def _offload_snapshot(self) -> bool:
        """The guard's own copies must never be what ends a run."""
        rollback, reach = self._run.rollback, self._run.profile.reach
        has_moved = not reach.copies_on_host and (not rollback.is_saved or rollback.snapshot.move_to_host())
        reach.copies_on_host |= has_moved
        if has_moved := self._context.ranks.any(has_moved):
            self.forget_failures()
        return has_moved

    def _start_afresh(self, has_freed: bool) -> bool:
        if not has_freed or self._fresh_starts == _MAX_FRESH_STARTS:
            return False
        self._fresh_starts += 1
        release(self._run.device)
        self.forget_failures()
        return True
