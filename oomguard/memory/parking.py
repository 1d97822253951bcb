"""Copies of tensors in host memory that torch's allocators do not manage."""

from __future__ import annotations

import torch
from torch import Tensor


def host_copy(tensor: Tensor) -> Tensor:
    """Copy a dense tensor to the host, without asking the allocator that has just run out."""
    # Never an inference tensor, which could not be written to or saved for backward later.
    with torch.inference_mode(False), torch.no_grad():
        if tensor.numel() == 0:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copy = torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor)
