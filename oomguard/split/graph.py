"""Read a loss's denominators from the top of its autograd graph, which costs far less than a trace."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.host_copies import HostCopy

AutogradNode = Any  # They have no common type with their `_saved_*` attributes.

_MAX_NODES = 64
_TOP_LEVELS, _TOP_WIDTH = 6, 32  # How much of the graph under the single numbers is looked at.
_MEAN_REDUCTION = 1
# Whether these appear depends on shapes, autocast and DDP, and not on what the loss means.
_INCIDENTAL = {
    *("Clone", "ToCopy", "Expand", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "_DDPSink"),
    *("T", "Transpose", "Permute", "Slice", "Select", "Alias", "AsStrided", "AccumulateGrad", ""),
}


class Factor(NamedTuple):
    """A number that a part of the loss is divided or multiplied by."""

    kind: str  # "mean", "divisor" or "multiplier".
    value: float


class LossGraph:
    """The top of one loss's graph. It queues its copies from the device, and waits only in `factors`.

    Attributes:
        top: The kinds of operation that compute the loss from single numbers.
    """

    def __init__(self, loss: Tensor) -> None:
        self._saved: list[tuple[str, HostCopy | float]] = []
        self._nodes: dict[AutogradNode, str] = {}  # With the kind of each.
        pending = deque(filter(None, [loss.grad_fn]))
        # A Python number that the graph has saved cannot be read through a dispatch mode.
        with torch._C._DisableTorchDispatch():
            while pending and len(self._nodes) < _MAX_NODES:
                if (node := pending.popleft()) not in self._nodes:
                    kind = self._nodes[node] = _kind_of(node.name())
                    inputs = _inputs_of(node)
                    self._note_factor(node, kind, inputs)
                    if kind != "CompiledFunction":
                        pending.extend([child for _, child, size in inputs if size == 1])
        self.top = frozenset(self._nodes.values()) - _INCIDENTAL

    def below(self) -> frozenset[str]:
        """The kinds of operation just under the `top`, which tell one cross-entropy from another."""
        return frozenset([_kind_of(node.name()) for node in _just_below(list(self._nodes))]) - _INCIDENTAL

    def release(self) -> None:
        """Let go of the autograd graph. `top` and `factors` stay."""
        self._nodes = {}

    def factors(self) -> list[Factor]:
        """From the top down."""
        return [
            Factor(kind, float(one.item() if isinstance(one, HostCopy) else one)) for kind, one in self._saved
        ]

    def _note_factor(
        self, node: AutogradNode, kind: str, inputs: Sequence[tuple[int, AutogradNode, int]]
    ) -> None:
        positions = [position for position, _, _ in inputs]
        if kind == "Div" and positions == [0]:
            kind, saved = "divisor", node._saved_other
        elif kind == "Mul" and len(positions) == 1:
            kind, saved = "multiplier", node._saved_other if positions == [0] else node._saved_self
        elif kind.startswith("NllLoss") and node._saved_reduction == _MEAN_REDUCTION:
            kind, saved = "mean", node._saved_total_weight
            if saved.element_size() < 4:
                saved = target_weight(
                    saved, node._saved_target, node._saved_weight, _signed(node._saved_ignore_index)
                )
        elif kind == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION:
            kind, saved = "mean", inputs[0][2]
        else:
            return
        self._saved.append((kind, HostCopy(saved) if isinstance(saved, Tensor) else saved))


def without_nan(empty: Sequence[Tensor]) -> ExitStack:
    """A mean over no targets is 0/0, and its gradient would stay NaN though it is multiplied by 0."""
    nodes = [tensor.grad_fn for tensor in empty if tensor.grad_fn is not None]
    hooks = ExitStack()
    for node in _just_below(nodes) if nodes else ():
        hooks.enter_context(node.register_hook(_finite))
    return hooks


def with_graph_of(top: Tensor, loss: Tensor) -> Tensor:
    """Make a backward pass from `top` also visit `loss`, with no gradient. FSDP2 starts from a hook there."""
    return _Visiting.apply(top, loss)  # type: ignore[no-any-return, no-untyped-call]


class _Visiting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, top: Tensor, loss: Tensor) -> Tensor:
        return top.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _finite(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    return tuple(one if one is None or one.is_sparse else one.nan_to_num(0.0, 0.0, 0.0) for one in gradients)


def _just_below(level: list[AutogradNode]) -> list[AutogradNode]:
    found: list[AutogradNode] = []
    for _ in range(_TOP_LEVELS):
        found += level
        children = [child for node in level for child, _ in node.next_functions if child is not None]
        level = list(dict.fromkeys(children))[:_TOP_WIDTH]
    return list(dict.fromkeys(found))


@lru_cache(maxsize=1024)
def _kind_of(name: str) -> str:
    """A node's operation, such as "Mean" for `MeanBackward0`."""
    return name.rpartition("::")[2].partition("Backward")[0]


def _inputs_of(node: AutogradNode) -> list[tuple[int, AutogradNode, int]]:
    """The position, node and number of elements of each input that needs a gradient."""
    return [
        (position, child, math.prod(child._input_metadata[output].shape))
        for position, (child, output) in enumerate(node.next_functions)
        if child is not None
    ]


def _signed(saved: int) -> int:
    """torch gives a saved integer without its sign."""
    return (saved + 2**63) % 2**64 - 2**63


def target_weight(total: Tensor, targets: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    """What a negative log-likelihood has divided by. Half precision rounds that (301 reads as 300)."""
    if total.element_size() >= 4:
        return total
    counted = targets != ignored  # Indexing with this mask would make the host wait for the device.
    return (counted if weights is None else weights.float()[targets * counted] * counted).sum()
