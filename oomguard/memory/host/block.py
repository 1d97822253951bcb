"""Watches host memory from a thread, for code that has no batch boundaries to stop at."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from oomguard.introspection.objects import is_users
from oomguard.log import logger
from oomguard.memory.host.limits import Limit, find_limits
from oomguard.memory.host.loaders import explain_loader_failure
from oomguard.units import format_bytes, parse_bytes

_NEAR = 0.25  # Of the limit.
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
        self._next = max(self._halfway_from(used), limit.size * (1 - _NEAR))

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
