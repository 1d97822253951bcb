"""Frees and reads the memory of a device. Nothing here initialises a device that is not in use yet.

A GPU's figures leave out the pool of pinned CPU memory, which torch's allocator counts among them.
"""

from __future__ import annotations

import gc
import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import torch

from oomguard.diagnostics.figures import Pooled, figures, pool_lock, pooled
from oomguard.diagnostics.recognise import Kind, classify, is_oom
from oomguard.log import logger
from oomguard.model_index import CPU, indexed

_SETTING = "expandable_segments"


class Usage(NamedTuple):
    """Holds a GPU's bytes: in tensors, taken from the driver, and the most this process could take now."""

    in_use: int
    reserved: int
    capacity: int
    peak: int  # The most that was ever taken from the driver or the host.


def usage(device: torch.device) -> Usage:
    """Where the allocator keeps no statistics, only `capacity` is known. It waits only for the pool."""
    with pool_lock:
        stats = _statistic(torch.cuda.memory_stats_as_nested_dict, device, {})
        share, (free, total) = pooled[indexed(device).index], torch.cuda.mem_get_info(device)
        if share.recount and stats["num_device_free"] != share.frees_seen:
            share.frees_seen = stats["num_device_free"]
            share.recount()
        # The pool knows only what was requested, and not how the allocator has rounded it.
        counted = stats.get("requested_bytes" if share.reserved else "allocated_bytes")
        used = taken = highest = 0
        if counted:
            segments = stats["reserved_bytes"]["all"]
            used, taken = counted["all"]["current"] - share.in_use, segments["current"] - share.reserved
            highest = segments["peak"]
    fraction = memory_fraction(device)
    allowed = total if fraction == 1 else int(fraction * _size_of(device))
    return Usage(used, taken, min(free + taken, allowed), highest)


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
    """Return the bytes in tensors on an accelerator, or the resident bytes on a CPU. This never waits."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    if (backend := _started_backend(device)) is None:
        return 0
    if device.type == "mps":
        return int(backend.current_allocated_memory())
    return usage(device).in_use if _pool_of(device) else int(_statistic(backend.memory_allocated, device, 0))


def peak(device: torch.device) -> int:
    """Return the most bytes that tensors have held on a GPU, or 0 on another device."""
    if device.type != "cuda" or _started_backend(device) is None:
        return 0
    highest = int(_statistic(torch.cuda.max_memory_allocated, device, 0))
    return min(highest, usage(device).capacity) if _pool_of(device) else highest  # It counts the pool too.


def in_pool(device: torch.device) -> int:
    """Return the bytes of this device's tensors that are paged out to CPU memory."""
    return 0 if (share := _pool_of(device)) is None else share.in_use


def _pool_of(device: torch.device) -> Pooled | None:
    has_any = device.type == "cuda" and any(share.reserved for share in pooled.values())
    return pooled[indexed(device).index] if has_any else None


def reserved(device: torch.device) -> int:
    """Return the bytes that a GPU's allocator has taken from the driver, in use or cached."""
    if _pool_of(device):
        return usage(device).reserved
    return int(_statistic(getattr(torch, device.type).memory_reserved, device, 0))


def allocation_retries(device: torch.device) -> int:
    """Count how often CUDA's allocator has had to empty its cache."""
    return int(_statistic(torch.cuda.memory_stats, device, {}).get("num_alloc_retries", 0))


def known_room(device: torch.device) -> int | None:
    """Return the bytes that tensors could still take, by the limits that can be read."""
    if device.type == "cpu":
        return _room_on_host()
    if (backend := _started_backend(device)) is None:
        return None
    if device.type == "mps":
        return max(0, backend.recommended_max_memory() - in_use(device))
    if device.type == "cuda":
        used, _, capacity, _ = usage(device)
        return max(0, capacity - used)
    return max(0, int(backend.mem_get_info(device)[0]) + reserved(device) - in_use(device))


def memory_fraction(device: torch.device) -> float:
    """Return the share of a GPU that this process may use. cudaMallocAsync reports over 1 for no limit."""
    device = indexed(device)
    with pool_lock:
        fraction = float(_statistic(torch.cuda.get_per_process_memory_fraction, device, 1.0))
        share = pooled[device.index]
        # torch keeps it in bytes, so reading it and setting it again may change it a little.
        is_raised = math.isclose(fraction, share.raised_fraction, abs_tol=1e-9)
        return share.fraction if is_raised else min(fraction, 1.0)


def set_memory_fraction(device: torch.device, fraction: float, growth: int = 0) -> bool:
    """Allow this share of the GPU, beside the pool and its `growth`. False if torch cannot enforce that."""
    device = indexed(device)
    share = pooled[device.index]
    with pool_lock:
        raised = fraction + (share.reserved + growth) / _size_of(device)
        torch.cuda.set_per_process_memory_fraction(min(raised, 1.0), device)
        share.fraction, share.raised_fraction = fraction, torch.cuda.get_per_process_memory_fraction(device)
    return raised < 1 or fraction == 1


def _size_of(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def _statistic(read: Callable[[Any], Any], device: torch.device, unknown: Any) -> Any:
    try:
        return read(device)
    except RuntimeError as error:
        if "PluggableAllocator" not in str(error):  # Such an allocator, RMM's for one, keeps no statistics.
            raise
        return unknown


def _room_on_host() -> int:
    available: int = psutil.virtual_memory().available
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_DATA)
        if limit != psutil.RLIM_INFINITY:
            return max(0, min(available, limit - process.memory_info().data))
    return available


def _started_backend(device: torch.device) -> Any:
    """Return `torch.cuda`, `torch.mps` or `torch.xpu`, if the device is one of theirs and may hold memory."""
    if device.type == "mps":
        return torch.mps if torch.mps.is_available() else None
    if device.type in ("cuda", "xpu") and getattr(torch, device.type).is_initialized():
        return getattr(torch, device.type)
    return None


def allocator_settings() -> str | None:
    """Return the settings as in PYTORCH_ALLOC_CONF, or None unless torch's own allocator has started."""
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        with suppress(RuntimeError):  # A pluggable allocator has none.
            return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])
    return None


def expandable_segments() -> bool | None:
    """Whether the CUDA allocator's expandable segments are on, or None if nobody has chosen."""
    chosen = re.findall(rf"{_SETTING}\s*:\s*(\w+)", allocator_settings() or "")
    return chosen[-1] == "True" if chosen else None


def defragment(error: BaseException) -> bool:
    """Turn expandable segments on if fragmentation caused this OOM, and return whether that was done."""
    oom = figures(error)
    if oom.gpu is None or not (oom.show_fragmentation and oom.show_a_shortage):
        return False
    if (earlier := allocator_settings()) is None or _SETTING in earlier:
        return False
    _set_expandable(earlier, True)
    torch.cuda.empty_cache()
    try:
        # A new stream has no segment yet.
        with torch.cuda.stream(torch.cuda.Stream(oom.gpu)), torch._C._DisableTorchDispatch():
            torch.empty(1, device=torch.device("cuda", oom.gpu))
    except RuntimeError as refusal:
        if not is_oom(refusal):  # Some virtual GPUs have no means for it.
            _set_expandable(earlier, False)
            return False
    torch.cuda.empty_cache()
    logger.warning(
        "oomguard: the GPU's memory is fragmented, so expandable segments are on from now on. To have them "
        f"from the start, set PYTORCH_ALLOC_CONF={_SETTING}:True."
    )
    return True


def _set_expandable(earlier: str, is_on: bool) -> None:
    """A setting that is left out would return to its default."""
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [earlier, f"{_SETTING}:{is_on}"])))
