"""Decides whether the host has room for more offloaded tensors. A host that runs out kills the process."""

from __future__ import annotations

import os
import time

import torch
import torch.distributed as dist

from oomguard.memory.host.limits import host_room

# One reading of the limits grants at most this much, for at most this long.
_PORTION_BYTES = 256 * 2**20
_PORTION_SECONDS = 1.0

HOST_IS_FULL = (
    "The host's memory was the limit: it had no room for more offloaded tensors. Give the job more CPU "
    "memory, use fewer loader workers or ranks on this machine, or raise `host_limit` if it is set."
)


def why_host_cannot_help(device: torch.device) -> str | None:
    """Why moving tensors from this device to the host would free nothing, as the end of a sentence."""
    is_cuda = device.type == "cuda"
    if device.type in ("cpu", "mps") or (is_cuda and torch.cuda.get_device_properties(device).is_integrated):
        return f"the device ({device}) and the host share one memory, so moving tensors frees nothing"
    return None if is_cuda else f"it needs a CUDA device, and this is {device}"


class HostBudget:
    """Grants host memory in small portions, so that ranks that ask at the same moment cannot overdraw it."""

    def __init__(self, host_limit: int | str | None = None) -> None:
        self._limit = host_limit if isinstance(host_limit, int) else None
        self._portion = self._most_room = 0
        self._expires = 0.0
        self._refused_size = 0

    @property
    def has_refused(self) -> bool:
        """Whether a request has been refused, and none as large has been granted since."""
        return self._refused_size > 0

    def take(self, size: int, held: int = 0) -> bool:
        """Whether `size` more bytes may be filled now. The caller has `held` bytes on the host already."""
        if size > self._portion or time.monotonic() > self._expires:
            self._read_limits(size, held)
        if size > self._portion:
            self._refused_size = size
            return False
        self._portion -= size
        if size >= self._refused_size:
            self._refused_size = 0
        return True

    def _read_limits(self, size: int, held: int) -> None:
        ranks, shared = _ranks_on_this_machine(), host_room(None, with_margin=True)
        self._most_room = max(self._most_room, shared + held)
        room = min(shared // ranks, self._most_room // ranks - held)
        if self._limit is not None:  # That limit is each rank's own.
            room = min(room, host_room(self._limit, with_margin=True))
        self._portion = min(room, max(size, min(room // 2, _PORTION_BYTES)))
        self._expires = time.monotonic() + _PORTION_SECONDS


def _ranks_on_this_machine() -> int:
    """Not every launcher says, and then there is at most one rank for each GPU."""
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(world, max(torch.cuda.device_count(), 1)))
