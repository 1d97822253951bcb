"""Pins host memory with the CUDA runtime that torch has loaded, and gives it back to the system."""

from __future__ import annotations

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

import torch

_PORTABLE_AND_MAPPED = 3
_NEEDED = ("valloc", "cudaHostRegister", "cudaPointerGetAttributes")


class _PointerAttributes(ctypes.Structure):
    """`cudaPointerAttributes`, with room for the fields that later versions add."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("on_device", ctypes.c_void_p),
        ("on_host", ctypes.c_void_p),
        ("reserved", ctypes.c_char * 256),
    )


@cache
def _process() -> Any:
    return ctypes.CDLL(None)


def is_supported() -> bool:
    return sys.platform == "linux" and all(hasattr(_process(), name) for name in _NEEDED)


@cache
def allocator() -> Any:
    """An allocator for a `MemPool`. Its segments are not yet pinned, and are freed only by `free`.

    Both functions must be C's: one in Python would deadlock with a thread that reads memory statistics.
    They ignore the arguments that they do not know, and `getpid` stands for doing nothing.
    """
    functions = _process().valloc, _process().getpid
    bindings: Any = torch._C
    return bindings._cuda_customAllocator(*(ctypes.cast(one, ctypes.c_void_p).value for one in functions))


def pin(segment: range) -> bool:
    """False if the system refuses, or if the GPU would see this memory at another address."""
    address, size = segment.start, len(segment)
    _advise(address, size, mmap.MADV_HUGEPAGE)  # Such pages are pinned far sooner.
    _advise(address, size, mmap.MADV_DONTFORK)  # Linux would copy pinned pages for each DataLoader worker.
    with torch._C._DisableTorchDispatch():  # torch's threads get the pages sooner than the driver's one.
        torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)[
            :: mmap.PAGESIZE
        ].zero_()
    pointer, seen = ctypes.c_void_p(address), _PointerAttributes()
    if not _succeeds("cudaHostRegister", pointer, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
        return False
    return _succeeds("cudaPointerGetAttributes", ctypes.byref(seen), pointer) and seen.on_device == address


def free(segment: range) -> None:
    """Call this once no kernel uses the segment any more, whether or not it was pinned."""
    address, size = segment.start, len(segment)
    _succeeds("cudaHostUnregister", ctypes.c_void_p(address))
    _advise(address, size, mmap.MADV_DOFORK)
    _advise(address, size, mmap.MADV_DONTNEED)  # malloc may keep the pages for itself.
    _process().free(ctypes.c_void_p(address))


def _advise(address: int, size: int, advice: int) -> None:
    _process().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def _succeeds(function: str, *arguments: Any) -> bool:
    if has_failed := bool(getattr(_process(), function)(*arguments)):
        _process().cudaGetLastError()  # Or torch would blame the next kernel.
    return not has_failed
