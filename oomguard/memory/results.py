"""Moves the results that pile up from batch to batch to the host, when the device is short of memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from oomguard.memory.host.budget import HostBudget
from oomguard.memory.recognise import is_oom

T = TypeVar("T")


class Holder(Protocol):
    """Something that collects results, such as a Trainer's logits or a metric's list states."""

    def bytes_on_device(self) -> int: ...

    def move_to_host(self, budget: HostBudget) -> bool:
        """Return False, and change nothing, if the host has no room."""


class Results:
    """The results that one run collects.

    Args:
        note_oom: Gets each OOM that is recovered from here.
        note_move: Is called whenever results have gone to the host.
    """

    def __init__(
        self, budget: HostBudget, note_oom: Callable[[Exception], None], note_move: Callable[[], None]
    ) -> None:
        self.budget, self.note_oom, self.note_move = budget, note_oom, note_move
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()

    def make_room(self, others: Iterable[Holder] = (), at_least: int = 1) -> bool:
        """Move all results if together they hold `at_least` so many bytes. Return whether any have moved."""
        sizes = {holder: holder.bytes_on_device() for holder in (*self.holders, *others)}
        if sum(sizes.values()) < at_least:
            return False
        moved = [holder for holder, size in sizes.items() if size and holder.move_to_host(self.budget)]
        if moved:
            self.note_move()
        return bool(moved)

    def with_room(self, action: Callable[[], T]) -> T:
        """Call `action`, and after an OOM once more, with the results on the host."""
        try:
            return action()
        except Exception as error:
            if not is_oom(error) or not self.make_room():
                raise
            self.note_oom(error)
        return action()
