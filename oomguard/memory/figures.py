"""The amounts that allocators put in an OOM's text: the only record of the moment it happened."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_AMOUNT = r"(\d+(?:\.\d+)?) ?(bytes|[KMGTPE]i?B|[KMGT]\b|B\b)"


@dataclass(frozen=True)
class Figures:
    """Bytes, but for `gpu`. Each is `None` where the text does not say."""

    asked: int | None = None
    free: int | None = None
    capacity: int | None = None
    allowed: int | None = None  # This process's share, under a memory fraction.
    allocated: int | None = None
    cached: int | None = None  # Reserved by torch, and holding no tensor.
    own: int | None = None  # All that this process holds, the driver's context included.
    processes: dict[int, int] = field(default_factory=dict)  # In a container, this process is among them.
    gpu: int | None = None  # The index of the one that ran out.

    @classmethod
    def read(cls, text: str) -> Figures:
        allocated = _find(
            text, "# is allocated by PyTorch", "# already allocated", "(?:MPS|Currently) allocated *: #"
        )
        cached = _find(text, "# is reserved by PyTorch but unallocated", "# cached")
        reserved = _find(text, "# reserved in total")
        if reserved is not None and allocated is not None:
            cached = reserved - allocated
        processes = re.findall(rf"Process (\d+) has {_AMOUNT} memory in use", text)
        # An allocator with a plain capacity: "100 bytes in use of 128".
        if bounded := re.search(r"(\d+) bytes in use of (\d+)", text):
            allocated = int(bounded[1])
        gpu = re.search(r"GPU (\d+)(?: has a total|;)", text)
        return cls(
            asked=_find(text, "to (?:allocate|reserve) #", "Requested *: #", "Invalid buffer size: #"),
            free=_find(text, "# (?:is )?free", r"Free \(according to CUDA\): #"),
            capacity=_find(text, "total capaci?ty of #", "# total capacity", "Device limit *: #"),
            allowed=int(bounded[2]) if bounded else _find(text, "# allowed", "max allowed: #"),
            allocated=allocated,
            cached=cached,
            own=_find(text, "this process has #"),
            processes={int(pid): _bytes(number, unit) for pid, number, unit in processes},
            gpu=int(gpu[1]) if gpu else None,
        )

    @property
    def room(self) -> int | None:
        """What the allocator could still take: a memory fraction leaves less than the device has free."""
        if self.free is None or self.allowed is None or self.allocated is None:
            return self.free
        return max(0, min(self.free, self.allowed - self.allocated - (self.cached or 0)))


def _find(text: str, *phrases: str) -> int | None:
    """The amount at the `#` of the first phrase that the text holds."""
    matches = (re.search(phrase.replace("#", _AMOUNT), text) for phrase in phrases)
    return next((_bytes(*match.groups()) for match in matches if match), None)


def _bytes(number: str, unit: str) -> int:
    # Allocators count in powers of 1024 even where they write "GB" or "G".
    return int(float(number) * 1024 ** "BKMGTPE".index(unit[0].upper()))
