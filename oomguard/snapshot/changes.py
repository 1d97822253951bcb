"""A `Change` describes one thing that a step has changed, as a value that can be undone or replaced."""

from __future__ import annotations

import operator
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from oomguard.objects import PLAIN_TYPES, is_metric
from oomguard.operators import Run, watching
from oomguard.snapshot.containers import ABSENT, UNKNOWN, Entry, Place, Saved, is_table, put, refill, resolved
from oomguard.snapshot.tensors import Written, overwrite

# A remedy replaces `forward` during an attempt, and the guard wraps a metric's `compute`.
_THE_GUARDS = ("forward", "compute")


@dataclass
class Change:
    """One attribute, variable, container or tensor that differs from when the snapshot was taken.

    Attributes:
        new: The value that was assigned, the tensor that was written to, a list of the appended items, or a
            dict of the entries that have changed.
        old: What `new` has taken the place of, or `ABSENT`.
        write: Leaves the state as if the step had produced this value in place of `new`.
        undo: It is None if there is no copy to restore.
    """

    place: Place
    kind: Literal["assigned", "written", "appended", "entries"]
    old: Any
    new: Any
    write: Callable[[Any], None]
    undo: Callable[[], None] | None
    container: Any = None  # The dict whose entries have changed.

    @property
    def owner(self) -> Any:
        """The object or the container that holds what has changed."""
        return None if self.place.holder is None else self.place.holder.owner


def change_of(written: Written) -> Change:
    undo = None if written.before is None else written.undo
    old = ABSENT if written.before is None else written.before
    return Change(written.place, "written", old, written.tensor, partial(overwrite, written.tensor), undo)


def changes_in(saved: Saved, lists: Callable[[Any], Sequence[Any]]) -> Iterator[Change]:
    """`lists` gives the earlier items of a list."""
    if not (entries := saved.changes()):
        return
    container, undo = saved.container(), partial(saved.write_back, entries)
    if entries[0].old is UNKNOWN:
        yield Change(saved.place, "assigned", ABSENT, None, lambda _: None, None)
    elif saved.view is not None:
        own = (one for one in entries if not (one.key in _THE_GUARDS and callable(one.new)))
        yield from (_assignment(saved, entry, lists) for entry in own)
    elif isinstance(container, MutableMapping):
        new = {entry.key: entry.new for entry in entries}
        write = partial(_write_entries, saved)
        yield Change(saved.place, "entries", saved.contents or {}, new, write, undo, container)
    elif (added := _appended(saved, entries)) is not None:
        yield Change(saved.place, "appended", ABSENT, added, partial(_write_appended, saved), undo)
    elif type(container) is list and is_table(container, 0) and len(container) == len(saved.contents):
        old, new = dict(enumerate(saved.contents)), {one.key: one.new for one in entries}
        yield Change(saved.place, "entries", old, new, partial(_write_entries, saved), undo)
    else:
        plain = set if isinstance(container, set) else list
        before = plain(map(resolved, saved.contents))
        yield Change(saved.place, "assigned", before, plain(container), partial(refill, container), undo)


def _assignment(saved: Saved, entry: Entry, lists: Callable[[Any], Sequence[Any]]) -> Change:
    key, old, new = entry
    place, write = Place(saved, key), partial(put, saved.container(), key)
    undo = partial(write, old)
    if old is ABSENT and saved.view is vars:  # The class may give it a first value.
        old = getattr(type(saved.owner), key, ABSENT)
    if type(old) is type(new) is list and len(new) > len(earlier := lists(old)):
        kept, added = new[: len(earlier)], new[len(earlier) :]
        # As in `self.losses = [*self.losses, loss]`. A metric also copies the items that it keeps.
        if is_metric(saved.owner) or all(map(operator.is_, earlier, kept)):
            return Change(place, "appended", ABSENT, added, lambda items: write(kept + items), undo)
    return Change(place, "assigned", old, new, write, undo)


def _appended(saved: Saved, entries: Sequence[Entry]) -> list[Any] | None:
    """The items that were added at the end, if nothing else has happened."""
    container = saved.container()
    if isinstance(container, set):
        return None
    if all(entry.old is ABSENT for entry in entries):
        return [entry.new for entry in entries]
    if isinstance(container, deque) and len(container) == container.maxlen:
        before, now = list(map(resolved, saved.contents)), list(container)
        for dropped in range(1, len(before) + 1):
            if all(map(operator.is_, before[dropped:], now)):
                return now[len(before) - dropped :]
    return None


def _write_appended(saved: Saved, items: Sequence[Any]) -> None:
    saved.write_back(saved.changes())
    saved.container().extend(items)


def _write_entries(saved: Saved, entries: dict[Any, Any]) -> None:
    saved.write_back(saved.changes())
    for key, value in entries.items():
        put(saved.container(), key, value)


class _Flag(NamedTuple):
    holder: MutableMapping[Any, Any]
    key: Any
    old: Any
    new: Any


class RevertedFlags:
    """Keeps a rollback from losing a flag that a signal handler or another thread has set.

    Nothing shows who set a flag, but if the step did, it will do so again. So every flag is reverted, and
    those that no later call of the step sets are set again when the batch ends.
    """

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
