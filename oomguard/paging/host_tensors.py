"""Copy and compare tensors on the host.

All but a `QueuedCopy` from a GPU do without torch's allocator, so that they work when that has run out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage
from torch.utils._mode_utils import no_dispatch

from oomguard.operators import unobserved
from oomguard.readback import StreamPosition

_kept: list[Tensor] = []


def host_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Never an inference tensor, which could not be written to or saved for backward later.
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def host_copy(tensor: Tensor) -> Tensor:
    """Copy a dense tensor to the host."""
    with torch.inference_mode(False), torch.no_grad():
        return host_zeros(tensor.shape, tensor.dtype).copy_(tensor)


class QueuedCopy:
    """A copy of a tensor on the host. From a GPU it is only queued, and waited for when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True) if tensor.is_cuda else host_copy(tensor)
        self._position = StreamPosition(tensor.device) if tensor.is_cuda else None

    def read(self) -> Tensor:
        if self._position is not None:
            self._position.wait()
        return self._copy


def read_bytes(storage: UntypedStorage) -> Tensor:
    """A copy of the whole storage, on the host."""
    with no_dispatch():
        return host_copy(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def write_bytes(storage: UntypedStorage, content: Tensor) -> None:
    with no_dispatch():
        storage.copy_(content.untyped_storage())


def has_same_values(tensor: Tensor, copy: Tensor) -> bool:
    """Compare bit for bit, so that NaN equals NaN. This runs on the host, since the device may be full."""
    if tensor.shape != copy.shape:
        return False
    with unobserved():
        return torch.equal(_bytes_on_host(tensor), _bytes_on_host(copy))


def _bytes_on_host(tensor: Tensor) -> Tensor:
    is_as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    on_host = tensor.detach() if tensor.is_cpu and is_as_stored else host_copy(tensor)
    return on_host.as_strided([tensor.numel()], [1]).view(torch.uint8)


def keep_reserve() -> None:
    """Hold a few KiB for the last checkpoint, which needs a tensor of that size to read the RNG state."""
    if not _kept:
        with suppress(RuntimeError):  # A run that is this short of memory may still fit without it.
            _kept.append(torch.get_rng_state())


def release_reserve() -> None:
    _kept.clear()
