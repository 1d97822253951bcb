"""Describe each change that a step has made as one value, which can be undone or replaced by another."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from oomguard.introspection.objects import is_metric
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
