"""Measures and frees the host memory of this process and its children, and explains a worker's death.

Mapped files do not count.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from oomguard.diagnostics.recognise import chained
from oomguard.log import logger
from oomguard.units import format_bytes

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
        if not _may_have_children():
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


def _may_have_children() -> bool:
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


# Why a DataLoader worker died, and how much memory the prefetched batches take.

FEWER_IN_FLIGHT = "Lower num_workers, prefetch_factor or the batch size."
COPIED_BY_WORKERS = (
    "A forked worker copies every page of Python objects that it reads, so keep a dataset's lists and "
    "dicts in NumPy or Arrow arrays. Each worker also has its own shuffle buffers and caches."
)
_LARGER_SHARED_MEMORY = (
    "Or enlarge it: --shm-size for Docker, or an emptyDir with medium: Memory at /dev/shm for Kubernetes."
)

# What torch's errors say, what that means, and the way out. The first match counts.
_FAILURES = (
    (
        r"killed by signal: Bus error",
        "died of a bus error, which nearly always means that shared memory is full",
        _LARGER_SHARED_MEMORY,
    ),
    (
        r"unable to (allocate shared memory|(write to|resize) file </torch_)"
        r"|Couldn't open shared file mapping",
        "ran out of shared memory",
        _LARGER_SHARED_MEMORY,
    ),
    (
        r"killed by signal: Killed",
        "was killed (SIGKILL), which is what the kernel does when host memory runs out",
        COPIED_BY_WORKERS,
    ),
    (
        r"Caught (_Array|Arrow)?MemoryError|can't allocate memory|Cannot allocate memory|bad_alloc"
        r"|DefaultCPUAllocator: not enough memory",
        "ran out of host memory",
        COPIED_BY_WORKERS,
    ),
    (
        # Off the main thread and on Windows, torch does not learn how a worker ended.
        r"(?s)\A(?!.*(killed by signal|with exit code)).*\) exited unexpectedly",
        "ended without a reason, as it does when it is killed for lack of host memory or shared memory",
        COPIED_BY_WORKERS,
    ),
)

# Built-in errors take no weak reference, and a strong one would keep their frames alive.
_explained: deque[tuple[int, int]] = deque(maxlen=64)


def explain_loader_failure(error: BaseException, loaders: Sequence[Any] = ()) -> bool:
    """If `error` is a worker's death for lack of memory, log why, once, and return True."""
    chain = [link for link in chained(error) if "DataLoader worker" in str(link)]
    text = "\n".join(map(str, chain))
    found = next(((what, advice) for pattern, what, advice in _FAILURES if re.search(pattern, text)), None)
    # The first error is the same, however often it is wrapped.
    if found and (key := (id(chain[-1]), hash(str(chain[-1])))) not in _explained:
        _explained.append(key)
        facts = describe_prefetch(loaders)
        if SHARED_MEMORY.is_dir():
            total, _, free = map(format_bytes, shutil.disk_usage(SHARED_MEMORY))
            facts.append(f"{SHARED_MEMORY} has {free} free of {total}.")
        lines = f"a DataLoader worker {found[0]}.", " ".join(facts), f"{FEWER_IN_FLIGHT} {found[1]}"
        logger.error("oomguard: " + "\n".join(filter(None, lines)))
    return found is not None


def describe_prefetch(loaders: Sequence[Any], batch_bytes: int = 0) -> list[str]:
    """Describe each setting of workers among `loaders`, or among all live loaders if they have none."""
    sentences = []
    for workers, prefetch in _worker_settings(loaders) or _worker_settings(_live_loaders()):
        count = workers * prefetch
        size = f" x {format_bytes(batch_bytes)} = {format_bytes(count * batch_bytes)}" if batch_bytes else ""
        sentences.append(
            f"A loader with num_workers={workers} and prefetch_factor={prefetch} keeps up to "
            f"{count} batches{size} in shared memory."
        )
    return sentences


def _worker_settings(loaders: Sequence[Any]) -> list[tuple[int, int]]:
    found = {(_setting(one, "num_workers"), _setting(one, "prefetch_factor")) for one in loaders}
    return sorted((workers, prefetch) for workers, prefetch in found if workers and prefetch)


def _setting(loader: object, name: str) -> Any:
    """Frameworks take any iterable as a loader, and an iterator keeps its settings under private names."""
    return getattr(loader, f"_{name}" if isinstance(loader, _BaseDataLoaderIter) else name, None)


def _live_loaders() -> list[Any]:
    """Find all loaders and their iterators. `for batch in DataLoader(...)` keeps only the iterator alive."""
    classes: list[type] = [DataLoader, _BaseDataLoaderIter]
    for known in classes:
        classes.extend(known.__subclasses__())
    # Unlike `get_objects`, this changes no reference counts, so it copies no page shared with a worker.
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
