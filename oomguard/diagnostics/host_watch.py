"""Watches host memory, to warn and to stop at a batch boundary before the kernel kills the process.

Only new peaks count as growth. A steady run, however large or noisy, soon stops setting them, and so does one
that fills and empties a buffer every epoch. A leak never does. So the watch misses growth below an earlier
peak, a single jump past the limit, and growth that takes all the room within three steps.
"""

from __future__ import annotations

import enum
import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from oomguard.diagnostics.host_limits import Limit, find_limits, ranks_on_this_machine
from oomguard.diagnostics.leaks import HeldMemory, SizeEstimator, measure_variables
from oomguard.diagnostics.processes import give_back, measure_holders
from oomguard.diagnostics.workers import (
    COPIED_BY_WORKERS,
    FEWER_IN_FLIGHT,
    describe_prefetch,
    explain_loader_failure,
)
from oomguard.errors import Cause, Diagnosis
from oomguard.log import logger
from oomguard.model_index import CPU
from oomguard.objects import is_users
from oomguard.tensors import total_bytes
from oomguard.units import format_bytes, parse_bytes

_MARGIN, _LARGEST_MARGIN = 0.03, 4 * 2**30  # Of the limit, kept free besides the room for a checkpoint.
_LARGEST_RESERVE = 0.25  # Of the limit, for that margin and the checkpoint together.
_EARLY_WARNING = 0.2  # Of the limit: how long before the stop an eager watch warns.
_RISES_KEPT, _RECENT_RISES = 1024, 8
_WARM_UP_RISES = 2  # Any run grows once or twice: the optimizer's state, the loader's first batches.
_LAST_RISES = 3  # One until the next reading, one while the ranks agree, and one to spare.
_JUMP = 4  # A rise this many times the largest recent one is taken to happen only once.

_FIRST_READINGS = 4  # Taken at every batch, since no rate is known yet.
# However near the limit, a use that is not rising is read no more often than one of these allows.
_QUIET_BATCHES, _QUIET_SECONDS = 4, 0.1
_BREAKDOWNS_KEPT = 4
# Ranks that leak alike each see the rest as other processes, so a small share of the growth is enough.
_OWN_SHARE = 0.1

_MAIN, _WORKERS = "the main process", "loader workers and other child processes"
_SHARED, _OTHERS = "shared memory", "other processes"
_ADVICE = {
    _MAIN: (
        "Look for a list, cache or metric that keeps something from every step, and for a dataset or "
        "shuffle buffer that is read into memory."
    ),
    _WORKERS: f"{COPIED_BY_WORKERS} {FEWER_IN_FLIGHT}",
    _SHARED: f"{FEWER_IN_FLIGHT} A batch that is kept stays in shared memory: keep a clone of what you need.",
    _OTHERS: "They are outside this process tree: other jobs or ranks, or Ray's workers and object store.",
}


class Action(enum.IntEnum):
    """This is what the use of a limit calls for."""

    NONE = 0
    WARN = 1
    STOP = 2


class Peaks:
    """Records the rises from peak to peak in the use of one limit, and decides what they call for.

    An eager watch warns early, and stops when two more rises would use up the reserve. A cautious one acts
    only in or just before the reserve, since a cache may yet level off.
    """

    def __init__(self, limit: int, checkpoint_bytes: int, is_cautious: bool = False) -> None:
        self._limit, self._is_cautious = limit, is_cautious
        margin = min(limit * _MARGIN, _LARGEST_MARGIN)
        self.reserve = min(margin + checkpoint_bytes, limit * _LARGEST_RESERVE)
        self._smallest_rise = margin / 8
        self.rises: deque[tuple[int, int]] = deque(maxlen=_RISES_KEPT)  # The bytes and batches of each.
        self._peak: int | None = None
        self._peak_at = 0

    def add(self, batch: int, used: int) -> bool:
        """Record a reading. Returns True for the first, for a new peak, and for one past the limit."""
        if self._peak is not None:
            if used < self._peak + self._smallest_rise:
                return used >= self._limit
            self.rises.append((used - self._peak, batch - self._peak_at))
        self._peak, self._peak_at = used, batch
        return True

    def restart_from(self, used: int) -> None:
        """Memory was given back: forget the rises that this undid, and count new ones from here."""
        freed = (self._peak or 0) - used
        while self.rises and self.rises[-1][0] <= freed:
            freed -= self.rises.pop()[0]
        self._peak = used

    def action(self, used: int) -> Action:
        room, rise = self._limit - used, self._next_rise()
        if room <= 0 and not self._is_cautious:
            return Action.STOP
        # Growth matters when it is large beside the room left: a slight creep at 98% is no emergency.
        grown = rise * (len(self.rises) - _WARM_UP_RISES)
        if not rise or grown < room / 4:
            return Action.NONE
        if self._is_cautious:
            stop_at = max(self.reserve, _LAST_RISES * rise)
            warn_at = 2 * stop_at
        else:
            stop_at = self.reserve + 2 * rise
            warn_at = self.reserve + min(grown, max(self._limit * _EARLY_WARNING, 4 * rise))
        return Action.STOP if room <= stop_at else Action.WARN if room <= warn_at else Action.NONE

    @property
    def rate(self) -> float:
        """The bytes a batch over the recent peaks, or 0 without lasting growth."""
        if len(self.rises) <= _WARM_UP_RISES:
            return 0
        # The first rise is left out: it holds the warm-up, or the steady time before the growth.
        recent = list(self.rises)[1:][-_RECENT_RISES:]
        return sum(size for size, _ in recent) / sum(batches for _, batches in recent)

    def _next_rise(self) -> float:
        if len(self.rises) <= _WARM_UP_RISES:
            return 0
        *earlier, latest = (size for size, _ in list(self.rises)[-_RECENT_RISES:])
        if latest > _JUMP * max(earlier):  # Such as the first validation. It counts if it happens again.
            return 0
        slowing = min(latest / earlier[-1], 1)
        return min(latest, max(earlier)) * slowing


class _Breakdown(NamedTuple):
    """Records which processes and variables held the host's memory before one batch."""

    step: int
    batch: int
    used: int  # As the limit counts it, which may include other processes.
    own: dict[str, int]  # By `_MAIN`, `_WORKERS` and `_SHARED`.
    variables: dict[str, HeldMemory]

    @property
    def shares(self) -> dict[str, int]:
        return self.own | {_OTHERS: max(self.used - sum(self.own.values()), 0)}


class _Gauge:
    """Reads the use of one limit, more often the nearer the limit is and the faster the use grows."""

    def __init__(self, limit: Limit, peaks: Peaks) -> None:
        self.limit, self.peaks, self.used = limit, peaks, 0
        self.breakdowns: deque[_Breakdown] = deque(maxlen=_BREAKDOWNS_KEPT)
        self._read_at = 0
        self._read_time = self._due_batch = self._due_time = 0.0

    def has_new_peak(self, batch: int) -> bool:
        now = time.monotonic()
        has_rested = batch - self._read_at >= _QUIET_BATCHES or now - self._read_time >= _QUIET_SECONDS
        if batch < self._due_batch and not (has_rested and now >= self._due_time):
            return False
        used = self.limit.estimate()
        rate = max((used - self.used) / (batch - self._read_at), 1)
        spare = self.limit.size - self.peaks.reserve - used
        self._due_batch = batch + (spare / 8 / rate if batch >= _FIRST_READINGS else 0)
        self._due_time = now + self.limit.safe_pause(used)
        self.used, self._read_at, self._read_time = used, batch, now
        return self.peaks.add(batch, used)


class HostWatch:
    """Warns once as a limit on host memory nears, and says when the run must stop.

    Args:
        limit: In bytes, for this process and its children. `None` watches the system's limits.
        last_reserve: The bytes that writing a checkpoint takes. If given, the watch is cautious: it stops
            only a run that is itself still growing, when little more than that is left.
    """

    def __init__(self, limit: int | None, model: nn.Module, last_reserve: int | None = None) -> None:
        self._limit, self._model = limit, model
        self._reserve, self._is_cautious = last_reserve, last_reserve is not None
        self._gauges: list[_Gauge] = []
        self._batches = 0  # Rates count these, since the caller's step stands still during validation.
        self._has_warned = False

    def check(
        self,
        step: int,
        batch_bytes: Callable[[], int],
        loaders: Callable[[], Sequence[Any]] = tuple,
        ahead: int = 0,
    ) -> Diagnosis | None:
        """Call before each batch. A diagnosis means: write a checkpoint and stop within `ahead` batches."""
        self._batches += 1
        for gauge in self._gauges or self._find_limits():
            if gauge.has_new_peak(self._batches) and (action := self._decide(gauge, step, ahead)):
                diagnosis = self._diagnose(gauge, step, describe_prefetch(loaders(), batch_bytes()))
                if not self._has_warned:  # Also just before a stop: the process may be killed while it saves.
                    self._has_warned = True
                    logger.warning(f"oomguard: {diagnosis.text}")
                if action is Action.STOP:
                    return diagnosis
        return None

    def _find_limits(self) -> list[_Gauge]:
        """This is not done in `__init__`, which may run in another process."""
        reserve = self._reserve
        if reserve is None:  # Lightning builds a whole checkpoint in memory: the weights and Adam's moments.
            parameters = list(self._model.parameters())
            reserve = total_bytes(parameters) + 2 * total_bytes(p for p in parameters if p.requires_grad)
        limits = find_limits(self._limit)
        self._gauges = [_Gauge(one, Peaks(one.size, reserve, self._is_cautious)) for one in limits]
        return self._gauges

    def _decide(self, gauge: _Gauge, step: int, ahead: int) -> Action:
        """Decide what a new peak calls for. Before any action, free all the memory that can be freed."""

        def called_for(most: Action) -> Action:
            action = min(gauge.peaks.action(gauge.used + int(ahead * gauge.peaks.rate)), most)
            return Action.NONE if action is Action.WARN and self._has_warned else action

        if self._is_breakdown_due(gauge):
            gauge.breakdowns.append(self._breakdown(gauge, step))
        most = Action.STOP if gauge.limit.kills else Action.WARN
        if not called_for(most):
            return Action.NONE
        give_back(room=gauge.limit.size - gauge.used)
        gauge.used = gauge.limit.measure()
        gauge.peaks.restart_from(gauge.used)
        if self._is_cautious and called_for(most) is Action.STOP and not _is_own_growth(gauge):
            most = Action.WARN
        return called_for(most)

    def _is_breakdown_due(self, gauge: _Gauge) -> bool:
        """A breakdown is slow, so the first waits for growth, and each later one for a sixth of the room."""
        size, used = gauge.limit.size, gauge.used
        if not gauge.peaks.rises or (self._is_cautious and used < size / 2):
            return False
        return not gauge.breakdowns or used - gauge.breakdowns[-1].used >= max(size - used, size / 20) / 6

    def _breakdown(self, gauge: _Gauge, step: int) -> _Breakdown:
        holders = measure_holders()
        own = {_MAIN: holders.main, _WORKERS: holders.children, _SHARED: holders.shared}
        variables = measure_variables(self._model, SizeEstimator(CPU, python_objects=True))
        return _Breakdown(step, self._batches, gauge.used, own, variables)

    def _diagnose(self, gauge: _Gauge, step: int, prefetch: Sequence[str]) -> Diagnosis:
        """Name the processes that have grown, or the largest if nothing has."""
        now, rate = self._breakdown(gauge, step), gauge.peaks.rate
        headline = f"host memory is at {gauge.limit.describe(now.used)} at step {step}"
        if rate:
            left = int(max(gauge.limit.size - now.used, 0) / rate)
            headline += f" and grows by {format_bytes(rate)} a step: about {left} steps left"
        held = [f"{name} {format_bytes(size)}" for name, size in now.shares.items() if size >= now.used / 200]
        lines = [f"{headline}.", " ".join([f"Held by: {', '.join(held)}.", *prefetch])]
        cause: Cause = "unknown"
        holder = max(now.shares, key=now.shares.__getitem__)
        if earlier := [one for one in gauge.breakdowns if rate and one.used < now.used]:
            growth = {name: size - earlier[0].shares[name] for name, size in now.shares.items()}
            is_others = growth[_OTHERS] > max((1 - _OWN_SHARE) * sum(growth.values()), 0)
            holder, cause = _OTHERS if is_others else max(now.own, key=growth.__getitem__), "leak"
            size, since = format_bytes(growth[holder]), earlier[0].step
            variable = _growing_variable(earlier, now, rate) if holder in (_MAIN, _SHARED) else ""
            lines.append(f"The growth is in {holder}: {size} since step {since}. {variable}".strip())
        return Diagnosis(
            "other_process" if holder == _OTHERS else cause, "\n".join([*lines, _ADVICE[holder]])
        )


def _is_own_growth(gauge: _Gauge) -> bool:
    """Whether this job has caused at least half of the latest growth. Its ranks may leak alike."""
    lower = [one for one in gauge.breakdowns if gauge.used - one.used > gauge.limit.size / 200]
    if not lower:
        return False
    own = measure_holders().total - sum(lower[-1].own.values())
    return 2 * own * ranks_on_this_machine() >= gauge.used - lower[-1].used


def _growing_variable(earlier: Sequence[_Breakdown], now: _Breakdown, total_rate: float) -> str:
    """Name the variable that grows fastest, unless it is too slow to be the cause, as a list of losses is."""
    rates = {
        name: (now.variables[name].bytes - then.bytes) / max(now.batch - one.batch, 1)
        for one in reversed(earlier)  # So the oldest measurement of each variable counts.
        for name, then in one.variables.items()
        if name in now.variables
    }
    name = max(rates, key=rates.__getitem__, default=None)
    if name is None or rates[name] < total_rate / 10:
        return ""
    return f"`{name}` grows by {format_bytes(rates[name])} a step."


_BLOCK_RESERVE = 0.25  # Of the limit. Nothing is logged while more is left.
_SMALLEST_LOGGED_RISE = 0.005  # Of the limit.
_SHORTEST_PAUSE = 0.01


@contextmanager
def watch_host_memory(limit: int | str | None = None) -> Iterator[None]:
    """Log the line that is running as host memory nears its limit, so that a kill leaves its reason.

    This is for code that has no batch boundaries to stop at. It follows the thread that enters the block, and
    cannot log while a C call holds the GIL.

    Args:
        limit: Bytes, or a size such as "12GiB", for this process and its children. By default, the
            limits of the cgroups, the machine and Ray.
    """
    size = None if limit is None or limit == "auto" else parse_bytes(limit, "limit")
    if size == 0:
        raise ValueError(f'limit={limit!r} is not allowed. Give a size above 0 such as "12GiB", or None.')
    readers = [_readings(one, one.estimate(), threading.get_ident()) for one in find_limits(size)]
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(max(min(map(next, readers)), _SHORTEST_PAUSE)):
            pass

    thread = threading.Thread(target=poll, name="oomguard-host-memory", daemon=True)
    thread.start()
    try:
        yield
    except Exception as error:
        explain_loader_failure(error)
        raise
    finally:
        ended.set()
        thread.join()


def _readings(limit: Limit, used: int, thread: int) -> Iterator[float]:
    """Yield the pause until each next reading. Log whenever the room has halved, up to the kill."""
    logged, began = used, time.monotonic()
    while True:
        yield limit.safe_pause(used) if used < limit.size else 1.0
        before, since, began = used, began, time.monotonic()
        used = limit.estimate()
        rise = max((limit.size - logged) / 2, limit.size * _SMALLEST_LOGGED_RISE)
        if used >= max(logged + rise, limit.size * (1 - _BLOCK_RESERVE)):
            logged = used if used < limit.size else sys.maxsize  # One line past a given limit is enough.
            rate = max(used - before, 1) / (time.monotonic() - since)
            logger.warning(
                f"oomguard: host memory is at {limit.describe(used)} and grows by {format_bytes(rate)} "
                f"a second: about {max(limit.size - used, 0) / rate:.1f} s left.\n"
                f"Running {_running_line(thread)}"
            )
            for handler in (*logger.handlers, *logging.root.handlers):
                handler.flush()  # The last line must survive the kill.


def _running_line(thread: int) -> str:
    """Give the thread's innermost line of the user's own code, and the library call that it is in."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    innermost = stack[-1]
    own = next((frame for frame in reversed(stack) if is_users(frame.filename)), innermost)
    line = f"{own.filename}:{own.lineno} in {own.name}" + (f": {own.line}" if own.line else "")
    return line if own is innermost else f"{line}\n(inside {innermost.name}, {innermost.filename})"
