"""Keep the guard's own code, and its micro-batches, from using up the user's share of compilations."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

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


def never_compiled(function: _Function) -> _Function:
    """This does what `torch.compiler.disable` does, without the seconds that importing Dynamo takes."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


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
