"""Compare two runs of the same rows, allowing for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from torch import Tensor

from oomguard.introspection.tensors import sampled
from oomguard.memory.readback import HostCopies

_SAMPLED_VALUES = 256
# A gradient that should be 0 is all rounding, so none counts as smaller than this share of the largest.
_SMALLEST_GRADIENT = 1e-2

Samples = Sequence[float]


class Tolerance(NamedTuple):
    """The relative differences that pass for rounding, and the noise that imitates it."""

    loss: float
    gradient: float
    jitter: float


DOUBLE = Tolerance(1e-10, 1e-8, 2**-48)
SINGLE = Tolerance(2e-5, 1e-4, 2**-20)
# For float32 in kernels that round more than a sum in another order does, as some of cuDNN's.
ROUGH_SINGLE = Tolerance(1e-3, 5e-3, 2**-18)
HALF = Tolerance(2e-2, 5e-2, 2**-7)


@dataclass(frozen=True)
class Totals:
    """What a run of some rows adds up to: the loss, its terms if known, and a sample of each gradient."""

    loss: float
    terms: Sequence[float]
    gradients: Sequence[Samples]


@dataclass(frozen=True)
class Difference:
    """Relative differences: of each term, or of the loss if those are unknown, and of each gradient."""

    losses: Sequence[float]
    gradients: Sequence[float]

    @classmethod
    def between(cls, first: Totals, second: Totals, by_term: bool) -> Difference:
        pairs = (
            zip_longest(first.terms, second.terms, fillvalue=0.0) if by_term else [(first.loss, second.loss)]
        )
        floor = _SMALLEST_GRADIENT * max(map(_typical, first.gradients), default=0.0)
        gradients = zip(first.gradients, second.gradients, strict=True)
        return cls([distance([a], [b]) for a, b in pairs], [distance(a, b, floor) for a, b in gradients])

    @property
    def largest(self) -> float:
        return max([*self.losses, *self.gradients], default=0.0)

    def beyond(
        self, tolerance: Tolerance, noises: Sequence[Difference] = (), factor: float = 1
    ) -> Difference:
        """With 0 for what is within the tolerance, or within `factor` times any of these others."""

        def left(own: Sequence[float], limit: float, others: Sequence[Sequence[float]]) -> list[float]:
            columns = zip(own, *others, strict=True)
            return [one * (one > limit + factor * max(noise, default=0.0)) for one, *noise in columns]

        return Difference(
            left(self.losses, tolerance.loss, [noise.losses for noise in noises]),
            left(self.gradients, tolerance.gradient, [noise.gradients for noise in noises]),
        )

    def describe(self) -> str:
        loss = f"{'a term of ' * (len(self.losses) > 1)}the loss differs by {percent(max(self.losses))}"
        return f"{loss}, and the gradients by {percent(max(self.gradients))}" if self.gradients else loss


def samples_of(tensors: Iterable[Tensor | None]) -> list[list[float]]:
    return HostCopies(None if one is None else sampled(one, _SAMPLED_VALUES) for one in tensors).values()


def distance(expected: Samples, found: Samples, floor: float = 0.0) -> float:
    """Relative to the values, or to `floor` if they are smaller. Where NaN is expected, anything will do."""
    pairs = [(a, b) for a, b in zip_longest(expected, found, fillvalue=0.0) if math.isfinite(abs(a))]
    if not all(math.isfinite(abs(b)) for _, b in pairs):
        return 1.0
    size = max(_typical([a for a, _ in pairs]), _typical([b for _, b in pairs]), floor)
    return _typical([a - b for a, b in pairs]) / size if size else 0.0


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _typical(values: Samples) -> float:
    """The root mean square of the finite ones."""
    sizes = [size for size in map(abs, values) if math.isfinite(size)]
    return math.hypot(*sizes) / math.sqrt(len(sizes) or 1)
