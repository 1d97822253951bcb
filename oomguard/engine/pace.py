"""Measures how much the remedies slow the steps down. For offloading, it says so."""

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
from oomguard.operators import Call, Run, tensors_in, watching
from oomguard.paging.page_table import bytes_moved, page_tables
from oomguard.units import format_bytes

_REMEMBERED = 9  # Steps of each kind, of which the median counts. Some include an evaluation or a checkpoint.
_FIRST_SAMPLE, _SAMPLE_GROWTH, _WIDEST_GAP = 3, 8, 2000  # In offloaded steps.
_REPEATED_ABOVE = 10


class Pace:
    """Compares the time from one training batch to the next, for each element, with and without remedies.

    A run that has never fitted has nothing to compare with. There it measures the GPU's waits for the bus.

    Attributes:
        forward_bytes: What the operators of the last measured forward pass have allocated.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seconds = {kind: deque[float](maxlen=_REMEMBERED) for kind in (False, True)}
        self._plain, self._remedied = (deque[float](maxlen=_REMEMBERED) for _ in range(2))
        self._remedied_elements = 0  # Those whose extra time is not yet counted.
        self._last: float | None = None
        self._offloaded = self._moved = self.forward_bytes = 0
        self._next_sample = _FIRST_SAMPLE
        self.is_sampling = False

    def batch_done(
        self,
        elements: int,
        remedies: Sequence[str],
        lost: float,
        is_steady: bool,
        advice: Callable[[], str | None],
    ) -> None:
        """`lost` are the seconds of its failed attempts and checks. `advice` gives the faster way, if any."""
        before, self._last = self._last, time.perf_counter()
        is_offloaded = "offload" in remedies
        self._remedied_elements += elements * bool(remedies)
        if before is not None:
            each = (self._last - before - lost) / max(elements, 1)
            (self._remedied if remedies else self._plain).append(each)
            if is_steady:
                self._seconds[is_offloaded].append(each)
            if remedies or self._journal.slowdown_factor != 1:
                self._compare(bool(remedies))
        if not (is_offloaded or self.is_sampling):
            return
        if self.is_sampling and before is not None:
            stalled = self._end_sample()
            if is_offloaded and is_steady:
                self._tell(time.perf_counter() - before, stalled, advice())
        self._offloaded += is_offloaded
        if is_offloaded and self._offloaded + 1 >= self._next_sample:
            self.is_sampling, self._moved = True, bytes_moved()
            for table in page_tables.values():
                table.stalls = []

    @contextmanager
    def measuring_forward(self, _: object) -> Iterator[None]:
        def count(run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = run(op, args, kwargs)
            if Call(op, args, kwargs).traits.allocates:
                made = (one for one in tensors_in([result]) if type(one) is Tensor and one.is_cuda)
                self.forward_bytes += sum(one.numel() * one.element_size() for one in made)
            return result

        self.forward_bytes = 0
        with watching(count):
            yield

    def _compare(self, is_remedied: bool) -> None:
        journal = self._journal
        if not is_remedied:
            journal.slowdown_factor = 1.0
        elif self._plain:
            usual, remedied = median(self._plain), median(self._remedied)
            journal.slowdown_factor = remedied / usual
            journal.seconds_slower += self._remedied_elements * max(remedied - usual, 0)
            self._remedied_elements = 0

    def _end_sample(self) -> float:
        """Returns the seconds for which the busiest GPU has waited."""
        self.is_sampling, longest = False, 0.0
        for table in page_tables.values():
            stalls, table.stalls = table.stalls or [], None
            for _, end in stalls[-1:]:
                end.synchronize()
            longest = max(
                longest, sum(start.elapsed_time(end) for start, end in stalls if end.query()) / 1000
            )
        return longest

    def _tell(self, seconds: float, stalled: float, advice: str | None) -> None:
        journal, usual, moved = self._journal, self._seconds[False], bytes_moved() - self._moved
        if usual:
            factor = median(self._seconds[True]) / median(usual)
            cost = f"an offloaded step takes {factor:.1f} times as long as the others"
        else:
            factor = seconds / max(seconds - stalled, seconds / 1000)
            cost, journal.slowdown_factor = f"an offloaded step takes {seconds:.2f} s", factor
            if factor >= 1.1:  # Kernels that use the host's memory in place show no wait.
                cost += f", at least {factor:.1f} times as long as without copies"
        is_first = not journal.slowdown
        journal.slowdown = f"{cost}, and copies {format_bytes(moved)}" if moved else cost
        journal.advice.instead_of_offloading = advice
        if is_first or factor > _REPEATED_ABOVE:
            logger.warning(
                f"{journal.prefix}{journal.slowdown}." + (f" To be faster, {advice}." if advice else "")
            )
        self._next_sample = min(self._offloaded * _SAMPLE_GROWTH, self._offloaded + _WIDEST_GAP)
