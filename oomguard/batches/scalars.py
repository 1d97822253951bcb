"""Combine the single numbers that the parts of a batch gave."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from oomguard.batches.leaves import last_name
from oomguard.batches.outputs import Output
from oomguard.introspection.objects import is_array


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


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The mean of tensors or numbers, in their own type and dtype. Integers give a float."""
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
    """`number` in the type and dtype of these numbers, and on their device."""
    like = next((value for value in values if _kind(value) == "float"), values[0])
    if _kind(like) != "float" and math.isfinite(number):
        number = round(number)
    if isinstance(like, torch.Tensor):
        return torch.full_like(like, number)
    return like.dtype.type(number) if hasattr(like, "dtype") else type(like)(number)


def is_squeezed(output: Output) -> bool:
    """Whether parts of one sample each gave a value for that sample, with no dimension left to show it."""
    name = last_name(output.path)
    from_one_sample = set(output.sizes) == {1} and all(map(is_array, output.values))
    return from_one_sample and bool(_PER_SAMPLE.search(name)) and not _MEAN.search(name)


def join_numbers(output: Output) -> Any:
    kinds = {_kind(value) for value in output.values}
    if output.in_cache or kinds <= {"bool", "other"}:
        if not output.is_constant:
            output.refuse("differs between the parts, and is neither a count nor a mean")
        return output.values[0]
    return _join_floats(output) if "float" in kinds else _join_integers(output)


def _kind(value: Any) -> str:
    name = str(value.dtype) if hasattr(value, "dtype") else type(value).__name__
    if "float" in name or "complex" in name:
        return "float"
    return "bool" if "bool" in name else "int" if "int" in name else "other"


def _join_floats(output: Output) -> Any:
    name = last_name(output.path)
    is_count = bool(_COUNT.search(name)) and not _MEAN.search(name)
    is_sum = bool(_SUM.search(name)) and not _MEAN.search(name.replace("loss", ""))
    if is_sum or (is_count and all(value % 1 == 0 for value in output.numbers())):
        output.doubt("was summed over the parts and not averaged, because of its name")
        return sum(output.values[1:], output.values[0])
    if is_count or _NOT_A_MEAN.search(name):
        output.doubt("was averaged over the parts, though its name suggests that it is no mean")
    elif set(output.sizes) == {1} and is_array(output.values[0]) and not _MEAN.search(name):
        output.doubt("was averaged over parts of one sample, though it may be a squeezed value for each")
    return output.values[0] if output.is_constant else _mean_of_numbers(output)


def _mean_of_numbers(output: Output) -> Any:
    weights = [
        size * bool(value == value) for value, size in zip(output.numbers(), output.sizes, strict=True)
    ]
    if not any(weights):
        return output.values[0]
    if not all(weights):
        output.doubt("was NaN in some parts, as a mean over no targets is, and was averaged over the others")
    return weighted_mean(output.values, weights)


def _join_integers(output: Output) -> Any:
    name, first = last_name(output.path), output.values[0]
    total = sum(output.values[1:], first)
    if not output.is_constant:
        if name and (_NOT_A_SUM.search(name) or not (_COUNT.search(name) or _ADDS_UP.search(name))):
            output.doubt("was summed over the parts, though its name does not show that it is a count")
        return total
    if output.numbers()[0] == 0 or _SETTING.search(name):
        return first
    if _COUNT.search(name):
        return total
    if is_array(first) or all(size == first for size in output.sizes):
        output.doubt("was the same whole number in every part, and was summed as a count")
        return total
    output.doubt("was the same whole number in every part, and was kept once, not summed as a count")
    return first
