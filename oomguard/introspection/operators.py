"""Intercept the operators that a step runs, and find out whether it uses CUDA graphs."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from itertools import dropwhile
from typing import Any

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

Run = Callable[[Any, Any, dict[str, Any]], Any]  # Runs an operator on its arguments and keyword arguments.
Observer = Callable[[Run, Any, Any, dict[str, Any]], Any]  # Gets a `Run`, and what to call it with.

_EARLIER_FLAGS: dict[str, Any] = {}


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that hands each operator to `run`.

    Higher-order operators, such as FlexAttention and `torch.cond`, have no schema or tags, and go to
    `run_higher_order`. A plain dispatch mode would make them raise an error.
    """

    supports_higher_order_operators = True
    is_pager = False  # Even the guard's own operators need that one. See `unobserved`.
    _last_error = ""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # torch's flags for "in a mode" are global, and each mode puts back those that it has found. Two that
        # overlap on different threads would leave them set for good, unless they share one stack of those.
        for name in [name for name in vars(self) if name.endswith("_mode_flags")]:
            setattr(self, name, _EARLIER_FLAGS.setdefault(name, getattr(self, name)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run_higher_order if isinstance(op, HigherOrderOperator) else self.run
        try:
            return run(op, args, kwargs or {})
        except RuntimeError as error:
            self._last_error = str(error)
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        # TorchScript drops the text of an error that has passed through Python, as an OOM has here.
        if (
            self._last_error
            and isinstance(error, RuntimeError)
            and str(error).rstrip().endswith("RuntimeError:")
        ):
            error.args = (f"{str(error).rstrip()} {self._last_error}",)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


@contextmanager
def without_modes(keep: Callable[[Any], bool] = lambda mode: False) -> Iterator[None]:
    """Take this thread's dispatch modes off. What is entered meanwhile ends up beneath them."""
    taken = []
    while (mode := _get_current_dispatch_mode()) is not None and not keep(mode):
        taken.append(_pop_mode())
    try:
        yield
    finally:
        for mode in reversed(taken):
            _push_mode(mode)


def unobserved() -> AbstractContextManager[None]:
    """Hide the guard's own operators from every dispatch mode but the pager, which finds room for them."""
    if torch._C._len_torch_dispatch_stack() and _is_pager(_get_current_dispatch_mode_stack()[0]):
        return without_modes(keep=_is_pager)
    return torch._C._DisableTorchDispatch()


def _is_pager(mode: Any) -> bool:
    return isinstance(mode, OperatorMode) and mode.is_pager


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


class _Watch(OperatorMode):
    """The one dispatch mode of all observers, since each further mode would cost as much again."""

    def __init__(self) -> None:
        super().__init__()
        self.chain: Run = _run

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Up to Python 3.11, a tracer slows down all code. After that, switching it off would cost more.
        if sys.version_info < (3, 12) and getattr(tracer := sys.gettrace(), "skips_operators", False):
            sys.settrace(None)
            try:
                return self.run(op, args, kwargs)
            finally:
                sys.settrace(tracer)
        if _hides_its_parts(op):
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return self.chain(op, args, kwargs)


@contextmanager
def watching(*observers: Observer) -> Iterator[None]:
    """Pass each operator through these observers, the last one first. Compiled code runs eagerly."""
    with ExitStack() as stack:
        if not isinstance(watch := _get_current_dispatch_mode(), _Watch):
            stack.enter_context(uncompiled())
            watch = stack.enter_context(_Watch())
        stack.callback(setattr, watch, "chain", watch.chain)
        for observer in observers:
            watch.chain = partial(observer, watch.chain)
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the operators from the present observers, which are there for the step's own."""
    with ExitStack() as stack:
        for watch in (one for one in _get_current_dispatch_mode_stack() if isinstance(one, _Watch)):
            stack.callback(setattr, watch, "chain", watch.chain)
            watch.chain = _run
        yield


@cache
def name_of(op: Any) -> str:
    """The same for every overload, and for the version in place: "add" for `aten.add_.Tensor`."""
    return str(op.overloadpacket.__name__.strip("_"))


def arguments_of(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults of those that were not given."""
    named = {argument.name: argument.default_value for argument in op._schema.arguments}
    return named | dict(zip(named, args, strict=False)) | kwargs


@cache
def _hides_its_parts(op: Any) -> bool:
    """In inference mode these arrive whole, and would hide a denominator or an index."""
    return "loss" in name_of(op) or name_of(op) in ("kl_div", "nanmean", "one_hot", "take_along_dim")


class Entry:
    """One `uncompiled` block that is under way. It has no effect while `compiled_within` lifts it."""

    def __init__(self) -> None:
        self.thread, self.lifts = threading.get_ident(), 0


class _Stance:
    """The one owner of the compiler's stance, which all threads share. Any entry that counts makes it eager.

    If each block put back the stance that it had found, two that overlap would leave it eager for good.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.lock = threading.RLock()
        self._is_eager, self._undo = False, ExitStack()

    def settle(self) -> None:
        """Call this under the lock, after any change to the entries."""
        is_needed = any(not entry.lifts for entry in self.entries) and "torch._dynamo" in sys.modules
        if is_needed and not self._is_eager:
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        elif self._is_eager and not is_needed:
            self._undo.close()
        self._is_eager = is_needed


_STANCE = _Stance()


@contextmanager
def uncompiled() -> Iterator[Entry]:
    """Run compiled code eagerly, since it would otherwise be one opaque operator and one autograd node."""
    entry = Entry()
    try:
        with _STANCE.lock:
            _STANCE.entries.append(entry)
            _STANCE.settle()
        yield entry
    finally:
        with _STANCE.lock:
            _STANCE.entries.remove(entry)
            _STANCE.settle()


@contextmanager
def compiled_within(entry: Entry) -> Iterator[None]:
    """Lift this entry and those nested in it. The caller may be autograd's thread, working for its owner."""
    threads, lifted = (entry.thread, threading.get_ident()), list[Entry]()
    try:
        with _STANCE.lock:
            since = dropwhile(lambda one: one is not entry, _STANCE.entries)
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
