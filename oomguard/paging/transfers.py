"""Copies saved activations between a GPU and the host pool, on a second stream.

Two rules keep that free of races, and the host never waits. A copy begins after all the work that the main
stream has been given so far. And both its ends are held until the main stream has been told to wait for the
copy, so that the allocator cannot hand their memory on too early.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from oomguard.memory.host.budget import HOST_IS_FULL, host_budget
from oomguard.paging.card import card_of
from oomguard.paging.pool import as_tensor

_COPIES_IN_FLIGHT = 2


class _Lane:
    """The streams of one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.card = card_of(device)
        self.main, self.side = torch.cuda.current_stream(device), torch.cuda.Stream(device)


@dataclass(eq=False)
class Transfer:
    """A copy that has been queued, and the storages that it reads and writes."""

    lane: _Lane
    done: Any  # A CUDA event.
    ends: tuple[UntypedStorage, ...]


class Transfers:
    """Moves storages to the host and back.

    Attributes:
        overlaps: Whether copies run beside the computation, which takes memory for those in flight.
        shortfall: Why a storage has stayed on the device in this attempt, if one has.
    """

    def __init__(self) -> None:
        self._lanes: dict[torch.device, _Lane] = {}
        self._in_flight: list[Transfer] = []
        self.overlaps = False
        self.shortfall: str | None = None

    def begin(self, overlaps: bool) -> None:
        self.overlaps, self.shortfall = overlaps, None
        for device, lane in self._lanes.items():
            lane.main = torch.cuda.current_stream(device)

    def finish(self) -> None:
        while self._in_flight:
            self.wait_for(self._in_flight[0])

    def is_on_main_stream(self, device: torch.device) -> bool:
        """False for code that has switched to a stream of its own, whose tensors must stay where they are."""
        lane = self._lanes.get(device) or self._lanes.setdefault(device, _Lane(device))
        return bool(torch.cuda.current_stream(device) == lane.main)

    def to_host(self, storage: UntypedStorage) -> UntypedStorage | None:
        """None if the host has no room."""
        lane, size = self._lanes[storage.device], storage.nbytes()
        if self.shortfall is not None:
            return None
        pool = lane.card.pool
        with torch.cuda.stream(lane.main):
            target = pool.allocate(size)
        if target is None and pool.shortfall != HOST_IS_FULL and host_budget.take(size):
            target = UntypedStorage(size, device="cpu")  # Its copies cannot overlap the computation.
        if target is None:
            self.shortfall = HOST_IS_FULL
            return None
        as_tensor(storage).record_stream(lane.main)  # Its block may belong to another stream.
        lane.card.bytes_moved += size
        self._queue(lane, target, storage)
        return target

    def to_device(self, source: UntypedStorage, device: torch.device) -> tuple[UntypedStorage, Transfer]:
        """Call `wait_for` with the transfer before using the storage."""
        self.finish()  # Whatever is still on its way to the host gives up its memory first.
        lane = self._lanes[device]
        with torch.cuda.stream(lane.main):
            storage = UntypedStorage(source.nbytes(), device=device)
        lane.card.bytes_moved += source.nbytes()
        return storage, self._queue(lane, storage, source)

    def wait_for(self, transfer: Transfer) -> None:
        """Make the main stream wait for the copy. The host goes on."""
        if transfer.ends:
            with transfer.lane.card.stalling():
                transfer.lane.main.wait_event(transfer.done)
            transfer.ends = ()
            self._in_flight.remove(transfer)

    def hand_over(self, storage: UntypedStorage) -> None:
        """A checkpoint's inputs may be unpacked on another stream than the main one."""
        main, current = self._lanes[storage.device].main, torch.cuda.current_stream(storage.device)
        if current != main:
            current.wait_stream(main)
            as_tensor(storage).record_stream(current)

    def _queue(self, lane: _Lane, target: UntypedStorage, source: UntypedStorage) -> Transfer:
        lane.side.wait_stream(lane.main)
        with torch.cuda.stream(lane.side):
            as_tensor(target).copy_(as_tensor(source))
        self._in_flight.append(transfer := Transfer(lane, lane.side.record_event(), (target, source)))
        while len(self._in_flight) > _COPIES_IN_FLIGHT * self.overlaps:
            self.wait_for(self._in_flight[0])
        return transfer
