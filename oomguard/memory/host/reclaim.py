"""Giving back host memory that this process holds and does not use."""

from __future__ import annotations

import ctypes
import gc
import sys

import psutil
import torch

from oomguard.memory.host.processes import measure_holders, resident_bytes


def give_back(room: int) -> None:
    """`room` is what is left below the limit, since collecting garbage can itself take memory."""
    # A collection writes to every container, which copies the pages still shared with forked workers.
    holders = measure_holders()
    if holders.child_count == 0 or 2 * (resident_bytes() - holders.shared - holders.main) < room:
        gc.collect()
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()  # Pinned buffers that wait to be used again.
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # Only glibc has it.
        trim(0)
