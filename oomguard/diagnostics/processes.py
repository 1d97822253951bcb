"""Measures and frees the host memory of this process and its children. Mapped files do not count."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

PROC, SHARED_MEMORY = Path("/proc"), Path("/dev/shm")
_TIME_SHARE = 0.001  # Of the run's time, for routine measurements.
_SHORTEST_ROUTINE_PAUSE = 1.0


@dataclass(frozen=True)
class ProcessMemory:
    """Counts the bytes that the main process, its children and shared memory hold, each page once."""

    main: int
    children: int
    shared: int
    child_count: int

    @property
    def total(self) -> int:
        return self.main + self.children + self.shared


def measure_holders() -> ProcessMemory:
    """Measure this process and its children. It is slow, since the kernel walks all their pages."""
    this = psutil.Process()
    main, mapped = _share_of(this)
    children = []
    for child in this.children(recursive=True):
        with suppress(OSError, psutil.Error):  # It has just ended, or is not ours to read.
            private, shared = _share_of(child)
            children.append((child.pid, private))
            mapped += shared
    tensors = _shared_tensor_bytes([this.pid, *(pid for pid, _ in children)])
    in_children = sum(size for _, size in children)
    if (ceiling := _anonymous_ceiling()) is not None:
        main = min(main, ceiling)
        in_children = min(in_children, ceiling - main)
    # The two overlap: a shared tensor that is in use is both open and mapped.
    return ProcessMemory(main, in_children, max(mapped, tensors), len(children))


def resident_bytes() -> int:
    """Measure this process alone, quickly. That counts shared pages in full."""
    if psutil.LINUX and (counters := read_counters("/proc/self/status", "RssAnon:", "RssShmem:")):
        return sum(counters.values())
    return psutil.Process().memory_info().rss


def _share_of(process: psutil.Process) -> tuple[int, int]:
    """Return a process's proportional share of anonymous memory, and of mapped shared memory."""
    if not psutil.LINUX:  # Workers are spawned there, not forked, so they share little.
        return process.memory_info().rss, 0
    with suppress(FileNotFoundError, KeyError):
        counters = read_counters(PROC / str(process.pid) / "smaps_rollup", "Pss_Anon:", "Pss_Shmem:")
        return counters["Pss_Anon:"], counters["Pss_Shmem:"]
    # Older kernels give one figure for all kinds of page. Take the part of it that is not mapped files.
    info = process.memory_full_info()
    return info.pss * (info.rss - info.shared) // max(info.rss, 1), 0


def _anonymous_ceiling() -> int | None:
    """gVisor has no `smaps_rollup`, and counts a page in full for each process. Its total is right."""
    if not psutil.LINUX or (PROC / str(os.getpid()) / "smaps_rollup").exists():
        return None
    return read_counters(PROC / "meminfo", "AnonPages:").get("AnonPages:") or None


def _shared_tensor_bytes(pids: list[int]) -> int:
    """Add up torch's shared memory files. No process maps a prefetched batch, so PSS misses it."""
    if not psutil.LINUX:
        return 0
    sizes = {}
    for pid in pids:
        for path in _tensor_files(pid):
            with suppress(OSError):
                status = os.stat(path)
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _tensor_files(pid: int) -> Iterator[str | Path]:
    """Yield the files of torch's two sharing strategies: named files, and descriptors of deleted ones."""
    yield from SHARED_MEMORY.glob(f"torch_{pid}_*")
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor).startswith(f"{SHARED_MEMORY}/torch_"):
                    yield descriptor.path


def read_counters(path: str | Path, *names: str) -> dict[str, int]:
    """Read counters from a file like /proc/meminfo, in bytes. A name includes its colon or space.

    This may run at every step, so it looks the names up instead of parsing every line.
    """
    text = b"\n" + Path(path).read_bytes()
    counters = {}
    for name in names:
        start = text.find(b"\n" + name.encode())
        if start >= 0:
            _, value, *unit = text[start + 1 : text.find(b"\n", start + 1)].split()
            counters[name] = int(value) * (1024 if unit else 1)
    return counters


OWN_CACHES: list[Callable[[], None]] = []  # Each of these frees host memory that the guard keeps for reuse.


def give_back(room: int) -> None:
    """Return unused memory to the system. Collecting garbage can take memory, so it needs `room`."""
    # A collection writes to every container, which copies the pages still shared with forked workers.
    holders = measure_holders()
    if holders.child_count == 0 or 2 * (resident_bytes() - holders.shared - holders.main) < room:
        gc.collect()
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()  # Pinned buffers that wait to be used again.
    for empty_cache in OWN_CACHES:
        empty_cache()
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # Only glibc has it.
        trim(0)


class UsageEstimator:
    """Estimates the memory of this process and its children cheaply enough for every step.

    Between measurements it follows this process's resident size. That misses a forked worker that copies
    its parent's pages, but the machine's use rises then, which brings the next measurement forward. While
    other jobs' memory swings widely, such growth may be seen only at the next routine measurement.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._measured = self._resident = 0
        self._measured_at = self._due = 0.0
        self._elsewhere = 0  # The machine's lowest use outside this process since the last measurement.
        self._false_alarms = 0

    def estimate(self) -> int:
        if time.monotonic() >= self._due:
            self._false_alarms = max(self._false_alarms - 1, 0)
            return self.measure()
        resident = resident_bytes()
        estimate = self._measured + resident - self._resident
        # Each rise that proves to be another job's doubles the rise that prompts a measurement.
        alarming = self._tolerance(estimate) * 2**self._false_alarms
        if not may_have_children():
            return estimate
        elsewhere = _machine_bytes() - resident
        self._elsewhere = min(self._elsewhere, elsewhere)
        if elsewhere - self._elsewhere < alarming:
            return estimate
        ours = self.measure() - estimate >= self._tolerance(estimate) / 2
        self._false_alarms = 0 if ours else self._false_alarms + 1
        return self._measured

    def measure(self) -> int:
        started, resident = time.thread_time(), resident_bytes()
        self._elsewhere = _machine_bytes() - resident
        holders = measure_holders()
        now = time.monotonic()
        pause = max((time.thread_time() - started) / _TIME_SHARE, _SHORTEST_ROUTINE_PAUSE)
        unseen = (holders.total - resident) - (self._measured - self._resident)
        if self._measured and holders.child_count and unseen > self._tolerance(holders.total) / 2:
            # The children are growing. Another job that shrinks could hide that, so look again in time.
            pause = min(pause, (now - self._measured_at) * self._tolerance(holders.total) / unseen)
        self._measured, self._resident = holders.total, resident
        self._measured_at, self._due = now, now + pause
        return self._measured

    def _tolerance(self, used: int) -> float:
        """The estimate may fall behind by an eighth of the room."""
        return max(self._limit - used, self._limit / 50) / 8


def may_have_children() -> bool:
    """Ask with one system call, where psutil would read all of /proc. It neither waits nor reaps."""
    if psutil.LINUX:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _machine_bytes() -> int:
    if psutil.LINUX:
        return sum(read_counters("/proc/meminfo", "AnonPages:", "Shmem:").values())
    return -psutil.virtual_memory().available  # Only its changes matter.
