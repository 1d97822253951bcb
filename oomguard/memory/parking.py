"""Tensors in host memory that torch's allocators do not manage, and so cannot refuse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def host_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Never an inference tensor, which could not be written to or saved for backward later.
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def host_copy(tensor: Tensor) -> Tensor:
    """A copy of a dense tensor."""
    with torch.inference_mode(False), torch.no_grad():
        return host_zeros(tensor.shape, tensor.dtype).copy_(tensor)
