"""Record all that can be seen of one call of the step: its loss, output, logs, changed state and branches."""

from __future__ import annotations

import copy
import dis
import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import detached, tensors
from oomguard.batches.tree import Path, build, element_count, leaves, tree_of
from oomguard.compiling import never_compiled
from oomguard.errors import CannotRecover
from oomguard.host_copies import HostCopies
from oomguard.objects import is_array
from oomguard.snapshot.changes import Change
from oomguard.snapshot.containers import is_machinery_package
from oomguard.snapshot.variables import Globals
from oomguard.split.draws import DrawCount
from oomguard.split.graph import Factor, LossGraph
from oomguard.split.mixing import Mixing
from oomguard.split.trace import Node, Trace, is_real
from oomguard.tensors import is_plain

Span = tuple[int, int]  # The first row of a micro-batch, and the row after its last.
Jump = tuple[CodeType, int, int]  # The offsets of a conditional jump, and of what ran next.

# The first key of each value's path.
LOSS, OUTPUT, LOGGED, STATE = "loss", "output", "logged", "state"
# Where a denominator may come from. The others are numbered, as in `("labels", 0)`.
ROWS, GIVEN = "rows", "given"
IGNORED_LABEL = -100
_MAX_FIELDS = 8
_MAX_NUMBERS = 1024  # In one value. Further ones get no formula.
# Below these functions the code is not the same in a check: it is compiled, or it is the guard's own.
_OPAQUE = frozenset(("compile_wrapper", "__torch_dispatch__"))
_machinery_files: set[str] = set()


class StepCall:
    """One call of the step on the rows of `span`, which `data` returns. `given` is the `weighting` option.

    Its numbers are queued for the host as they are kept, so that all of them share one wait for the device.

    Attributes:
        values: By `OUTPUT`, `LOGGED` and `STATE`, detached. The last two map names to values.
        changes: What the call has changed, by name.
        loss, graph: They are None unless the step has returned a loss to train on.
        tensor: That loss as the step has returned it, until `release`.
        branches, functions: See `BranchTracer`.
        reads, follows_its_data: See `Trace`.
        mixing, drawn: They have watched the call, if that is a check's.
    """

    loss: Node | None = None
    graph: LossGraph | None = None
    tensor: Tensor
    branches: frozenset[Jump] = frozenset()
    functions: frozenset[CodeType] = frozenset()
    reads: Sequence[tuple[float, Node]] = ()
    follows_its_data = False
    mixing: Mixing | None = None
    drawn = DrawCount()
    _traced_counts: Sequence[Node] = ()  # The latest first.

    def __init__(
        self, span: Span, data: Callable[[], Any], trace: Trace | None, given: object = None
    ) -> None:
        self.span, self.rows, self.is_traced = span, span[1] - span[0], trace is not None
        self.values: dict[str, Any] = {OUTPUT: None, LOGGED: {}, STATE: {}}
        self.changes: dict[str, Change] = {}
        self._data, self._trace, self._given = data, trace, given
        self._by_path: dict[Path, Node] = {}
        self._nodes: dict[Node, None] = {}  # All that hold a tensor.
        self._queued: list[tuple[list[Node], HostCopies]] = []
        if trace is not None:
            self.follows_its_data = trace.follows_its_data
            self.reads, self._traced_counts = list(trace.reads), list(reversed(trace.counts))
            self._queue([*(node for _, node in self.reads), *self._traced_counts, *self._label_counts])

    @property
    def own_branches(self) -> frozenset[Jump]:
        """Those in the user's code. A library is not traced in every call, and may fill a cache in one."""
        return frozenset(jump for jump in self.branches if jump[0] in self.functions)

    def keep_loss(self, loss: Tensor) -> None:
        self.tensor, self.graph, self.loss = loss, LossGraph(loss), self._node_of(loss)
        if self.is_traced:  # The node may stand for a tensor that this is a copy of.
            self.loss = copy.copy(self.loss)
            self.loss.source = loss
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
                node.values = values
        self._queued = []

    def release(self) -> None:
        """Let go of the autograd graph, once the backward pass is over or will not come."""
        self.read()
        for node in self._nodes:
            node.release()
        if self.graph is not None:
            self.graph.release()
        self._trace, self._nodes = None, {}
        vars(self).pop("tensor", None)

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
        return self._by_path.get(path) or Node(value)

    # The numbers that a mean may have been taken over.

    def count_keys(self) -> list[Hashable]:
        """The keys of them all, the most telling first."""
        sources = ((name, self._counts_from(name)) for name in ("graph", "trace", "labels"))
        numbered = [(name, index) for name, counts in sources for index in range(len(counts))]
        return [*[GIVEN] * callable(self._given), ROWS, *numbered]

    def count(self, key: Hashable) -> float:
        """One of them, or NaN if this call has no such number."""
        if not isinstance(key, tuple):
            return float(self.rows) if key == ROWS else self._given_count
        source, index = key
        counts = self._counts_from(source)
        return counts[index] if index < len(counts) else math.nan

    @cached_property
    def factors(self) -> list[Factor]:
        return [] if self.graph is None else self.graph.factors()

    def _counts_from(self, source: str) -> list[float]:
        if source == "graph":
            return [factor.value for factor in self.factors]
        nodes = self._traced_counts if source == "trace" else self._label_counts
        if not self.is_traced:  # Only a traced call has queued its labels' counts.
            self._queue(nodes)
        self.read()
        return [node.number for node in nodes]

    @cached_property
    def _label_counts(self) -> list[Node]:
        """A fused loss, such as Liger's, hides its denominator. It may be the labels', shifted or not."""
        kept = [field != IGNORED_LABEL for field in first_fields(self._data()) if field.dtype is torch.int64]
        shifted = [(field, field[..., 1:] if field.ndim > 1 else field) for field in kept]
        return [Node(labels.sum()) for pair in shifted for labels in pair]

    @cached_property
    def _given_count(self) -> float:
        if not callable(self._given):
            return math.nan
        if not (count := float(self._given(self._data()))) >= 0:
            raise CannotRecover(f"`weighting` must return a count of 0 or more, and returned {count}.")
        return count

    def _node_of(self, tensor: Tensor) -> Node:
        if self._trace is not None:
            return self._trace.node_of(tensor)
        return self.loss if self.loss is not None and tensor is self.loss.source else Node(tensor)

    def _note_numbers(self, path: Path, value: Any) -> None:
        found = (
            (inner, leaf) for inner, leaf in leaves(tree_of(value)) if is_real(leaf) and leaf.numel() == 1
        )
        nodes = {(*path, *inner): self._node_of(leaf) for inner, leaf in islice(found, _MAX_NUMBERS)}
        self._by_path |= nodes
        self._queue(nodes.values())

    def _queue(self, roots: Iterable[Node]) -> None:
        """Start to copy the values of these formulas to the host."""
        unread = (node for root in roots for node in root.walk() if node.values is None)
        if nodes := {node: None for node in unread if node not in self._nodes}:
            self._nodes |= nodes
            self._queued.append((list(nodes), HostCopies([node.flat() for node in nodes])))


def source_of(count_key: Hashable) -> Hashable:
    return count_key[0] if isinstance(count_key, tuple) else count_key


def first_fields(batch: Any) -> list[Tensor]:
    """The tensors in which labels and padding are looked for."""
    return [one for one in tensors(batch) if is_plain(one) and one.ndim and one.numel()][:_MAX_FIELDS]


def union(spans: Sequence[Span]) -> Span:
    return spans[0][0], spans[-1][1]


class BranchTracer:
    """A context manager that records which way each `if` in the step's code goes on this thread.

    A check vouches only for the code that it has run. A step may mix its samples on some batches, change with
    the epoch, or branch on a value of its whole batch, and nothing but its branches need show that.

    Compiled code is not traced, nor is machinery such as torch, a framework or a logger. Nothing is, under a
    debugger or a coverage tool.

    Args:
        reached: Knows which code is the user's.
        on_new: Is called before the code behind a branch runs that is not among the `known`.
        in_libraries: Whether to trace other installed packages than the step's own, which takes time.

    Attributes:
        functions: The user's functions that have run.
    """

    def __init__(
        self, reached: Globals, known: frozenset[Jump], on_new: Callable[[], object], in_libraries: bool
    ) -> None:
        self._reached, self._library_files = reached, reached.library_files
        self._skipped = _machinery_files if in_libraries else reached.library_files
        self._known, self._on_new = known, on_new
        self.functions: set[CodeType] = set()
        self.taken: set[Jump] = set()
        self._is_paused = False

    def __enter__(self) -> None:
        self._is_tracing = sys.gettrace() is None
        if self._is_tracing:
            sys._getframe().f_trace_opcodes = True  # Python 3.12 traces none unless this comes first.
            sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        if self._is_tracing and sys.gettrace() == self._on_call:  # Or the step has started a debugger.
            sys.settrace(None)

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        code = frame.f_code
        if (code.co_filename in self._skipped and code.co_name not in _OPAQUE) or self._is_paused:
            return None  # This is nearly every call in a forward pass, so it comes first.
        if code.co_name in _OPAQUE:
            self._is_paused, frame.f_trace_lines = True, False
            return self._until_return
        # Dataclasses and named tuples have methods that were made from a string, as `python -c` runs one.
        if code.co_filename == "<string>" and frame.f_globals.get("__name__") != "__main__":
            return None
        if code.co_filename not in self._library_files and self._reached.is_users_code(code, frame.f_globals):
            self.functions.add(code)
        else:
            self._library_files.add(code.co_filename)
            module = str(frame.f_globals.get("__name__"))
            if code.co_filename in self._skipped or is_machinery_package(module):
                self._skipped.add(code.co_filename)
                return None
        return self._follow_jumps(frame, code) if _jumps_in(code) else None

    vars(_on_call)["skips_operators"] = True  # The observers of operators may switch it off meanwhile.

    def _follow_jumps(self, frame: FrameType, code: CodeType) -> Callable[..., None]:
        """Kept apart from `_on_call`, which would make this closure's cells for every call that it sees."""
        jumps, taken, last = _jumps_in(code), self.taken, -1

        def on_opcode(frame: FrameType, *_: object) -> None:
            """Returning None leaves it in place."""
            nonlocal last
            if last in jumps:
                taken.add(jump := (code, last, frame.f_lasti))
                if jump not in self._known:
                    self._on_new()
            last = frame.f_lasti

        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_opcode, False, True  # In this order.
        return on_opcode

    @never_compiled
    def _until_return(self, frame: FrameType, event: str, _: object) -> None:
        self._is_paused = event != "return"


def taken_by_any(calls: Iterable[StepCall]) -> frozenset[Jump]:
    return frozenset[Jump]().union(*[call.branches for call in calls])


def taken_by_only_some(calls: Sequence[StepCall]) -> frozenset[Jump]:
    taken = [call.own_branches for call in calls]
    return frozenset.union(*taken) - frozenset.intersection(*taken)


def place_of(branch: Jump) -> str:
    code, offset, _ = branch
    line = next(line for start, stop, line in code.co_lines() if start <= offset < stop)
    return f"{code.co_filename}:{line}"


@lru_cache(maxsize=4096)
def _jumps_in(code: CodeType) -> frozenset[int]:
    """The offsets of its conditional jumps. A long one is traced at its prefix."""
    instructions = list(dis.get_instructions(code))
    jumps = {one.offset for one in instructions if "JUMP" in one.opname and "_IF_" in one.opname}
    prefixes = {one.offset for one in instructions if one.opname == "EXTENDED_ARG"}
    return frozenset(jumps | (prefixes & {offset - 2 for offset in jumps}))
