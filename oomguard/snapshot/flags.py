"""Keep a rollback from losing a flag that a signal handler or another thread has set.

Nothing shows who set a flag, but if the step did, it will do so again. So every flag is reverted, and those
that no later call of the step sets are set again when the batch ends.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from oomguard.introspection.objects import PLAIN_TYPES
from oomguard.introspection.operators import Run, watching
from oomguard.snapshot.changes import Change
from oomguard.snapshot.containers import ABSENT


class _Flag(NamedTuple):
    holder: MutableMapping[Any, Any]
    key: Any
    old: Any
    new: Any


class RevertedFlags:
    """The flags that one rollback has reverted, and that nothing has set again."""

    def __init__(self) -> None:
        self._flags: dict[str, _Flag] = {}
        self._seen: set[str] = set()
        self._may_be_temporary = False

    def note(self, undone: Iterable[Change], in_check: bool, was_interrupted: bool) -> None:
        """What only a check has set is never set again, since its rows are not the batch's."""
        for name, flag in (found for change in undone for found in _flags_in(change)):
            if name in self._seen or in_check:
                self._flags.pop(name, None)
            else:
                self._flags[name] = flag
                self._may_be_temporary |= was_interrupted
            self._seen.add(name)

    def watching(self) -> AbstractContextManager[object]:
        """Look at the flags at each operator of a retry, since a step may set one and then clear it."""
        return watching(self._look) if self._flags and self._may_be_temporary else nullcontext()

    def set_again(self) -> None:
        self._forget_those_set()
        for flag in self._flags.values():
            flag.holder[flag.key] = flag.new

    def _look(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._forget_those_set()
        return run(op, args, kwargs)

    def _forget_those_set(self) -> None:
        flags = self._flags.items()
        self._flags = {name: one for name, one in flags if one.holder.get(one.key, ABSENT) is one.old}


@contextmanager
def signals_held_back() -> Iterator[None]:
    """Delay the user's signal handlers until a pass that will be rolled back is over. Ctrl-C gets through."""
    arrived: list[int] = []
    with ExitStack() as undo:
        undo.callback(lambda: list(map(signal.raise_signal, dict.fromkeys(arrived))))
        if threading.current_thread() is threading.main_thread():
            for number in (one for one in _SIGNALS if callable(signal.getsignal(one))):
                undo.callback(signal.signal, number, signal.signal(number, lambda n, _: arrived.append(n)))
        yield


_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
]


def _flags_in(change: Change) -> Iterator[tuple[str, _Flag]]:
    """A flag is a bool, or a plain value in place of none, such as a signal's number."""
    holder, key = change.place
    if change.kind == "entries" and change.container is not None:
        found = [(change.container, key, change.old.get(key, ABSENT), new) for key, new in change.new.items()]
    elif change.kind == "assigned" and holder is not None and holder.view and key != "training":
        found = [(holder.container(), key, change.old, change.new)]
    else:
        return
    for mapping, key, old, new in found:
        if type(new) is bool or ((old is None or old is ABSENT) and type(new) in PLAIN_TYPES):
            yield f"{change.place.name}:{key}", _Flag(mapping, key, old, new)
