"""After each batch, a `Recorder` tells the journal how it ran, what that cost, and how to do better."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from oomguard.diagnostics.device import known_room
from oomguard.diagnostics.journal import PAGING, Journal, faster_than_offloading
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.engine.batch_run import Around, BatchRun
from oomguard.engine.context import Outcome, RunContext
from oomguard.log import logger
from oomguard.operators import Run, tensors_in, traits_of, watching
from oomguard.options import REMEDIES
from oomguard.paging.page_table import bytes_moved, is_offloaded, page_tables
from oomguard.tensors import is_plain, total_bytes
from oomguard.units import format_bytes

_REMEMBERED = 9  # Steps of each kind, of which the median counts. Some include an evaluation or a checkpoint.
_FIRST_SAMPLE, _SAMPLE_GROWTH, _WIDEST_GAP = 3, 8, 2000  # In offloaded steps.
_REPEATED_ABOVE = 10  # A slowdown above this factor is logged at every sample, and not only at the first.
_STATE_IS_ON_HOST = (
    "the optimizer's state does not fit on the device, so as much of it as necessary is kept in CPU memory, "
    "where each step reads and writes it. The updates are unchanged, and it returns when there is room."
)


class Recorder:
    """Records the batches of one run. Hold the run's lock around its methods."""

    def __init__(self, context: RunContext, leaks: LeakWatch, step_number: Callable[[], int]) -> None:
        self._model_index, self._options = context.model_index, context.options
        self._journal, self._offloader, self._ranks = context.journal, context.offloader, context.ranks
        self._leaks, self._pace, self._step_number = leaks, Pace(context.journal), step_number

    def forward_measurer(self) -> Around | None:
        """Now and then, advice on BatchNorm needs to know how much a forward pass allocates."""
        is_due = self._pace.is_sampling and self._model_index.training_batch_norms()
        return self._pace.measuring_forward if is_due else None

    def batch_done(self, run: BatchRun, training: bool, outcome: Outcome | None) -> None:
        """`outcome` is None for a batch that was skipped."""
        journal = self._journal
        lost = (time.perf_counter() if outcome is None else run.attempt_began) - run.began
        journal.seconds_lost += lost
        if outcome is not None:
            levels = self._levels_of(run)
            journal.batch_done(run.step_number, training, outcome.sizes, levels, run.device)
            if training:
                is_steady = not run.failures and not (run.pager and run.pager.has_met_oom)
                advice = partial(self._faster_than_offloading, run)
                self._pace.batch_done(run.batch.elements, list(levels), lost, is_steady, advice)
            # A setting would also apply to training, so evaluation counts only in a run that does not train.
            if journal.stats.remedies and (training or journal.stats.micro_batch_size is None):
                self._note_advice(run, outcome.sizes)
        if journal.stats.ooms:
            self._watch_memory(run.device, run.step_number)

    def healthy_batch_done(
        self, training: bool, sizes: Sequence[int], elements: int, device: torch.device
    ) -> None:
        journal, step = self._journal, self._step_number()
        journal.batch_done(step, training, sizes, {}, device)
        if training:
            self._pace.batch_done(elements)
        if journal.stats.ooms:
            self._watch_memory(device, step)

    def unguarded_step_done(self, step: int, elements: int, rows: int, is_paged: bool, met_oom: bool) -> None:
        journal, device = self._journal, self._model_index.device()
        if is_paged or journal.stats.remedies:
            journal.batch_done(step, True, [rows], {"offload": 1, PAGING: 1} if is_paged else {}, device)
            journal.advice.note_remedies(journal.stats.remedies, ())
            self._leaks.observe(device, step)
        self._pace.batch_done(elements, ("offload",) * is_paged, 0.0, not met_oom)

    def _watch_memory(self, device: torch.device, step: int) -> None:
        self._leaks.observe(device, step)
        self._ranks.leave_room(device, has_just_failed=False)

    def _levels_of(self, run: BatchRun) -> dict[str, int]:
        """Those of its plan. Offloaded optimizer state counts as "offload"."""
        plan, has_state_on_host = run.plan, self._offloader.state_eighths
        if not (plan.remedies or has_state_on_host):
            return {}
        if has_state_on_host:
            self._journal.warn_once(_STATE_IS_ON_HOST)
        on = (*plan.remedies, "offload") if has_state_on_host else plan.remedies
        planned = {"split": len(plan.sizes), **plan.levels}
        levels = {name: planned.get(name, 1) for name in REMEDIES if name in on}
        return levels | {PAGING: 1} if plan.is_paged else levels

    def _note_advice(self, run: BatchRun, sizes: Sequence[int]) -> None:
        advice = self._journal.advice
        advice.note_remedies(self._journal.stats.remedies, self._model_index.modules)
        if len(sizes) > 1:
            advice.note_split(sizes, self._options.micro_batch_size, run.splitting.caveat() is None)

    def _faster_than_offloading(self, run: BatchRun) -> str | None:
        rows = run.batch.rows if run.splitting.batch_norms_in_use() else None
        state = self._model_index.optimizers if self._offloader.state_eighths else []
        weights = filter(is_plain, self._model_index.trained_parameters())
        room = known_room(run.device) or 0
        room -= sum(one.nbytes * (one.requires_grad + is_offloaded(one)) for one in weights)
        weights_fit = room > 0 or not run.plan.is_paged
        return faster_than_offloading(rows, room, self._pace.forward_bytes, weights_fit, state)


class Pace:
    """Compares the time from one training batch to the next, for each element, with and without remedies.

    Now and then it samples an offloaded step: the bytes that it copies, and how long the GPU waits for them.
    In a run that has never fitted, those waits are the only measure of the slowdown.

    Attributes:
        is_sampling: Whether the next step is such a sample.
        forward_bytes: What the operators of the last measured forward pass have allocated.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._plain, self._remedied = deque[float](maxlen=_REMEMBERED), deque[float](maxlen=_REMEMBERED)
        self._uncounted_elements = 0  # Those that ran with a remedy, and whose extra time is not yet known.
        self._last: float | None = None
        self._offloaded_steps = self._moved_before = self.forward_bytes = 0
        self._next_sample, self.is_sampling = _FIRST_SAMPLE, False

    def batch_done(
        self,
        elements: int,
        remedies: Sequence[str] = (),
        lost: float = 0.0,
        is_steady: bool = True,
        advice: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Time a batch. Without remedies this calls nothing else.

        Args:
            lost: The seconds of its failed attempts and checks.
            is_steady: Whether it met no OOM.
            advice: Says how an offloaded run could be faster, if it could.
        """
        before, self._last = self._last, time.perf_counter()
        seconds = 0.0 if before is None else self._last - before - lost
        if seconds > 0:
            (self._remedied if remedies else self._plain).append(seconds / (elements or 1))
        if remedies:
            self._compare(elements)
        else:
            self._journal.slowdown_factor = 1.0
        is_offloaded = "offload" in remedies
        if self.is_sampling:
            self._end_sample(seconds, is_offloaded and is_steady and seconds > 0, advice)
        self._offloaded_steps += is_offloaded
        if is_offloaded and self._offloaded_steps + 1 >= self._next_sample:
            self.is_sampling, self._moved_before = True, bytes_moved()
            for table in page_tables.values():
                table.stalls = []

    @contextmanager
    def measuring_forward(self, _: object) -> Iterator[None]:
        def count(run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = run(op, args, kwargs)
            if traits_of(op).allocates:
                made = (one for one in tensors_in([result]) if type(one) is Tensor and one.is_cuda)
                self.forward_bytes += total_bytes(made)
            return result

        self.forward_bytes = 0
        with watching(count):
            yield

    def _compare(self, elements: int) -> None:
        self._uncounted_elements += elements
        if self._plain and self._remedied:
            plain, remedied = median(self._plain), median(self._remedied)
            self._journal.slowdown_factor = remedied / plain
            self._journal.seconds_slower += self._uncounted_elements * max(remedied - plain, 0)
            self._uncounted_elements = 0

    def _end_sample(self, seconds: float, is_typical: bool, advice: Callable[[], str | None]) -> None:
        self.is_sampling, journal, began = False, self._journal, time.perf_counter()
        stalled = _seconds_stalled()
        if not is_typical:
            return
        seconds += time.perf_counter() - began  # The GPU was still at work on the step.
        if self._plain:
            cost = f"an offloaded step takes {journal.slowdown_factor:.1f} times as long as the others"
        else:
            journal.slowdown_factor = seconds / max(seconds - stalled, seconds / 1000)
            cost = f"an offloaded step takes {seconds:.2f} s"
            if journal.slowdown_factor >= 1.1:  # Kernels that read CPU memory in place show no wait.
                cost += f", at least {journal.slowdown_factor:.1f} times as long as without copies"
        if moved := bytes_moved() - self._moved_before:
            cost += f", and copies {format_bytes(moved)}"
        journal.advice.instead_of_offloading = faster = advice()
        if not journal.slowdown or journal.slowdown_factor > _REPEATED_ABOVE:
            logger.warning(f"{journal.prefix}{cost}." + (f" To be faster, {faster}." if faster else ""))
        journal.slowdown, steps = cost, self._offloaded_steps
        self._next_sample = min(steps * _SAMPLE_GROWTH, steps + _WIDEST_GAP)


def _seconds_stalled() -> float:
    """Stop timing the waits for copies, and return the total of the GPU that has waited longest."""
    milliseconds = 0.0
    for table in page_tables.values():
        stalls, table.stalls = table.stalls or [], None
        for _, end in stalls[-1:]:
            end.synchronize()
        milliseconds = max(milliseconds, sum(start.elapsed_time(end) for start, end in stalls if end.query()))
    return milliseconds / 1000
