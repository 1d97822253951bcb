"""The retry loop. Training, evaluation and every framework go through it."""

from __future__ import annotations

import gc
import threading
import time

import torch

from oomguard.check.rejected_cut import SINGLE_SAMPLE_IN_BATCH_NORM
from oomguard.context import RunContext
from oomguard.errors import CannotRecover, Restart
from oomguard.memory.device import release, still_works
from oomguard.memory.neighbours import wait_for_neighbours
from oomguard.memory.recognise import Kind, classify
from oomguard.remedies import BatchSize, CannotCheckpoint, Plan
from oomguard.reporting.failure import Failure
from oomguard.step.batch_run import Work
from oomguard.step.concurrency import CallSlot
from oomguard.step.interface import Outcome

# Errors that may or may not be OOMs are retried this often for one batch.
MAX_AMBIGUOUS = 3
# With `on_failure="skip"`, this many batches in a row may be dropped.
MAX_SKIPS_IN_A_ROW = 10


class RetryLoop:
    """All the attempts at one batch."""

    def __init__(
        self, context: RunContext, work: Work, step: int, lock: threading.RLock, slot: CallSlot
    ) -> None:
        self._context, self._work, self._step, self._lock, self._slot = context, work, step, lock, slot
        self._remedies, self._journal = context.remedies, context.journal
        self.load: BatchSize | None = None
        self.plan = Plan((1,))
        self.tried: list[Plan] = []
        # The first failure that is news to the user, and the latest of any kind.
        self.first_failure: Failure | None = None
        self.last: Failure | None = None
        self.exhausted = False
        self._ambiguous = 0
        # Not bound methods: that cycle would keep every batch alive until a garbage collection.
        self._last_resorts = [
            RetryLoop._make_room,
            RetryLoop._collect_garbage,
            RetryLoop._toggle_checkpointing,
            RetryLoop._toggle_checkpointing,
            RetryLoop._leave_plain_values,
            RetryLoop._restore_plain_values,
            RetryLoop._wait_for_threads,
            RetryLoop._wait,
        ]
        self._wait_until: float | None = None

    def run(self) -> Outcome | None:
        """Returns None if the batch was skipped."""
        try:
            return self._loop()
        except BaseException:
            self._journal.add(*self._work.lasting_caveats())
            raise
        finally:
            self._forget_failures()  # Unless the batch has succeeded, they say nothing about later ones.

    def _loop(self) -> Outcome | None:
        while True:
            result = self._attempt()
            if isinstance(result, Outcome):
                self._succeed()
                return result
            # Only out here is the error gone, and with it the frames that hold the failed graph.
            self._work.abandon()
            if result is not None and not self._recover(result):
                self._give_up(result)
                return None

    def _attempt(self) -> Outcome | Failure | None:
        """None asks for another attempt with no new remedy."""
        work, started = self._work, time.perf_counter()
        try:
            self._choose_plan()
            return work.attempt(self.plan)
        except Restart:
            return None
        except CannotCheckpoint as refusal:
            # Ranks in lockstep would all have to drop it, and the others may not have seen the fault.
            if refusal.torn or not self.plan.blocks or self._context.ranks.in_lockstep:
                raise
            self._remedies.drop_checkpointing(refusal.reason)
            self._journal.warn_once(f"{refusal.reason}. The run goes on without activation checkpointing.")
            return None
        except CannotRecover:
            raise
        except Exception as error:
            kind = classify(error)
            if kind is None and self._context.ranks.reason_to_stop(error) is not None:
                raise
            is_own = work.avoid_own_error(error)
            if kind is None and is_own:
                return None
            self._ambiguous += kind is Kind.AMBIGUOUS
            if kind is None or (kind is Kind.AMBIGUOUS and not self._worth_retrying()):
                self._explain_other(error)
                raise
            failure = Failure.of(error, self._step, work.phase, work.training, self._describe_batch())
        self.last = failure
        self._journal.oom(failure, time.perf_counter() - started)
        work.failures += 1
        return None if is_own else failure

    def _choose_plan(self) -> None:
        work, remedies = self._work, self._remedies
        if self.load is None:
            self.load = self._context.ranks.agree_on(BatchSize(work.batch.rows, work.batch.elements))
        options, caveat = self._context.options, work.split_caveat()
        is_forbidden = caveat is not None and caveat.is_forbidden_by(options.strict)
        refused = work.rejected_cuts.refused_parts(work.batch.rows)
        with self._lock:
            remedies.device = work.device
            remedies.split_is_exact, remedies.split_is_forbidden = caveat is None, is_forbidden
            remedies.smallest_part = 2 if caveat and work.needs_two_samples() else 1
            remedies.refused_parts = refused
            self.plan = remedies.plan(self.load)
        if options.micro_batch_size is not None and work.batch.refusal is not None:
            raise CannotRecover(f"micro_batch_size={options.micro_batch_size} is set. {work.batch.refusal}")
        if len(self.plan.sizes) in refused:
            work.rejected_cuts.raise_own_error(whole_was_tried=False)
            raise CannotRecover(str(work.rejected_cuts.explain(work.batch.rows)))
        if is_forbidden and len(self.plan.sizes) > 1:
            if self.tried and self._try_last_resort():
                self._forget_failures()
                raise Restart
            raise CannotRecover(
                f"The batch must be split, and strict={options.strict!r} forbids that. {caveat}"
            )

    def _recover(self, failure: Failure) -> bool:
        """Free memory and pick what to change. False if nothing is left."""
        gc.collect(1)  # Young cycles only: a full collection costs many steps.
        release(failure.device(self._work.device))
        if self._slot.make_solitary():
            return True  # Other threads had the memory, which says nothing about this batch.
        if not self.plan.trial:
            self.first_failure = self.first_failure or failure
        if self.load is None:
            return self._try_last_resort()
        self.tried.append(self.plan)
        with self._lock:
            if not self._remedies.failed(self.load, self.plan):
                following = None
            else:
                following = self._remedies.plan(self.load)
        if following is None:
            return self._try_last_resort()
        # The guard's own second set of gradients must never be the reason for an inexact result.
        splits_inexactly = len(following.sizes) > 1 and not self._remedies.split_is_exact
        if splits_inexactly or following.bf16 > self.plan.bf16:
            self._make_room()
        return True

    def _try_last_resort(self) -> bool:
        while self._last_resorts:
            if self._last_resorts.pop(0)(self):
                return True
        return False

    def _make_room(self) -> bool:
        made = self._work.make_room()
        if made:
            self._forget_failures()
        return made

    def _collect_garbage(self) -> bool:
        release(self._failed_device(), collect=True)
        return True

    def _toggle_checkpointing(self) -> bool:
        """The second time puts it back."""
        with self._lock:
            return self.load is not None and self._remedies.toggle_checkpointing_of_smallest_parts(self.load)

    def _leave_plain_values(self) -> bool:
        """The OOM may be a fault that the step injects on its nth call, by a counter that goes back."""
        if not self._work.leave_plain_values(True):
            return False
        self._forget_failures()
        return True

    def _restore_plain_values(self) -> bool:
        self._work.leave_plain_values(False)
        return False

    def _wait_for_threads(self) -> bool:
        if not self._slot.wait_for_stalled(self._context.options.wait):
            return False
        self._forget_failures()
        self._last_resorts.insert(0, RetryLoop._wait_for_threads)
        return True

    def _wait(self) -> bool:
        assert self.last is not None
        self._wait_until = self._wait_until or time.monotonic() + self._context.options.wait
        left = max(self._wait_until - time.monotonic(), 0)
        if not self._context.ranks.any(
            left > 0 and wait_for_neighbours(self._failed_device(), left, self.last.error)
        ):
            return False
        self._forget_failures()
        self._last_resorts.append(RetryLoop._wait)
        return True

    def _failed_device(self) -> torch.device:
        assert self.last is not None
        return self.last.device(self._work.device)

    def _forget_failures(self) -> None:
        if self.load is not None and self.tried:
            with self._lock:
                self._remedies.gave_up(self.load)

    def _succeed(self) -> None:
        assert self.load is not None
        work, plan = self._work, self.plan
        strict, caveats = self._context.options.strict, work.caveats()
        for caveat in caveats:
            if caveat.is_forbidden_by(strict):
                raise CannotRecover(f"strict={strict!r} does not let the run go on. {caveat}")
        work.finish()
        with self._lock:
            self._remedies.succeeded(self.load, plan)
        if self.first_failure is not None:
            self._journal.recovered(self.first_failure, plan.sizes, plan.blocks, plan.bf16, caveats)
        self._journal.add(*caveats)

    def _give_up(self, failure: Failure) -> None:
        if classify(failure.error) is Kind.AMBIGUOUS:
            raise failure.error
        batch, cuts = None if self.load is None else self._work.batch, self._work.rejected_cuts
        cuts.raise_own_error(whole_was_tried=True)
        rejection = None if batch is None else cuts.explain(batch.rows)
        self.exhausted = rejection is None or len(self.plan.sizes) > 1
        reason = (batch and batch.refusal) or rejection or "Nothing that is allowed makes the batch fit."
        if self._context.options.on_failure != "skip" or cuts.may_hide_an_error:
            raise CannotRecover(reason)
        if self._journal.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise CannotRecover(f"{reason} The {MAX_SKIPS_IN_A_ROW} batches before it were skipped already.")
        self._work.skip()
        self._journal.skipped(self.first_failure or failure)
        self._journal.add(*self._work.lasting_caveats())

    def _worth_retrying(self) -> bool:
        return self._ambiguous <= MAX_AMBIGUOUS and still_works(self._work.device)

    def _describe_batch(self) -> str:
        return "unknown shape" if self.load is None else self._work.batch.describe()

    def _explain_other(self, error: Exception) -> None:
        """An error that is no OOM passes through as it is, but the guard may have provoked it."""
        if len(self.plan.sizes) == 1:
            return
        if self.plan.sizes[-1] == 1 and SINGLE_SAMPLE_IN_BATCH_NORM in str(error):
            raise CannotRecover(
                "Only single samples fit, and BatchNorm cannot train on one. Put it in eval mode, or use "
                "GroupNorm."
            ) from None
        self._journal.failed_while_split(self.plan.sizes)
