"""Join the tensors or arrays that the parts of a batch gave, along the dimension that holds the samples."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import Any

import torch

from oomguard.batches.leaves import element_count, last_name
from oomguard.batches.lists import FEW
from oomguard.batches.outputs import Output
from oomguard.batches.scalars import join_numbers
from oomguard.introspection.tensors import is_dense

_POSITIONS = re.compile("idx|index|indices|rows|positions")


def join_arrays(output: Output) -> Any:
    if not all(map(is_dense, output.values)):
        output.refuse("is a sparse or nested tensor")
    output = _with_one_rank(output)
    first = output.values[0]
    varying = [d for d in range(first.ndim) if len({value.shape[d] for value in output.values}) > 1]
    if len(varying) > 1:
        _refuse_shapes(output)
    if varying:
        return _join_varying(output, varying[0])
    matching = _sample_dims(output)
    usual = [dim % first.ndim for dim in (*output.dims, 0) if -first.ndim <= dim < first.ndim]
    for dim in usual:
        if dim in matching:
            return _join_usual(output, dim, [other for other in matching if other != dim], usual)
    return _join_unusual(output, matching)


def _join_varying(output: Output, dim: int) -> Any:
    """The parts differ in one dimension: it holds the samples, a selection of them, or padding."""
    lengths = [value.shape[dim] for value in output.values]
    if all(n * output.sizes[0] == lengths[0] * size for n, size in zip(lengths, output.sizes, strict=True)):
        each = lengths[0] // output.sizes[0]
        if each > 1 and (each <= FEW or any(output.dims)):  # Views one after another, or time before samples.
            output.doubt(f"had {each} rows for each sample, and was joined as if those lay together")
        return _concatenate(output, dim)
    matching = _sample_dims(output)
    if dim != 0 or any(other in output.dims for other in matching):
        _refuse_shapes(output)
    if matching and output.sizes[0] > 1:
        output.doubt(f"was joined along dimension 0, though dimension {matching[0]} may hold the samples")
    elif _may_be_positions(output):
        output.doubt("may hold positions in the batch, which were joined as each part counted them")
    return _concatenate(output, 0)


def _may_be_positions(output: Output) -> bool:
    first = output.values[0]
    return "int64" in str(first.dtype) and (
        first.ndim == 2 or bool(_POSITIONS.search(last_name(output.path)))
    )


def _join_usual(output: Output, dim: int, rivals: list[int], usual: list[int]) -> Any:
    """Equal parts, with as many rows as samples where the batch has its samples."""
    first = output.values[0]
    if first.ndim == 3:
        usual = [*usual, 1]  # A recurrent layer's state is (layers, samples, features).
    if rival := [other for other in rivals if other in usual]:
        output.doubt(f"was joined along dimension {dim}, though dimension {rival[0]} may hold the samples")
    elif (
        not output.in_cache and output.is_first_look() and output.is_constant and not _is_uniform(first, dim)
    ):
        output.doubt("was the same in every part, and was joined as if it had a row for each sample")
    return _concatenate(output, dim)


def _join_unusual(output: Output, matching: list[int]) -> Any:
    """Parts of one shape, which does not have the samples where the batch has them."""
    first = output.values[0]
    flattened = output.is_even and len(first) % output.sizes[0] == 0
    if element_count(first) == 0 and not matching:
        return first
    if output.is_constant and not ((flattened or matching) and _is_uniform(first, 0)):
        if flattened or matching:
            output.doubt("was the same in every part, and was kept once")
        return first
    # A last dimension of 1 is far more often a column than the samples of a part of one.
    if matching and not (flattened and matching[0] == first.ndim - 1):
        if flattened or len(matching) > 1:
            output.doubt(f"was joined along dimension {matching[0]}, though another may hold the samples")
        return _concatenate(output, matching[0])
    if element_count(first) == 1:
        output.doubt("had one element in every part, and was combined as a single number")
        return join_numbers(output)
    output.doubt(f"had shape {tuple(first.shape)} in every part, and was joined along dimension 0")
    return _concatenate(output, 0)


def _with_one_rank(output: Output) -> Output:
    """Give back the dimension that `squeeze()` took from a part of one sample, and shape empty parts."""
    model, size = max(zip(output.values, output.sizes, strict=True), key=lambda pair: (pair[0].ndim, pair[1]))
    dims = [d for d in (*output.dims, *range(model.ndim)) if 0 <= d < model.ndim and model.shape[d] == size]
    values = []
    for value in output.values:
        if value.ndim < model.ndim:
            shape = list(model.shape)
            shape[dims[0] if dims and element_count(value) else 0] = min(1, element_count(value))
            if element_count(value) and [n for n in shape if n != 1] != [n for n in value.shape if n != 1]:
                _refuse_shapes(output)
            value = value.reshape(shape)
        values.append(value)
    return replace(output, values=values)


def _sample_dims(output: Output) -> list[int]:
    parts = list(zip(output.values, output.sizes, strict=True))
    return [d for d in range(parts[0][0].ndim) if all(value.shape[d] == size for value, size in parts)]


def _is_uniform(array: Any, dim: int) -> bool:
    return bool((array == array[(slice(None),) * dim + (slice(1),)]).all())


def _concatenate(output: Output, dim: int) -> Any:
    if isinstance(output.values[0], torch.Tensor):
        return torch.cat(list(output.values), dim)
    return sys.modules["numpy"].concatenate(output.values, dim)


def _refuse_shapes(output: Output) -> None:
    shapes = list(dict.fromkeys(tuple(value.shape) for value in output.values))
    output.refuse(
        f"has shape {shapes[0]} in one part and {shapes[1]} in another",
        way_out="Pad it to a fixed width, return a list with one entry for each sample",
    )
