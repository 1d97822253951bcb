"""The one retry loop, for training, evaluation and every framework.

`run_batch` makes the first attempt, or takes over a healthy batch's. If that does not finish the batch, a
`RetryLoop` rolls back, has the planner choose stronger remedies, and tries again.

A failed attempt can leave a mark on libraries that tune their kernels. Triton's autotuner takes 256 MiB and
lets that OOM through, so a size can fail once for that alone. cuDNN keeps the first plan whose workspace
fits, which may be a slower one, and with `cudnn.benchmark=True` times each new size afresh.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar, cast

from oomguard.caveats import SKIPPED_TRAINING
from oomguard.diagnostics.device import release, still_works
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.leaks import held_by_last_traceback
from oomguard.diagnostics.neighbours import wait_for_neighbours
from oomguard.diagnostics.recognise import Kind, classify, confirm
from oomguard.engine import threads
from oomguard.engine.batch_run import BatchRun, Handover
from oomguard.engine.checker import NeedsCheck
from oomguard.engine.context import Outcome, RunContext
from oomguard.engine.cuts import SINGLE_SAMPLE, SplitIsForbidden
from oomguard.engine.idle_memory import IdleMemory
from oomguard.engine.injection import counters_in
from oomguard.engine.runner import Runner
from oomguard.errors import CannotRecover, RetryBatch
from oomguard.log import logger
from oomguard.remedies import Plan, RemedyFailed, remedy_class
from oomguard.snapshot.changes import signals_held_back
from oomguard.snapshot.side_effects import WeightsChanged
from oomguard.split.comparison import Attempter
from oomguard.split.observers import activations_dropped
from oomguard.writes import counting_writes

T = TypeVar("T")

# Errors that may or may not be OOMs are retried this often for one batch.
MAX_AMBIGUOUS = 3
# How often one batch may start again without an OOM. Each cut that is tried takes a few at most.
MAX_RESTARTS = 1000
# With `on_failure="skip"`, this many batches in a row may be dropped.
MAX_SKIPS_IN_A_ROW = 10
_MAX_WAITS_FOR_THREADS = 4


class NothingFits(CannotRecover):
    """Every remedy has been tried, so a diagnosis of the memory is what the user needs."""


class _Again(NamedTuple):
    """What is kept of an error after which the batch starts again with no new remedy."""

    reason: str
    check: Callable[[Attempter], None] | None = None  # It must run first.


def run_batch(context: RunContext, runner: Runner, handover: Handover | None = None) -> Outcome | None:
    """Returns None if the batch was skipped, and raises `CannotRecover` if the run must stop."""
    run = runner.run
    try:
        outcome = _first_attempt(context, runner) if handover is None else _result_of(handover)
    except Exception as error:
        if (setback := _triage(context, run, error)) is None:
            raise
    else:
        _commit(context, runner)
        return outcome
    # Only out here is the error gone, and with it the frames that hold the failed attempt's tensors.
    return RetryLoop(context, runner).recover_from(setback)


def _first_attempt(context: RunContext, runner: Runner) -> Outcome:
    run = runner.run
    run.choose_plan()
    run.prepare_attempt(is_first=True)
    with context.ranks.attempt(run.is_plain, len(run.plan.sizes) == 1):
        run.rollback.save(run.step, run.batch, run.devices)  # Not sooner, since FSDP2 swaps parameters.
        with counting_writes(run.device):
            outcome = runner.run_plan()
        context.ranks.end_attempt(True)
    return outcome


def _result_of(handover: Handover) -> Outcome:
    if isinstance(handover.results[0], Outcome):
        return handover.results[0]
    raise cast(BaseException, handover.results.pop())


def roll_back_for_good(runner: Runner) -> None:
    """Leave everything as it was before a batch that is skipped, or at which the run stops."""
    runner.abort()
    runner.run.rollback.abandon()


def _commit(context: RunContext, runner: Runner, recovered_from: Failure | None = None) -> None:
    """Keep the attempt that has just succeeded, unless `strict` forbids one of its caveats."""
    run, strict = runner.run, context.options.strict
    if caveats := run.caveats():
        for caveat in caveats:
            if caveat.is_forbidden_by(strict):
                way_out = " To accept that, set strict=False." if strict == "auto" else ""
                raise CannotRecover(f"strict={strict!r} does not let the run go on. {caveat}{way_out}")
        context.journal.announce(*caveats)
    runner.finish(skipped=False)
    if len(run.plan.sizes) > 1 and (case := run.profile.findings.latest) is not None:
        case.was_trained_in = True
    with context.lock:
        request = run.request()
        run.plan = context.planner.succeeded(request, run.plan)
        if run.rollback.copies_overwritten:
            run.rollback.note_overwritten(request.size.elements, request.size.width)
    if recovered_from is not None:
        context.journal.recovered(recovered_from, run.plan, caveats)
    if caveats:
        context.journal.add(*caveats)


class RetryLoop:
    """Rolls a batch back and attempts it again, until it succeeds or nothing is left to try."""

    def __init__(self, context: RunContext, runner: Runner) -> None:
        self._context, self._runner, self._run = context, runner, runner.run
        self._rollback, self._idle_memory = runner.run.rollback, IdleMemory(context, runner)
        self._first_failure: Failure | None = None  # The first that was not a probe's. It is logged.
        self._restarts, self._has_taken_turn = 0, False

    def recover_from(self, setback: _Again | Failure) -> Outcome | None:
        """Returns None if the batch was skipped."""
        last_resorts = self._last_resorts()
        try:
            while True:
                self._release()
                if isinstance(setback, _Again):
                    self._prepare_restart(setback)
                elif not self._prepare_for_less_memory(setback) and not next(last_resorts, False):
                    self._give_up(setback)
                    return None
                try:
                    result = self._retry(last_resorts)
                except SplitIsForbidden as forbidden:
                    if self._context.options.strict != "auto" or not self._run.failures:
                        raise
                    self._release()
                    self._skip_or_raise(forbidden, self._run.failures[-1])
                    return None
                if isinstance(result, Outcome):
                    self._run.splitting.rejected_cuts.confirm()
                    _commit(self._context, self._runner, self._first_failure)
                    return result
                setback = result
        finally:
            # Unless the batch has succeeded, its failures say nothing about later ones.
            self._idle_memory.forget_failures()

    def _retry(self, last_resorts: Iterator[bool]) -> Outcome | _Again | Failure:
        try:
            self._run.choose_plan()
            return self._attempt(self._runner.run_plan)
        except SplitIsForbidden:
            if not self._run.failed_plans or not next(last_resorts, False):
                raise
            self._idle_memory.forget_failures()
            return _Again("a last resort comes before a split that `strict` forbids")
        except Exception as error:
            if (setback := _triage(self._context, self._run, error)) is None:
                raise
            return setback

    def _attempt(self, action: Callable[[], T]) -> T:
        """Roll back, and call `action`. The rollback is inside the attempt, since it too can fail."""
        run, ranks, rollback = self._run, self._context.ranks, self._rollback
        run.prepare_attempt(is_first=False)
        with ranks.attempt(run.is_plain, len(run.plan.sizes) == 1):
            if rollback.is_saved:
                rollback.prepare_retry()
            else:
                rollback.save(run.step, run.batch, run.devices)
            with counting_writes(run.device), rollback.watching_flags():
                result = action()
            if isinstance(result, Outcome):
                rollback.require_undone_writes()
            ranks.end_attempt(isinstance(result, Outcome))
        return result

    def _release(self) -> None:
        """Free what the last attempt holds. Allocates nothing."""
        run = self._run
        if self._rollback.is_saved:
            run.end_paging()
            self._rollback.release()
            self._runner.release()
        self._context.ranks.before_retry()
        # `torch.compile` imports this module when it first makes a graph.
        has_graphs = run.device.type == "cuda" and "torch._inductor.cudagraph_trees" in sys.modules
        if run.failures and run.profile.uses_cuda_graphs and has_graphs:
            raise CannotRecover(
                "The step uses CUDA graphs, which cannot safely be run again or in micro-batches: each run "
                "overwrites the outputs of the last. Compile in the default mode or with "
                '"max-autotune-no-cudagraphs", or use a smaller batch.'
            )

    # After an attempt that has ended early.

    def _prepare_restart(self, again: _Again) -> None:
        self._count_restart(again)
        if again.check is not None:
            again.check(self._attempt_for_check)
            self._release()

    def _attempt_for_check(self, action: Callable[[], T]) -> T | Exception:
        """The `Attempter` of a check, which deals with an OOM or an error of the step by itself."""

        def with_remedies() -> T:
            """The remedies that change the numbers are on, so that the check sees what is trained on."""
            levels = self._run.plan.levels.items()
            inexact = {name: level for name, level in levels if remedy_class(name).caveat}
            with signals_held_back(), self._runner.checking(), self._run.remedies_on(inexact):
                return action()

        while True:
            self._release()
            try:
                return self._attempt(with_remedies)
            except Exception as error:
                if _is_from_the_step(self._context, self._run, error) and classify(error) is None:
                    self._run.keep(error)
                    return error
                if (setback := _triage(self._context, self._run, error)) is None:
                    raise
                if isinstance(setback, Failure):
                    return error
                self._count_restart(setback)

    def _count_restart(self, again: _Again) -> None:
        logger.debug(f"oomguard: the batch starts again, because {again.reason}.")
        self._restarts += 1
        if self._restarts > MAX_RESTARTS:
            raise CannotRecover(
                f"The batch has started again {MAX_RESTARTS} times, last because {again.reason}. Take "
                '"split" out of `remedies`, or make the step do the same each time it is called.'
            )

    # After an OOM.

    def _prepare_for_less_memory(self, failure: Failure) -> bool:
        """Free memory, or else tell the planner of the failure. False if it has no other plan left.

        The retry then asks the planner again, since freed memory may have changed its answer.
        """
        run, context, idle_memory = self._run, self._context, self._idle_memory
        # The OOM may be one that the step raises itself, to test the guard.
        if self._rollback.injection.has_raised and self._rollback.is_saved and context.ranks.decides_alone:
            self._rollback.injection.find_counter(self._rollback.snapshot, self._attempt, self._call_to_see)
        if idle_memory.offload_copies_ahead(failure):
            self._first_failure = self._first_failure or failure
            return True
        if idle_memory.free_likely_cause(failure):
            return True
        if idle_memory.defragment(failure):
            self._first_failure = self._first_failure or failure
            return True
        gc.collect(1)  # Young cycles only, since a full collection costs many steps.
        release(failure.device(run.device))
        if run.turn.ran_concurrently and not self._has_taken_turn:
            self._has_taken_turn = True
            run.turn.wait_to_be_alone(threads.TURN_SECONDS)
            return True  # Other threads had the memory, which says nothing about this batch.
        if not run.plan.is_probe and self._first_failure is None:
            self._first_failure = failure
            held = held_by_last_traceback(context.model_index.model, run.device)
            context.journal.held_by_traceback(held, figures(failure.error).asked)
        if run.size is None:
            return False
        run.find_layout()
        if failure.phase == "backward" and len(run.plan.sizes) == 1:
            run.splitting.rejected_cuts.note_that_whole_has_run()
        run.failed_plans.append(run.plan)
        with context.lock:
            following = context.planner.failed(run.request(), run.plan)
        if following is not None:
            self._free_memory_before(following)
        return following is not None

    def _free_memory_before(self, plan: Plan) -> None:
        """Tensors that could wait in CPU memory must never be the reason for a slow or an inexact plan."""
        failed, idle_memory = self._run.plan, self._idle_memory
        splits_inexactly = len(plan.sizes) > 1 and self._run.splitting.caveat() is not None
        if plan.is_paged and not failed.is_paged and not failed.is_probe:
            if not idle_memory.offload_more():
                idle_memory.collect_garbage()
        elif splits_inexactly or any(remedy_class(new).caveat for new in plan.levels.keys() - failed.levels):
            idle_memory.offload_more()
        elif self._context.planner.goes_past("offload", plan):
            idle_memory.offload_optimizer_state()

    def _call_to_see(self, rows: int) -> None:
        """Call the step on so many rows, only to see whether it raises."""
        batch = self._run.batch
        with activations_dropped():
            self._run.call_on_copy(batch.cut(0, rows) if batch.rows else batch.whole(), rows)

    def _last_resorts(self) -> Iterator[bool]:
        """Makes one more change each time it is advanced, for when the planner has nothing left."""
        run, ranks, wait = self._run, self._context.ranks, self._context.options.wait
        while self._idle_memory.offload_more():
            yield True
        release(run.failures[-1].device(run.device), collect=True)
        yield True
        if self._toggle_split_only():
            yield True
            self._toggle_split_only()
        # The step may have an allocation refused on its nth call, by a counter that is being restored.
        injection = self._rollback.injection
        is_real = figures(run.failures[-1].error).show_a_shortage and not injection.has_raised
        suspects = {} if is_real or not self._rollback.is_saved else counters_in(self._rollback.snapshot)
        counters = [name for name, one in suspects.items() if not isinstance(one.new, bool)]
        while ranks.any(bool(counters)):
            earlier, injection.counters = injection.counters, {*injection.counters, *counters[:1]}
            yield True
            injection.counters, counters = earlier, counters[1:]
        for _ in range(_MAX_WAITS_FOR_THREADS):
            if not (run.turn.ran_concurrently and run.turn.wait_to_be_alone(wait)):
                break
            self._idle_memory.forget_failures()
            yield True
        deadline = time.monotonic() + ranks.allowed_wait(wait)
        while ranks.any(self._wait_for_neighbours(deadline - time.monotonic())):
            self._idle_memory.forget_failures()
            yield True

    def _toggle_split_only(self) -> bool:
        with self._context.lock:
            return self._run.size is not None and self._context.planner.toggle_split_only(self._run.request())

    def _wait_for_neighbours(self, seconds: float) -> bool:
        failure = self._run.failures[-1]
        return seconds > 0 and wait_for_neighbours(failure.device(self._run.device), seconds, failure.error)

    def _give_up(self, failure: Failure) -> None:
        """Skip the batch if that is allowed, and otherwise raise."""
        run = self._run
        if classify(failure.error) is Kind.AMBIGUOUS:
            raise failure.error
        kind: type[CannotRecover] = NothingFits
        reason, may_skip = "Nothing that is allowed makes the batch fit.", True
        if run.size is not None:
            cuts = run.splitting.rejected_cuts
            cuts.raise_own_error(whole_was_tried=True)
            rejection, may_skip = cuts.explain(), not cuts.may_hide_an_error
            if why_whole := self._context.ranks.why_cannot_split():
                reason, may_skip = f"{reason} {why_whole}", False
            elif why_whole := run.splitting.why_impossible():
                reason = f"{reason} {why_whole}"
            reason = run.batch.refusal or rejection or reason
            kind = CannotRecover if rejection and len(run.plan.sizes) == 1 else NothingFits
        if not may_skip:
            raise kind(reason)
        self._skip_or_raise(kind(reason), failure)

    def _skip_or_raise(self, stop: CannotRecover, failure: Failure) -> None:
        journal = self._context.journal
        if self._context.options.on_failure != "skip":
            raise stop
        if journal.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise type(stop)(f"{stop} The {MAX_SKIPS_IN_A_ROW} batches before it were skipped already.")
        roll_back_for_good(self._runner)
        journal.announce(*[SKIPPED_TRAINING] * self._context.training)
        self._runner.finish(skipped=True)
        journal.skipped(self._first_failure or failure)
        journal.add(*self._run.lasting_caveats())


# What an attempt's error means.


def _triage(context: RunContext, run: BatchRun, error: Exception) -> _Again | Failure | None:
    """Tell an OOM from a reason to start again. None for an error that no other attempt can avoid."""
    if not _is_from_the_step(context, run, error):
        return _triage_own(context, run, error)
    if classify(error) is not None:
        confirm(error, run.device)  # That may make it sure.
    kind = classify(error)
    if kind is Kind.OOM or (kind is Kind.AMBIGUOUS and _is_worth_retrying(run)):
        return _record(context, run, error)
    if len(run.plan.sizes) == 1:
        return None
    # The guard may have provoked the error, by cutting the batch.
    if run.plan.sizes[-1] == 1 and SINGLE_SAMPLE in str(error):
        raise CannotRecover(
            "Only single samples fit, and BatchNorm cannot train on one. Put it in eval mode, or use "
            "GroupNorm."
        ) from None
    cuts = run.splitting.rejected_cuts
    if kind is None and run.rollback.step_is_running and cuts.suspects(error):
        run.keep(error)
        examine = partial(cuts.examine, error, run.spans(), run.call_on_copy, run.device)
        return _Again("a micro-batch has raised an error, which may be due to the cut", examine)
    context.journal.failed_while_split(run.plan.sizes)
    return None


def _is_from_the_step(context: RunContext, run: BatchRun, error: Exception) -> bool:
    """False for the guard's own errors, for those of its placing the batch, and for another rank's stop."""
    if isinstance(error, RetryBatch | CannotRecover):
        return False
    if classify(error) is not None:
        return True
    is_misplaced = run.placement is not None and run.placement.can_avoid(error)
    return not is_misplaced and context.ranks.reason_to_stop(error) is None


def _triage_own(context: RunContext, run: BatchRun, error: Exception) -> _Again | None:
    if isinstance(error, RetryBatch):
        return _Again(str(error), error.check if isinstance(error, NeedsCheck) else None)
    if run.placement is not None and run.placement.can_avoid(error):
        run.placement.avoid(error)
        return _Again("the step needs some of its batch on the CPU")
    if not context.ranks.decides_alone:  # The others may not have seen the fault, and would go on as before.
        return None
    rollback = run.rollback
    if isinstance(error, WeightsChanged) and rollback.can_restore_weights:
        rollback.allow_weight_update(error.parameter)
        return _Again("the step changes weights, and so must be called once")
    if isinstance(error, RemedyFailed) and error.name in run.plan.levels:
        if error.partly_updated and not rollback.can_restore_weights:
            return None
        if error.partly_updated:
            rollback.allow_weight_update("a block")
        context.planner.drop(error.name, error.reason)
        context.journal.warn_once(
            f"{error.reason}. The run goes on without {remedy_class(error.name).title}."
        )
        return _Again(error.reason)
    return None


def _is_worth_retrying(run: BatchRun) -> bool:
    earlier = sum(classify(failure.error) is Kind.AMBIGUOUS for failure in run.failures)
    return earlier < MAX_AMBIGUOUS and still_works(run.device)


def _record(context: RunContext, run: BatchRun, error: Exception) -> Failure:
    run.rollback.injection.note_oom(error)
    shape = "unknown shape" if run.size is None else run.batch.describe()
    failure = Failure.of(error, run.step_number, run.phase, context.training, shape)
    run.failures.append(failure)
    context.journal.oom(failure)
    return failure
