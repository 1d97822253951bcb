"""Frees and reads the memory of a device. Nothing here initialises a device that is not in use yet."""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch

from oomguard.introspection.devices import CPU, indexed
from oomguard.memory.recognise import Kind, classify


def release(device: torch.device, collect: bool = False) -> None:
    """Give cached memory back to the driver. `collect` first frees reference cycles, which is slow."""
    if collect:
        gc.collect()
    if (backend := _started_backend(device)) is None:
        return
    try:
        backend.empty_cache()
    except RuntimeError as error:
        if classify(error) is None:  # On a full device the clean-up can run out of memory too.
            raise


def drop_failed_backward(devices: Iterable[torch.device]) -> None:
    """Free the graph of a failed backward pass, which autograd's queued tasks still hold.

    There is a queue for the host and one for each accelerator. An empty pass that runs last clears it.
    """
    with torch.enable_grad():
        for device in {CPU, *devices}:
            nothing = torch.empty(0, device=device, requires_grad=True)
            last: Any = nothing.clone()
            last.grad_fn._set_sequence_nr(0)  # Autograd takes the newest task first.
            last.backward(nothing.detach())


def still_works(device: torch.device) -> bool:
    """Whether the device can still run a kernel. After a device-side assertion it cannot."""
    if _started_backend(device) is None:
        return True
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError as error:
        return classify(error) is Kind.OOM  # A device that is only full still works.


def in_use(device: torch.device) -> int:
    """Bytes held by tensors on an accelerator, or resident bytes on a CPU. Never waits for the device."""
    if device.type == "cpu":
        return _process(os.getpid()).memory_info().rss
    if (backend := _started_backend(device)) is None:
        return 0
    if device.type == "mps":
        return int(backend.current_allocated_memory())
    return int(_statistic(backend.memory_allocated, device, 0))


def reserved(device: torch.device) -> int:
    """Bytes that a GPU's allocator has taken from the driver, in use or cached."""
    return int(_statistic(getattr(torch, device.type).memory_reserved, device, 0))


def allocation_retries(device: torch.device) -> int:
    """How often CUDA's allocator has had to empty its cache."""
    return int(_statistic(torch.cuda.memory_stats, device, {}).get("num_alloc_retries", 0))


def known_room(device: torch.device) -> int | None:
    """Bytes that tensors could still take, by the limits that can be read. Allocates nothing."""
    if device.type == "cpu":
        return _room_on_host()
    if (backend := _started_backend(device)) is None:
        return None
    if device.type == "mps":
        return max(0, backend.recommended_max_memory() - in_use(device))
    free, total = backend.mem_get_info(device)
    allowed = total * memory_fraction(device) if device.type == "cuda" else total
    return max(0, int(min(free + reserved(device), allowed)) - in_use(device))


def memory_fraction(device: torch.device) -> float:
    """The share of a CUDA device that this process may use. cudaMallocAsync reports over 1 for no limit."""
    return min(float(_statistic(torch.cuda.get_per_process_memory_fraction, indexed(device), 1.0)), 1.0)


def _statistic(read: Callable[[Any], Any], device: torch.device, unknown: Any) -> Any:
    try:
        return read(device)
    except RuntimeError as error:
        if "PluggableAllocator" not in str(error):  # Such an allocator, RMM's for one, keeps no statistics.
            raise
        return unknown


def room(device: torch.device, at_most: int) -> int:
    """Bytes that tensors could still take, counted no further than `at_most`."""
    known = known_room(device)
    high = at_most if known is None else min(at_most, known)
    # A CPU allocator can have limits that cannot be read. Trying it is cheap, as no page is touched.
    if device.type != "cpu" or _can_allocate(high):
        return high
    low = 0
    while high - low > max(high // 16, 1024):
        middle = (low + high) // 2
        low, high = (middle, high) if _can_allocate(middle) else (low, middle)
    return low


def _room_on_host() -> int:
    available: int = psutil.virtual_memory().available
    if sys.platform == "linux":
        process = _process(os.getpid())
        limit, _ = process.rlimit(psutil.RLIMIT_DATA)
        if limit != psutil.RLIM_INFINITY:
            return max(0, min(available, limit - process.memory_info().data))
    return available


def _can_allocate(size: int) -> bool:
    try:
        torch.empty(0, device="cpu").untyped_storage().resize_(size)  # Deterministic mode fills an `empty`.
    except (RuntimeError, MemoryError):
        return False
    return True


def _started_backend(device: torch.device) -> Any:
    """`torch.cuda`, `torch.mps` or `torch.xpu`, if the device is one of theirs and may hold memory."""
    if device.type == "mps":
        return torch.mps if torch.mps.is_available() else None
    if device.type in ("cuda", "xpu") and getattr(torch, device.type).is_initialized():
        return getattr(torch, device.type)
    return None


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)
