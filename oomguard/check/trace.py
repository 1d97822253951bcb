"""Record how a step computes its single numbers, so that they can be computed again for the whole batch.

Evaluation builds no autograd graph. Here a number is a formula over reductions, such as a sum divided by a
count. Each reduction is combined over the micro-batches, and the formula is then applied once.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.operators import OperatorMode
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense

MAX_FORMULA = 200  # Operations and reductions. A longer formula is taken as one unknown number.
_REMEMBERED_ITEMS = 1024
_READS = ("item", "local_scalar_dense")
_KEEPS_VALUE = {
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "to", "to_copy"),
    *("reshape", "squeeze", "unsqueeze", "view"),
}
# A Python number in these may follow the batch, as `len(x)` does.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide"}
_FUNCTIONS = {
    *("abs", "clamp", "clamp_max", "clamp_min", "exp", "exp2", "log", "log2", "log10", "log1p", "maximum"),
    *("mean", "minimum", "nan_to_num", "neg", "pow", "reciprocal", "rsqrt", "sqrt", "square", "stack", "sum"),
}
_REDUCTION_ARGUMENTS = {1: "mean", 2: "sum"}
_KINDS = {"nanmean": "mean", "nansum": "sum", "count_nonzero": "sum", "amax": "max", "amin": "min"}


@dataclass(frozen=True, eq=False)
class Reduction:
    """A leaf of a formula: the result of reducing `count` values to one, or a number from elsewhere."""

    kind: str
    value: Tensor | float
    count: Tensor | float = 1.0

    @property
    def signature(self) -> Hashable:
        return self.kind

    def reductions(self) -> list[Reduction]:
        return [self]

    def evaluate(self, values: Iterator[float]) -> Tensor:
        return torch.tensor(next(values), dtype=torch.float64, device="cpu")


class Operation:
    """One operator, applied to formulas. Two with the same `signature` differ only in their reductions."""

    def __init__(
        self, name: str, operands: Sequence[Formula], settings: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._name, self._operands, self._settings, self._options = name, operands, settings, options
        self.signature: Hashable = (name, *(one.signature for one in operands), repr((settings, options)))
        self.size: int = 1 + sum(one.size if isinstance(one, Operation) else 1 for one in operands)

    def reductions(self) -> list[Reduction]:
        return [reduction for operand in self._operands for reduction in operand.reductions()]

    def evaluate(self, values: Iterator[float]) -> Tensor:
        """Compute the formula with these values for its `reductions`."""
        operands = [operand.evaluate(values) for operand in self._operands]
        if self._name in ("stack", "sum", "mean"):  # Of single numbers, so the dimension does not matter.
            function = getattr(torch, self._name)
            result: Tensor = function(operands) if self._name == "stack" else function(*operands)
        else:
            result = getattr(torch.ops.aten, self._name)(*operands, *self._settings, **self._options)
        return result


Formula = Reduction | Operation


class ScalarTrace(OperatorMode):
    """A dispatch mode that records the formula of each single number that one call of the step computes."""

    def __init__(self) -> None:
        super().__init__()
        self._formulas = WeakIdKeyDictionary()
        self._items: deque[tuple[float, Formula]] = deque(maxlen=_REMEMBERED_ITEMS)

    def formula_of(self, value: Any) -> Formula | None:
        """The formula of a tensor. None for a Python number, and for a tensor that was made from one."""
        formula: Formula | None = self._formulas.get(value) if isinstance(value, Tensor) else None
        return None if formula is None or formula.signature == "number" else formula

    def formula_of_item(self, number: float) -> Formula | None:
        """The formula of the only tensor whose `item()` was this number, which may be rounded by now."""
        found = {formula for item, formula in self._items if math.isclose(item, number, rel_tol=2e-7)}
        return found.pop() if len(found) == 1 else None

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__.strip("_")
        if "loss" in name or name == "kl_div":
            with self:  # In inference mode a loss arrives whole, and would hide its denominator.
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        formula = self._of_scalars(name, args, kwargs)  # Before an operator in place overwrites its operand.
        result = op(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if name in _READS and formula is not None and formula.signature != "number":
            self._items.append((result, formula))
        elif isinstance(first, Tensor) and formula is not None and _is_real(first):
            self._formulas[first] = formula
        elif _is_scalar(first):
            self._formulas[first] = _reduction(name, op, args, kwargs, result)
        elif isinstance(first, Tensor) and op._schema.is_mutable:
            self._formulas.pop(first, None)
        return result

    def _of_scalars(self, name: str, args: Any, kwargs: dict[str, Any]) -> Formula | None:
        """The formula of an operator's result, if it computes with single numbers alone."""
        keeps_value = name in _KEEPS_VALUE or name in _READS
        if not (keeps_value or name in _ARITHMETIC or name in _FUNCTIONS):
            return None
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if not tensors or not all(_is_scalar(one) or one in self._formulas for one in tensors):
            return None
        if keeps_value:
            return self._operand(args[0])
        flat = tensors if name == "stack" else list(args)
        count = 2 if name in _ARITHMETIC else len(tensors)
        operands, settings = flat[:count], flat[count:]
        are_numbers = all(isinstance(one, Tensor | int | float) for one in operands)
        if not are_numbers or any(isinstance(leaf, Tensor) for leaf in tree_leaves((settings, kwargs))):
            return None
        operation = Operation(name, [*map(self._operand, operands)], settings, kwargs)
        return operation if operation.size <= MAX_FORMULA else None

    def _operand(self, value: Tensor | float) -> Formula:
        if not isinstance(value, Tensor):
            return Reduction("number", value)
        formula: Formula = self._formulas.get(value) or Reduction("number", value.clone())
        return formula


def _reduction(name: str, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Reduction:
    value = (result[0] if isinstance(result, tuple) else result).clone()
    arguments = {argument.name: argument.default_value for argument in op._schema.arguments}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    kind = _REDUCTION_ARGUMENTS.get(arguments.get("reduction") or 0) or _KINDS.get(name, name)
    if name.startswith("nll_loss") and isinstance(result, tuple):
        return Reduction(kind, value, result[1])
    return Reduction(kind, value, args[0].numel() if args and isinstance(args[0], Tensor) else 1)


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and is_dense(tensor) and not (tensor.is_meta or tensor.is_complex())


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and _is_real(value)
