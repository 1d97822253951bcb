"""Share one device between threads that call `guard.run` at the same time."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import psutil
import torch

# After this many calls in a row have fitted, one more thread is let in at a time.
_CALLS_BEFORE_GROWING = 50
# A running call may itself be waiting for the one that wants to run, as a step that uses a thread pool
# does. So calls count as stalled once their threads have done no work for the first of these times, or
# none of them has ended in the second.
_IDLE_SECONDS = 1.5
_LONGEST_CALL_SECONDS = 600.0
_MAX_LAST_WAITS = 4  # For stalled calls, before a call gives up.


class ConcurrencyLimiter:
    """Lets calls run side by side until they crowd each other out, then fewer at once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._running: dict[int, CallSlot] = {}
        self._waiting_to_be_alone = 0
        self._limit: int | None = None
        self._calls_fitted = 0
        self._last_end = 0.0

    def is_inside(self) -> bool:
        """Whether the caller is part of a running call. On a GPU, a backward pass has a thread of its own."""
        if not self._running:
            return False
        return threading.get_ident() in self._running or torch._C._current_graph_task_id() != -1

    def enter(self, slot: CallSlot) -> None:
        with self._lock:
            if self._running or self._waiting_to_be_alone:
                self._wait_unless_stalled(self._has_room)
            self._admit(slot)
            slot.had_company = slot.was_shared = len(self._running) > 1

    def leave(self) -> None:
        with self._lock:
            self._running.pop(threading.get_ident(), None)
            self._calls_fitted, self._last_end = self._calls_fitted + 1, time.monotonic()
            if self._limit is not None and self._calls_fitted >= _CALLS_BEFORE_GROWING:
                self._limit, self._calls_fitted = self._limit + 1, 0
            self._changed.notify_all()

    def make_solitary(self, slot: CallSlot, patience: float = 0.0) -> bool:
        """Wait for the active calls to end, and `patience` seconds for stalled ones. True if all have."""
        with self._changed:
            del self._running[threading.get_ident()]
            self._limit = max(1, min(len(self._running), self._limit or len(self._running)))
            self._calls_fitted = 0
            self._waiting_to_be_alone += 1
            self._changed.notify_all()
            try:
                while patience and self._running and self._changed.wait(patience):
                    pass  # Each call that ends renews the patience.
                self._wait_unless_stalled(lambda: not self._active())
            finally:
                self._waiting_to_be_alone -= 1
                slot.is_solitary, slot.had_company = True, False
                self._admit(slot)
            return len(self._running) == 1

    def _admit(self, slot: CallSlot) -> None:
        for other in self._running.values():
            other.had_company = other.was_shared = True
        slot.is_stalled = False
        self._running[threading.get_ident()] = slot

    def _active(self) -> list[CallSlot]:
        return [slot for slot in self._running.values() if not slot.is_stalled]

    def _has_room(self) -> bool:
        active = self._active()
        if self._waiting_to_be_alone or any(slot.is_solitary for slot in active):
            return False
        return self._limit is None or len(active) < self._limit

    def _wait_unless_stalled(self, may_go_on: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not may_go_on():
            work = _work_done(self._active())
            if self._changed.wait_for(may_go_on, _IDLE_SECONDS):
                return
            is_overdue = time.monotonic() - max(began, self._last_end) > _LONGEST_CALL_SECONDS
            if is_overdue or work == _work_done(self._active()):
                for slot in self._active():
                    slot.is_stalled = True
                self._limit = None  # Or each later call that waits for another would stall too.
                self._changed.notify_all()


class CallSlot:
    """One call's time on the device. Enter it to wait until the limiter lets the call run."""

    had_company = False  # Another call has run since this one last waited to be alone.
    was_shared = False  # Another call has run at any time during this one.
    is_solitary = is_stalled = False
    _is_alone = True
    _last_waits = _MAX_LAST_WAITS

    def __init__(self, limiter: ConcurrencyLimiter) -> None:
        self._limiter, self.thread = limiter, threading.get_native_id()

    def __enter__(self) -> CallSlot:
        self._limiter.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._limiter.leave()

    def make_solitary(self) -> bool:
        """After a first OOM: if other calls were running, wait until none is at work, and say so."""
        if not self.had_company or self.is_solitary:
            return False
        self._is_alone = self._limiter.make_solitary(self)
        return True

    def wait_for_stalled(self, seconds: float) -> bool:
        """A last resort, since a call that looked stalled may only be slow. True if all have ended."""
        if (self._is_alone and not self.had_company) or not self._last_waits:
            return False
        self._last_waits -= 1
        self._is_alone = self._limiter.make_solitary(self, seconds)
        return self._is_alone


def _work_done(slots: list[CallSlot]) -> dict[CallSlot, float | None]:
    """The processor time of each call's thread."""
    seconds = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
    return {slot: seconds.get(slot.thread) for slot in slots}
