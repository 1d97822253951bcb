"""One page for each storage that may move between a GPU and the host pool.

While the pager runs, each of them is marked as copy-on-write, with no other owner. That costs nothing, and
torch clears the mark when anything asks for a writable pointer. So a mark that is cleared between two
operators shows that a kernel of Triton or of an extension has the address. That storage never moves again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from oomguard.introspection.tensors import extent_of, is_copy_on_write
from oomguard.paging.pool import address_of, as_tensor

SMALLEST = 1024  # A smaller storage would free hardly anything.
_ALIGNMENT = 512  # Kernels are chosen by the alignment of their operands.


@dataclass
class Copy:
    """A copy on the card of a storage that is away, or of a part of it. Operators only ever read it."""

    storage: UntypedStorage
    start: int
    stream: Any  # The one that uses it.
    arrival: Any = None  # For a copy that is made ahead: an event for which that stream has yet to wait.
    version: int | None = None  # Of the tensor that last used it.
    used_at: int = 0

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.start + self.storage.nbytes()

    def wait(self) -> None:
        if self.arrival is not None:
            self.stream.wait_event(self.arrival)
            self.arrival = None

    def view_like(self, tensor: Tensor) -> Tensor:
        offset = tensor.storage_offset() - self.start // tensor.itemsize
        return tensor.new_empty(0).set_(self.storage, offset, tensor.shape, tensor.stride())


class Page:
    """What is known of one storage, which it does not keep alive.

    Attributes:
        session: The run of the pager in which an operator made it, or None if it is older.
        is_immovable: Somebody may have its address.
        is_reused: It is fetched again and again, as a weight is, and unlike an activation.
        followers: The page that was fetched next: outside a backward pass, and inside one.
    """

    __slots__ = (
        "__weakref__",
        "copy",
        "fetches",
        "followers",
        "is_away",
        "is_immovable",
        "is_reused",
        "session",
        "size",
        "storage",
    )

    def __init__(self, storage: UntypedStorage, session: int | None, on_death: Callable[[Any], None]) -> None:
        self.storage, self.size, self.session = weakref.ref(storage, on_death), 0, session
        self.is_away = self.is_immovable = self.is_reused = False
        self.copy: Copy | None = None
        self.fetches = 0
        self.followers: list[weakref.ref[Page] | None] = [None, None]

    def mark(self, tensor: Tensor | None = None) -> None:
        """No dispatch mode may be on. It is quicker with a tensor that views the storage."""
        if not self.is_immovable and (storage := self.storage()) is not None:
            try:
                torch._lazy_clone(as_tensor(storage) if tensor is None else tensor)
            except RuntimeError:  # Another process shares its memory, for one.
                self.is_immovable = True

    def unmark(self) -> None:
        if (storage := self.storage()) is not None:
            address_of(storage)

    def is_marked(self) -> bool:
        return (storage := self.storage()) is not None and is_copy_on_write(as_tensor(storage))


def span_of(tensor: Tensor, size: int) -> tuple[int, int]:
    """The bytes to copy for this tensor: those that it views, or its storage's `size` if that is most."""
    start, stop = (index * tensor.itemsize for index in extent_of(tensor))
    start -= start % _ALIGNMENT
    return (0, size) if 2 * (stop - start) > size else (start, stop)
