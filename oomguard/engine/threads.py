"""Threads that call `guard.run` share one device: side by side at first, and in turns after an OOM."""

from __future__ import annotations

import threading

from oomguard.tensors import is_in_backward

# A running call may itself be waiting for the next, as a step that uses a thread pool does. So a call waits
# for its turn only as long as some other call ends within this time.
TURN_SECONDS = 2.0
_CALLS_IN_TURNS = 50  # After these, the calls try side by side again.


class Threads:
    """Keeps track of the guarded calls that are running, and makes them take turns when they must."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.a_call_has_ended = threading.Condition(self.lock)
        self.running: dict[int, Turn] = {}
        # The calls that wait to be alone, in order. Otherwise a thread that calls in a loop would always win.
        self.queue: list[Turn] = []
        # For so many more calls, each waits for the others, with this timeout.
        self.calls_in_turns, self.timeout = 0, 0.0

    def is_inside(self) -> bool:
        """Whether the caller is part of a running call. On a GPU, a backward pass has a thread of its own."""
        return threading.get_ident() in self.running or is_in_backward()


class Turn:
    """One call's time on the device. Entering it waits until the call may run.

    Attributes:
        was_shared: Another call has run at some time during this one.
        ran_concurrently: Another call has run since this one last waited to be alone.
    """

    was_shared = ran_concurrently = False

    def __init__(self, threads: Threads) -> None:
        self._threads, self._thread = threads, threading.get_ident()

    def __enter__(self) -> Turn:
        threads = self._threads
        with threads.lock:
            while threads.queue and not threads.calls_in_turns:  # The last turns are still to come.
                if not threads.a_call_has_ended.wait(threads.timeout):
                    break
            if threads.calls_in_turns:
                threads.calls_in_turns -= 1
                if not self._wait_for_others(threads.timeout):
                    threads.calls_in_turns = 0  # Or each call that waits for another would time out too.
            if threads.running:
                self._note_overlap()
            threads.running[self._thread] = self
        return self

    def __exit__(self, *_: object) -> None:
        threads = self._threads
        with threads.lock:
            threads.running.pop(self._thread, None)
            if threads.timeout:
                threads.a_call_has_ended.notify_all()

    def wait_to_be_alone(self, timeout: float) -> bool:
        """After an OOM, let the other calls end, and have later ones wait too. True if all have ended."""
        threads = self._threads
        with threads.lock:
            del threads.running[self._thread]
            threads.timeout = max(timeout, threads.timeout if threads.calls_in_turns else TURN_SECONDS)
            threads.calls_in_turns, self.ran_concurrently = _CALLS_IN_TURNS, False
            threads.a_call_has_ended.notify_all()
            try:
                return self._wait_for_others(timeout)
            finally:
                self._note_overlap()
                threads.running[self._thread] = self

    def _wait_for_others(self, timeout: float) -> bool:
        threads = self._threads
        threads.queue.append(self)
        try:
            while threads.running or threads.queue[0] is not self:
                if not threads.a_call_has_ended.wait(timeout):
                    break
        finally:
            threads.queue.remove(self)
        return not threads.running

    def _note_overlap(self) -> None:
        for other in self._threads.running.values():
            self.was_shared = self.ran_concurrently = other.was_shared = other.ran_concurrently = True
