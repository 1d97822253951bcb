"""Measures how much the remedies slow training down, and logs what offloading costs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

from torch import Tensor

from oomguard.diagnostics.journal import Journal
from oomguard.log import logger
from oomguard.operators import Run, tensors_in, traits_of, watching
from oomguard.paging.page_table import bytes_moved, page_tables
from oomguard.tensors import total_bytes
from oomguard.units import format_bytes

_REMEMBERED = 9  # Steps of each kind, of which the median counts. Some include an evaluation or a checkpoint.
_FIRST_SAMPLE, _SAMPLE_GROWTH, _WIDEST_GAP = 3, 8, 2000  # In offloaded steps.
_REPEATED_ABOVE = 10  # A slowdown above this factor is logged at every sample, and not only at the first.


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
