"""Make the CPU behave like a small GPU: a real `torch.OutOfMemoryError` from inside an operator.

Tests get this module from the `device` fixture. Where it differs from a GPU:

- Host and device are one pool, so build the data before setting a limit.
- Allocations under 16 bytes are never refused, since a GPU run keeps step counters on the host.
- There is no cache and no fragmentation.
- Optimizers default to `foreach=False` here and to `foreach=True` on a GPU.
- Each process has its own capacity.

Under `tests.emucuda`, the same functions act on the emulated GPU, and `DEVICE` is "cuda".
"""

import ctypes
import functools
import gc
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from tests import emucuda
from tests.tinydevice.emulated import EmulatedAllocator

DEVICE = "cuda" if emucuda.active() else "cpu"
HOST_SIZED_BYTES = 16
COMPILER = shutil.which("g++") or shutil.which("clang++")


def _build():
    """Compile the allocator, once for each version of it and of torch."""
    source = Path(__file__).with_name("allocator.cpp")
    root = Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__}{root}".encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir()) / f"tinydevice-{key}.so"
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        compiling = ["-std=c++20", "-O2", "-shared", "-fPIC", abi, f"-I{root}/include"]
        linking = [f"-L{root}/lib", "-lc10", f"-Wl,-rpath,{root}/lib"]
        subprocess.run([COMPILER, *compiling, source, *linking, "-o", partial], check=True)
        partial.replace(built)
    return built


def _load():
    library = ctypes.CDLL(str(_build()))
    for name in ("td_live", "td_peak", "td_count", "td_failures"):
        getattr(library, name).restype = ctypes.c_int64
    for name in ("td_set_capacity", "td_fail_in", "td_set_smallest"):
        getattr(library, name).argtypes = [ctypes.c_int64]
    return library


@functools.cache
def install():
    """Replace the CPU allocator for the rest of this process. Older tensors are not counted."""
    library = EmulatedAllocator() if emucuda.active() else _load()
    library.td_install()
    library.td_set_smallest(HOST_SIZED_BYTES)
    return library


def live():
    """Bytes of tensor storage in use."""
    return install().td_live()


def peak():
    """The most bytes in use since `reset_peak`."""
    return install().td_peak()


def reset_peak():
    install().td_reset_peak()


def allocations():
    """Allocations so far that could have been refused."""
    return install().td_count()


def failures():
    """Allocations refused so far."""
    return install().td_failures()


def set_capacity(total_bytes):
    """Refuse any allocation that would take `live` past `total_bytes`. `None` lifts the limit."""
    install().td_set_capacity(-1 if total_bytes is None else int(total_bytes))


def fail_in(n):
    """Refuse one allocation, the n-th from now (0 is the next). `None` disarms."""
    install().td_fail_in(-1 if n is None else n)


def set_smallest(size):
    """Never refuse an allocation of fewer bytes than this."""
    install().td_set_smallest(size)


def reset():
    set_capacity(None)
    fail_in(None)
    set_smallest(HOST_SIZED_BYTES)


@contextmanager
def free(size):
    """Leave `size` more bytes to allocate."""
    if DEVICE == "cuda":
        install().td_install()  # Lightning frees cuBLAS's workspaces after each run.
    gc.collect()  # Garbage freed later would add to the room.
    set_capacity(live() + size)
    try:
        yield
    finally:
        set_capacity(None)


def needed_by(action):
    """The most bytes that `action()` holds at once, above those in use before it."""
    gc.collect()
    before = live()
    reset_peak()
    action()
    return peak() - before
