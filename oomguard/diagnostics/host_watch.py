"""Watches host memory from a training loop, to stop at a batch boundary before the process is killed."""

from __future__ import annotations

import enum
import gc
import logging
import math
import re
import shutil
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from oomguard.diagnostics.host_limits import (
    SHARED_MEMORY,
    Limit,
    ProcessMemory,
    find_limits,
    give_back,
    measure_holders,
    ranks_on_this_machine,
)
from oomguard.diagnostics.leaks import SizeEstimator, Trends, measure_variables
from oomguard.errors import Cause, Diagnosis
from oomguard.log import logger
from oomguard.model_index import CPU
from oomguard.objects import is_users
from oomguard.units import format_bytes, parse_bytes

# Decides whether the use of one limit keeps growing, and whether that calls for a warning or a stop.
#
# Only new peaks count. A steady run, however large or noisy, soon stops setting them, and so does one
# that fills and empties a buffer every epoch. A leak never does.

_LAST_RESERVE = 0.2  # Of the limit.
_MARGIN = 0.03  # Of the limit, kept free besides the room for a checkpoint.
_LARGEST_MARGIN = 4 * 2**30
_LARGEST_RESERVE = 0.25  # Of the limit.
_RISES_KEPT = 1024
_RECENT = 8
_WARM_UP_RISES = 2  # Any run grows once or twice: the optimizer's state, the loader's first batches.
_LAST_STRIDES = 3  # One until the next reading, one while the ranks agree, and one to spare.
_JUMP = 4  # Times the largest recent rise.


class Verdict(enum.IntEnum):
    """What to do about the use of a limit."""

    FINE = 0
    WARN = 1
    STOP = 2


class _Rise(NamedTuple):
    """The bytes and steps from one peak to the next."""

    size: int
    steps: int


class Peaks:
    """Records the rises from peak to peak in the use of one limit.

    If it `is_cautious`, only growth in or just before the last reserve counts. A cache may level off.
    """

    def __init__(self, limit: int, checkpoint_bytes: int, is_cautious: bool = False) -> None:
        self._limit, self._is_cautious = limit, is_cautious
        margin = min(limit * _MARGIN, _LARGEST_MARGIN)
        self._reserve = min(margin + checkpoint_bytes, limit * _LARGEST_RESERVE)
        self._smallest_rise = margin / 8
        self._rises: deque[_Rise] = deque(maxlen=_RISES_KEPT)
        self._peak: int | None = None
        self._peak_step = 0

    def add(self, step: int, used: int) -> bool:
        """Record a reading. Returns True for the first, for a new peak, and for one past the limit."""
        if self._peak is not None:
            if used < self._peak + self._smallest_rise:
                return used >= self._limit
            self._rises.append(_Rise(used - self._peak, step - self._peak_step))
        self._peak, self._peak_step = used, step
        return True

    def restart_from(self, used: int) -> None:
        """Memory was given back: forget the rises that this undid, and count new ones from here."""
        freed = (self._peak or 0) - used
        while self._rises and self._rises[-1].size <= freed:
            freed -= self._rises.pop().size
        self._peak = used

    def verdict(self, used: int) -> Verdict:
        if used >= self._limit and not self._is_cautious:
            return Verdict.STOP
        stride, spare = self._stride(), self.spare(used)
        # Growth matters when it is large beside the room left: a slight creep at 98% is no emergency.
        grown = stride * (len(self._rises) - _WARM_UP_RISES)
        if grown < (self._limit - used) / 4:
            return Verdict.FINE
        if self._is_cautious:
            room, last = self._limit - used, max(self._reserve, _LAST_STRIDES * stride)
            return Verdict((room <= last) + (room <= 2 * last)) if stride else Verdict.FINE
        if spare <= 2 * stride:
            return Verdict.STOP
        if spare <= grown and spare <= max(self._limit * _LAST_RESERVE, 4 * stride):
            return Verdict.WARN
        return Verdict.FINE

    def spare(self, used: int) -> float:
        """The bytes that are left besides the reserve for a checkpoint."""
        return self._limit - self._reserve - used

    @property
    def rate(self) -> float:
        """Bytes a step over the recent peaks, or 0 without lasting growth."""
        if len(self._rises) <= _WARM_UP_RISES:
            return 0
        # The first rise is left out: it holds the warm-up, or the steady time before the growth.
        recent = list(self._rises)[1:][-_RECENT:]
        return sum(rise.size for rise in recent) / sum(rise.steps for rise in recent)

    def steps_left(self, used: int) -> int:
        return math.floor(max(self._limit - used, 0) / self.rate)

    def _stride(self) -> float:
        """The size to expect of the next rise."""
        if len(self._rises) <= _WARM_UP_RISES:
            return 0
        *earlier, latest = (rise.size for rise in list(self._rises)[-_RECENT:])
        if latest > _JUMP * max(earlier):  # Such as the first validation. It counts if it happens again.
            return 0
        slowing = min(latest / earlier[-1], 1)
        return min(latest, max(earlier)) * slowing


# Explains why a DataLoader worker died, and how much memory the prefetched batches take.

FEWER_IN_FLIGHT = "Lower num_workers, prefetch_factor or the batch size."
COPIED_BY_WORKERS = (
    "A forked worker copies every page of Python objects that it reads, so keep a dataset's lists and "
    "dicts in NumPy or Arrow arrays. Each worker also has its own shuffle buffers and caches."
)
_LARGER_SHARED_MEMORY = (
    "Or enlarge it: --shm-size for Docker, or an emptyDir with medium: Memory at /dev/shm for Kubernetes."
)

# What torch's errors say, what that means, and the way out. The first match counts.
_FAILURES = (
    (
        r"killed by signal: Bus error",
        "died of a bus error, which nearly always means that shared memory is full",
        _LARGER_SHARED_MEMORY,
    ),
    (
        r"unable to (allocate shared memory|(write to|resize) file </torch_)"
        r"|Couldn't open shared file mapping",
        "ran out of shared memory",
        _LARGER_SHARED_MEMORY,
    ),
    (
        r"killed by signal: Killed",
        "was killed (SIGKILL), which is what the kernel does when host memory runs out",
        COPIED_BY_WORKERS,
    ),
    (
        r"Caught (_Array|Arrow)?MemoryError|can't allocate memory|Cannot allocate memory|bad_alloc"
        r"|DefaultCPUAllocator: not enough memory",
        "ran out of host memory",
        COPIED_BY_WORKERS,
    ),
    (
        # Off the main thread and on Windows, torch does not learn how a worker ended.
        r"(?s)\A(?!.*(killed by signal|with exit code)).*\) exited unexpectedly",
        "ended without a reason, as it does when it is killed for lack of host memory or shared memory",
        COPIED_BY_WORKERS,
    ),
)
_LONGEST_CHAIN = 16

# Built-in errors take no weak reference, and a strong one would keep their frames alive.
_explained: deque[tuple[int, int]] = deque(maxlen=64)


def explain_loader_failure(error: BaseException, loaders: Sequence[Any] = ()) -> bool:
    """If `error` is a loader worker's death for lack of memory, log why, once, and return True."""
    messages = [(link, str(link)) for link in _chain(error)]
    about_workers = [(link, message) for link, message in messages if "DataLoader worker" in message]
    text = "\n".join(message for _, message in about_workers)
    for pattern, what, advice in _FAILURES:
        if re.search(pattern, text):
            origin, message = about_workers[-1]  # The same, however often the error is wrapped.
            if (key := (id(origin), hash(message))) not in _explained:
                _explained.append(key)
                facts = describe_prefetch(loaders)
                if SHARED_MEMORY.is_dir():
                    total, _, free = map(format_bytes, shutil.disk_usage(SHARED_MEMORY))
                    facts.append(f"{SHARED_MEMORY} has {free} free of {total}.")
                lines = (f"oomguard: a loader worker {what}.", " ".join(facts), f"{FEWER_IN_FLIGHT} {advice}")
                logger.error("\n".join(filter(None, lines)))
            return True
    return False


def describe_prefetch(loaders: Sequence[Any], batch_bytes: int = 0) -> list[str]:
    """A sentence for each setting of workers among `loaders`, or among all live loaders if they have none."""
    sentences = []
    for workers, prefetch in _worker_settings(loaders) or _worker_settings(_live_loaders()):
        count = workers * prefetch
        size = f" x {format_bytes(batch_bytes)} = {format_bytes(count * batch_bytes)}" if batch_bytes else ""
        sentences.append(
            f"A loader with num_workers={workers} and prefetch_factor={prefetch} keeps up to "
            f"{count} batches{size} in shared memory."
        )
    return sentences


def _worker_settings(loaders: Sequence[Any]) -> list[tuple[int, int]]:
    found = {(_setting(one, "num_workers"), _setting(one, "prefetch_factor")) for one in loaders}
    return sorted((workers, prefetch) for workers, prefetch in found if workers and prefetch)


def _setting(loader: object, name: str) -> Any:
    """Frameworks take any iterable as a loader, and an iterator keeps its settings under private names."""
    return getattr(loader, f"_{name}" if isinstance(loader, _BaseDataLoaderIter) else name, None)


def _live_loaders() -> list[Any]:
    """All loaders and their iterators. `for batch in DataLoader(...)` keeps only the iterator alive."""
    classes: list[type] = [DataLoader, _BaseDataLoaderIter]
    for known in classes:
        classes.extend(known.__subclasses__())
    # Unlike `get_objects`, this changes no reference counts, so it copies no page shared with a worker.
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


_FIRST_READINGS = 4  # Taken at every step, since no rate is known yet.
# However near the limit, a use that is not rising is read no more often than one of these allows.
_QUIET_CHECKS, _QUIET_SECONDS = 4, 0.1
_BREAKDOWNS = 4
_NEAR = 0.5  # Of a limit. Below it, a cautious watch does not look for who holds the memory.
_MAIN = "the main process"
_CHILDREN = "loader workers and other child processes"
_SHARED = "shared memory"
_OTHERS = "other processes"

_ADVICE = {
    _MAIN: (
        "Look for a list, cache or metric that keeps something from every step, and for a dataset or "
        "shuffle buffer that is read into memory."
    ),
    _CHILDREN: f"{COPIED_BY_WORKERS} {FEWER_IN_FLIGHT}",
    _SHARED: f"{FEWER_IN_FLIGHT} A batch that is kept stays in shared memory: keep a clone of what you need.",
    _OTHERS: "They are outside this process tree: other jobs or ranks, or Ray's workers and object store.",
}
# Ranks that leak alike each see the rest as other processes, so a small share of the growth is enough.
_OWN_SHARE = 0.1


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
        self._readers: list[_LimitReader] = []
        self._trends = Trends()
        self._checks = 0  # Rates count these, since the caller's step stands still during validation.
        self._warned, self._ahead = False, 0

    def check(
        self,
        step: int,
        batch_bytes: Callable[[], int],
        loaders: Callable[[], Sequence[Any]] = tuple,
        ahead: int = 0,
    ) -> Diagnosis | None:
        """Call before each batch. A diagnosis means: write a checkpoint and stop within `ahead` batches."""
        self._ahead = ahead
        if not self._readers:  # Not in `__init__`, which may run in another process.
            reserve = _checkpoint_bytes(self._model) if self._reserve is None else self._reserve
            self._readers = [
                _LimitReader(one, reserve, self._is_cautious) for one in find_limits(self._limit)
            ]
        self._checks += 1
        for reader in self._readers:
            if not reader.has_new_peak(self._checks):
                continue
            verdict = self._judge(reader, step)
            if verdict is Verdict.FINE:
                continue
            attribute = self._attribute(reader)
            diagnosis = reader.diagnose(step, attribute, describe_prefetch(loaders(), batch_bytes()))
            if not self._warned:  # Also just before a stop: the process may be killed while it saves.
                self._warned = True
                logger.warning(f"oomguard: {diagnosis.text}")
            if verdict is Verdict.STOP:
                return diagnosis
        return None

    def _judge(self, reader: _LimitReader, step: int) -> Verdict:
        """Decide what a new peak calls for, after freeing all the memory that can be freed."""
        is_near = not self._is_cautious or reader.used > reader.limit.size * _NEAR
        if is_near and reader.take_breakdown_if_due(step):
            self._measure_variables()
        if self._called_for(reader) is Verdict.FINE:
            return Verdict.FINE
        give_back(room=reader.limit.size - reader.used)
        reader.measure()
        verdict = self._called_for(reader)
        if verdict is Verdict.STOP and self._is_cautious and not reader.is_own_growth():
            return Verdict.FINE if self._warned else Verdict.WARN
        return verdict

    def _called_for(self, reader: _LimitReader) -> Verdict:
        used = reader.used + int(self._ahead * reader.peaks.rate)
        verdict = min(reader.peaks.verdict(used), Verdict.STOP if reader.limit.kills else Verdict.WARN)
        return Verdict.FINE if verdict is Verdict.WARN and self._warned else verdict

    def _attribute(self, reader: _LimitReader) -> tuple[str, float] | None:
        """The variable that grows fastest, unless it is too slow to be the cause, as a list of losses is."""
        self._measure_variables()
        fastest = self._trends.fastest(self._checks)
        return fastest if fastest and fastest[1] >= reader.peaks.rate / 10 else None

    def _measure_variables(self) -> None:
        sizes = measure_variables(self._model, SizeEstimator(CPU, python_objects=True))
        self._trends.add(sizes, self._checks)


class _LimitReader:
    """Reads the use of one limit, more often the nearer the limit is and the faster the use grows."""

    def __init__(self, limit: Limit, checkpoint_bytes: int, is_cautious: bool) -> None:
        self.limit = limit
        self.peaks = Peaks(limit.size, checkpoint_bytes, is_cautious)
        self.used = 0
        self._read_at = 0
        self._read_time = self._due_check = self._due_time = 0.0
        self._breakdown_used: int | None = None
        self._breakdowns: deque[Breakdown] = deque(maxlen=_BREAKDOWNS)

    def has_new_peak(self, check: int) -> bool:
        now = time.monotonic()
        rested = check - self._read_at >= _QUIET_CHECKS or now - self._read_time >= _QUIET_SECONDS
        if check < self._due_check and not (rested and now >= self._due_time):
            return False
        used = self.limit.estimate()
        rate = max((used - self.used) / (check - self._read_at), 1)
        self._due_check = check + (self.peaks.spare(used) / 8 / rate if check >= _FIRST_READINGS else 0)
        self._due_time = now + self.limit.safe_pause(used)
        self.used, self._read_at, self._read_time = used, check, now
        return self.peaks.add(check, used)

    def measure(self) -> None:
        self.used = self.limit.measure()
        self.peaks.restart_from(self.used)

    def take_breakdown_if_due(self, step: int) -> bool:
        """A breakdown is slow, so each waits until a sixth of the room has gone since the last."""
        room = max(self.limit.size - self.used, self.limit.size / 20)
        if self._breakdown_used is None and room > self.used:  # Far from the limit, even the first waits.
            self._breakdown_used = self.used
        if self._breakdown_used is not None and self.used - self._breakdown_used < room / 6:
            return False
        self._breakdown_used = self.used
        self._breakdowns.append(Breakdown(step, self.used, measure_holders()))
        return True

    def is_own_growth(self) -> bool:
        """Whether this job has caused at least half of the latest growth. Its ranks may leak alike."""
        lower = (one for one in reversed(self._breakdowns) if self.used - one.used > self.limit.size / 200)
        if (before := next(lower, None)) is None:
            return False
        own = measure_holders().total - before.holders.total
        return 2 * own * ranks_on_this_machine() >= self.used - before.used

    def diagnose(self, step: int, attribute: tuple[str, float] | None, prefetch: Sequence[str]) -> Diagnosis:
        headline = f"host memory is at {self.limit.describe(self.used)} at step {step}"
        before = None
        if rate := self.peaks.rate:
            before = next(iter(self._breakdowns), None)
            left = self.peaks.steps_left(self.used)
            headline += f" and grows by {format_bytes(rate)} a step: about {left} steps left"
        found = blame(before, Breakdown(step, self.used, measure_holders()), attribute, prefetch)
        return Diagnosis(found.cause, f"{headline}.\n{found.text}")


def _checkpoint_bytes(model: nn.Module) -> int:
    """The size of the parameters and Adam's moments. Lightning builds a whole checkpoint in memory."""
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    return sum(p.numel() * p.element_size() * (3 if p.requires_grad else 1) for p in parameters)


@dataclass(frozen=True)
class Breakdown:
    """Records which processes held the host's memory at one step."""

    step: int
    used: int  # As the limit counts it, which may include other processes.
    holders: ProcessMemory

    def shares(self) -> dict[str, int]:
        own = self.holders
        others = max(self.used - own.total, 0)
        return {_MAIN: own.main, _CHILDREN: own.children, _SHARED: own.shared, _OTHERS: others}


def blame(
    before: Breakdown | None, now: Breakdown, attribute: tuple[str, float] | None, prefetch: Sequence[str]
) -> Diagnosis:
    """Name the processes that have grown since `before`, or the largest if nothing has grown."""
    shares = now.shares()
    held = [f"{name} {format_bytes(size)}" for name, size in shares.items() if size >= now.used / 200]
    lines = [" ".join([f"Held by: {', '.join(held)}.", *prefetch])]
    cause: Cause = "unknown"
    if before is None or now.used <= before.used:
        holder = max(shares, key=shares.__getitem__)
    else:
        growth = {name: size - before.shares()[name] for name, size in shares.items()}
        holder, cause = _grower(growth), "leak"
        lines.append(f"The growth is in {holder}: {format_bytes(growth[holder])} since step {before.step}.")
        if attribute is not None and holder in (_MAIN, _SHARED):
            lines[-1] += f" `{attribute[0]}` grows by {format_bytes(attribute[1])} a step."
    lines.append(_ADVICE[holder])
    return Diagnosis("other_process" if holder == _OTHERS else cause, "\n".join(lines))


def _grower(growth: dict[str, int]) -> str:
    own = (_MAIN, _CHILDREN, _SHARED)
    if growth[_OTHERS] > 0 and sum(growth[name] for name in own) < _OWN_SHARE * sum(growth.values()):
        return _OTHERS
    return max(own, key=growth.__getitem__)


# Watches host memory from a thread, for code that has no batch boundaries to stop at.

_BLOCK_RESERVE = 0.25  # Of the limit.
_SMALLEST_LOGGED_RISE = 0.005  # Of the limit.
_SHORTEST_PAUSE = 0.01
_READINGS_KEPT = 64


@contextmanager
def watch_host_memory(limit: int | str | None = None) -> Iterator[None]:
    """Log the line that is running as host memory nears its limit, so that a kill leaves its reason.

    Args:
        limit: Bytes, or a size such as "12GiB", for this process and its children. By default, the
            limits of the cgroups, the machine and Ray.
    """
    size = None if limit is None or limit == "auto" else parse_bytes(limit, "limit")
    if size == 0:
        raise ValueError(f'limit={limit!r} is not allowed. Give a size above 0 such as "12GiB", or None.')
    loggers = [_LimitLogger(found, threading.get_ident()) for found in find_limits(size)]
    ended = threading.Event()
    thread = threading.Thread(target=_watch, args=(loggers, ended), name="oomguard-host-memory", daemon=True)
    thread.start()
    try:
        yield
    except Exception as error:
        explain_loader_failure(error)
        raise
    finally:
        ended.set()
        thread.join()


def _watch(loggers: list[_LimitLogger], ended: threading.Event) -> None:
    pause = 0.0
    while not ended.wait(max(pause, _SHORTEST_PAUSE)):
        pause = min(one.poll() for one in loggers)


class _LimitLogger:
    """Logs each time the room below a limit halves, so that the last line is from just before the kill."""

    def __init__(self, limit: Limit, thread: int) -> None:
        self._limit = limit
        self._thread = thread
        used = limit.estimate()
        self._readings = deque([(time.monotonic(), used)], maxlen=_READINGS_KEPT)
        self._next = max(self._halfway_from(used), limit.size * (1 - _BLOCK_RESERVE))

    def poll(self) -> float:
        """Take a reading, and return the seconds until the next is due."""
        used = self._limit.estimate()
        self._readings.append((time.monotonic(), used))
        if used >= self._next:
            self._log(used)
            # Only a given limit can be passed. One line past it is enough.
            self._next = self._halfway_from(used) if used < self._limit.size else float("inf")
        return self._limit.safe_pause(used) if used < self._limit.size else 1.0

    def _halfway_from(self, used: int) -> float:
        return used + max((self._limit.size - used) / 2, self._limit.size * _SMALLEST_LOGGED_RISE)

    def _log(self, used: int) -> None:
        # The rate starts at the last of the lowest readings, so that a steady time does not dilute it.
        *earlier, (now, _) = self._readings
        floor = min(size for _, size in earlier) + self._limit.size * _SMALLEST_LOGGED_RISE / 2
        since, start = next(reading for reading in reversed(earlier) if reading[1] <= floor)
        rate = max(used - start, 1) / max(now - since, _SHORTEST_PAUSE)
        logger.warning(
            f"oomguard: host memory is at {self._limit.describe(used)} and grows by {format_bytes(rate)} "
            f"a second: about {max(self._limit.size - used, 0) / rate:.1f} s left.\n"
            f"Running {_running_line(self._thread)}"
        )
        for handler in (*logger.handlers, *logging.root.handlers):
            handler.flush()


def _running_line(thread: int) -> str:
    """The thread's innermost line of the user's own code, and the library call that it is in."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    innermost = stack[-1]
    own = next((frame for frame in reversed(stack) if is_users(frame.filename)), innermost)
    line = f"{own.filename}:{own.lineno} in {own.name}" + (f": {own.line}" if own.line else "")
    return line if own is innermost else f"{line}\n(inside {innermost.name}, {innermost.filename})"
