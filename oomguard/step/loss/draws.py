"""Make a step repeatable whichever way its batch is cut, so that two cuts can be compared.

A fixed seed would not do: it gives a sample other noise once the sample has another position.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.operators import OperatorMode

# Operators whose gradient jumps when rounding moves an input across a threshold.
_KINKED = ("relu", "leaky_relu", "_prelu", "hard", "clamp", "abs", "max", "min", "adaptive_max", "l1", "topk")


class ConstantDraws(OperatorMode):
    """Random operators return constants. Also notes what decides how much rounding can change a step."""

    def __init__(self, quantile: float) -> None:
        super().__init__()
        self._quantile = quantile
        self.still_random = False
        self.kinks = 0
        self.permuted: set[int] = set()  # The lengths of the permutations drawn.
        self.dtypes: set[torch.dtype] = set()
        self.may_use_cudnn = False

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags or _dropout_arguments(op):
            result = self._draw(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if op.__name__.startswith(_KINKED) and isinstance(args[0], Tensor):
            self.kinks += args[0].numel()
        self.may_use_cudnn |= op.__name__.startswith(("convolution", "_cudnn_rnn"))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
        return result

    def _draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        name = op.overloadpacket.__name__.strip("_").removesuffix("_like")
        if name == "cudnn_init_dropout_state":  # It rejects a dropout of 0, and the layer will not use it.
            return op(*args, **kwargs)
        if fused := _dropout_arguments(op):
            positional = [0.0 if key in fused else value for key, value in zip(names, args, strict=False)]
            return op(*positional, **(kwargs | dict.fromkeys(fused.intersection(kwargs), 0.0)))
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            return args[0] / (1 - given["p"]), torch.ones_like(args[0], dtype=torch.bool)
        result = op(*args, **kwargs)
        constant = self._constant(name, given, result)
        if constant is None:
            self.still_random |= torch.Tag.nondeterministic_seeded in op.tags
            return result
        return result.copy_(constant) if isinstance(constant, Tensor) else result.fill_(constant)

    def _constant(self, name: str, given: dict[str, Any], result: Any) -> Tensor | float | None:
        if name in ("rand", "uniform"):
            low, high = given.get("from", 0.0), given.get("to", 1.0)
            return float(low + (high - low) * self._quantile)
        if name in ("randint", "random"):
            low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to")) or 2
            return int(low + (high - low) * self._quantile)
        if name in ("randn", "normal"):
            normal: Tensor | float = given.get("mean", 0.0) + 0.5 * given.get("std", 1.0)
            return normal
        if name == "bernoulli":
            chance: Tensor | float = given.get("p", 0.5 if result is given["self"] else given["self"])
            return chance > 0
        if name == "randperm":
            self.permuted.add(len(result))
            return torch.arange(len(result), device=result.device)
        if name == "multinomial":
            likeliest: Tensor = given["self"].argmax(-1, keepdim=True)
            return likeliest
        return 0.5 if name in ("exponential", "standard_gamma", "sample_dirichlet") else None


@functools.cache
def _dropout_arguments(op: Any) -> set[str]:
    """Fused attention and recurrent kernels take their dropout as an argument, in the backward pass too."""
    return {"dropout_p", "dropout"}.intersection(argument.name for argument in op._schema.arguments)
