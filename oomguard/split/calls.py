"""A `Call` holds all that can be seen of one call of the step: its loss, output, logs and changed state."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor

from oomguard.batches import detached
from oomguard.batches.leaves import Path, element_count
from oomguard.batches.tree import build, leaves, tree_of
from oomguard.errors import CannotRecover
from oomguard.introspection.objects import is_array
from oomguard.memory.readback import HostCopies, Scalars
from oomguard.snapshot.changes import Change
from oomguard.split.branches import Turn
from oomguard.split.graph import Factor, LossGraph
from oomguard.split.shapes import label_counts
from oomguard.split.trace import Node, Trace, is_real

Span = tuple[int, int]  # The first row of a micro-batch, and the row after its last.

# The first key of each value's path.
LOSS, OUTPUT, LOGGED, STATE = "loss", "output", "logged", "state"
# Where a denominator may come from. The others are numbered, as in `("labels", 0)`.
ROWS, GIVEN = "rows", "given"
_MAX_NUMBERS = 1024  # In one value. Further ones get no formula.


class Call:
    """One call of the step on the rows of `span`, which `data` returns. `given` is the `weighting` option.

    Attributes:
        values: By `OUTPUT`, `LOGGED` and `STATE`, detached. The last two map names to values.
        changes: What the call has changed, by name.
        loss, graph: They are None unless the step has returned a loss to train on.
    """

    loss: Node | None = None
    graph: LossGraph | None = None
    branches: frozenset[Turn] = frozenset()
    follows_its_data = False  # See `Trace`. Other rows may then show what these have not.

    def __init__(
        self, span: Span, data: Callable[[], Any], trace: Trace | None, given: object = None
    ) -> None:
        self.span, self.rows, self.is_traced = span, span[1] - span[0], trace is not None
        self.values: dict[str, Any] = {OUTPUT: None, LOGGED: {}, STATE: {}}
        self.changes: dict[str, Change] = {}
        self.reads: Sequence[tuple[float, Node]] = ()
        self._data, self._trace, self._given = data, trace, given
        self._nodes: dict[Path, Node] = {}
        self._counts: Sequence[Any] = ()
        self._queued: list[tuple[list[Node], HostCopies]] = []
        self._scalars = Scalars()
        if trace is not None:
            self.follows_its_data = trace.follows_its_data
            self.reads, self._counts = list(trace.reads), list(trace.counts)[::-1]
            self._queue(
                [*(node for _, node in self.reads), *(c for c in self._counts if isinstance(c, Node))]
            )
            self._scalars.prefetch([*self._counts, *self._label_counts])

    def keep_loss(self, loss: Tensor) -> None:
        self.graph, self.loss = LossGraph(loss), copy.copy(self._node_of(loss))
        self.loss.source = loss  # The node may stand for a tensor that this is a copy of.
        self.tensor: Tensor = loss
        self._queue([self.loss])

    def keep(self, key: str, value: Any) -> None:
        self._note_numbers((key,), value)
        self.values[key] = detached(value)

    def keep_changes(self, changes: Mapping[str, Change], clone: Callable[[Tensor], Tensor]) -> None:
        """`clone` is for the tensors that were written to, since they are about to be restored."""
        self.changes = dict(changes)
        for name, change in changes.items():
            self._note_numbers((STATE, name), change.new)
            self.values[STATE][name] = clone(change.new) if change.kind == "written" else detached(change.new)
            change.new = None  # It may hold the call's graph.

    def read(self) -> None:
        """Wait for the numbers that have been kept so far."""
        for nodes, copies in self._queued:
            for node, values in zip(nodes, copies.values(), strict=True):
                node.values, node.count = values, float(self._scalars.read_all([node.count])[0])
        self._queued = []

    def release(self) -> None:
        """Let go of the autograd graph, once the backward pass is over or will not come."""
        self.read()
        self._trace = None
        vars(self).pop("tensor", None)
        roots = [self.loss, *self._nodes.values(), *(node for _, node in self.reads), *self._counts]
        for node in (node for root in roots if isinstance(root, Node) for node in root.walk()):
            node.release()

    def drop_arrays(self) -> None:
        """Free the device's memory. Only single numbers can be joined afterwards."""
        self.values = build(
            tree_of(self.values), lambda one: None if is_array(one) and element_count(one) > 1 else one
        )
        self.changes = {
            name: replace(change, old=None) if is_array(change.old) else change
            for name, change in self.changes.items()
        }

    def node_at(self, path: Path, value: Any) -> Node:
        return self._nodes.get(path) or Node(value)

    def count(self, key: Hashable) -> float:
        """One of the numbers that a mean may be taken over. NaN if this call has no such number."""
        if not isinstance(key, tuple):
            return float(self.rows) if key == ROWS else self._given_count
        source, index = key
        counts = self._counts_from(source)
        return float(counts[index]) if index < len(counts) else math.nan

    def count_keys(self) -> list[Hashable]:
        """The most telling first."""
        sources = ((name, self._counts_from(name)) for name in ("graph", "trace", "labels"))
        numbered = [(name, index) for name, counts in sources for index in range(len(counts))]
        return [*[GIVEN] * callable(self._given), ROWS, *numbered]

    @cached_property
    def factors(self) -> list[Factor]:
        return [] if self.graph is None else self.graph.factors()

    def _counts_from(self, source: str) -> list[float]:
        if source == "graph":
            return [factor.value for factor in self.factors]
        return self._counts_from_trace if source == "trace" else self._counts_from_labels

    @cached_property
    def _counts_from_trace(self) -> list[float]:
        return self._scalars.read_all([one.number if isinstance(one, Node) else one for one in self._counts])

    @cached_property
    def _counts_from_labels(self) -> list[float]:
        return self._scalars.read_all(self._label_counts)

    @cached_property
    def _label_counts(self) -> list[Tensor]:
        return label_counts(self._data())

    @cached_property
    def _given_count(self) -> float:
        if not callable(self._given):
            return math.nan
        if not (count := float(self._given(self._data()))) >= 0:
            raise CannotRecover(f"`weighting` must return a count of 0 or more, and returned {count}.")
        return count

    def _node_of(self, tensor: Tensor) -> Node:
        return Node(tensor) if self._trace is None else self._trace.node_of(tensor)

    def _note_numbers(self, path: Path, value: Any) -> None:
        found = ((inner, leaf) for inner, leaf in leaves(tree_of(value)) if _is_number_tensor(leaf))
        nodes = {(*path, *inner): self._node_of(leaf) for inner, leaf in islice(found, _MAX_NUMBERS)}
        self._nodes |= nodes
        self._queue(list(nodes.values()))

    def _queue(self, roots: Sequence[Node]) -> None:
        """Start to copy the values of these formulas to the host."""
        nodes = list(
            {id(node): node for root in roots for node in root.walk() if node.values is None}.values()
        )
        if nodes:
            self._scalars.prefetch(node.count for node in nodes)
            self._queued.append((nodes, HostCopies(node.flat() for node in nodes)))


def union(spans: Sequence[Span]) -> Span:
    return spans[0][0], spans[-1][1]


def _is_number_tensor(value: Any) -> bool:
    return is_real(value) and value.numel() == 1
