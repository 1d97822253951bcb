"""Compare two runs of the same rows, allowing for rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from oomguard.introspection.tensors import sampled
from oomguard.memory.readback import HostCopies
from oomguard.step.loss.draws import ConstantDraws

_SAMPLED_VALUES = 256


class Tolerance(NamedTuple):
    """Relative differences that rounding can explain.

    Among very many ReLUs, one on the brink may flip and move the gradient by much more than rounding
    does, but it leaves the loss alone. There, a modest difference counts only with one in the loss.
    """

    loss: float
    gradient: float
    gradient_alone: float


_DOUBLE = Tolerance(1e-11, 1e-9, 1e-7)
_SINGLE = Tolerance(2e-6, 5e-5, 2e-2)
_TF32 = Tolerance(1e-3, 5e-3, 5e-2)
HALF = Tolerance(1e-2, 5e-2, 0.3)
# With fewer inputs to ReLUs and their like than this, hardly one rehearsal in a thousand sees a flip.
FEW_KINKS = 20_000


@dataclass
class Take:
    """What one run gave: its loss, and a sample of each gradient and each named buffer."""

    loss: float
    gradients: list[list[float]]
    buffers: list[tuple[str, list[float]]]


def samples_of(tensors: Iterable[Tensor | None]) -> list[list[float]]:
    return HostCopies(None if one is None else sampled(one, _SAMPLED_VALUES) for one in tensors).values()


def differences(first: Take, second: Take) -> tuple[float, float]:
    return distance([[first.loss]], [[second.loss]]), distance(first.gradients, second.gradients)


def distance(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> float:
    lists = zip(first, second, strict=True)
    pairs = [pair for a, b in lists for pair in zip_longest(a, b, fillvalue=0.0)]
    size = math.hypot(*(max(abs(a), abs(b)) for a, b in pairs))
    return math.hypot(*(abs(a - b) for a, b in pairs)) / size if size else 0.0


def first_unequal(
    first: Sequence[tuple[str, list[float]]], second: Sequence[tuple[str, list[float]]], tolerance: float
) -> str | None:
    pairs = zip(first, second, strict=False)
    return next((name for (name, a), (_, b) in pairs if distance([a], [b]) > tolerance), None)


def tolerance_for(seen: ConstantDraws, device: torch.device) -> Tolerance:
    """For the step that ran under `seen`."""
    narrowest = min((dtype.itemsize for dtype in seen.dtypes), default=4)
    single = _SINGLE if _has_full_float32(device, seen.may_use_cudnn) else _TF32
    return _DOUBLE if narrowest == 8 else single if narrowest == 4 else HALF


def _has_full_float32(device: torch.device, may_use_cudnn: bool) -> bool:
    """cuDNN uses TF32 by default, and even without it picks algorithms that round more for some shapes."""
    if device.type != "cuda":
        return device.type == "cpu"
    uses_cudnn = may_use_cudnn and torch.backends.cudnn.enabled
    return not uses_cudnn and torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")
