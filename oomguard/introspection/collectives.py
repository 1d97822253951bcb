"""Say who is told of a thread's collectives. `distributed/` has the listeners, and what tells them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_listening: list[tuple[int, CollectiveListener]] = []  # With the thread of each. The innermost is last.


class CollectiveListener:
    """Inside its `with` block, a listener gets the collectives of this thread and of its backward passes.

    Attributes:
        position: How many collectives the attempt has made that the other ranks would not make again.
    """

    position = 0

    def __enter__(self) -> None:
        _listening.append((threading.get_ident(), self))

    def __exit__(self, *_: object) -> None:
        _listening.remove((threading.get_ident(), self))

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        """Return the operator's result, which `launch` gets from the other ranks."""
        return launch()

    def recomputing(self, position: int) -> AbstractContextManager[object]:
        """Surrounds code that the guard runs a second time. The first time, it began at `position`."""
        return nullcontext()


_NOBODY = CollectiveListener()


def current_listener() -> CollectiveListener:
    """On a GPU, backward runs on a thread of its own, which takes the newest listener."""
    thread, listeners = threading.get_ident(), _listening[::-1]
    for owner, listener in listeners:
        if owner == thread:
            return listener
    return listeners[0][1] if listeners and torch._C._current_graph_task_id() != -1 else _NOBODY
