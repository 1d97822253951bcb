"""Read a loss's terms and their denominators off the top of its autograd graph.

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

from oomguard.loss.nodes import (
    REDUCTIONS,
    Factor,
    Node,
    SavedFactor,
    divisions_under,
    factors_of,
    inputs_of,
    inverse,
    kind_of,
    reduces,
    slopes_of,
    weighted_stack,
)
from oomguard.loss.recording import Recording
from oomguard.memory.readback import HostCopy

# A penalty summed over every parameter of a large model takes a few thousand.
MAX_NODES = 20_000
_UNCHANGED = {
    *("Clone", "ToCopy", "Expand", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    "_DDPSink",
}
# Whether these appear depends on the shapes, and not on what the loss means.
_MOVING = {"T", "Transpose", "Permute", "Slice", "Select", "Alias", "AsStrided", "AccumulateGrad", ""}
# How much of the graph under the terms describes a loss.
_TOP_LEVELS = 6
_TOP_WIDTH = 32
_CURVES = {"Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Log", "Log2", "Log10", "Log1P", "Sigmoid", "Tanh"}

# The signatures of a step that returned None, and of one that returned a constant.
NO_LOSS = ("no loss",)
NO_GRAPH = ("no graph",)


@dataclass(frozen=True)
class Term:
    factors: tuple[Factor, ...]
    # The term is `coefficient * result`. The result is known only if the forward pass was recorded.
    coefficient: float
    result: float | None
    # Whether it is a root, reciprocal or the like of a reduction, which no weights can make add up.
    curved: bool = False
    # It ends in a custom `autograd.Function`, which shows no denominator. These counts are candidates.
    is_opaque: bool = False
    label_counts: tuple[float, ...] = ()
    # The derivative of each clamp or the like between the term and its reductions.
    slopes: tuple[float, ...] = ()


@dataclass(frozen=True)
class LossSummary:
    """The numbers of one micro-batch's loss, with no hold on its graph."""

    rows: int
    loss: float
    terms: tuple[Term, ...]
    # Losses that were built in the same way have the same signature, and terms that match up.
    signature: tuple[str, ...]
    # As in `Recording`, if there was one.
    floored: Set[float] = frozenset()
    python_divisors: Set[float] = frozenset()
    # The kinds of operation just under the terms, which tell one cross-entropy from another.
    operations: frozenset[str] = frozenset()

    @property
    def compiled(self) -> bool:
        return "CompiledFunction" in self.signature

    @property
    def is_empty(self) -> bool:
        """Whether the loss is what a micro-batch without targets gives."""
        return self.loss == 0 or math.isnan(self.loss)

    def terms_with_values(self) -> set[int]:
        """Those that add something to the loss. Where they were not recorded, the loss stands in for them."""
        results = (self.loss if term.result is None else term.result for term in self.terms)
        pairs = enumerate(zip(self.terms, results, strict=True))
        return {
            index for index, (term, result) in pairs if term.coefficient and result and math.isfinite(result)
        }

    def undivided(self) -> LossSummary:
        """The loss as one term, for when the terms of different micro-batches do not match up."""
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
    nodes: list[Node] = field(default_factory=list)
    curved: bool = False
    slopes: list[HostCopy] = field(default_factory=list)
    # The path above, if this is the same value. A tensor subclass adds such steps, which no mode sees.
    alias: _Path | None = None

    @property
    def node(self) -> Node:
        return self.parent.next_functions[self.index][0]

    @property
    def is_opaque(self) -> bool:
        return any(
            hasattr(node, "_forward_cls") and kind_of(node) != "CompiledFunction" for node in self.nodes
        )

    def term(self, result: float | None, label_counts: tuple[float, ...]) -> Term:
        outer, inner = ([factor.read() for factor in factors] for factors in (self.outer, self.inner))
        coefficient = math.prod((inverse(factor.value) for factor in outer), start=self.scale)
        is_opaque, slopes = self.is_opaque, tuple(slope.item() for slope in self.slopes)
        counts = label_counts if is_opaque else ()
        return Term((*outer, *inner), coefficient, result, self.curved, is_opaque, counts, slopes)


class LossGraph:
    """The terms of one micro-batch's loss. `top` is the loss, and the place to start backward.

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
        counts = [*map(HostCopy, count_labels())] if any(b.is_opaque for b in self._paths) else []
        value = HostCopy(self.top).item()  # The one wait, with which all the other numbers arrive too.
        label_counts = tuple(count.item() for count in counts)
        terms = tuple(path.term(_result(path, recording), label_counts) for path in self._paths)
        # Casts come and go with autocast, which a check turns off.
        names = tuple(name for name in self._names if name != "ToCopy")
        signature = NO_LOSS if loss is None else names or NO_GRAPH
        operations = _operations_under([path.node for path in self._paths])
        self.summary = LossSummary(rows, value, terms, signature, operations=operations)
        if recording is not None:
            self.summary = replace(
                self.summary, floored=recording.floored(), python_divisors=recording.python_divisors
            )

    @contextmanager
    def weighted(self, weights: Sequence[float]) -> Iterator[Tensor]:
        """Yield what to call backward on. Takes one weight for each term, or one for them all."""
        uniform = len(set(weights)) == 1
        each = [weights[0]] * len(self._paths) if uniform else weights
        edges = {(b.parent, b.index): (b, weight) for b, weight in zip(self._paths, each, strict=True)}
        with ExitStack() as hooks:
            for path, weight in edges.values():
                if weight == 0:
                    # An empty mean is 0/0, and multiplying its gradient by 0 would keep the NaN.
                    hooks.enter_context(path.parent.register_hook(partial(_scale, path.index, 0)))
                    for node in path.nodes:
                        hooks.enter_context(node.register_hook(_silence))
                elif not uniform:
                    hooks.enter_context(path.parent.register_hook(partial(_scale, path.index, weight)))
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
            self._names.append(kind_of(node))
            path.nodes.append(node)
            path.inner += factors_of(node)
            path.slopes += map(HostCopy, slopes_of(node))
            if reduces(node):
                path.curved |= under_curve
                for division in divisions_under(node):
                    path.nodes.append(division)
                    path.inner += factors_of(division)
                    self._names.append("elementwise division")
            elif kind_of(node) != "CompiledFunction":
                pending.extend(
                    (child, under_curve or kind_of(node) in _CURVES or (kind_of(node), index) == ("Div", 1))
                    for index, child, shape in inputs_of(node)
                    if math.prod(shape) == 1
                )


def _linear_inputs(path: _Path) -> list[_Path] | None:
    """The paths that this one is a linear combination of, or None if it is a term."""
    node, kind, inputs = path.node, kind_of(path.node), inputs_of(path.node)

    def via(parent: Node, index: int, scale: float = 1.0, factors: tuple[SavedFactor, ...] = ()) -> _Path:
        return _Path(parent, index, path.scale * scale, path.outer + factors)

    if kind in REDUCTIONS:
        _, child, shape = inputs[0]
        if len(shape) == 0:
            return [via(node, 0)]
        stack, factors = weighted_stack(child, math.prod(shape))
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
    own = factors_of(node) if kind in ("Mul", "Div") else ()
    return [via(node, inputs[0][0], factors=own)] if own else None


def _operations_under(nodes: list[Node]) -> frozenset[str]:
    found: set[str] = set()
    for _ in range(_TOP_LEVELS):
        nodes = list(dict.fromkeys(nodes))[:_TOP_WIDTH]
        found.update(map(kind_of, nodes))
        nodes = [child for node in nodes for child, _ in node.next_functions if child is not None]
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
