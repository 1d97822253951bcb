"""Records the scalars of a forward pass that its autograd graph does not keep."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.operators import OperatorMode
from oomguard.memory.readback import HostCopy

# The operators that give a count a floor: `n.clamp(min=1)`, `maximum`, `max(1, n)`, `max(1, int(n))`.
_FLOORS = {"clamp", "clamp_min", "maximum", "gt", "ge", "lt", "le", "local_scalar_dense"}


class Recording(OperatorMode):
    """Records the terms' values, the counts that get a floor, and the Python numbers used as divisors.

    Use it as a dispatch mode, or have another mode call `observe` before each operator.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[object, HostCopy] = {}
        self._compared: list[list[HostCopy]] = []
        self.python_divisors: set[float] = set()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.observe(op, args)
        return op(*args, **kwargs)

    def observe(self, op: Any, args: Any) -> None:
        # The inputs are recorded, because an output has no node yet, and `loss += term` will overwrite it.
        for argument in args:
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if _is_scalar(item) and item.requires_grad:
                    self.note(item)
        name = op.overloadpacket.__name__.strip("_")
        if name in _FLOORS and _is_scalar(args[0]) and not args[0].requires_grad:
            self._compared.append([HostCopy(argument) for argument in args if _is_scalar(argument)])
        elif name == "div" and isinstance(args[1], int | float):
            self.python_divisors.add(args[1])

    def note(self, scalar: Tensor) -> None:
        key = id(scalar) if scalar.grad_fn is None else (scalar.grad_fn, scalar.output_nr)
        self._results[key] = HostCopy(scalar)

    def result(self, place: object) -> float | None:
        """The value of the scalar at this place in the graph."""
        return self._results[place].item() if place in self._results else None

    def floored(self) -> set[float]:
        """The original values of the scalars that may have been raised to a floor."""
        return {min(float(copy.item()) for copy in copies) for copies in self._compared}


def _is_scalar(value: Any) -> bool:
    is_single = isinstance(value, Tensor) and value.numel() == 1
    return is_single and not (value.is_complex() or value.dtype is torch.bool)
