"""The path of one batch: a first attempt, the retry loop if that does not finish it, and the commit."""

from __future__ import annotations

from oomguard.context import Again
from oomguard.introspection.writes import counting_writes
from oomguard.reporting.failure import Failure
from oomguard.step.interface import Outcome
from oomguard.step.retry import RetryLoop
from oomguard.step.runner import Runner, commit, run_plan
from oomguard.step.triage import triage


def run_batch(runner: Runner) -> Outcome | None:
    """Returns None if the batch was skipped, and raises `CannotRecover` if the run must stop."""
    result: Outcome | Again | Failure | None
    try:
        result = first_attempt(runner)
    except Exception as error:
        if (result := triage(runner.run, error)) is None:
            raise
    # Only out here is the error gone, and with it the frames that hold the failed attempt's tensors.
    if not isinstance(result, Outcome):
        return RetryLoop(runner).recover_from(result)
    commit(runner)
    return result


def first_attempt(runner: Runner) -> Outcome | Again:
    run, ranks = runner.run, runner.run.context.ranks
    run.choose_plan()
    run.prepare_attempt(is_first=True)
    with ranks.attempt(run.is_native, len(run.plan.sizes) == 1):
        run.begin()
        with counting_writes(run.device):
            result = run_plan(runner)
        ranks.end_attempt(isinstance(result, Outcome))
    return result
