"""Reads what a single autograd node has saved about its operation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oomguard.memory.readback import HostCopy

Node = Any  # Autograd nodes have no common type with their `_saved_*` attributes.

REDUCTIONS = {"Sum", "Nansum", "Mean"}
_PIECEWISE = {"Abs", "Clamp", "ClampMax", "ClampMin", "Hardtanh", "Maximum", "Minimum", "Relu"}
_MEAN_REDUCTION = 1
# How far under a reduction to look for a division, as in `(losses * mask / mask.sum()).sum()`.
_ELEMENTWISE_DEPTH = 3


@dataclass(frozen=True)
class Factor:
    """A number that a term is divided by. `kind` is "mean", "divisor" or "multiplier" (inverted)."""

    kind: str
    value: float


class SavedFactor:
    """A `Factor` whose number may still be being copied from the device."""

    def __init__(self, kind: str, saved: Tensor | float) -> None:
        self._kind, self._saved = kind, HostCopy(saved) if isinstance(saved, Tensor) else saved

    def read(self) -> Factor:
        number = float(self._saved.item() if isinstance(self._saved, HostCopy) else self._saved)
        return Factor(self._kind, inverse(number) if self._kind == "multiplier" else number)


def kind_of(node: Node) -> str:
    """The node's operation, such as "Mean" for `MeanBackward0`."""
    return str(node.name()).rpartition("::")[2].partition("Backward")[0]


def inputs_of(node: Node) -> list[tuple[int, Node, Sequence[int]]]:
    """The position, node and shape of each input that needs a gradient."""
    edges = enumerate(node.next_functions)
    return [(i, child, child._input_metadata[n].shape) for i, (child, n) in edges if child is not None]


def factors_of(node: Node, kind: str) -> tuple[SavedFactor, ...]:
    """What a node of this kind divides its one input by, if anything."""
    if kind in ("Div", "Mul"):
        positions = [index for index, _, _ in inputs_of(node)]
        if kind == "Div" and positions == [0]:
            return (SavedFactor("divisor", node._saved_other),)
        if kind == "Mul" and len(positions) == 1:
            return (SavedFactor("multiplier", node._saved_other if positions == [0] else node._saved_self),)
    elif kind == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION:
        count = _target_weight(node) if kind.startswith("NllLoss") else math.prod(inputs_of(node)[0][2])
        return (SavedFactor("mean", count),)
    return ()


def weighted_stack(node: Node, count: int) -> tuple[Node, list[tuple[SavedFactor, ...]]]:
    """The stack node and each item's factors, if `node` stacks `count` numbers, perhaps times constants."""
    if kind_of(node) == "Stack" and len(node.next_functions) == count:
        return node, [()] * count
    inputs = inputs_of(node) if kind_of(node) == "Mul" else []
    if len(inputs) == 1 and kind_of(stack := inputs[0][1]) == "Stack" and len(stack.next_functions) == count:
        constants = node._saved_other if inputs[0][0] == 0 else node._saved_self
        if isinstance(constants, Tensor) and constants.shape == tuple(inputs[0][2]) == (count,):
            return stack, [(SavedFactor("multiplier", one),) for one in constants]
    return None, []


def slopes_of(node: Node, kind: str) -> list[Tensor]:
    """The derivatives of a piecewise linear function of single numbers, and none for any other node."""
    if kind not in _PIECEWISE or math.prod((output := node._input_metadata[0]).shape) != 1:
        return []
    with torch.no_grad():
        slopes = node(torch.ones(output.shape, dtype=output.dtype, device=output.device))
    return [slope for slope in (slopes if isinstance(slopes, tuple) else [slopes]) if slope is not None]


def _target_weight(node: Node) -> Tensor:
    total: Tensor = node._saved_total_weight
    if total.element_size() >= 4:
        return total
    # Half precision rounds the saved total (301 reads as 300), so count again.
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # It is saved unsigned.
    targets, weights = node._saved_target, node._saved_weight
    counted = targets != ignored  # Indexing with this mask would make the host wait for the device.
    shares: Tensor = counted if weights is None else weights.float()[targets * counted] * counted
    return shares.sum()


def divisions_under(reduction: Node) -> Iterator[Node]:
    node = reduction
    for _ in range(_ELEMENTWISE_DEPTH):
        inputs = inputs_of(node)
        if len(inputs) != 1 or (kind := kind_of(node := inputs[0][1])) not in ("Mul", "Div"):
            return
        if kind == "Div" and [index for index, _, _ in inputs_of(node)] == [0]:
            divisor = node._saved_other
            if not isinstance(divisor, Tensor) or divisor.ndim == 0:
                yield node


def inverse(value: float) -> float:
    return 1 / value if value else math.inf
