"""Tell what an attempt's error means: an OOM, a reason to start again, or an error for the user."""

from __future__ import annotations

import sys
from functools import partial

import torch

from oomguard.context import Again
from oomguard.errors import CannotRecover, Restart
from oomguard.memory.device import still_works
from oomguard.memory.recognise import Kind, classify, confirm
from oomguard.remedies import RemedyFailed, remedy_class
from oomguard.reporting.failure import Failure
from oomguard.snapshot.side_effects import WeightsChanged
from oomguard.split.batch_norm import SINGLE_SAMPLE
from oomguard.step.batch_run import BatchRun
from oomguard.step.injection import is_injected

# Errors that may or may not be OOMs are retried this often for one batch.
MAX_AMBIGUOUS = 3


def triage(run: BatchRun, error: Exception) -> Again | Failure | None:
    """None for an error that no other attempt can avoid."""
    if not is_from_the_step(run, error):
        return _triage_own(run, error)
    if classify(error) is not None:
        confirm(error, run.device)  # That may make it sure.
    kind = classify(error)
    if kind is Kind.OOM or (kind is Kind.AMBIGUOUS and _is_worth_retrying(run)):
        return _record(run, error)
    if len(run.plan.sizes) == 1:
        return None
    # The guard may have provoked the error, by cutting the batch.
    if run.plan.sizes[-1] == 1 and SINGLE_SAMPLE in str(error):
        raise CannotRecover(
            "Only single samples fit, and BatchNorm cannot train on one. Put it in eval mode, or use "
            "GroupNorm."
        ) from None
    is_steps_own = kind is None and run.step_is_running
    if is_steps_own and run.rejected_cuts.suspects(error):
        run.keep(error)
        examine = partial(run.rejected_cuts.examine, error, run.spans(), run.call_on_copy, run.device)
        return Again("a micro-batch has raised an error, which may be due to the cut", examine)
    run.context.journal.failed_while_split(run.plan.sizes)
    return None


def is_from_the_step(run: BatchRun, error: Exception) -> bool:
    """False for the guard's own errors, for those of its placing the batch, and for another rank's stop."""
    if isinstance(error, Restart | CannotRecover):
        return False
    if classify(error) is not None:
        return True
    is_misplaced = run.placement is not None and run.placement.can_avoid(error)
    return not is_misplaced and run.context.ranks.reason_to_stop(error) is None


def _triage_own(run: BatchRun, error: Exception) -> Again | None:
    if isinstance(error, Restart):
        return Again(str(error))
    can_undo = run.precautions.can_undo_writes and not run.context.ranks.in_lockstep
    if isinstance(error, WeightsChanged) and can_undo:
        run.call_only_once(error.parameter)
        return Again("the step changes weights, and so must be called once")
    if isinstance(error, RemedyFailed):
        # Ranks in lockstep would all have to drop the remedy, and the others may not have seen the fault.
        if (
            (error.torn and not can_undo)
            or error.name not in run.plan.levels
            or run.context.ranks.in_lockstep
        ):
            return None
        if error.torn:
            run.call_only_once("a block")
        run.context.planner.drop(error.name, error.reason)
        title = remedy_class(error.name).title
        run.context.journal.warn_once(f"{error.reason}. The run goes on without {title}.")
        return Again(error.reason)
    if run.placement is not None and run.placement.can_avoid(error):
        run.placement.avoid(error)
        return Again("the step needs some of its batch on the host")
    return None


def _is_worth_retrying(run: BatchRun) -> bool:
    earlier = sum(classify(failure.error) is Kind.AMBIGUOUS for failure in run.failures)
    return earlier < MAX_AMBIGUOUS and still_works(run.device)


def _record(run: BatchRun, error: Exception) -> Failure:
    run.was_injected = is_injected(error)
    run.profile.injection.raises |= run.was_injected
    shape = "unknown shape" if run.size is None else run.batch.describe()
    failure = Failure.of(error, run.step_number, run.phase, run.context.training, shape)
    run.failures.append(failure)
    run.context.journal.oom(failure)
    return failure


def refuse_to_repeat_cuda_graphs(device: torch.device) -> None:
    """Raises if a graph may have run. `torch.compile` imports this module when it first makes one."""
    if device.type == "cuda" and "torch._inductor.cudagraph_trees" in sys.modules:
        raise CannotRecover(
            "The step uses CUDA graphs, which cannot safely be run again or in micro-batches: each run "
            "overwrites the outputs of the last. Compile in the default mode or with "
            '"max-autotune-no-cudagraphs", or use a smaller batch.'
        )
