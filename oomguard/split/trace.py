"""Record how one call of a step computes its numbers, as formulas over sums, means and constants.

Only small tensors are followed. A formula starts where a reduction makes one out of a large tensor, or where
an operator that the trace does not know returns one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from oomguard.operators import Run, Traits, traits_of, unobserved
from oomguard.split.graph import target_weight
from oomguard.tensors import is_dense, overrides_dispatch, without_subclass

_MAX_FORMULA = 200  # Operators and operands. A longer formula is taken as one unknown number.
MAX_ELEMENTS = 256  # A formula may pass through short vectors, such as a sum for each class.
_REMEMBERED_READS, _REMEMBERED_COUNTS = 256, 64
# A Python number in these may follow the batch, as `len(x)` does. In any other it is a setting.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide"}
FLOORS = ("clamp", "clamp_min", "maximum")
_COPIES = {"clone", "to", "to_copy", "contiguous"}
_REARRANGES = {"stack", "cat", "select", "slice", "dot"}
_KINDS = {"nansum": "sum", "count_nonzero": "sum", "amax": "max", "amin": "min"}
_KINDS |= {kind: kind for kind in ("sum", "mean", "max", "min")}
_BY_REDUCTION_ARGUMENT = {1: "mean", 2: "sum"}


class Node:
    """A number or a short vector that one call of the step has computed, and how it did.

    Attributes:
        source: The tensor, with its autograd graph, or the Python number.
        kind: "sum", "mean", "max" or "min" for a reduction, "random" for a draw, "divisor" for a Python
            number that something is divided by, and otherwise "".
        count: How many values a reduction has turned into each of its own.
        values: Its elements, once `StepCall.read` has copied them to the host.
        epsilon: The relative rounding of its dtype.
        op: The name of the operator that has computed it from its `operands`, if those are known.
    """

    op = ""
    operands: Sequence[Node] = ()
    signature: Hashable = ""  # Two nodes with the same signature differ only in their operands' values.
    size = 1
    _had_grad = False

    def __init__(self, source: Any, kind: str = "", count: Node | None = None) -> None:
        self.source, self.kind, self.count = source, kind, count
        self.shape: tuple[int, ...] = () if _is_single(source) else tuple(source.shape)
        self.is_from_python = not isinstance(source, Tensor)
        self.epsilon = _epsilon_of(source)
        self.values: list[Any] | None = [source] if self.is_from_python and not self.shape else None

    @cached_property
    def value(self) -> Tensor:
        """In float64, on the host."""
        if self.values is not None:
            return torch.tensor(self.values, dtype=torch.float64, device="cpu").view(self.shape)
        source = self.source.detach() if isinstance(self.source, Tensor) else self.source
        return torch.as_tensor(source, device="cpu").to(torch.float64).reshape(self.shape)

    @property
    def number(self) -> float:
        return float(self.value if self.values is None else self.values[0])

    @property
    def is_empty(self) -> bool:
        """Whether it is what a micro-batch without targets gives: 0, or NaN."""
        if self.shape:
            return not self.value.nan_to_num().any()
        return not self.number or self.number != self.number

    @property
    def is_constant_zero(self) -> bool:
        """Whether it is a 0 from Python."""
        return self.is_from_python and not self.shape and self.number == 0

    @property
    def needs_grad(self) -> bool:
        return self._had_grad or (isinstance(self.source, Tensor) and self.source.requires_grad)

    def flat(self) -> Tensor:
        """Its source as a vector, to be copied to the host."""
        with unobserved():
            return without_subclass(self.source).detach().reshape(-1)

    def release(self) -> None:
        """Keep only the values, which must have been read."""
        self._had_grad, self.source = self.needs_grad, None

    def computed_by(self, name: str, operands: Sequence[Node], args: Any, kwargs: dict[str, Any]) -> Node:
        """`args` has an `_OperandSlot` in the place of each operand."""
        size = 1 + sum(operand.size for operand in operands)
        if size <= _MAX_FORMULA:
            self.op, self.operands, self.size, self._arguments = name, operands, size, (args, kwargs)
            self.signature = name, repr((args, kwargs)), *(operand.shape for operand in operands)
        return self

    def compute(self, operands: Sequence[Tensor]) -> Tensor:
        """Run its operator on other values, which are in float64 on the host."""
        if self.op == "detach":
            return operands[0].detach()

        def filled(argument: Any) -> Any:
            return argument.like(operands[argument.index]) if isinstance(argument, _OperandSlot) else argument

        args, kwargs = self._arguments
        result = getattr(torch.ops.aten, self.op)(*(_each(filled, one) for one in args), **kwargs)
        value: Tensor = result[0] if isinstance(result, tuple) else result
        return value.to(torch.float64).reshape(self.shape)

    def plus(self, start: float, result: Node) -> Node:
        """The node of a `result` that Python has computed by adding this one to `start`."""
        return Node(result.number).computed_by(
            "add", [Node(start), self], [_OperandSlot(0, 0), _OperandSlot(1, 0)], {}
        )

    def walk(self) -> Iterator[Node]:
        """Yield this node, and all that its formula needs."""
        yield self
        if self.count is not None:
            yield self.count
        for operand in self.operands:
            yield from operand.walk()


class _OperandSlot:
    """Marks the place of an operand among an operator's arguments."""

    def __init__(self, index: int, original: Any) -> None:
        self.index, self._shape = index, getattr(original, "shape", ())
        self._is_bool = getattr(original, "dtype", None) is torch.bool

    def __repr__(self) -> str:
        return "_"

    def like(self, value: Tensor) -> Tensor:
        return (value.bool() if self._is_bool else value).reshape(self._shape)


class Trace:
    """An observer of operators that gives each number its `Node`.

    Attributes:
        reads: The nodes that have gone to Python, as by `item`, each with its value.
        counts: The latest numbers that may be a denominator.
        follows_its_data: It has selected values by a mask, or applied a total to many values.
    """

    follows_its_data = False

    def __init__(self) -> None:
        self.reads: deque[tuple[float, Node]] = deque(maxlen=_REMEMBERED_READS)
        self.counts: deque[Node] = deque(maxlen=_REMEMBERED_COUNTS)
        # By address and length, so that all views of a number share its node. Each keeps its tensor alive.
        self._nodes: dict[tuple[int, int, int], tuple[Tensor, Node]] = {}
        self._in_storage: dict[int, list[tuple[int, int, int]]] = {}

    def node_of(self, tensor: Tensor) -> Node:
        if not _is_small(tensor):
            return Node(tensor)
        _, node = self._nodes.get(_key(tensor)) or (None, None)
        if node is None:
            return self._remember(tensor, Node(tensor))
        function = type(tensor.grad_fn)
        if node.op == "detach" and function.__name__ == "_DDPSinkBackward":
            return node.operands[0]
        is_fused = hasattr(function, "_forward_cls") and function.__name__ != "_DDPSinkBackward"
        if tensor.requires_grad and (not node.needs_grad or (is_fused and node.op)):
            return self._remember(tensor, Node(tensor))  # Its gradient does not follow the formula.
        return _detached(tensor, node) if node.needs_grad and not tensor.requires_grad else node

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        role, is_in_place = _role_of(traits)
        self.follows_its_data = self.follows_its_data or _selects(traits.name, args) or self._feeds_back(args)
        operands, marked = self._operands(traits.name, role, args, kwargs) if role else ((), None)
        if is_in_place and self._nodes:
            self._freeze(args[0])
        result = run(op, args, kwargs)
        if not role:
            return result
        if role == "reads":
            if operands and isinstance(result, int | float) and not isinstance(result, bool):
                self.reads.append((result, operands[0]))
                self.counts.append(Node(result))
            return result
        first = result[0] if isinstance(result, tuple) else result
        if not _is_small(first) or (not is_in_place and _key(first) in self._nodes):
            return result
        if role == "copies":
            if operands and (first.is_floating_point() or not args[0].is_floating_point()):
                is_cut_off = operands[0].needs_grad and not torch.is_grad_enabled()
                self._remember(first, _detached(first, operands[0]) if is_cut_off else operands[0])
        elif role != "computes" or operands:
            node = self._new_node(traits, role, args, kwargs, result)
            if operands:
                options = {name: value for name, value in kwargs.items() if name != "dtype"}
                node.computed_by(traits.name, operands, marked, options)
            self._remember(first, node)
        return result

    def _operands(
        self, name: str, role: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Sequence[Node], Any]:
        """The nodes of an operator's arguments, and the arguments with their places marked, if it has any."""
        if name in ("div", "true_divide") and _is_small(args[1]) and args[1].numel() == 1:
            self.counts.append(self.node_of(args[1]))
        flat = [one for argument in args for one in (argument if isinstance(argument, list) else [argument])]
        if role in ("draws", "loss") or not flat or not _is_small(flat[0]):
            return (), None
        tensors = [one for one in flat if isinstance(one, Tensor)]
        if not all(map(_is_small, tensors)) or any(isinstance(one, Tensor) for one in kwargs.values()):
            return (), None
        has_vector = any(one.numel() > 1 for one in tensors)
        if has_vector and not any(_key(one) in self._nodes for one in tensors):
            return (), None  # These are the step's data, which only happen to be few.
        operands: list[Node] = []

        def marked(position: int, argument: Any) -> Any:
            if isinstance(argument, Tensor):
                operands.append(self.node_of(argument))
            elif position == 1 and name in _ARITHMETIC and isinstance(argument, int | float):
                operands.append(self._divisor(argument) if "div" in name else Node(argument))
            else:
                return argument
            return _OperandSlot(len(operands) - 1, argument)

        return operands, [_each(partial(marked, at), argument) for at, argument in enumerate(args)]

    def _feeds_back(self, args: Any) -> bool:
        """Whether a total meets values that are no part of a formula, as in `x / x.max()`."""
        sizes = [one.numel() for one in args if isinstance(one, Tensor)]
        if 1 not in sizes or max(sizes) == 1:
            return False
        known = (self._nodes.get(_key(one)) for one in args if _is_small(one) and one.numel() == 1)
        return any(node.kind for pair in known if pair is not None for node in pair[1].walk())

    def _divisor(self, number: float) -> Node:
        """A count that was clamped before it went to Python shows whether a 1 stands for 0."""
        clamped = (node for value, node in reversed(self.reads) if value == number and node.op in FLOORS)
        return next((node for node in clamped if not node.needs_grad), None) or Node(number, "divisor")

    def _new_node(self, traits: Traits, role: str, args: Any, kwargs: dict[str, Any], result: Any) -> Node:
        first = result[0] if isinstance(result, tuple) else result
        if role in ("computes", "draws"):
            return Node(first, "random" if role == "draws" else "")
        kind, count = _KINDS.get(traits.name, ""), args[0].numel() / first.numel()
        if role == "loss":
            given = traits.named(args, kwargs)
            kind = _BY_REDUCTION_ARGUMENT.get(given["reduction"], "")
            if kind == "mean" and traits.name.startswith("nll_loss"):
                count = target_weight(result[1], given["target"], given["weight"], given["ignore_index"])
        counted = Node(count)
        if kind == "mean" and first.numel() == 1:
            self.counts.append(counted)
        return Node(first, kind, counted)

    def _remember(self, tensor: Tensor, node: Node) -> Node:
        self._nodes[_key(tensor)] = tensor, node
        self._in_storage.setdefault(tensor.untyped_storage()._cdata, []).append(_key(tensor))
        return node

    def _freeze(self, written: Any) -> None:
        """Give each node that is about to be overwritten a copy, through which its gradient still flows."""
        for target in written if isinstance(written, list) else [written]:
            if not _has_address(target):
                continue
            storage = target.untyped_storage()._cdata
            for key in self._in_storage.pop(storage, ()):
                _, node = self._nodes.pop(key, (None, None))
                if node is not None and node.source.untyped_storage()._cdata == storage:
                    with torch.overrides.enable_reentrant_dispatch():
                        node.source = node.source.clone()


def _each(function: Callable[[Any], Any], argument: Any) -> Any:
    return list(map(function, argument)) if isinstance(argument, list) else function(argument)


def _detached(tensor: Tensor, node: Node) -> Node:
    return Node(tensor).computed_by("detach", [node], (), {})


@cache
def _role_of(traits: Traits) -> tuple[str, bool]:
    """What an operator may mean for a formula, and whether it writes to its first argument."""
    name, is_in_place = traits.name, any(position == 0 for position, _ in traits.written)
    if name in ("item", "local_scalar_dense"):
        return "reads", False
    if traits.is_random:
        return "draws", is_in_place
    if "reduction" in traits.defaults and "backward" not in name:
        return "loss", is_in_place
    if name in _COPIES:
        return "copies", False
    if name in _KINDS and "other" not in traits.defaults:
        return "reduces", is_in_place
    # A formula is computed again by its operator's name, out of place, so any overload's tag will do.
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, one) for one in getattr(packet, "overloads", list)())
    is_pointwise = any(torch.Tag.pointwise in one.tags for one in overloads)
    is_formula = traits.operator.namespace == "aten" and (is_pointwise or name in _REARRANGES | _ARITHMETIC)
    return "computes" if is_formula else "", is_in_place


def _selects(name: str, args: Any) -> bool:
    if name == "index":
        return any(one is not None and one.dtype is torch.bool for one in args[1])
    return name.startswith(("unique", "nonzero", "masked_select"))


def _key(tensor: Tensor) -> tuple[int, int, int]:
    """Not by its address, which paging changes."""
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset()) * tensor.itemsize, tensor.numel()


def _has_address(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and is_dense(value) and not overrides_dispatch(value) and not value.is_meta
    )


def _is_small(value: Any) -> bool:
    if not isinstance(value, Tensor) or not 0 < value.numel() <= MAX_ELEMENTS:
        return False
    return is_real(value) and value.is_contiguous()


def is_real(value: Any) -> bool:
    """Whether it is a tensor of real numbers that can be read."""
    return _has_address(value) and not (value.is_complex() or value.is_quantized)


def _epsilon_of(value: Any) -> float:
    if isinstance(value, Tensor):
        return torch.finfo(value.dtype).eps if value.is_floating_point() else 0.0
    return torch.finfo(torch.float32 if getattr(value, "itemsize", 8) < 8 else torch.float64).eps


def _is_single(value: Any) -> bool:
    return not hasattr(value, "shape") or all(size == 1 for size in value.shape)
