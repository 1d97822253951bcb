"""Reads a loss's terms and their denominators from the top of its autograd graph.

A loss is a linear combination of terms, each a reduction of many values to one. The graph has saved
what each was divided by, so nothing has to be guessed from the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomguard.loss import nodes
from oomguard.loss.nodes import Factor, Node, SavedFactor, factors_of, inputs_of, kind_of
from oomguard.loss.recording import Recording
from oomguard.memory.readback import HostCopy

# A penalty summed over every parameter of a large model takes a few thousand.
MAX_NODES = 20_000
_UNCHANGED = {
    *("Clone", "ToCopy", "Expand", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    "_DDPSink",
}
# Whether these operations appear depends on the shapes, and not on what the loss means.
_MOVING = {"T", "Transpose", "Permute", "Slice", "Select", "Alias", "AsStrided", "AccumulateGrad", ""}
# How much of the graph under the terms goes into `LossSummary.operations`.
_TOP_LEVELS = 6
_TOP_WIDTH = 32
_CURVES = {"Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Log", "Log2", "Log10", "Log1P", "Sigmoid", "Tanh"}

# The signatures of a step that returned None, and of one that returned a constant.
NO_LOSS = ("no loss",)
NO_GRAPH = ("no graph",)


@dataclass(frozen=True)
class Term:
    """One reduction in a loss, with the numbers that it was divided by."""

    factors: tuple[Factor, ...]
    # The term is `coefficient * result`. The result is known only if the forward pass was recorded.
    coefficient: float
    result: float | None
    # Whether it is a nonlinear function of a reduction, such as a root. No weights make that add up.
    curved: bool = False
    # It ends in a custom `autograd.Function`, which hides its denominator. That may be a label count.
    is_opaque: bool = False
    label_counts: tuple[float, ...] = ()
    # The derivative of each clamp or the like between the term and its reductions.
    slopes: tuple[float, ...] = ()

    @property
    def value(self) -> float:
        """What the term adds to the loss."""
        return math.nan if self.result is None else self.coefficient * self.result


@dataclass(frozen=True)
class LossSummary:
    """The numbers that describe one micro-batch's loss. It does not keep the graph alive."""

    rows: int
    loss: float
    terms: tuple[Term, ...]
    # Losses that were built in the same way have the same signature, and terms that match up.
    signature: tuple[str, ...]
    # The kinds of operation just under the terms, which tell one cross-entropy from another.
    operations: frozenset[str] = frozenset()
    # These two come from the `Recording` of the forward pass, if there was one.
    floored: Set[float] = frozenset()
    python_divisors: Set[float] = frozenset()

    @property
    def compiled(self) -> bool:
        return "CompiledFunction" in self.signature

    @property
    def is_empty(self) -> bool:
        """Whether the loss is what a micro-batch without targets gives."""
        return self.loss == 0 or math.isnan(self.loss)

    def matches(self, signature: tuple[str, ...]) -> bool:
        """Also true for a loss of 0, which may be an early `return 0 * outputs.sum()` without targets."""
        return self.signature == signature or self.loss == 0

    def result_of(self, index: int) -> float:
        """The result of a term. Where the terms were not recorded, the loss stands in for them."""
        result = self.terms[index].result
        return self.loss if result is None else result

    def terms_with_values(self) -> set[int]:
        """The indices of the terms that add something to the loss."""
        results = {index: self.result_of(index) for index, term in enumerate(self.terms) if term.coefficient}
        return {index for index, result in results.items() if result and math.isfinite(result)}

    def undivided(self) -> LossSummary:
        """This summary as a single term, for when the terms of different micro-batches do not match."""
        return LossSummary(self.rows, self.loss, (Term((), 1.0, self.loss),), ())


@dataclass
class _Path:
    """A path from the loss down to the input `index` of `parent`."""

    parent: Node
    index: int
    # On the way down, the term is multiplied by `scale` and divided by each of `outer`.
    scale: float = 1.0
    outer: tuple[SavedFactor, ...] = ()
    inner: tuple[SavedFactor, ...] = ()
    # The nodes at the end of the path, through which this term's gradient flows.
    term_nodes: list[Node] = field(default_factory=list)
    curved: bool = False
    slopes: list[HostCopy] = field(default_factory=list)
    # The path above, if this node is an alias of it. A tensor subclass adds aliases that no mode sees.
    alias: _Path | None = None
    is_opaque: bool = False

    def __post_init__(self) -> None:
        self.node: Node = self.parent.next_functions[self.index][0]

    def term(self, result: float | None, label_counts: tuple[float, ...]) -> Term:
        factors = tuple([factor.read() for factor in self.outer + self.inner])
        inverses = [nodes.inverse(factor.value) for factor in factors[: len(self.outer)]]
        counts, slopes = label_counts if self.is_opaque else (), tuple(map(HostCopy.item, self.slopes))
        coefficient = math.prod(inverses, start=self.scale)
        return Term(factors, coefficient, result, self.curved, self.is_opaque, counts, slopes)


class LossGraph:
    """Finds the terms of one micro-batch's loss, and weights them in the backward pass from `top`.

    `count_labels` is called only if a term hides its denominator.
    """

    def __init__(
        self,
        loss: Tensor | None,
        rows: int,
        count_labels: Callable[[], Sequence[Tensor]],
        recording: Recording | None = None,
    ) -> None:
        self.top = torch.zeros(()) if loss is None else loss.clone()
        self._names: list[str] = []
        # A Python number that the graph has saved cannot be read through a dispatch mode.
        with torch._C._DisableTorchDispatch():
            self._paths = self._find_terms() if self.top.grad_fn else []
        if recording is not None and loss is not None:
            recording.note(loss)
        counts = [*map(HostCopy, count_labels())] if any(one.is_opaque for one in self._paths) else []
        value = HostCopy(self.top).item()  # The only wait for the device. The other copies arrive with it.
        label_counts = tuple(map(HostCopy.item, counts))
        terms = tuple([path.term(_result(path, recording), label_counts) for path in self._paths])
        # Casts are left out: they depend on autocast, which the split check turns off.
        names = tuple([name for name in self._names if name != "ToCopy"])
        signature = NO_LOSS if loss is None else names or NO_GRAPH
        operations = _operations_under([path.node for path in self._paths])
        recorded = () if recording is None else (recording.floored(), recording.python_divisors)
        self.summary = LossSummary(rows, value, terms, signature, operations, *recorded)

    @contextmanager
    def weighted(self, weights: Sequence[float]) -> Iterator[Tensor]:
        """Yield what to call backward on. Takes one weight for each term, or one for them all."""
        uniform = len(set(weights)) == 1
        if uniform and weights[0] != 0:  # The usual case needs no hooks.
            yield self.top * weights[0]
            return
        each = [weights[0]] * len(self._paths) if uniform else weights
        edges = {(p.parent, p.index): (p, weight) for p, weight in zip(self._paths, each, strict=True)}
        with ExitStack() as hooks:
            for path, weight in edges.values():
                hooks.enter_context(path.parent.register_hook(partial(_scale, path.index, weight)))
                if weight == 0:  # An empty mean is 0/0, and multiplying its gradient by 0 would keep the NaN.
                    for node in path.term_nodes:
                        hooks.enter_context(node.register_hook(_silence))
            yield self.top * weights[0] if uniform else self.top

    def _find_terms(self) -> list[_Path]:
        terms, pending = [], [_Path(self.top.grad_fn, 0)]
        while pending:
            path = pending.pop()
            below = _linear_inputs(path) if len(self._names) < MAX_NODES else None
            if below is None:
                self._read_term(path)
                terms.append(path)
            else:
                self._names.append(kind_of(path.node))
                pending.extend(reversed(below))
        return terms

    def _read_term(self, path: _Path) -> None:
        """Collect the denominators inside a term, which may be any function of scalars."""
        pending = [(path.node, False)]
        seen: set[Node] = set()
        while pending and len(seen) < MAX_NODES:
            node, under_curve = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            self._names.append(kind := kind_of(node))
            path.term_nodes.append(node)
            path.inner += factors_of(node, kind)
            path.slopes += map(HostCopy, nodes.slopes_of(node, kind))
            path.is_opaque |= hasattr(node, "_forward_cls") and kind != "CompiledFunction"
            if kind in nodes.REDUCTIONS or hasattr(node, "_saved_reduction"):
                path.curved |= under_curve
                for division in nodes.divisions_under(node):
                    path.term_nodes.append(division)
                    path.inner += factors_of(division, "Div")
                    self._names.append("elementwise division")
            elif kind != "CompiledFunction":
                pending.extend(
                    (child, under_curve or kind in _CURVES or (kind, index) == ("Div", 1))
                    for index, child, shape in inputs_of(node)
                    if math.prod(shape) == 1
                )


def _linear_inputs(path: _Path) -> list[_Path] | None:
    """The paths that this one is a linear combination of, or None if it ends in a term."""
    node, kind, inputs = path.node, kind_of(path.node), inputs_of(path.node)

    def via(parent: Node, index: int, scale: float = 1.0, factors: tuple[SavedFactor, ...] = ()) -> _Path:
        return _Path(parent, index, path.scale * scale, path.outer + factors)

    if kind in nodes.REDUCTIONS:
        _, child, shape = inputs[0]
        if len(shape) == 0:
            return [via(node, 0)]
        stack, factors = nodes.weighted_stack(child, math.prod(shape))
        scale = 1 / max(math.prod(shape), 1) if kind == "Mean" else 1.0
        return stack and [via(stack, index, scale, factors[index]) for index, _, _ in inputs_of(stack)]
    if kind == "_DDPSink":
        return [via(node, path.parent.next_functions[path.index][1])]
    if not inputs or any(math.prod(shape) != 1 for _, _, shape in inputs):
        return None
    if kind == "Alias":
        return [replace(via(node, 0), alias=path)]
    if kind in _UNCHANGED or kind == "Neg":
        return [via(node, 0, -1.0 if kind == "Neg" else 1.0)]
    if kind in ("Add", "Sub", "Rsub"):
        alpha = float(node._saved_alpha)
        scales = {"Add": (1.0, alpha), "Sub": (1.0, -alpha), "Rsub": (-alpha, 1.0)}[kind]
        return [via(node, index, scales[index]) for index, _, _ in inputs]
    own = factors_of(node, kind) if kind in ("Mul", "Div") else ()
    return [via(node, inputs[0][0], factors=own)] if own else None


def _operations_under(level: list[Node]) -> frozenset[str]:
    found: set[str] = set()
    for _ in range(_TOP_LEVELS):
        level = list(dict.fromkeys(level))[:_TOP_WIDTH]
        found.update(map(kind_of, level))
        level = [child for node in level for child, _ in node.next_functions if child is not None]
    return frozenset(found - _UNCHANGED - _MOVING)


def _result(path: _Path, recording: Recording | None) -> float | None:
    if recording is None:
        return None
    edge = path.parent.next_functions[path.index]
    result = recording.result(id(edge[0].variable) if kind_of(edge[0]) == "AccumulateGrad" else edge)
    return _result(path.alias, recording) if result is None and path.alias else result


def _scale(index: int, weight: float, gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    scaled = list(gradients)
    if scaled[index] is not None:
        scaled[index] = scaled[index] * weight if weight else torch.zeros_like(scaled[index])
    return tuple(scaled)


def _silence(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
