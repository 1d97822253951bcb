"""The interface that `Training` and `Evaluation` share, and how a plan is run and committed through it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from oomguard.context import Again
from oomguard.errors import CannotRecover
from oomguard.introspection.recompiles import room_to_compile
from oomguard.reporting.failure import Failure
from oomguard.step.batch_run import BatchRun
from oomguard.step.interface import Outcome


class Runner(Protocol):
    """Runs the passes of one batch. It calls the user's step through `run`, and never retries."""

    run: BatchRun

    def run_whole(self) -> Outcome: ...

    def run_split(self) -> Outcome | Again: ...

    def checking(self) -> AbstractContextManager[object]:
        """Surrounds each attempt of a check."""

    def release(self) -> None:
        """Let go of whatever an unfinished attempt holds beyond its gradients. Allocates nothing."""

    def holds_the_memory(self, failure: Failure) -> bool:
        """Whether tensors that the runner holds took the memory, so that `make_room` is the cure."""

    def make_room(self) -> bool:
        """Offload what the runner holds on the device. False if there is nothing to offload."""

    def finish(self, skipped: bool) -> None:
        """The batch has succeeded, or has been rolled back for good. Catch up with the other ranks."""

    def abort(self) -> None:
        """Leave the gradients as they were before the batch, for a loop that catches the error."""


def run_plan(runner: Runner) -> Outcome | Again:
    """Run the batch once, with the remedies of its current plan."""
    plan = runner.run.plan
    passes = runner.run_whole if len(plan.sizes) == 1 else room_to_compile(plan.sizes)(runner.run_split)
    if not plan.levels:
        return passes()
    with runner.run.remedies_on(plan.levels):
        return passes()


def commit(runner: Runner, recovered_from: Failure | None = None) -> None:
    """Keep the attempt that has just succeeded, unless `strict` forbids one of its caveats."""
    run, context = runner.run, runner.run.context
    strict, caveats = context.options.strict, run.caveats()
    for caveat in caveats:
        if caveat.is_forbidden_by(strict):
            way_out = " To accept that, set strict=False." if strict == "auto" else ""
            raise CannotRecover(f"strict={strict!r} does not let the run go on. {caveat}{way_out}")
    context.journal.announce(*caveats)
    runner.finish(skipped=False)
    if len(run.plan.sizes) > 1 and run.profile.findings.latest is not None:
        run.profile.findings.latest.was_trained_in = True
    with context.lock:
        request, pager = run.request(), run.precautions.pager
        run.plan = context.planner.succeeded(request, run.plan)
        run.precautions.succeeded(run.plan, request.size)
        if pager is not None and pager.has_met_oom and not run.plan.is_paged:
            context.planner.fitted_only_with_pager(request, run.plan)
    if recovered_from is not None:
        context.journal.recovered(recovered_from, run.plan, caveats)
    context.journal.add(*caveats)
