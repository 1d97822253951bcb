"""Joins the outputs of a batch's micro-batches into the output that the whole batch would have given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from oomguard.batches import libraries, lists
from oomguard.batches.containers import Branch, is_cache
from oomguard.batches.join_values import OutputField, is_squeezed, join_arrays, join_numbers, number_like
from oomguard.batches.leaves import CannotSplit, field_name, is_atom, is_number
from oomguard.batches.tree import Builder, Link, build, leaves, tree_of
from oomguard.batches.unjoined import Unjoined
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.memory.readback import Scalars

MAX_NAMED_VALUES = 1024


def join(
    outputs: Sequence[Any],
    sizes: Sequence[int],
    batch_dim: Any = 0,
    doubt: Callable[[str], None] = lambda message: None,
    scalars: Scalars | None = None,
    compared: set[str] | None = None,
    whole_values: Mapping[str, float] | None = None,
    by_layout: Callable[[Sequence[torch.Tensor]], torch.Tensor | None] | None = None,
    may_be_unread: bool = False,
) -> Any:
    """Join the outputs of micro-batches with `sizes` samples, or raise `CannotSplit`.

    `doubt` gets a message wherever the way to join a field had to be guessed. `scalars` and `compared`
    reduce the waits for the device. See `OutputField` for those and the rest.
    """
    assert len(outputs) == len(sizes) > 0
    if len(outputs) == 1:
        return outputs[0]
    dims = list(dict.fromkeys(_dimensions(batch_dim)))
    trees, scalars = [tree_of(output) for output in outputs], scalars or Scalars()
    scalars.prefetch(leaf for tree in trees for _, leaf in leaves(tree))
    compared = set() if compared is None else compared
    whole_values = whole_values or {}
    return _join(
        OutputField(trees, sizes, dims, doubt, scalars, compared, whole_values, by_layout, may_be_unread)
    )


def named_values(output: Any) -> dict[str, Any]:
    """An output's first `MAX_NAMED_VALUES` numbers and arrays, by the names that `join` gives them."""
    found = (
        (path, leaf)
        for path, leaf in leaves(tree_of(output), with_plain=True)
        if is_number(leaf) or is_array(leaf)
    )
    return {field_name(path, root="output"): leaf for path, leaf in islice(found, MAX_NAMED_VALUES)}


def _dimensions(batch_dim: Any) -> list[int]:
    """All the dimensions in `batch_dim`. An output's fields may have their samples in any of them."""
    if batch_dim is None or isinstance(batch_dim, int):
        return [] if batch_dim is None else [batch_dim]
    entries = batch_dim.values() if isinstance(batch_dim, Mapping) else batch_dim
    return [dim for entry in entries for dim in _dimensions(entry)]


def _join(output: OutputField) -> Any:
    try:
        return _join_field(output)
    except CannotSplit as refusal:
        if not output.may_be_unread:
            raise
        output.on_doubt(
            f"The outputs of a split batch could not be joined in {output.name}, which holds a placeholder. "
            "The run stops if anything uses it."
        )
        return Unjoined(str(refusal))


def _join_field(output: OutputField) -> Any:
    values, first = output.values, output.values[0]
    if all(isinstance(value, Branch) for value in values):
        return _join_branches(output)
    if any(isinstance(value, Link) for value in values):  # It is kept only if it is the same object in all.
        return _join(replace(output, values=[v.original if isinstance(v, Link) else v for v in values]))
    if all(map(is_number, values)):
        if output.whole_values and output.name in output.whole_values:
            return number_like(values, output.whole_values[output.name])
        if not is_squeezed(output):
            return join_numbers(output)
        output.doubt("was one number in micro-batches of one sample, and was stacked because of its name")
        return join_arrays(replace(output, values=[value[None] for value in values]))
    if all(map(is_array, values)) and len({isinstance(value, torch.Tensor) for value in values}) == 1:
        return join_arrays(output)
    if len(kinds := list(dict.fromkeys(map(_kind, values)))) > 1:
        output.refuse(f"is {kinds[0]} in one micro-batch and {kinds[1]} in another")
    if library := libraries.of(first):
        try:
            return library.join(values, output.dims[0] if output.dims else 0)
        except libraries.Unsplittable as reason:
            output.refuse(str(reason))
    if not all(value is first for value in values) and not (is_atom(first) and output.is_constant):
        output.refuse(f"is {kinds[0]} that differs between the micro-batches")
    return first


def _kind(value: Any) -> str:
    kind = value.type if isinstance(value, Branch) else type(value)
    return "None" if value is None else f"a {kind.__name__}"


def _join_branches(output: OutputField) -> Any:
    branches, first = output.values, output.values[0]
    if is_cache(first.type):
        output = replace(output, in_cache=True, dims=[0])
    if all(branch.is_sequence for branch in branches):
        if not output.in_cache and _holds_samples(output):
            builder = Builder()
            return first.rebuild([builder.build(child) for branch in branches for child in branch.children])
        if first.plain and all(branch.plain and branch.children == first.children for branch in branches):
            could_be_rows = output.is_even and first.children and len(first.children) % output.sizes[0] == 0
            if could_be_rows and not output.in_cache and all(map(is_number, first.children)):
                output.doubt("was the same in every micro-batch, and was kept once")
            return build(first)
    members = [dict(zip(branch.keys, branch.children, strict=True)) for branch in branches]
    for member in members:
        for key in member.keys() ^ members[0].keys():
            output.member(key, ()).refuse("is missing from some micro-batches", "Always return it")
    return first.rebuild([_join(output.member(key, [one[key] for one in members])) for key in first.keys])


def _holds_samples(output: OutputField) -> bool:
    """Whether the lists hold samples and are concatenated, or hold fields and are joined item by item."""
    branches, first = output.values, output.values[0]
    if len({len(branch.children) for branch in branches}) > 1:
        return True
    items = lists.present(first)
    if not all(map(lists.are_alike, branches)):
        return False
    if all(len(first.children) == size for size in output.sizes):
        return _holds_one_each(output, items)
    if not items or issubclass(first.type, tuple) or not all(branch.plain for branch in branches):
        return False
    if all(branch.children == first.children for branch in branches):
        return False
    output.doubt(f"was a list of {len(first.children)} in every micro-batch, and the lists were chained")
    return True


def _holds_one_each(output: OutputField, items: list[Any]) -> bool:
    """Whether lists as long as their micro-batches hold samples. They could also hold layers or heads."""
    is_list = issubclass(output.values[0].type, list)
    if items and isinstance(items[0], Branch) and not items[0].is_sequence:
        if is_list and output.sizes[0] > 1 and _has_rows_inside(output):
            output.doubt("was a list as long as each micro-batch, and was chained as samples")
        if is_list or not _has_rows_inside(output):
            return True
    elif not items or is_number(items[0]):
        return _holds_one_number_each(output, is_list)
    elif not _has_rows_inside(output):
        return is_list or not is_array(items[0]) or _is_ragged(output)
    if is_list:
        output.doubt("was a list as long as each micro-batch, and was joined item by item, as for layers")
    return False


def _holds_one_number_each(output: OutputField, is_list: bool) -> bool:
    """A few numbers may be metrics, as in `(loss, accuracy)`. A list of Python numbers is from `tolist`."""
    first = output.values[0]
    few = len(first.children) <= lists.FEW
    if len(first.children) > 1 and is_list != (first.plain or not few):
        how = "chained, as one for each sample" if is_list or not few else "combined one by one"
        output.doubt(f"had as many numbers as each micro-batch had samples, and they were {how}")
    return is_list or not few


def _has_rows_inside(output: OutputField) -> bool:
    """Whether every tensor in the lists has a row for each sample."""
    arrays = [leaf for branch in output.values for _, leaf in leaves(branch) if is_array(leaf)]
    shapes = [array.shape for array in arrays if is_dense(array) and array.ndim]
    return bool(shapes) and all(
        any(-len(shape) <= dim < len(shape) and shape[dim] == output.sizes[0] for dim in (0, *output.dims))
        for shape in shapes
    )


def _is_ragged(output: OutputField) -> bool:
    """Whether the items' trailing shapes vary. Those of fields, which most tuples hold, do not."""
    columns = zip(*(branch.children for branch in output.values), strict=True)
    return any(len({item.shape[1:] for item in column if is_array(item)}) > 1 for column in columns)
