"""The contents of one attribute that can change in place: a tensor or a container."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from oomguard.batches.leaves import PLAIN_TYPES
from oomguard.introspection.tensors import is_expanded, is_plain, version
from oomguard.step.undo.buffers import SMALL_BYTES

# A longer list is taken only to grow, and a longer dictionary or set is a vocabulary or the like.
LONGEST_COPIED = 256
# The items of a longer list are taken for collected outputs, which no step writes into.
_LONGEST_OPENED = 16
_DEEPEST = 3  # Containers inside an attribute's own.
ABSENT = object()

# What was in one place, and what is there now.
Change = tuple[Any, Any]


class Contents(Protocol):
    def changes(self) -> list[Change]: ...

    def restore(self) -> None: ...


def contents_of(value: object, depth: int = _DEEPEST) -> list[Contents]:
    """Those of the value as it is now, and of the tensors and containers inside it."""
    if isinstance(value, Tensor):
        return [_Numbers(value)]
    if isinstance(value, set) and len(value) <= LONGEST_COPIED:
        return [_Members(value)]
    if isinstance(value, dict) and len(value) <= LONGEST_COPIED:
        return [Entries(value, dict(value)), *_contents_inside(value.values(), depth)]
    if isinstance(value, list | deque | tuple):
        own: list[Contents] = [] if isinstance(value, tuple) else [_Items(value)]
        return [*own, *_contents_inside(value if len(value) <= _LONGEST_OPENED else (), depth)]
    return []


def _contents_inside(items: Iterable[object], depth: int) -> list[Contents]:
    nested = (item for item in items if type(item) not in PLAIN_TYPES and not isinstance(item, nn.Parameter))
    return [contents for item in nested for contents in contents_of(item, depth - 1)] if depth else []


class Version:
    """Notices a write to a tensor that it cannot take back, and does not keep the tensor alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), version(tensor)

    def changes(self) -> list[Change]:
        tensor = self._tensor()
        return [] if tensor is None or version(tensor) == self._version else [(tensor, tensor)]

    def restore(self) -> None:
        pass


class _Numbers(Version):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        is_small = is_plain(tensor) and tensor.nbytes <= SMALL_BYTES and not is_expanded(tensor)
        self._copy = tensor.clone() if is_small and not tensor.requires_grad else None

    def restore(self) -> None:
        tensor = self._tensor()
        if tensor is not None and self._copy is not None and self._copy.shape == tensor.shape:
            with torch.no_grad():
                tensor.copy_(self._copy)
            if tensor.requires_grad and tensor._base is None:  # As after `total += loss`.
                tensor.detach_()
            self._version = version(tensor)


class _Items:
    def __init__(self, items: list[Any] | deque[Any]) -> None:
        self._items = items
        self._kept_from = 0 if len(items) <= LONGEST_COPIED else len(items)
        self._before = self._now()

    def changes(self) -> list[Change]:
        pairs = zip_longest(self._before, self._now(), fillvalue=ABSENT)
        return [(old, new) for old, new in pairs if old is not new]

    def restore(self) -> None:
        while len(self._items) > self._kept_from:
            self._items.pop()
        self._items.extend(self._before)

    def _now(self) -> list[Any]:
        return list(islice(reversed(self._items), max(len(self._items) - self._kept_from, 0)))[::-1]


class _Members:
    def __init__(self, members: set[Any]) -> None:
        self._members, self._before = members, set(members)

    def changes(self) -> list[Change]:
        return [(member, member) for member in self._members ^ self._before]

    def restore(self) -> None:
        self._members.clear()
        self._members.update(self._before)


class Entries:
    """A dictionary, which may be that of an object's attributes."""

    def __init__(self, now: dict[Any, Any], before: dict[Any, Any]) -> None:
        self.now, self._before = now, before

    def by_key(self) -> dict[Any, Change]:
        now, before = self.now, self._before
        pairs = ((key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in now.keys() | before.keys())
        return {key: (old, new) for key, old, new in pairs if old is not new}

    def changes(self) -> list[Change]:
        return list(self.by_key().values())

    def restore(self, keys: Iterable[Any] | None = None) -> None:
        for key in self.by_key() if keys is None else keys:
            if key in self._before:
                self.now[key] = self._before[key]
            else:
                self.now.pop(key, None)
