"""See a step's operators: through a dispatch mode, and with compiled code run as it was written."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Hands each operator to `run`.

    Higher-order operators, such as FlexAttention and `torch.cond`, have no schema or tags, and go to
    `run_higher_order`. A plain dispatch mode would make them raise an error.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run_higher_order if isinstance(op, HigherOrderOperator) else self.run
        return run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code is one opaque operator. Run as it was written, it shows its operators and its terms."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def wraps_cuda_graphs(module: nn.Module) -> bool:
    """Whether it came from `make_graphed_callables`, or from `torch.compile` in a mode that uses them."""
    return _is_graphed(module.forward) or _is_configured_for_graphs(vars(module).get("dynamo_ctx"))


def uses_cuda_graphs(thing: Any) -> bool:
    """Also true where only a method was compiled, as by `module.compile` or Lightning, and for a function."""
    if isinstance(thing, nn.Module):
        methods = [value for value in vars(thing).values() if inspect.isroutine(value)]
        return wraps_cuda_graphs(thing) or any(map(uses_cuda_graphs, [thing.forward, *methods]))
    return any(map(_records_graphs, _compile_contexts(thing)))


def _is_graphed(function: Any) -> bool:
    return "make_graphed_callables" in getattr(function, "__qualname__", "")


def _is_configured_for_graphs(context: Any) -> bool:
    return bool((getattr(context, "compiler_config", None) or {}).get("triton.cudagraphs"))


def _compile_contexts(function: Any) -> Iterator[Any]:
    """The object that holds the settings of a function from `torch.compile`, which closes over it."""
    read_config = getattr(function, "get_compiler_config", None)
    if inspect.isfunction(read_config):
        yield from inspect.getclosurevars(read_config).nonlocals.values()


def _records_graphs(context: Any) -> bool:
    backend = getattr(context, "callback", None)
    while (inner := getattr(backend, "_torchdynamo_orig_backend", None)) is not None:
        backend = inner
    return _is_configured_for_graphs(context) or getattr(backend, "compiler_name", None) == "cudagraphs"
