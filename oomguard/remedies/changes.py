"""Tells whether a checkpointed block's tensors have changed, without keeping their memory alive."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_expanded, is_plain, sampled, version, without_subclass

SMALL = 2**16  # Elements.
_SAMPLED = 1024
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_statistic(buffer: Tensor) -> bool:
    """Whether a buffer is always copied, since BatchNorm's kernels write without raising the version."""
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
    """Whether the tensor was written. A write through `.data` shows only in a comparison with `copy`."""
    if version(tensor) != version_before:
        return True
    return copy is not None and is_plain(tensor) and not torch.equal(tensor, copy)


def weight_sums(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().sum().nan_to_num() for parameter in parameters if _is_float(parameter)]


def sample(output: Any) -> list[Tensor]:
    """A few values from all over each tensor of a block's output."""
    found = map(without_subclass, tensors(output))
    return [sampled(tensor, _SAMPLED, any_layout=True).clone() for tensor in found if _is_float(tensor)]


def agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two results of `sample` are equal up to rounding. Some GPU kernels sum in any order."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    return not any(map(_differs, first, second))


def _differs(one: Tensor, other: Tensor) -> bool:
    # A float32 output may have been computed in TF32, or in bf16 under autocast.
    tolerance = 1e-6 if one.dtype == torch.float64 else 2e-2
    return bool((one.float() - other.float()).norm() > tolerance * one.float().norm())


def _is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in _FLOATS
