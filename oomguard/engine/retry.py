"""The one retry loop, for training, evaluation and every framework."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice
from typing import Protocol, TypeVar

import torch

from oomguard.caveats import SKIPPED_TRAINING
from oomguard.compiling import room_to_compile
from oomguard.diagnostics.device import defragment, in_use, release, still_works
from oomguard.diagnostics.diagnosis import Failure
from oomguard.diagnostics.leaks import held_by_last_traceback
from oomguard.diagnostics.neighbours import wait_for_neighbours
from oomguard.diagnostics.recognise import Kind, classify, confirm, figures
from oomguard.engine.batch_run import BatchRun, SplitIsForbidden
from oomguard.engine.context import Again, Outcome
from oomguard.engine.injection import is_counter, is_injected
from oomguard.errors import CannotRecover, Restart
from oomguard.log import logger
from oomguard.remedies import Plan, RemedyFailed, remedy_class
from oomguard.snapshot.side_effects import WeightsChanged
from oomguard.snapshot.snapshot import Change, signals_held_back
from oomguard.split.findings import SINGLE_SAMPLE
from oomguard.split.observers import activations_dropped
from oomguard.tensors import counting_writes

# The interface that `Training` and `Evaluation` share, and how a plan is run and committed through it.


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


# Tell what an attempt's error means: an OOM, a reason to start again, or an error for the user.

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


T = TypeVar("T")

# How often one batch may start again without an OOM. Each cut that is tried takes a few at most.
MAX_RESTARTS = 1000
# How often one batch may go back to the top of the ladder because room was made.
_MAX_FRESH_STARTS = 16
# With `on_failure="skip"`, this many batches in a row may be dropped.
MAX_SKIPS_IN_A_ROW = 10
# How many counters are tried as the cause of an injected OOM, and for how many calls in a row one may raise.
_MAX_COUNTERS = _MAX_INJECTED = 8


class NothingFits(CannotRecover):
    """Every remedy has been tried, so a diagnosis of the memory is what the user needs."""


class RetryLoop:
    """Rolls a batch back and attempts it again, until it succeeds or nothing is left to try."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._run, self._context = runner, runner.run, runner.run.context
        self._first_failure: Failure | None = None  # The first that was not a probe's. It is logged.
        self._restarts = self._fresh_starts = 0
        self._has_collected = False

    def recover_from(self, setback: Again | Failure) -> Outcome | None:
        """Returns None if the batch was skipped."""
        last_resorts = self._last_resorts()
        try:
            while True:
                self._release()
                if isinstance(setback, Again):
                    self._prepare_restart(setback)
                elif not self._choose_remedy(setback) and not next(last_resorts, False):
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
                    self._run.rejected_cuts.confirm()
                    commit(self._runner, self._first_failure)
                    return result
                setback = result
        finally:
            self._forget_failures()  # Unless the batch has succeeded, they say nothing about later ones.

    def _retry(self, last_resorts: Iterator[bool]) -> Outcome | Again | Failure:
        try:
            self._run.choose_plan()
            return self._attempt(partial(run_plan, self._runner))
        except SplitIsForbidden:
            if not self._run.failed_plans or not next(last_resorts, False):
                raise
            self._forget_failures()
            return Again("a last resort comes before a split that `strict` forbids")
        except Exception as error:
            if (setback := triage(self._run, error)) is None:
                raise
            return setback

    def _attempt(self, action: Callable[[], T]) -> T:
        """Roll back, and call `action`. The rollback is inside the attempt, since it too can fail."""
        run, ranks = self._run, self._context.ranks
        run.prepare_attempt(is_first=False)
        with ranks.attempt(run.is_native, len(run.plan.sizes) == 1):
            if run.has_begun:
                run.refuse_to_repeat()
                run.restore()
            else:
                run.begin()
            with counting_writes(run.device), run.flags.watching():
                result = action()
            ranks.end_attempt(isinstance(result, Outcome))
        return result

    def _release(self) -> None:
        """Free what the last attempt holds. Allocates nothing."""
        run = self._run
        if run.has_begun:
            run.release()
            self._runner.release()
        self._context.ranks.before_retry()
        if run.failures and run.profile.uses_cuda_graphs:
            refuse_to_repeat_cuda_graphs(run.device)

    # After an attempt that has ended early.

    def _prepare_restart(self, again: Again) -> None:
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
                if is_from_the_step(self._run, error) and classify(error) is None:
                    self._run.keep(error)
                    return error
                if (setback := triage(self._run, error)) is None:
                    raise
                if isinstance(setback, Failure):
                    return error
                self._count_restart(setback)

    def _count_restart(self, again: Again) -> None:
        logger.debug(f"oomguard: the batch starts again, because {again.reason}.")
        self._restarts += 1
        if self._restarts > MAX_RESTARTS:
            raise CannotRecover(
                f"The batch has started again {MAX_RESTARTS} times, last because {again.reason}. Take "
                '"split" out of `remedies`, or make the step do the same each time it is called.'
            )

    # After an OOM.

    def _choose_remedy(self, failure: Failure) -> bool:
        """Free memory and have the planner pick what to change. False if it has nothing left."""
        run, runner = self._run, self._runner
        if run.was_injected:
            self._find_injecting_counter()
        if runner.holds_the_memory(failure) and runner.make_room():
            return True
        asked, is_alone = figures(failure.error).asked, not self._context.ranks.in_lockstep
        if asked and is_alone and not run.plan.is_probe and self._move_results(at_least=asked):
            return True
        if self._context.training and self._afresh_if(
            self._context.offloader.undo_probe_or_move_state(run.plan.is_probe)
        ):
            return True
        if is_alone and not run.plan.is_probe and self._afresh_if(defragment(failure.error)):
            self._first_failure = self._first_failure or failure
            return True
        gc.collect(1)  # Young cycles only, since a full collection costs many steps.
        release(failure.device(run.device))
        if run.slot.make_solitary():
            return True  # Other threads had the memory, which says nothing about this batch.
        if not run.plan.is_probe and self._first_failure is None:
            self._first_failure = failure
            self._context.journal.held_by_traceback(
                held_by_last_traceback(self._context.model_index.model, run.device), asked
            )
        if run.size is None:
            return False
        run.look_closer()
        if failure.phase == "backward" and len(run.plan.sizes) == 1:
            run.rejected_cuts.note_that_whole_has_run()
        run.failed_plans.append(run.plan)
        with self._context.lock:
            following = self._context.planner.failed(run.request(), run.plan)
        if following is not None and following.is_paged and not run.plan.is_paged and not run.plan.is_probe:
            if not self._make_room():  # Either costs far less than paging.
                self._collect_garbage()
        elif following is not None and self._changes_result(following):
            self._make_room()  # What could wait on the host must never be the reason for an inexact result.
        elif following is not None and self._context.planner.goes_past("offload", following):
            self._offload_optimizer_state()
        return following is not None

    def _find_injecting_counter(self) -> None:
        """The step has raised the OOM itself. Leave the counter alone that decides when it does, if any."""
        run = self._run
        if run.injection.counters or self._context.ranks.in_lockstep or not (counters := self._counters()):
            return
        rows, calls, noted = (
            run.injection.calls[-1],
            len(run.injection.calls),
            run.snapshot.plain_changes()[0],
        )

        def raises() -> bool | None:
            """None for any other error, which shows nothing."""
            try:
                with activations_dropped():
                    run.call_on_copy(run.batch.cut(0, rows) if run.batch.rows else run.batch.whole(), rows)
            except Exception as error:
                return None if classify(error) is None else is_injected(error)
            return False

        def gets_past(name: str, counter: Change) -> bool:
            run.injection.counters = {name}
            counter.write(counter.new)
            results = (self._attempt(raises) for _ in range(_MAX_INJECTED))
            return next((result for result in results if not result), None) is False

        found = None
        with suppress(torch.OutOfMemoryError):  # The rollback may find no room.
            if self._attempt(raises):
                found = next((name for name, one in counters.items() if gets_past(name, one)), None)
            run.injection.counters = set()
            self._attempt(lambda: None)
        run.injection.counters = {found} if found else set()
        del run.injection.calls[calls:]  # These calls were none of the user's business.
        for change in [*noted, *([counters[found]] if found else [])]:
            change.write(change.new)

    def _counters(self) -> dict[str, Change]:
        _, changes = self._run.snapshot.plain_changes() if self._run.has_begun else ((), ())
        return {change.place.name: change for change in islice(filter(is_counter, changes), _MAX_COUNTERS)}

    def _changes_result(self, plan: Plan) -> bool:
        added = plan.levels.keys() - self._run.plan.levels.keys()
        splits_inexactly = len(plan.sizes) > 1 and self._run.split_caveat() is not None
        return splits_inexactly or any(remedy_class(name).caveat for name in added)

    def _last_resorts(self) -> Iterator[bool]:
        """Makes one more change each time it is advanced, for when the planner has nothing left."""
        run, ranks, wait = self._run, self._context.ranks, self._context.options.wait
        while self._make_room():
            yield True
        release(run.failures[-1].device(run.device), collect=True)
        yield True
        if self._toggle_split_only():
            yield True
            self._toggle_split_only()
        # The step may have an allocation refused on its nth call, by a counter that is being restored.
        is_real = figures(run.failures[-1].error).show_a_shortage and not run.was_injected
        suspects = {} if is_real else self._counters()
        counters = [name for name, one in suspects.items() if not isinstance(one.new, bool)]
        while ranks.any(bool(counters)):
            earlier, run.injection.counters = run.injection.counters, {*run.injection.counters, *counters[:1]}
            yield True
            run.injection.counters, counters = earlier, counters[1:]
        while run.slot.wait_for_stalled(wait):
            self._forget_failures()
            yield True
        deadline = time.monotonic() + ranks.allowed_wait(wait)
        while ranks.any(self._wait_for_neighbours(deadline - time.monotonic())):
            self._forget_failures()
            yield True

    def _make_room(self) -> bool:
        """Offload what the runner holds, collected results, or optimizer state. False if none is left."""
        if has_made_room := self._runner.make_room():
            self._forget_failures()
        return (
            has_made_room or self._move_results() or self._offload_optimizer_state() or self._move_snapshot()
        )

    def _move_snapshot(self) -> bool:
        """The guard's own copies must never be what ends a run."""
        run, reach = self._run, self._run.profile.reach
        has_moved = not reach.copies_on_host and (not run.has_begun or run.snapshot.move_to_host())
        reach.copies_on_host |= has_moved
        if has_moved := self._context.ranks.any(has_moved):
            self._forget_failures()
        return has_moved

    def _move_results(self, at_least: int = 1) -> bool:
        run, context = self._run, self._context
        # There may have been no room to take a snapshot.
        metrics = run.snapshot.metrics if run.has_begun else context.model_index.metrics
        if has_moved := context.offloader.move_results(metrics, context.training, at_least):
            context.journal.results_moved()
        return self._afresh_if(context.ranks.any(has_moved))

    def _offload_optimizer_state(self) -> bool:
        return self._afresh_if(self._context.offloader.move_state(self._context.training))

    def _collect_garbage(self) -> bool:
        """Only once, since each failed attempt may leave some."""
        if self._has_collected:
            return False
        before, self._has_collected = in_use(self._run.device), True
        gc.collect()
        return self._afresh_if(in_use(self._run.device) < before)

    def _afresh_if(self, has_made_room: bool) -> bool:
        """The batch then starts again from the top of the ladder, since it may need no other remedy."""
        if not has_made_room or self._fresh_starts == _MAX_FRESH_STARTS:
            return False
        self._fresh_starts += 1
        release(self._run.device)
        self._forget_failures()
        return True

    def _toggle_split_only(self) -> bool:
        with self._context.lock:
            return self._run.size is not None and self._context.planner.toggle_split_only(self._run.request())

    def _wait_for_neighbours(self, seconds: float) -> bool:
        failure = self._run.failures[-1]
        return seconds > 0 and wait_for_neighbours(failure.device(self._run.device), seconds, failure.error)

    def _forget_failures(self) -> None:
        """Have the planner start afresh with this batch, now that there may be more room."""
        if self._run.size is not None and self._run.failed_plans:
            with self._context.lock:
                self._context.planner.forget_failures(self._run.size)

    def _give_up(self, failure: Failure) -> None:
        """Skip the batch if that is allowed, and otherwise raise."""
        run = self._run
        if classify(failure.error) is Kind.AMBIGUOUS:
            raise failure.error
        kind: type[CannotRecover] = NothingFits
        reason, may_skip = "Nothing that is allowed makes the batch fit.", True
        if run.size is not None:
            run.rejected_cuts.raise_own_error(whole_was_tried=True)
            rejection, may_skip = run.rejected_cuts.explain(), not run.rejected_cuts.may_hide_an_error
            if obstacle := self._context.ranks.why_cannot_split():
                reason, may_skip = f"{reason} {obstacle}", False
            elif obstacle := run.obstacle_to_splitting():
                reason = f"{reason} {obstacle}"
            reason = run.batch.refusal or rejection or reason
            kind = CannotRecover if rejection and len(run.plan.sizes) == 1 else NothingFits
        if not may_skip:
            raise kind(reason)
        self._skip_or_raise(kind(reason), failure)

    def _skip_or_raise(self, stop: CannotRecover, failure: Failure) -> None:
        run, journal = self._run, self._context.journal
        if self._context.options.on_failure != "skip":
            raise stop
        if journal.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise type(stop)(f"{stop} The {MAX_SKIPS_IN_A_ROW} batches before it were skipped already.")
        roll_back_for_good(self._runner)
        journal.announce(*[SKIPPED_TRAINING] * self._context.training)
        self._runner.finish(skipped=True)
        journal.skipped(self._first_failure or failure)
        journal.add(*run.lasting_caveats())


def roll_back_for_good(runner: Runner) -> None:
    """Leave everything as it was before a batch that is skipped, or at which the run stops."""
    runner.abort()
    if runner.run.has_begun:
        runner.run.precautions.undo_writes(for_good=True)
        runner.run.restore()
    try:
        if runner.run.side_effects is not None:
            runner.run.side_effects.compare_samples()
    except WeightsChanged:
        if not runner.run.precautions.can_undo_writes:
            raise


# The path of one batch: a first attempt, the retry loop if that does not finish it, and the commit.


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
