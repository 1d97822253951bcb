"""Find the largest of a few numbers over n ranks in log2(n) rounds. gloo's all-reduce takes 2(n - 1)."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from oomguard.distributed import internals

_TAG = 0


@lru_cache(maxsize=1)
def _side_group(world: object) -> Any:
    """Return a gloo group for these messages alone, so that they never wait for the device.

    There is one for each `world`, since a process may end its group and start another.
    """
    return internals.host_backend(dist.new_group(backend="gloo"))


class Maxima:
    """In each round a rank sends the largest numbers that it knows of to the rank 1, 2, 4, ... places on.

    Some reach it twice, which does not change a maximum. So the number of ranks need be no power of two.
    """

    def __init__(self, length: int) -> None:
        self._group = _side_group(dist.group.WORLD)
        rank, count = dist.get_rank(), dist.get_world_size()
        distances = [2**power for power in range((count - 1).bit_length())]
        self._outgoing = [_Message((rank + distance) % count, length) for distance in distances]
        self._incoming = [_Message((rank - distance) % count, length) for distance in distances]

    def over_ranks(self, numbers: Sequence[int], timeout: timedelta | None) -> list[int]:
        """All ranks must call this. Without a `timeout`, the group's own applies."""
        largest, limit = list(numbers), () if timeout is None else (timeout,)
        # gloo sends only once the receiver has said that it is ready, so all rounds say that at the start.
        arrivals = [self._group.recv([one.tensor], one.peer, _TAG) for one in self._incoming]
        departures = []
        for outgoing, incoming, arrival in zip(self._outgoing, self._incoming, arrivals, strict=True):
            outgoing.numbers[:] = array("q", largest)
            departures.append(self._group.send([outgoing.tensor], outgoing.peer, _TAG))
            arrival.wait(*limit)
            largest = list(map(max, largest, incoming.numbers))
        for departure in departures:
            departure.wait(*limit)
        return largest


class _Message:
    """`numbers` and `tensor` share their memory, which does not come from torch's allocator."""

    def __init__(self, peer: int, length: int) -> None:
        self.peer, self.numbers = peer, array("q", [0] * length)
        self.tensor = torch.frombuffer(self.numbers, dtype=torch.int64)
