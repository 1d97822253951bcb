"""Compare two runs of the same rows, allowing for rounding.

The tolerances were chosen on a CPU and the CUDA emulator, and not on a GPU. Weak coupling between samples can
hide under the wider one for cuDNN. TF32 inside a Triton kernel is not noticed, and may raise a false alarm.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from oomguard.batches.tree import arrays_in, is_atom, is_number, leaves, tree_of
from oomguard.host_copies import HostCopies, HostCopy
from oomguard.objects import is_array
from oomguard.tensors import is_dense, sampled

_SAMPLED_VALUES = 256
_MAX_COMPARED = 1024  # Fields of one output.
_ARRAY_SLACK = 5  # Rounding averages out in a single number, and not in an array.
# A label that `argmax` has picked may change with rounding: now and then, or in half precision at any time.
_SHARE_OF_FLIPPED_LABELS = 0.1
# A gradient that should be 0 is all rounding, so none counts as smaller than this share of the largest.
_SMALLEST_GRADIENT = 1e-2

Values = Sequence[float]


class Tolerance(NamedTuple):
    """The relative differences that count as rounding, and the size of the noise that imitates it."""

    loss: float
    gradient: float
    jitter: float

    @property
    def value(self) -> float:
        """For all that the step returns, logs or stores beside its loss."""
        return min(10 * self.loss, 2e-2)


DOUBLE = Tolerance(1e-10, 1e-8, 2**-48)
SINGLE = Tolerance(2e-5, 1e-4, 2**-20)
# For float32 kernels, such as some of cuDNN's, whose error is larger than that of reordering a sum.
ROUGH_SINGLE = Tolerance(1e-3, 5e-3, 2**-18)
HALF = Tolerance(2e-2, 5e-2, 2**-7)


def values_to_compare(tensors: Iterable[Tensor | None]) -> list[list[float]]:
    return HostCopies(None if one is None else sampled(one, _SAMPLED_VALUES) for one in tensors).values()


def gradient_distances(expected: Sequence[Values], found: Sequence[Values]) -> list[float]:
    floor = _SMALLEST_GRADIENT * max(map(_typical, expected), default=0.0)
    return [distance(a, b, floor) for a, b in zip(expected, found, strict=True)]


def distance(expected: Values, found: Values, floor: float = 0.0) -> float:
    """The difference relative to the values' size, or to `floor` if that is more. Skips expected NaNs."""
    if len(expected) != len(found) or not _are_finite(expected):
        pairs = [(a, b) for a, b in zip_longest(expected, found, fillvalue=0.0) if cmath.isfinite(a)]
        expected, found = [a for a, _ in pairs], [b for _, b in pairs]
    if not _are_finite(found):
        return 1.0
    size = max(_typical(expected), _typical(found), floor)
    return _typical(list(map(operator.sub, expected, found))) / size if size else 0.0


def gap_between(expected: Any, found: Any, tolerance: Tolerance) -> float:
    """The largest relative difference between two outputs of any structure. Infinite if that differs."""
    own, others = (
        list(islice(leaves(tree_of(one), with_plain=True), _MAX_COMPARED)) for one in (expected, found)
    )
    if [path for path, _ in own] != [path for path, _ in others]:
        return math.inf
    gaps = (_gap_of_leaves(one, other, tolerance) for (_, one), (_, other) in zip(own, others, strict=True))
    return max(gaps, default=0.0)


def _gap_of_leaves(expected: Any, found: Any, tolerance: Tolerance) -> float:
    if expected is found:
        return 0.0
    if not (is_array(expected) and is_array(found)):
        if is_number(expected) and is_number(found):
            return distance([complex(expected)], [complex(found)])  # type: ignore[list-item]
        if is_atom(expected) or type(expected) is not type(found):
            return 0.0 if type(expected) is type(found) and expected == found else math.inf
        own, others = ([array for _, array in arrays_in(one)] for one in (expected, found))
        return gap_between(own, others, tolerance)
    if expected.shape != found.shape:
        return math.inf
    first, second = map(_some_values, (expected, found))
    if all(isinstance(value, float | complex) for value in first):
        return distance(first, second) / _ARRAY_SLACK
    flipped = sum(a != b for a, b in zip(first, second, strict=True)) / len(first)
    return flipped * (flipped > _SHARE_OF_FLIPPED_LABELS and tolerance is not HALF)


def _some_values(array: Any) -> list[Any]:
    if not isinstance(array, Tensor):
        return list(array.flat[:: array.size // _SAMPLED_VALUES | 1].tolist())
    is_readable = is_dense(array) and not (array.is_meta or array.is_quantized)
    return HostCopy(sampled(array, _SAMPLED_VALUES, any_layout=True)).values() if is_readable else []


def _are_finite(values: Values) -> bool:
    return all(map(cmath.isfinite, values))


def _typical(values: Values) -> float:
    """The root mean square of the finite values."""
    sizes = list(filter(math.isfinite, map(abs, values)))
    return math.hypot(*sizes) / math.sqrt(len(sizes) or 1)
