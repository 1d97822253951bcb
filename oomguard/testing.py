"""Rehearse an out-of-memory error with the real allocator."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from oomguard.introspection.devices import indexed
from oomguard.memory.device import memory_fraction, release
from oomguard.memory.host.ceiling import limit_process
from oomguard.units import parse_bytes

__all__ = ["memory_limit"]

# The setting cannot be read back, so the earlier ones are kept here.
_mps_fractions = [float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7))]


@contextmanager
def memory_limit(free: int | str, device: torch.device | str | int | None = None) -> Iterator[None]:
    """Leave `free` more bytes (or a size such as "2GiB") to allocate on CUDA, MPS or a Linux CPU.

    `device` defaults to the accelerator, if there is one. An inner limit cannot loosen an outer one.
    On a CPU the limit covers the whole process, and each child that it starts: build the model and the
    data first, and work in tens of MiB, since a new thread alone takes 8.
    """
    size = parse_bytes(free, "free")
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    device = torch.device(device)
    limits = {"cuda": _limit_cuda, "mps": _limit_mps, "cpu": _limit_cpu}
    if device.type not in limits:
        raise ValueError(f'memory_limit cannot limit device={str(device)!r}. Give "cuda", "mps" or "cpu".')
    if not getattr(torch, device.type).is_available():
        raise RuntimeError(f'memory_limit found no {device.type} device on this machine. Give device="cpu".')
    release(device, collect=True)  # Whatever is freed later would add to the room.
    with ExitStack() as undo:
        limits[device.type](size, device, undo)
        yield


def _limit_cuda(free: int, device: torch.device, undo: ExitStack) -> None:
    index, earlier = indexed(device).index, memory_fraction(device)
    _, total = torch.cuda.mem_get_info(index)
    undo.callback(torch.cuda.set_per_process_memory_fraction, earlier, index)
    fraction = (torch.cuda.memory_reserved(index) + free) / total
    torch.cuda.set_per_process_memory_fraction(min(fraction, earlier), index)


def _limit_mps(free: int, device: torch.device, undo: ExitStack) -> None:
    earlier = _mps_fractions[-1]
    # To MPS a fraction of 0 means no limit.
    fraction = max(torch.mps.driver_allocated_memory() + free, 1) / torch.mps.recommended_max_memory()
    _mps_fractions.append(min(fraction, earlier or 2.0))
    undo.callback(_mps_fractions.pop)
    undo.callback(torch.mps.set_per_process_memory_fraction, earlier)
    torch.mps.set_per_process_memory_fraction(_mps_fractions[-1])


def _limit_cpu(free: int, device: torch.device, undo: ExitStack) -> None:
    limit_process(free, undo)
