"""Decides whether the host has room for more offloaded tensors. A host that runs out kills the process."""

from __future__ import annotations

import os
import time
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from oomguard.memory.host.limits import host_room
from oomguard.memory.pooled import pooled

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

    def __init__(self) -> None:
        self._limits: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._portion = self._most_room = 0
        self._expires = 0.0

    def limit(self, owner: object, host_limit: int | str | None) -> None:
        """Keep to this `host_limit` option for as long as `owner` lives, or until it gives another."""
        self._limits.pop(owner, None)
        if isinstance(host_limit, int):
            self._limits[owner] = host_limit
        self._portion = 0

    def take(self, size: int) -> bool:
        """Whether `size` more bytes may be filled now."""
        if size > self._portion or time.monotonic() > self._expires:
            self._read_limits(size)
        if size > self._portion:
            return False
        self._portion -= size
        return True

    def _read_limits(self, size: int) -> None:
        ranks, shared = ranks_on_this_machine(), host_room(None, with_margin=True)
        held = sum(share.reserved for share in pooled.values())
        self._most_room = max(self._most_room, shared + held)
        room = min(shared // ranks, self._most_room // ranks - held)
        if limits := list(self._limits.values()):  # Those are each rank's own.
            room = min(room, host_room(min(limits), with_margin=True))
        self._portion = min(room, max(size, min(room // 2, _PORTION_BYTES)))
        self._expires = time.monotonic() + _PORTION_SECONDS


host_budget = HostBudget()  # The one of this process.


def ranks_on_this_machine() -> int:
    """Not every launcher says, and then there is at most one rank for each GPU."""
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(world, max(torch.cuda.device_count(), 1)))
