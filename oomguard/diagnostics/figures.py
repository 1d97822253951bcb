"""Reads the amounts of memory that an OOM's message gives."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace

from oomguard.diagnostics.recognise import layers_of
from oomguard.units import format_bytes

_AMOUNT = r"(\d+(?:\.\d+)?) ?(bytes|[KMGTPE]i?B|[KMGT]\b|B\b)"
_POOLED = "oomguard_pooled"  # Noted on an error.
_FRAGMENTED_SHARE = 0.1  # Of reserved memory. Some is lost between blocks in every run.


@dataclass
class Pooled:
    """Counts one GPU's pool of pinned CPU memory, which torch's allocator takes for the GPU's own."""

    reserved: int = 0
    in_use: int = 0  # The bytes that hold tensors.
    # The memory fraction that the user has asked for, and the one that was set to leave room for the pool.
    fraction: float = 1.0
    raised_fraction: float = 1.0
    # While the allocator may free some of its segments by itself: the function that finds out which.
    recount: Callable[[], None] | None = None
    frees_seen: int = 0


pooled: defaultdict[int, Pooled] = defaultdict(Pooled)  # By the GPU's index.
# A timer's thread may shrink a pool. These counts agree with torch's only for whoever holds this.
pool_lock = threading.RLock()


@dataclass(frozen=True)
class Figures:
    """Holds the amounts that an OOM's message gives, in bytes. Each is `None` if it is not given."""

    asked: int | None = None
    free: int | None = None
    capacity: int | None = None
    allowed: int | None = None  # This process's share, under a memory fraction.
    allocated: int | None = None
    cached: int | None = None  # Reserved by torch, and holding no tensor.
    own: int | None = None  # All that this process holds, the driver's context included.
    processes: dict[int, int] = field(default_factory=dict)  # In a container, this process is among them.
    gpu: int | None = None  # The index of the GPU that ran out.
    names_fraction: bool = False  # The message says that the memory fraction refused the request.

    @classmethod
    def read(cls, text: str) -> Figures:
        allocated = _find(text, "# is allocated by PyTorch", "(?:MPS|Currently) allocated *: #")
        processes = re.findall(rf"Process (\d+) has {_AMOUNT} memory in use", text)
        # An allocator with a plain capacity: "100 bytes in use of 128".
        if bounded := re.search(r"(\d+) bytes in use of (\d+)", text):
            allocated = int(bounded[1])
        gpu = re.search(r"GPU (\d+) has a total", text)
        capacity = _find(text, "total capacity of #", "Device limit *: #")
        allowed = _find(text, "# allowed", "max allowed: #", r"user-supplied memory fraction\)\s*: #")
        if allowed is not None and capacity is not None and allowed > capacity:
            allowed = None  # cudaMallocAsync writes "no limit" as a huge number.
        return cls(
            asked=_find(
                text, "to (?:allocate|reserve) #", "Requested(?: size)? *: #", "Invalid buffer size: #"
            ),
            free=_find(text, "# is free", r"Free \(according to CUDA\): #"),
            capacity=capacity,
            allowed=int(bounded[2]) if bounded else allowed,
            allocated=allocated,
            cached=_find(text, "# is reserved by PyTorch but unallocated"),
            own=_find(text, "this process has #"),
            processes={int(pid): _bytes(number, unit) for pid, number, unit in processes},
            gpu=int(gpu[1]) if gpu else None,
            names_fraction="exceed per_process_memory_fraction" in text,
        )

    @property
    def is_over_fraction(self) -> bool:
        """Whether this process's own memory fraction refused the request, whatever the GPU had free."""
        wanted = (self.allocated or 0) + (self.cached or 0) + (self.asked or 0)
        return self.names_fraction or (self.allowed is not None and wanted > self.allowed)

    @property
    def show_a_shortage(self) -> bool:
        """False if the request should have fitted, or if the message does not say."""
        wanted = 2 * (self.asked or 0) + 2**25  # The allocator takes whole segments from the driver.
        return self.is_over_fraction or (self.free is not None and self.free < wanted)

    @property
    def show_much_cached(self) -> bool:
        reserved = (self.allocated or 0) + (self.cached or 0)
        return self.allocated is not None and (self.cached or 0) >= _FRAGMENTED_SHARE * reserved > 0

    @property
    def show_fragmentation(self) -> bool:
        """Whether the request would have fitted, had the cached blocks been one."""
        return self.show_much_cached and (self.cached or 0) + (self.room or 0) >= (self.asked or 0)

    @property
    def room(self) -> int | None:
        """The bytes that the allocator could still take. A memory fraction makes that less than `free`."""
        if self.free is None or self.allowed is None or self.allocated is None:
            return self.free
        return max(0, min(self.free, self.allowed - self.allocated - (self.cached or 0)))


def _find(text: str, *phrases: str) -> int | None:
    """Return the amount at the `#` of the first phrase that the text holds."""
    matches = (re.search(phrase.replace("#", _AMOUNT), text) for phrase in phrases)
    return next((_bytes(*match.groups()) for match in matches if match), None)


def _bytes(number: str, unit: str) -> int:
    # Allocators count in powers of 1024 even where they write "GB" or "G".
    return int(float(number) * 1024 ** "BKMGTPE".index(unit[0].upper()))


def figures(error: BaseException) -> Figures:
    """Read the amounts in this error, or in one that it wraps. The pool of pinned memory is left out."""
    found = Figures.read("\n".join(str(layer) for layer in layers_of(error)))
    share = vars(error).setdefault(_POOLED, copy(pooled.get(-1 if found.gpu is None else found.gpu)))
    if share is None or not share.reserved or found.allocated is None or found.cached is None:
        return found
    return replace(
        found,
        allocated=max(found.allocated - share.in_use, 0),
        cached=max(found.cached - (share.reserved - share.in_use), 0),
        allowed=found.allowed and found.allowed - share.reserved,
    )


def amounts(error: BaseException) -> str:
    """Describe the OOM as "asked for 1.9 GiB, 0.7 GiB free", or as much of that as the error says."""
    found = figures(error)
    phrases = (("asked for {}", found.asked), ("{} free", found.room))
    return ", ".join(phrase.format(format_bytes(size)) for phrase, size in phrases if size is not None)
