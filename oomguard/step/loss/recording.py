"""Record the numbers of a forward pass that its graph does not keep."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# How a count gets a floor: `n.clamp(min=1)`, `torch.maximum`, and Python's `max(1, n)` or `max(1, int(n))`.
_FLOORS = {"clamp", "clamp_min", "maximum", "gt", "ge", "lt", "le", "local_scalar_dense"}


class Recording(TorchDispatchMode):
    """Attributes:
    results: The value of each scalar that needs a gradient, by its place in the graph.
    floored: The scalars that may have been raised to a floor, as they were before that.
    python_divisors: The plain numbers that something was divided by, of which nothing else is known.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results: dict[object, float] = {}
        self.floored: set[float] = set()
        self.python_divisors: set[float] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inputs, because an output has no node yet, and `loss += term` will overwrite it.
        for argument in args:
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if _is_scalar(item) and item.requires_grad:
                    self.note(item)
        name = op.overloadpacket.__name__.strip("_")
        if name in _FLOORS and _is_scalar(args[0]) and not args[0].requires_grad:
            self.floored.add(min(float(argument) for argument in args if _is_scalar(argument)))
        elif name == "div" and isinstance(args[1], int | float):
            self.python_divisors.add(args[1])
        return op(*args, **(kwargs or {}))

    def note(self, scalar: Tensor) -> None:
        key = id(scalar) if scalar.grad_fn is None else (scalar.grad_fn, scalar.output_nr)
        self.results[key] = scalar.item()


def _is_scalar(thing: object) -> bool:
    return (
        isinstance(thing, Tensor)
        and thing.numel() == 1
        and not (thing.is_complex() or thing.dtype is torch.bool)
    )
