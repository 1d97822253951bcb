"""Joins one field of the micro-batches' outputs: numbers by a mean or a sum, arrays by concatenation."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from oomguard.batches.leaves import CannotSplit, Path, element_count, field_name, last_name
from oomguard.batches.lists import FEW
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.memory.readback import Scalars

MAX_COMPARED = 4096
_POSITIONS = re.compile("idx|index|indices|rows|positions")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])")


# A number does not show how it was reduced, so its name is the only evidence.
_COUNT = _words("correct|counts?|total|n?tokens|samples|examples|hits|errors|[tf][pn]|batch_size|^n$")
_SETTING = _words("idx|index|id|step|epoch|seed|rank|classes")
_SUM = _words("sum|correct|count")
_ADDS_UP = _words("n|num|sum")
_NOT_A_MEAN = _words("max|min|std|var")
_NOT_A_SUM = _words("max|min|idx|index|id|step|seed")
_PER_SAMPLE = _words("preds?|predictions?|logits?|probs?|scores|labels?|targets?|y")
_MEAN = _words("loss|acc|accuracy|mean|avg")


@dataclass(slots=True)
class OutputField:
    """One field of an output, with its value from each micro-batch."""

    values: Sequence[Any]
    sizes: Sequence[int]
    dims: Sequence[int]  # The dimensions that hold the samples in the batch's fields.
    on_doubt: Callable[[str], None]
    scalars: Scalars
    compared: set[str]  # The fields that have been compared, in this batch or an earlier one.
    whole_values: Mapping[str, float]  # By name, the numbers whose value for the whole batch is known.
    # Joins the tensors that follow the batch's stock layout, if it has one. It returns None for others.
    by_layout: Callable[[Sequence[torch.Tensor]], torch.Tensor | None] | None = None
    may_be_unread: bool = False  # A field that cannot be joined is then an error only when it is used.
    path: Path = ()
    in_cache: bool = False  # Inside a key-value cache, where nothing is a count or a mean.

    @property
    def name(self) -> str:
        return field_name(self.path, root="output")

    @property
    def is_even(self) -> bool:
        """Whether all micro-batches have one size, which hides the dimension that holds the samples."""
        return len(set(self.sizes)) == 1

    @property
    def is_constant(self) -> bool:
        shapes = {tuple(getattr(value, "shape", ())) for value in self.values}
        first, *others = self.numbers() if len(shapes) == 1 else self.values
        return all(_equal(first, other) for other in others)

    def is_first_comparison(self) -> bool:
        """A comparison that can only warn is made once for each field, since it waits for the device."""
        is_first = self.name not in self.compared
        if len(self.compared) < MAX_COMPARED:
            self.compared.add(self.name)
        return is_first

    def numbers(self) -> list[Any]:
        """The values, with those that are tensors of one element read from the device."""
        return self.scalars.read_all(self.values)

    def member(self, key: Any, values: Sequence[Any]) -> OutputField:
        return replace(self, values=values, path=(*self.path, key))

    def doubt(self, choice: str) -> None:
        self.on_doubt(
            f"In the outputs of a split batch, {self.name} {choice}. If that is wrong, return a tensor "
            "with one row for each sample, and reduce or reshape it afterwards."
        )

    def refuse(self, reason: str, way_out: str = "Return a tensor with one row for each sample") -> NoReturn:
        raise CannotSplit(
            f"The outputs of a split batch cannot be joined: {self.name} {reason}. "
            f"{way_out}, or leave the field out."
        ) from None


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return is_dense(one) and is_dense(other) and one.device == other.device and torch.equal(one, other)
    if is_array(one) or is_array(other):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return bool(one == other)


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted mean of tensors or numbers, in their own type and dtype. Integers give a float."""
    total = sum(weights)
    pairs = [(value, weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    like = next((value for value, _ in pairs if isinstance(value, torch.Tensor)), None)
    if like is None:
        mean = sum(value * share for value, share in pairs)
        dtype = getattr(values[0], "dtype", None)  # NumPy 1 widens its scalars.
        return dtype.type(mean) if dtype is not None and dtype.kind == "f" else mean
    dtype = like.dtype if like.is_floating_point() or like.is_complex() else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)  # Half precision would round at every term.
    terms = [torch.as_tensor(value, dtype=wide, device=like.device) * share for value, share in pairs]
    return sum(terms[1:], terms[0]).to(dtype)


def number_like(values: Sequence[Any], number: float) -> Any:
    """Convert `number` to the type, dtype and device of `values`."""
    like = next((value for value in values if _kind(value) == "float"), values[0])
    if _kind(like) != "float" and math.isfinite(number):
        number = round(number)
    if isinstance(like, torch.Tensor):
        return torch.full_like(like, number)
    return like.dtype.type(number) if hasattr(like, "dtype") else type(like)(number)


def is_squeezed(output: OutputField) -> bool:
    """Whether micro-batches of one sample each gave a value for that sample, squeezed to no dimensions."""
    name = last_name(output.path)
    from_one_sample = set(output.sizes) == {1} and all(map(is_array, output.values))
    return from_one_sample and bool(_PER_SAMPLE.search(name)) and not _MEAN.search(name)


def join_numbers(output: OutputField) -> Any:
    kinds = {_kind(value) for value in output.values}
    if output.in_cache or kinds <= {"bool", "other"}:
        if not output.is_constant:
            output.refuse("differs between the micro-batches, and is neither a count nor a mean")
        return output.values[0]
    return _join_floats(output) if "float" in kinds else _join_integers(output)


def _kind(value: Any) -> str:
    name = str(value.dtype) if hasattr(value, "dtype") else type(value).__name__
    if "float" in name or "complex" in name:
        return "float"
    return "bool" if "bool" in name else "int" if "int" in name else "other"


def _join_floats(output: OutputField) -> Any:
    name = last_name(output.path)
    is_count = bool(_COUNT.search(name)) and not _MEAN.search(name)
    is_sum = bool(_SUM.search(name)) and not _MEAN.search(name.replace("loss", ""))
    if is_sum or (is_count and all(value % 1 == 0 for value in output.numbers())):
        output.doubt("was summed over the micro-batches and not averaged, because of its name")
        return sum(output.values[1:], output.values[0])
    if is_count or _NOT_A_MEAN.search(name):
        output.doubt("was averaged over the micro-batches, though its name suggests that it is no mean")
    elif set(output.sizes) == {1} and is_array(output.values[0]) and not _MEAN.search(name):
        output.doubt("was averaged over micro-batches of one sample, though it may be a value for each")
    return output.values[0] if output.is_constant else _mean_of_numbers(output)


def _mean_of_numbers(output: OutputField) -> Any:
    weights = [
        size * bool(value == value) for value, size in zip(output.numbers(), output.sizes, strict=True)
    ]
    if not any(weights):
        return output.values[0]
    if not all(weights):
        output.doubt("was NaN in some micro-batches (no targets?), and was averaged over the others")
    return weighted_mean(output.values, weights)


def _join_integers(output: OutputField) -> Any:
    name, first = last_name(output.path), output.values[0]
    total = sum(output.values[1:], first)
    if not output.is_constant:
        if name and (_NOT_A_SUM.search(name) or not (_COUNT.search(name) or _ADDS_UP.search(name))):
            output.doubt("was summed over the micro-batches, though its name does not suggest a count")
        return total
    if output.numbers()[0] == 0 or _SETTING.search(name):
        return first
    if _COUNT.search(name):
        return total
    if is_array(first) or all(size == first for size in output.sizes):
        output.doubt("was the same whole number in every micro-batch, and was summed as a count")
        return total
    output.doubt("was the same whole number in every micro-batch, and was kept once, not summed")
    return first


def join_arrays(output: OutputField) -> Any:
    if not all(map(is_dense, output.values)):
        output.refuse("is a sparse or nested tensor")
    have_rows = all(isinstance(value, torch.Tensor) and value.ndim for value in output.values)
    if output.by_layout and have_rows and (joined := output.by_layout(output.values)) is not None:
        return joined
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


def _join_varying(output: OutputField, dim: int) -> Any:
    """Join arrays that differ in one dimension, which holds samples, a selection of them, or padding."""
    first, lengths = output.values[0], [value.shape[dim] for value in output.values]
    if all(n * output.sizes[0] == lengths[0] * size for n, size in zip(lengths, output.sizes, strict=True)):
        each = lengths[0] // output.sizes[0]
        if each > 1 and (each <= FEW or any(output.dims)):  # The rows may be ordered by view or by time.
            output.doubt(f"had {each} rows for each sample, and was joined as if those lay together")
        return _concatenate(output, dim)
    matching = _sample_dims(output)
    if dim != 0 or any(other in output.dims for other in matching):
        _refuse_shapes(output)
    if matching and output.sizes[0] > 1:
        output.doubt(f"was joined along dimension 0, though dimension {matching[0]} may hold the samples")
    elif "int64" in str(first.dtype) and (first.ndim == 2 or _POSITIONS.search(last_name(output.path))):
        output.doubt("may hold positions in the batch, which each micro-batch counted from 0")
    return _concatenate(output, 0)


def _join_usual(output: OutputField, dim: int, rivals: list[int], usual: list[int]) -> Any:
    """Join arrays of one shape that have a row for each sample in the batch's own dimension."""
    first = output.values[0]
    if first.ndim == 3:
        usual = [*usual, 1]  # A recurrent layer's state is (layers, samples, features).
    if rival := [other for other in rivals if other in usual]:
        output.doubt(f"was joined along dimension {dim}, though dimension {rival[0]} may hold the samples")
    elif (
        not output.in_cache
        and output.is_first_comparison()
        and output.is_constant
        and not _is_uniform(first, dim)
    ):
        output.doubt("was the same in every micro-batch, and was joined as if it had a row for each sample")
    return _concatenate(output, dim)


def _join_unusual(output: OutputField, matching: list[int]) -> Any:
    """Join arrays of one shape that do not have the samples in the batch's own dimension."""
    first = output.values[0]
    flattened = output.is_even and len(first) % output.sizes[0] == 0
    if element_count(first) == 0 and not matching:
        return first
    if output.is_constant and not ((flattened or matching) and _is_uniform(first, 0)):
        if flattened or matching:
            output.doubt("was the same in every micro-batch, and was kept once")
        return first
    # A last dimension of 1 is far more often a column than the samples of a micro-batch of one.
    if matching and not (flattened and matching[0] == first.ndim - 1):
        if flattened or len(matching) > 1:
            output.doubt(f"was joined along dimension {matching[0]}, though another may hold the samples")
        return _concatenate(output, matching[0])
    if element_count(first) == 1:
        output.doubt("had one element in every micro-batch, and was combined as a single number")
        return join_numbers(output)
    output.doubt(f"had shape {tuple(first.shape)} in every micro-batch, and was joined along dimension 0")
    return _concatenate(output, 0)


def _with_one_rank(output: OutputField) -> OutputField:
    """Restore a dimension that `squeeze()` removed from a single sample, and reshape empty arrays."""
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


def _sample_dims(output: OutputField) -> list[int]:
    parts = list(zip(output.values, output.sizes, strict=True))
    return [d for d in range(parts[0][0].ndim) if all(value.shape[d] == size for value, size in parts)]


def _is_uniform(array: Any, dim: int) -> bool:
    return bool((array == array[(slice(None),) * dim + (slice(1),)]).all())


def _concatenate(output: OutputField, dim: int) -> Any:
    if isinstance(output.values[0], torch.Tensor):
        return torch.cat(list(output.values), dim)
    return sys.modules["numpy"].concatenate(output.values, dim)


def _refuse_shapes(output: OutputField) -> None:
    shapes = list(dict.fromkeys(tuple(value.shape) for value in output.values))
    output.refuse(
        f"has shape {shapes[0]} in one micro-batch and {shapes[1]} in another",
        way_out="Pad it to a fixed width, return a list with one entry for each sample",
    )
