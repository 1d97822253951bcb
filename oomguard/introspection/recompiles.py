"""Keep the graphs that are compiled for micro-batches from using up the user's share of recompilations."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# In the life of a process. Past this, a step that recompiles without end meets Dynamo's limit after all.
MAX_EXTRA_COMPILATIONS = 32

_lock = threading.Lock()
_extra = 0


@contextmanager
def room_to_compile(sizes: Sequence[int]) -> Iterator[None]:
    """Raise Dynamo's `recompile_limit` by one for each of these sizes, and take back what goes unused.

    The rest has to stay, because Dynamo keeps the graphs and counts them against every later shape.
    """
    if "torch._dynamo" not in sys.modules:
        yield
        return
    before, lent = _graphs_compiled(), _raise_limit(len(set(sizes)))
    try:
        yield
    finally:
        used = min(max(_graphs_compiled() - before, 0), lent)
        _raise_limit(used - lent)


def _graphs_compiled() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def _raise_limit(wanted: int) -> int:
    """Return by how much it was raised."""
    from torch._dynamo import config

    global _extra
    with _lock:
        if granted := min(wanted, MAX_EXTRA_COMPILATIONS - _extra):
            _extra += granted
            config.recompile_limit += granted
    return granted
