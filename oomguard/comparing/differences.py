"""Compare two runs of the same rows, allowing for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor

from oomguard.introspection.tensors import sampled
from oomguard.memory.readback import HostCopies

_SAMPLED_VALUES = 256
# A gradient that should be 0 is all rounding, so none counts as smaller than this share of the largest.
_SMALLEST_GRADIENT = 1e-2

Values = Sequence[float]


class Tolerance(NamedTuple):
    """The relative differences that count as rounding, and the size of the noise that imitates it."""

    loss: float
    gradient: float
    jitter: float


DOUBLE = Tolerance(1e-10, 1e-8, 2**-48)
SINGLE = Tolerance(2e-5, 1e-4, 2**-20)
# For float32 kernels, such as some of cuDNN's, whose error is larger than that of reordering a sum.
ROUGH_SINGLE = Tolerance(1e-3, 5e-3, 2**-18)
HALF = Tolerance(2e-2, 5e-2, 2**-7)


class Difference(NamedTuple):
    """The relative differences between two runs of the same rows."""

    losses: Values  # Of each term, or of the loss if its terms are unknown.
    gradients: Values  # Of each parameter's gradient.

    def exceeds(self, tolerance: Tolerance, noises: Sequence[Difference] = (), factor: float = 1) -> bool:
        """Whether any is larger than the tolerance plus `factor` times the largest noise in its place."""
        limits = [tolerance.loss] * len(self.losses) + [tolerance.gradient] * len(self.gradients)
        columns = zip(limits, *([*one.losses, *one.gradients] for one in (self, *noises)), strict=True)
        return any(own > limit + factor * max(noise, default=0.0) for limit, own, *noise in columns)

    def describe(self) -> str:
        loss = f"{'a term of ' * (len(self.losses) > 1)}the loss differs by {percent(max(self.losses))}"
        return f"{loss}, and the gradients by {percent(max(self.gradients))}" if self.gradients else loss


def sampled_values(tensors: Iterable[Tensor | None]) -> list[list[float]]:
    return HostCopies(None if one is None else sampled(one, _SAMPLED_VALUES) for one in tensors).values()


def gradient_distances(expected: Sequence[Values], found: Sequence[Values]) -> list[float]:
    floor = _SMALLEST_GRADIENT * max(map(_typical, expected), default=0.0)
    return [distance(a, b, floor) for a, b in zip(expected, found, strict=True)]


def distance(expected: Values, found: Values, floor: float = 0.0) -> float:
    """The difference relative to the values' size, or to `floor` if that is more. Skips expected NaNs."""
    pairs = [(a, b) for a, b in zip_longest(expected, found, fillvalue=0.0) if math.isfinite(abs(a))]
    if not all(math.isfinite(abs(b)) for _, b in pairs):
        return 1.0
    size = max(_typical([a for a, _ in pairs]), _typical([b for _, b in pairs]), floor)
    return _typical([a - b for a, b in pairs]) / size if size else 0.0


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _typical(values: Values) -> float:
    """The root mean square of the finite values."""
    sizes = [size for size in map(abs, values) if math.isfinite(size)]
    return math.hypot(*sizes) / math.sqrt(len(sizes) or 1)
