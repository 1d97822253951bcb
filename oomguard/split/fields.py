"""One value as each call of the step has given it, and the ways to put those together."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from oomguard.batches.containers import Branch
from oomguard.batches.leaves import Path, element_count, is_atom, is_number
from oomguard.batches.tree import Builder
from oomguard.introspection.objects import PLAIN_TYPES, is_array
from oomguard.introspection.tensors import is_dense
from oomguard.snapshot.containers import ABSENT
from oomguard.split.calls import Call
from oomguard.split.formula import Part, Undetermined
from oomguard.split.rules import Concatenated, Layout
from oomguard.split.trace import Node, is_real

LONG_LIST = 64  # A longer list of plain values that is the same in all calls is one constant.


_FALSY_WHEN_EMPTY = PLAIN_TYPES | {list, tuple, dict, set}
_LARGE_ARRAY = 2**16  # Elements. Such an array is not searched for a value other than 0.
_ITEM_ROUNDING = 2e-7  # Lightning logs a Python number in float32.


class Field(NamedTuple):
    path: Path
    rule_path: Path  # The same for all the items of a table, which share one rule.
    values: Sequence[Any]  # One for each call.
    whole: Any = ABSENT
    before: Any = ABSENT  # What the state held there before the batch.

    @property
    def had_value(self) -> bool:
        before = self.before
        if is_array(before):
            return element_count(before) > _LARGE_ARRAY or (is_numeric(before) and bool((before != 0).any()))
        return before is not ABSENT and (bool(before) if type(before) in _FALSY_WHEN_EMPTY else True)


def part_of(call: Call, field: Field, value: Any, read: tuple[int, bool] | None) -> Part:
    node, before = call.node_at(field.path, value), None
    if is_numeric(field.before) and (earlier := Node(field.before)).shape == node.shape:
        before = earlier.value
    if read is not None and not node.shape and -len(call.reads) <= read[0] < len(call.reads):
        (number, source), start = (
            call.reads[read[0]],
            float(before) if read[1] and before is not None else 0.0,
        )
        if math.isclose(
            node.number - start, number, rel_tol=_ITEM_ROUNDING, abs_tol=4 * node.epsilon * abs(start)
        ):
            node = source.plus(start, node) if read[1] else source
    return Part(node, call, before)


def find_read(numbers: Sequence[tuple[Part, Any]], field: Field) -> tuple[int, bool] | None:
    """Which of the values that each call has read into Python this number is, or has been added up from."""
    nodes = [part.node for part, _ in numbers]
    if any(node.op or node.kind or node.shape for node in nodes):
        return None
    count = min(len(part.call.reads) for part, _ in numbers)
    for is_added in (True, False) if numbers[0][0].before is not None else (False,):
        for index in (*range(-1, -count - 1, -1), *range(count)):
            linked = (part_of(part.call, field, value, (index, is_added)).node for part, value in numbers)
            if all(node.op or node.kind for node in linked):
                return index, is_added
    return None


def are_twins(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return 0 < len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=_ITEM_ROUNDING) or (a != a and b != b) for a, b in pairs
    )


def is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_real(value)
    return (
        value.dtype.kind in "biuf"
        if hasattr(value, "dtype") and (is_array(value) or is_number(value))
        else isinstance(value, int | float)
    )


def number_like(values: Sequence[Any], total: Tensor | float) -> Any:
    """Convert a total to the type, dtype and device of the micro-batches' values."""
    like = next((one for one in values if "float" in str(getattr(one, "dtype", type(one)))), None)
    total = torch.as_tensor(total, dtype=torch.float64, device="cpu")
    if like is None:
        like, total = next((one for one in values if is_array(one)), values[0]), total.nan_to_num().round()
    if isinstance(like, Tensor):
        return (
            torch.empty_like(like).copy_(total.reshape(like.shape))
            if total.ndim
            else torch.full_like(like, total.item())
        )
    if is_array(like):
        return total.numpy().astype(like.dtype).reshape(like.shape)
    return type(like)(total.item())


def is_code(value: Any) -> bool:
    """Whether it is a function or a hook's handle, which holds nothing of the batch to join."""
    return isinstance(value, FunctionType | MethodType | partial | RemovableHandle)


def is_empty(value: Any) -> bool:
    return isinstance(value, Branch) and not value.children


def is_constant(values: Sequence[Any], empty_only: bool = False) -> bool:
    if empty_only:
        return all(is_empty(value) or value is None for value in values) and len(set(map(type, values))) == 1
    return all(are_equal(values[0], other) for other in values[1:])


def are_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Branch) and isinstance(other, Branch):
        is_alike = list(one.keys) == list(other.keys)
        return is_alike and all(map(are_equal, one.children, other.children))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return (
            is_dense(one)
            and is_dense(other)
            and one.shape == other.shape
            and torch.equal(one, other.to(one.device))
        )
    if is_array(one) or is_array(other):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return is_atom(one) and is_atom(other) and bool(one == other)


def chained(branches: Sequence[Branch], has_keys: bool) -> Any:
    builder = Builder()
    children = [builder.build(child) for branch in branches for child in branch.children]
    if not has_keys:
        if not all(branch.is_sequence for branch in branches):
            raise Undetermined("is of another type in some micro-batches")
        return branches[0].rebuild(children)
    merged = dict(zip((key for branch in branches for key in branch.keys), children, strict=True))
    if len(merged) < len(children):
        raise Undetermined("gets the same entry from several micro-batches")
    return merged


def by_layout(values: Sequence[Any], layout: Layout) -> Tensor | None:
    have_rows = all(isinstance(value, Tensor) and value.ndim and is_dense(value) for value in values)
    return layout.join(values) if have_rows and layout.join is not None else None


def concatenated(rule: Concatenated, values: Sequence[Any], layout: Layout) -> Any:
    if rule.dim is None:
        if (joined := by_layout(values, layout)) is None:
            raise Undetermined("does not follow the layout of this batch")
        return joined
    arrays = with_rows(rule, values)
    if isinstance(arrays[0], Tensor):
        return torch.cat(arrays, rule.dim)
    return sys.modules["numpy"].concatenate(arrays, rule.dim)


def with_rows(rule: Concatenated, values: Sequence[Any]) -> list[Any]:
    """Restore a dimension that `squeeze()` has taken from one sample, and drop shapeless empty arrays."""
    dim, ndim = rule.dim or 0, rule.ndim
    if (
        not all(is_array(one) and is_dense(one) for one in values)
        or len({isinstance(one, Tensor) for one in values}) > 1
    ):
        raise Undetermined("is sparse, or is of another type in some micro-batches")
    arrays = [one for one in values if one.ndim == ndim or element_count(one)] or list(values[:1])
    arrays = [one[(*[slice(None)] * dim, None)] if one.ndim == ndim - 1 >= dim else one for one in arrays]
    shapes = list(dict.fromkeys((one.ndim, *one.shape[:dim], *one.shape[dim + 1 :]) for one in arrays))
    if len(shapes) > 1 or arrays[0].ndim <= dim:
        found = sorted(tuple(one.shape) for one in values)
        raise Undetermined(f"has shape {found[0]} in one micro-batch and {found[-1]} in another")
    return arrays
