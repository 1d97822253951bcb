"""Whether bf16 autocast can save memory."""

from __future__ import annotations

import functools

import torch
from torch import nn

NOTE = (
    "oomguard: the guard turned bf16 autocast on to fit in memory, so tensors that were float32 may now be "
    'bfloat16. Convert them with .float(), or take "bf16" out of `remedies`.'
)


def obstacle(model: nn.Module, device: torch.device, mixed_precision: bool) -> str | None:
    """Why bf16 cannot help, or `None` if it can."""
    if not _supported(device):
        return f"the device ({device}) does not support it"
    if not can_autocast(device, mixed_precision):
        return "mixed precision is already on"
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if dtypes and torch.float32 not in dtypes:
        return f"it needs float32 weights, and these are {', '.join(sorted(map(str, dtypes)))}"
    return None


def can_autocast(device: torch.device, mixed_precision: bool) -> bool:
    return _supported(device) and not mixed_precision and not torch.is_autocast_enabled(device.type)


@functools.cache
def _supported(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu"
