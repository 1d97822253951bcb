"""Copies storages between a GPU and pinned host memory, on a second stream.

Two rules keep that free of races, and the host never waits. A copy begins after all the work that the main
stream has been given so far. And its storage on the GPU is held until the main stream has been told to wait
for the copy, so that the allocator cannot hand the memory on too early. That is torch's documented
alternative to `record_stream`, and frees the memory at a known moment.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from oomguard.memory.host.budget import HostBudget

# torch rounds each pinned buffer up to a power of two. In pages, only a storage's last part is rounded.
_PAGE_BYTES = 8 * 2**20
_COPIES_IN_FLIGHT = 2


class _Lane:
    """The streams of one GPU, and its free pages by size. One stream orders all copies of those pages."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.main, self.side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self.free: defaultdict[int, list[Tensor]] = defaultdict(list)


class HostPages:
    """The pinned pages that hold one storage. They are free again when this object is gone."""

    def __init__(self, lane: _Lane, size: int) -> None:
        self.lane, self.size = lane, size
        self.pages: list[Tensor] = []

    def paired_with(self, storage: UntypedStorage) -> Iterator[tuple[Tensor, Tensor]]:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for page, part in zip(self.pages, whole.split(_PAGE_BYTES), strict=True):
            yield page[: len(part)], part

    def __del__(self) -> None:
        for page in self.pages:
            self.lane.free[len(page)].append(page)


@dataclass(eq=False)
class Copy:
    """A copy that has been queued, and the storage on the GPU that it reads or writes."""

    lane: _Lane
    done: Any  # A CUDA event.
    storage: UntypedStorage | None


class Transfers:
    """Moves storages to the host and back. It keeps its pinned pages from batch to batch.

    Attributes:
        overlaps: Whether copies run beside the computation, which takes memory for those in flight.
        host_was_full: In this attempt a storage has stayed on the device, since the host had no room.
    """

    def __init__(self, budget: HostBudget) -> None:
        self._budget, self._pinned_bytes = budget, 0
        self._lanes: dict[torch.device, _Lane] = {}
        self._in_flight: list[Copy] = []
        self.overlaps = self.host_was_full = False

    def begin(self, overlaps: bool) -> None:
        self.overlaps, self.host_was_full = overlaps, False
        for lane in self._lanes.values():
            lane.main = torch.cuda.current_stream(lane.device)

    def finish(self) -> None:
        while self._in_flight:
            self.wait_for(self._in_flight[0])

    def free_buffers(self) -> None:
        if self._lanes:
            self._lanes, self._pinned_bytes = {}, 0
            torch._C._host_emptyCache()

    def is_on_main_stream(self, device: torch.device) -> bool:
        """False for code that has switched to a stream of its own, whose tensors must stay where they are."""
        lane = self._lanes.get(device) or self._lanes.setdefault(device, _Lane(device))
        return bool(torch.cuda.current_stream(device) == lane.main)

    def to_host(self, storage: UntypedStorage) -> HostPages | None:
        """None if the host has no room."""
        if (pages := self._pages_for(self._lanes[storage.device], storage.nbytes())) is not None:
            self._queue(pages.lane, storage, list(pages.paired_with(storage)))
        return pages

    def to_device(self, pages: HostPages) -> tuple[UntypedStorage, Copy]:
        """Call `wait_for` with the copy before using the storage."""
        self.finish()  # Whatever is still on its way to the host gives up its memory first.
        with torch.cuda.stream(pages.lane.main):
            storage = UntypedStorage(pages.size, device=pages.lane.device)
        pairs = [(part, page) for page, part in pages.paired_with(storage)]
        return storage, self._queue(pages.lane, storage, pairs)

    def wait_for(self, copy: Copy) -> None:
        """Make the main stream wait for the copy. The host goes on."""
        if copy.storage is not None:
            copy.lane.main.wait_event(copy.done)
            copy.storage = None
            self._in_flight.remove(copy)

    def _queue(self, lane: _Lane, storage: UntypedStorage, pairs: list[tuple[Tensor, Tensor]]) -> Copy:
        lane.side.wait_stream(lane.main)
        with torch.cuda.stream(lane.side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._in_flight.append(copy := Copy(lane, lane.side.record_event(), storage))
        while len(self._in_flight) > _COPIES_IN_FLIGHT * self.overlaps:
            self.wait_for(self._in_flight[0])
        return copy

    def _pages_for(self, lane: _Lane, size: int) -> HostPages | None:
        found = HostPages(lane, size)
        for start in range(0, size, _PAGE_BYTES):
            page_size = 1 << (min(size - start, _PAGE_BYTES) - 1).bit_length()
            if not lane.free[page_size] and not self._pin(lane, page_size):
                return None
            found.pages.append(lane.free[page_size].pop())
        return found

    def _pin(self, lane: _Lane, size: int) -> bool:
        self.host_was_full = self.host_was_full or not self._budget.take(size, self._pinned_bytes)
        if not self.host_was_full:
            lane.free[size].append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
            self._pinned_bytes += size
        return not self.host_was_full
