"""Orders allocations so that blocks that were freed on a GPU fit again into the memory that they had.

CUDA's caching allocator puts a request into the smallest free block that holds it, and otherwise takes a
new segment that may be far larger than the request. So the same blocks, in another order, may not fit.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch

from oomguard.memory.device import release

T = TypeVar("T")

# The allocator's own sizes. It rounds each request up, keeps small blocks in segments of their own, and
# gives only a request of `_OWN_SEGMENT` or more a segment that is cut to its size.
_ROUNDING = 512
_LARGEST_SMALL = 2**20
_OWN_SEGMENT = 10 * 2**20


class Place(NamedTuple):
    """The address and size of a block of GPU memory."""

    address: int
    size: int

    @property
    def end(self) -> int:
        return self.address + self.size


def in_packing_order(device: torch.device, places: Mapping[T, Place]) -> Iterator[T]:
    """Yield the keys in the order in which to allocate their freed blocks. Allocate each as it comes."""
    release(device)
    holes = sorted(_holes(device))
    found = {thing: _hole_around(holes, place) for thing, place in places.items()}
    # The smallest hole that is left is always the best fit for what came out of it.
    homes = {thing: (hole.size, places[thing].address) for thing, hole in found.items() if hole}
    yield from sorted(homes, key=homes.__getitem__)
    # The other things' segments went back to the driver.
    others = sorted((thing for thing in places if thing not in homes), key=places.__getitem__)
    yield from (thing for thing in others if places[thing].size <= _LARGEST_SMALL)
    large = [thing for thing in others if places[thing].size > _LARGEST_SMALL]
    if large:
        total = sum(-(-places[thing].size // _ROUNDING) * _ROUNDING for thing in large)
        with suppress(torch.OutOfMemoryError):
            # Freed at once, it leaves one cached segment in which they all lie without gaps.
            torch.UntypedStorage(max(total, _OWN_SEGMENT), device=device)
    yield from sorted(large, key=lambda thing: -places[thing].size)


def _holes(device: torch.device) -> Iterator[Place]:
    """The free blocks in segments that are still in use. Only torch's own CUDA allocator shows them."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index:
            free = (block for block in segment["blocks"] if block["state"] == "inactive")
            yield from (Place(block["address"], block["size"]) for block in free)


def _hole_around(holes: list[Place], place: Place) -> Place | None:
    """The free block that contains all of `place`. An expandable segment may have kept only its start."""
    index = bisect.bisect(holes, place.address, key=lambda hole: hole.address) - 1
    return holes[index] if index >= 0 and place.end <= holes[index].end else None
