"""Limits the real allocator, so that you can test how a run handles an out-of-memory error."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.autograd import backward  # By its own name, or the commands would take it for the script's loop.

from oomguard.diagnostics.device import memory_fraction, release, reserved, set_memory_fraction
from oomguard.diagnostics.processes import read_counters
from oomguard.units import parse_bytes

__all__ = ["memory_limit"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_SMALLEST_MAPPED = 2**16
_SETTLED_MMAP_THRESHOLD = 2**25  # Where glibc's moving threshold ends up in a process with large tensors.

# These two settings cannot be read back, so their earlier values are kept here.
_mps_fractions = [float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7))]
_mmap_thresholds = [_SETTLED_MMAP_THRESHOLD]


@contextmanager
def memory_limit(free: int | str, device: torch.device | str | int | None = None) -> Iterator[None]:
    """Leave `free` more bytes (or a size such as "2GiB") to allocate on CUDA, MPS or a Linux CPU.

    `device` defaults to the accelerator, if there is one. An inner limit cannot loosen an outer one.
    On a CPU the limit covers the whole process, and each child that it starts: build the model and the
    data first, and work in tens of MiB, since a new thread alone takes 8. Afterwards glibc's mmap threshold
    stays fixed at 32 MiB. MPS cannot report its memory fraction, so one set in code returns to the default.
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
    earlier, total = memory_fraction(device), torch.cuda.get_device_properties(device).total_memory
    undo.callback(set_memory_fraction, device, earlier)
    set_memory_fraction(device, min((reserved(device) + free) / total, earlier))


def _limit_mps(free: int, device: torch.device, undo: ExitStack) -> None:
    earlier = _mps_fractions[-1]
    # To MPS a fraction of 0 means no limit.
    fraction = max(torch.mps.driver_allocated_memory() + free, 1) / torch.mps.recommended_max_memory()
    _mps_fractions.append(min(fraction, earlier or 2.0))
    undo.callback(_mps_fractions.pop)
    undo.callback(torch.mps.set_per_process_memory_fraction, earlier)
    torch.mps.set_per_process_memory_fraction(_mps_fractions[-1])


def _limit_cpu(free: int, device: torch.device, undo: ExitStack) -> None:
    if sys.platform != "linux":
        raise RuntimeError(f"memory_limit can limit a CPU only on Linux, and this is {sys.platform}.")
    import resource  # Absent on Windows. Unlike psutil, it sets a limit without needing memory.

    libc = ctypes.PyDLL(None)  # A PyDLL keeps other Python threads waiting.
    earlier, hard = resource.getrlimit(resource.RLIMIT_DATA)
    ceiling = sys.maxsize if earlier == resource.RLIM_INFINITY else earlier
    if hasattr(libc, "mallopt"):  # musl has none, and maps large blocks anyway.
        _map_large_blocks(libc, undo)
    _warm_up()
    # What the kernel holds against the limit. psutil's figure has the stack in it too.
    used = read_counters("/proc/self/status", "VmData:")["VmData:"]
    undo.callback(resource.setrlimit, resource.RLIMIT_DATA, (earlier, hard))
    resource.setrlimit(resource.RLIMIT_DATA, (min(used, ceiling), hard))
    _check_enforced()
    _fill_holes(libc, undo)
    resource.setrlimit(resource.RLIMIT_DATA, (min(used + free, ceiling), hard))


def _map_large_blocks(libc: ctypes.CDLL, undo: ExitStack) -> None:
    """Have malloc map large blocks. It would put up to 32 MiB on its heap, where freeing gives no room."""

    def apply() -> None:
        libc.mallopt(_M_MMAP_THRESHOLD, _mmap_thresholds[-1])
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _mmap_thresholds[-1])

    libc.malloc_trim(0)
    _mmap_thresholds.append(_SMALLEST_MAPPED)
    undo.callback(apply)
    undo.callback(_mmap_thresholds.pop)
    apply()


def _warm_up() -> None:
    """Start threads and imports now. Under the limit, OpenMP would abort and an import would half fail."""
    importlib.import_module("torch._dynamo")  # The first optimizer or checkpoint would.
    if len(_mmap_thresholds) <= 2:  # Under an outer limit this is done, and might not fit.
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(512, 512, device="cpu", requires_grad=True)
            backward((square @ square).sum())


def _check_enforced() -> None:
    try:
        mmap.mmap(-1, _SETTLED_MMAP_THRESHOLD, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return
    raise RuntimeError("memory_limit cannot limit this CPU: the kernel or sandbox ignores RLIMIT_DATA.")


def _fill_holes(libc: ctypes.CDLL, undo: ExitStack) -> None:
    """Take the freed blocks that malloc has kept, which would be extra room. Call it with no room left."""
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    size = 2**28
    while size >= 4 * _SMALLEST_MAPPED:  # The smallest holes are left for Python's own needs.
        if block := libc.malloc(size):
            undo.callback(libc.free, block)
        else:
            size //= 2
