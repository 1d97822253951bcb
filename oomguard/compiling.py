"""Work alongside `torch.compile`: spare its recompile limit, run it eagerly, and detect CUDA graphs."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import dropwhile
from typing import Any, TypeVar

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])

# In the life of a process. Past this, a step that recompiles without end meets Dynamo's limit after all.
MAX_EXTRA_COMPILATIONS = 32
_FLEX_IS_EAGER = "flex_attention_performance"  # torch's id of that warning.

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


class EagerBlock:
    """One `uncompiled` block that is under way. It has no effect while `compiled_within` lifts it."""

    def __init__(self) -> None:
        self.thread, self.lifts = threading.get_ident(), 0


class _Stance:
    """The one owner of the compiler's stance, which all threads share. Any block not lifted makes it eager.

    If each block put back the stance that it had found, two that overlap would leave it eager for good.
    """

    def __init__(self) -> None:
        self.blocks: list[EagerBlock] = []
        self.lock = threading.RLock()
        self._is_eager, self._undo = False, ExitStack()

    def settle(self) -> None:
        """Call this under the lock, after any change to the blocks."""
        is_needed = any(not block.lifts for block in self.blocks) and "torch._dynamo" in sys.modules
        if is_needed and not self._is_eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._mute_flex_attention()
        elif self._is_eager and not is_needed:
            self._undo.close()
        self._is_eager = is_needed

    def _mute_flex_attention(self) -> None:
        """It would tell users who have compiled it to do so. It warns once, which is kept for the others."""
        shown = getattr(sys.modules.get("torch.nn.attention.flex_attention"), "_WARNINGS_SHOWN", None)
        if shown is not None and _FLEX_IS_EAGER not in shown:
            shown.add(_FLEX_IS_EAGER)
            self._undo.callback(shown.discard, _FLEX_IS_EAGER)


_STANCE = _Stance()


@contextmanager
def uncompiled() -> Iterator[EagerBlock]:
    """Run compiled code eagerly, since it would otherwise be one opaque operator and one autograd node."""
    block = EagerBlock()
    try:
        with _STANCE.lock:
            _STANCE.blocks.append(block)
            _STANCE.settle()
        yield block
    finally:
        with _STANCE.lock:
            _STANCE.blocks.remove(block)
            _STANCE.settle()


@contextmanager
def compiled_within(block: EagerBlock) -> Iterator[None]:
    """Lift this block and those nested in it. The caller may be autograd's thread, working for its owner."""
    threads, lifted = (block.thread, threading.get_ident()), list[EagerBlock]()
    try:
        with _STANCE.lock:
            since = dropwhile(lambda one: one is not block, _STANCE.blocks)
            lifted = [one for one in since if one.thread in threads]
            for one in lifted:
                one.lifts += 1
            _STANCE.settle()
        yield
    finally:
        with _STANCE.lock:
            for one in lifted:
                one.lifts -= 1
            _STANCE.settle()


def wraps_cuda_graphs(module: nn.Module) -> bool:
    """Whether it came from `make_graphed_callables`, or from `torch.compile` in a mode that uses them."""
    is_graphed = "make_graphed_callables" in getattr(module.forward, "__qualname__", "")
    return is_graphed or _is_configured_for_graphs(vars(module).get("dynamo_ctx"))


def uses_cuda_graphs(thing: Any) -> bool:
    """Like `wraps_cuda_graphs`, but also for a function, or a module of which only a method is compiled."""
    if isinstance(thing, nn.Module):
        methods = [value for value in vars(thing).values() if inspect.isroutine(value)]
        return wraps_cuda_graphs(thing) or any(map(uses_cuda_graphs, [thing.forward, *methods]))
    # On a compiled function, this closes over the object that holds the compiler's settings.
    read_config = getattr(thing, "get_compiler_config", None)
    contexts = inspect.getclosurevars(read_config).nonlocals if inspect.isfunction(read_config) else {}
    return any(map(_records_graphs, contexts.values()))


def _is_configured_for_graphs(context: Any) -> bool:
    return bool((getattr(context, "compiler_config", None) or {}).get("triton.cudagraphs"))


def _records_graphs(context: Any) -> bool:
    backend = getattr(context, "callback", None)
    while (inner := getattr(backend, "_torchdynamo_orig_backend", None)) is not None:
        backend = inner
    return _is_configured_for_graphs(context) or getattr(backend, "compiler_name", None) == "cudagraphs"
