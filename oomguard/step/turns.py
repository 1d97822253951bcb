"""Share one device between threads that call `guard.run` at the same time."""

from __future__ import annotations

import threading

# After this many calls in a row have fitted, one more thread is let in at a time.
_CALLS_BEFORE_GROWING = 50


class Turns:
    """Lets calls run side by side until they crowd each other out, then fewer at once."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: dict[int, Turn] = {}
        self._limit: int | None = None
        self._calls_fitted = 0
        self._solitary = 0  # Calls that run alone, or wait to.

    def is_inside(self) -> bool:
        return threading.get_ident() in self._running

    def enter(self, turn: Turn) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)
            turn.had_company = bool(self._running)
            for other in self._running.values():
                other.had_company = True
            self._running[threading.get_ident()] = turn

    def leave(self, turn: Turn) -> None:
        with self._changed:
            self._running.pop(threading.get_ident(), None)
            self._solitary -= turn.solitary
            self._calls_fitted += 1
            if self._limit is not None and self._calls_fitted >= _CALLS_BEFORE_GROWING:
                self._limit, self._calls_fitted = self._limit + 1, 0
            self._changed.notify_all()

    def make_solitary(self, turn: Turn) -> None:
        with self._changed:
            del self._running[threading.get_ident()]
            self._limit = max(1, min(len(self._running), self._limit or len(self._running)))
            self._calls_fitted = 0
            self._solitary += 1
            turn.solitary, turn.had_company = True, False
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)
            self._running[threading.get_ident()] = turn

    def _has_room(self) -> bool:
        return not self._solitary and (self._limit is None or len(self._running) < self._limit)


class Turn:
    """One call's time on the device."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.had_company = False
        self.solitary = False

    def __enter__(self) -> Turn:
        self._turns.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._turns.leave(self)

    def make_solitary(self) -> bool:
        """After an OOM: if other calls were running, wait to have the device alone, and say so."""
        if not self.had_company:
            return False
        self._turns.make_solitary(self)
        return True
