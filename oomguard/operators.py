"""Describe ATen operators, and intercept those that a step runs.

`Traits` is the one reader of an operator's schema. `watching` is the one dispatch mode for code that only
observes or adjusts operators, and each such piece of code is an `Observer` in it. Collectives go to
a `CollectiveListener` instead. `distributed/` has the listeners, and the kernels that call them.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
    is_traceable_wrapper_subclass,
)

from oomguard.compiling import never_compiled, uncompiled
from oomguard.tensors import PLAIN_TENSORS, is_dense, is_in_backward

_aten = torch.ops.aten
_OVER_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")
_COMPOSITES = ("kl_div", "nanmean", "one_hot", "take_along_dim")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. A DTensor stands for its local shard."""
    found: list[Tensor] = []
    for value in values:
        if type(value) in PLAIN_TENSORS:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
        elif is_traceable_wrapper_subclass(value):
            found += tensors_in(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            found.append(value)
    return found


def storages_in(values: Iterable[Any]) -> list[UntypedStorage]:
    """The storages of `tensors_in(values)`. Sparse tensors have none, and are left out."""
    return [tensor.untyped_storage() for tensor in tensors_in(values) if tensor.layout is torch.strided]


class Traits:
    """What an operator's name, schema and tags say about it. Get it from `traits_of`."""

    def __init__(self, operator: OpOverload) -> None:
        arguments, results = operator._schema.arguments, operator._schema.returns
        self.operator, self.returns = operator, bool(results)
        # The same for every overload, and for the version in place: "add" for `aten.add_.Tensor`.
        self.name: str = operator.overloadpacket.__name__.strip("_")
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        # The position and name of each argument that it writes to.
        self.written = [
            (i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write
        ]
        self.resizes = any(one.is_out for one in arguments) or operator.name().startswith("aten::resize")
        # The positions of batch norm's statistics, which it writes though its schema does not say so.
        self.statistics = [i for i, a in enumerate(arguments) if a.name in ("running_mean", "running_var")]
        takes_lists = any(isinstance(argument.type, torch.ListType) for argument in arguments)
        self.over_lists = takes_lists and operator.name().startswith(_OVER_LISTS)
        # Its results are new storages, not views or arguments. `torch.tensor` ends in lift_fresh.
        self.allocates = not any(one.alias_info for one in results) or operator is _aten.lift_fresh.default
        self.returns_view = any(one.alias_info and not one.alias_info.is_write for one in results)
        self.collective = "c10d" in operator.namespace
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.repeatable = not (self.written or self.collective or self.is_random)
        # It has written nothing when it runs out of memory. An extension's operator may have.
        self.atomic = not self.written or self.collective or operator.namespace == "aten"
        # In inference mode these arrive whole, and would hide a denominator or an index from an observer.
        self.hides_its_parts = "loss" in self.name or self.name in _COMPOSITES

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with the defaults of those that were not given."""
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs


_traits: dict[int, Traits] = {}  # By the operator's `id`, since its own hash is a Python call.


def traits_of(operator: OpOverload) -> Traits:
    return _traits.get(id(operator)) or _traits.setdefault(id(operator), Traits(operator))


class Call:
    """One call of an operator, with its arguments."""

    def __init__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.traits = _traits.get(id(operator)) or traits_of(operator)  # The pager makes one for every call.

    def run(self, args: tuple[Any, ...] | None = None) -> Any:
        """Call it, with other `args` if they are given."""
        resized = self.targets() if self.traits.resizes else ()
        layouts = [(one, one.shape, one.stride()) for one in resized if is_dense(one)]
        try:
            return self.operator._op(*(self.args if args is None else args), **self.kwargs)
        except RuntimeError:
            # torch sets the new shape before it allocates, so a retry would write past the storage's end.
            for tensor, shape, strides in layouts:
                if tensor.shape != shape:
                    tensor.as_strided_(shape, strides)
            raise

    def targets(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        return tensors_in(
            self.args[position] if position < len(self.args) else self.kwargs.get(name)
            for position, name in self.traits.written
        )

    def may_fail_midway(self) -> bool:
        """Whether it allocates between its writes to a list: for sparse tensors, or to cast on a CPU."""
        if not self.traits.written:
            return False
        if self.operator is _aten._foreach_add_.List:  # Common, and takes no number to cast.
            return any(
                one.dtype != other.dtype or other.is_sparse for one, other in zip(*self.args, strict=True)
            )
        return self.targets()[0].is_cpu or any(tensor.is_sparse for tensor in tensors_in(self.args))

    def run_unrolled(self, run: Callable[[Call], Any]) -> list[Tensor] | None:
        results = [run(single) for single in self.unrolled()]
        return tensors_in(results) if self.traits.returns else None

    def unrolled(self) -> Iterator[Call]:
        """Split a call over lists into one call for each position in them."""
        split = [
            type(value) is list or name == "scalars"
            for name, value in zip(self.traits.defaults, self.args, strict=False)
        ]
        for index in range(max(len(value) for value in self.args if type(value) is list)):
            pairs = zip(self.args, split, strict=True)
            args = [value[index : index + 1] if is_split else value for value, is_split in pairs]
            yield Call(self.operator, tuple(args), self.kwargs)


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would switch Dynamo off and on for each operator.

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run_higher_order if isinstance(op, HigherOrderOperator) else self.run
        # Up to Python 3.11, a tracer slows down all code. After that, switching it off would cost more.
        if pauses := sys.version_info < (3, 12) and hasattr(tracer := sys.gettrace(), "skips_operators"):
            sys.settrace(None)
        try:
            return run(op, args, kwargs or {})
        except RuntimeError as error:
            self._last_error = str(error)
            raise
        finally:
            if pauses:
                sys.settrace(tracer)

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


@contextmanager
def beneath_others(mode: OperatorMode) -> Iterator[None]:
    """Put a mode on just above the pager, so that the others may end before or after it."""
    with without_modes(keep=_is_pager):
        _push_mode(mode)
    try:
        yield
    finally:
        with without_modes(keep=lambda one: one is mode):
            _pop_mode()


def unobserved() -> AbstractContextManager[None]:
    """Hide the guard's own operators from every dispatch mode but the pager, which finds room for them."""
    if torch._C._len_torch_dispatch_stack() and _is_pager(_get_current_dispatch_mode_stack()[0]):
        return without_modes(keep=_is_pager)
    return torch._C._DisableTorchDispatch()


def _is_pager(mode: Any) -> bool:
    return isinstance(mode, OperatorMode) and mode.is_pager


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op(*args, **kwargs)


class _Watcher(OperatorMode):
    """The one dispatch mode of all observers, since each further mode would cost as much again."""

    def __init__(self) -> None:
        super().__init__()
        self.chain: Run = _run

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits_of(op).hides_its_parts:
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return self.chain(op, args, kwargs)


@contextmanager
def watching(*observers: Observer) -> Iterator[None]:
    """Pass each operator through these observers, the last one first. Compiled code runs eagerly."""
    with ExitStack() as stack:
        if not isinstance(watch := _get_current_dispatch_mode(), _Watcher):
            stack.enter_context(uncompiled())
            watch = stack.enter_context(_Watcher())
        stack.callback(setattr, watch, "chain", watch.chain)
        for observer in observers:
            watch.chain = partial(observer, watch.chain)
        yield


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the operators from the present observers, which are there for the step's own."""
    with ExitStack() as stack:
        for watch in (one for one in _get_current_dispatch_mode_stack() if isinstance(one, _Watcher)):
            stack.callback(setattr, watch, "chain", watch.chain)
            watch.chain = _run
        yield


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
    return listeners[0][1] if listeners and is_in_backward() else _NOBODY
