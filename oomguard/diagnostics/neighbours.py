"""Sees what other processes hold on a GPU, waits for them to free it, and picks the freest GPUs.

All NVML calls are here, and any of them may fail. NVML and CUDA may count the GPUs in different orders, so
they are matched by UUID.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pynvml
import torch

from oomguard.diagnostics.device import reserved
from oomguard.diagnostics.figures import Figures, figures
from oomguard.log import logger
from oomguard.model_index import indexed
from oomguard.units import format_bytes

_POLL_SECONDS = 0.5
# Memory that is not counted as another process's: this one's CUDA context, the driver and a desktop.
_CONTEXT_BYTES = 2**30
_DRIVER_BYTES = 2**30
_SHARE_THAT_MATTERS = 0.05
_MAX_NAMED = 5


@dataclass(frozen=True)
class GpuMemory:
    """Gives a GPU's or MIG instance's memory in bytes. A process has `None` if the driver does not say."""

    total: int
    free: int
    processes: dict[int, int | None]


def _read_gpu(uuid: str) -> GpuMemory | None:
    # CUDA gives a UUID without the prefix that tells NVML what it belongs to.
    names = [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]
    for name in names:
        with suppress(pynvml.NVMLError), _nvml():
            handle = pynvml.nvmlDeviceGetHandleByUUID(name.encode())  # Older bindings take only bytes.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return GpuMemory(memory.total, memory.free, _processes(handle))
    return None


def _visible_uuids() -> list[str]:
    """Return the UUID of each CUDA index. Until CUDA has started, that assumes the order of the PCI buses."""
    if torch.cuda.is_initialized() and "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        count = torch.cuda.device_count()
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    return _select(list(_installed()))


def has_visible_gpu() -> bool:
    return bool(_select(list(_installed())))


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()  # Counted by the driver, so the shutdown leaves other users of NVML alone.
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _processes(handle: object) -> dict[int, int | None]:
    try:
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return {}
    return {process.pid: process.usedGpuMemory for process in running}


def _installed() -> dict[str, str]:
    """Return the model of each GPU that this process may use, by UUID, in the order of their buses."""
    models = {}
    with suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # NVML counts the GPUs that a cgroup hides; CUDA does not.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))  # Older bindings give bytes.
                models[uuid] = pynvml.nvmlDeviceGetName(handle)
    return models


def _select(uuids: list[str]) -> list[str]:
    """Apply `CUDA_VISIBLE_DEVICES` as CUDA does: a bad entry ends the list, and a repeat empties it."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return uuids
    chosen: list[str] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-"):
            matches = [entry]
        elif number := re.match(r"\d+", entry):
            matches = uuids[int(number[0]) :][:1]
        else:
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _is_order_unknown() -> bool:
    """CUDA counts the fastest model first. Only CUDA knows which that is, and once asked it cannot fork."""
    by_uuid = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip().startswith(("GPU-", "MIG-"))
    is_known = by_uuid or torch.cuda.is_initialized() or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return not is_known and len(set(_installed().values())) > 1


@dataclass(frozen=True)
class Neighbours:
    """Describes the other processes on a GPU and what they hold. A container may hide their ids."""

    held: int
    processes: dict[int, int | None]
    gpu: GpuMemory

    @classmethod
    def on(cls, gpu: GpuMemory, in_torch: int, is_integrated: bool) -> Neighbours:
        """`in_torch` is what torch holds on this GPU, in this process.

        An integrated GPU shares the host's memory, so what is used but unlisted may be page cache.
        """
        others = dict(gpu.processes)
        own = others.pop(_own_pid(gpu, in_torch), None) or in_torch + _CONTEXT_BYTES
        listed = sum(size or 0 for size in others.values())
        unexplained = 0 if is_integrated else gpu.total - gpu.free - own - _DRIVER_BYTES
        return cls(max(listed, unexplained), others, gpu)

    def matter(self, oom: Figures) -> bool:
        """Whether they hold a real share of the GPU, and the failed request would fit without them."""
        would_fit = not oom.is_over_fraction and self.held + self.gpu.free >= (oom.asked or 0)
        return would_fit and self.held >= _SHARE_THAT_MATTERS * self.gpu.total

    def __str__(self) -> str:
        largest = sorted(self.processes.items(), key=lambda process: -(process[1] or 0))[:_MAX_NAMED]
        named = [f"pid {pid}: {format_bytes(size) if size else 'size unknown'}" for pid, size in largest]
        who = ", ".join(named) or "their ids are hidden from this process"
        return f"{format_bytes(self.held)} of {format_bytes(self.gpu.total)} ({who})"


def freest_devices(n: int) -> list[int]:
    """Return the `n` CUDA indices with the most free memory, freest first, for `Trainer(devices=...)`.

    This follows `CUDA_VISIBLE_DEVICES`, and does not start CUDA. With fewer than `n` GPUs it warns and
    returns those there are. Each rank of a job may get another answer, so choose once and pass it on.
    """
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"n={n!r} is not allowed. Give a whole number of devices, 1 or more.")
    gpus = [_read_gpu(uuid) for uuid in _visible_uuids()] or [None] * torch.cuda.device_count()
    free = [-1 if gpu is None else gpu.free for gpu in gpus]
    if unread := [index for index, gpu in enumerate(gpus) if gpu is None]:
        logger.warning(f"oomguard: NVML cannot read the memory of CUDA devices {unread}; they come last.")
    if len(gpus) > 1 and _is_order_unknown():
        logger.warning(
            "oomguard: this machine has different GPU models, which CUDA may count in another order than "
            "freest_devices does. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to make them agree."
        )
    if len(gpus) < n:
        logger.warning(f"oomguard: freest_devices({n}) found only {len(gpus)} visible CUDA devices.")
    return sorted(range(len(gpus)), key=lambda index: -free[index])[:n]


def neighbours(device: torch.device, oom: Figures) -> Neighbours | None:
    """Return the other processes as NVML shows them now, or as the OOM did if they held more then."""
    seen = [found for found in (_now(device), _at_the_time_of(oom, device)) if found is not None]
    return max(seen, key=lambda found: found.held, default=None)


def wait_for_neighbours(device: torch.device, seconds: float, error: BaseException | None) -> bool:
    """Wait up to `seconds` for memory that other processes hold, and return whether some came back.

    There is no wait without NVML, or if the request would not fit without them either.
    """
    if seconds <= 0 or _now(device) is None:
        return False
    oom = Figures() if error is None else figures(error)
    before = neighbours(device, oom)
    if before is None or not before.matter(oom):
        return False
    logger.warning(
        f"oomguard: out of memory on {device}, where other processes hold {before}. "
        f"Waiting up to {seconds:.0f} s for them to free it."
    )
    enough = min(before.held / 2, max(oom.asked or 0, _SHARE_THAT_MATTERS * before.gpu.total))
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(_POLL_SECONDS, left))
        now = _now(device)
        if now is not None and before.held - now.held >= enough:
            return True
    return False


def _now(device: torch.device) -> Neighbours | None:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    index, uuids = indexed(device).index, _visible_uuids()
    gpu = _read_gpu(uuids[index]) if index < len(uuids) else None
    return None if gpu is None else Neighbours.on(gpu, reserved(device), _is_integrated(device))


def _at_the_time_of(oom: Figures, device: torch.device) -> Neighbours | None:
    if oom.capacity is None or oom.free is None or oom.allocated is None:
        return None
    own = {} if oom.own is None else {os.getpid(): oom.own}
    gpu = GpuMemory(oom.capacity, oom.free, {**oom.processes, **own})
    return Neighbours.on(gpu, oom.allocated + (oom.cached or 0), _is_integrated(device))


def _is_integrated(device: torch.device) -> bool:
    is_started = device.type == "cuda" and torch.cuda.is_initialized()
    return is_started and bool(torch.cuda.get_device_properties(device).is_integrated)


def _own_pid(gpu: GpuMemory, in_torch: int) -> int:
    """In a container NVML gives the host's ids, so guess the smallest process that covers `in_torch`."""
    if os.getpid() in gpu.processes:
        return os.getpid()
    if len(gpu.processes) == 1 and None in gpu.processes.values():
        return next(iter(gpu.processes))
    large_enough = {pid: size for pid, size in gpu.processes.items() if size and size >= in_torch}
    # There is no upper bound, since NVML also counts what NCCL and other libraries hold outside torch.
    return min(large_enough, key=large_enough.__getitem__, default=os.getpid())
