"""Explains why a DataLoader worker died, and how much memory the prefetched batches take."""

from __future__ import annotations

import gc
import re
import shutil
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from oomguard.diagnostics.failure import chained
from oomguard.diagnostics.processes import SHARED_MEMORY
from oomguard.log import logger
from oomguard.units import format_bytes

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
