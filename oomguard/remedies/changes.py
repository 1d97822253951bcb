"""Tell whether tensors have changed, without holding on to their memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_expanded, is_plain, version, without_subclass

SMALL = 2**16
SAMPLES_PER_DIMENSION = 8
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_statistic(buffer: Tensor) -> bool:
    """Whether to copy it without asking if it changes. BatchNorm's kernels write without a new version."""
    return buffer.numel() <= SMALL or (buffer.dim() == 1 and buffer.dtype in _FLOATS)


def is_writable(tensor: Tensor) -> bool:
    return not (is_plain(tensor) and is_expanded(tensor))


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares the version of `tensor` and none of its memory."""
    counter = tensor.detach()
    if is_plain(tensor):
        counter.data = tensor.new_empty(0)
    return counter


def changed(tensor: Tensor, version_before: int, copy: Tensor | None) -> bool:
    """A write through `.data` makes no new version, and shows only against a copy."""
    if version(tensor) != version_before:
        return True
    return copy is not None and is_plain(tensor) and not torch.equal(tensor, copy)


def weight_sums(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight.detach().sum().nan_to_num() for weight in weights if _is_float(weight)]


def sample(output: Any) -> list[Tensor]:
    """A few values from all over each tensor of a block's output."""
    found = map(without_subclass, tensors(output))
    return [tensor.detach()[_grid(tensor)].clone() for tensor in found if _is_float(tensor)]


def _grid(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(slice(None, None, size // SAMPLES_PER_DIMENSION + 1) for size in tensor.shape)


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Equal but for rounding, since some GPU kernels sum in any order."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    return not any(map(_differs, first, second))


def _differs(one: Tensor, other: Tensor) -> bool:
    # A float32 output may have been computed in TF32, or in bf16 under autocast.
    tolerance = 1e-6 if one.dtype == torch.float64 else 2e-2
    return bool((one.float() - other.float()).norm() > tolerance * one.float().norm())


def _is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in _FLOATS
