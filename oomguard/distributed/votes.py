"""Let ranks that must make the same attempts agree, before each collective, that all are still going."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from oomguard.distributed import internals
from oomguard.errors import CannotRecover, Restart
from oomguard.operators import CollectiveListener

# Find the largest of a few numbers over n ranks in log2(n) rounds. gloo's all-reduce takes 2(n - 1).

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


# A rank that has failed waits this long for the others to reach their next vote.
_FAILED_RANK_PATIENCE = timedelta(seconds=120)


class Status(IntEnum):
    """How an attempt stands on one rank. The highest of the ranks' wins the vote."""

    FINE = 0
    RESTART = 1
    OOM = 2
    ERROR = 3


class Occasion(IntEnum):
    """What a vote comes before. Ranks that vote on different occasions are out of step."""

    GATHER = 1
    SCATTER = 2
    OTHER_COLLECTIVE = 3
    DECISION = 4
    END = 5
    SAVING = 6
    STOP = 7


class PeerOutOfMemory(torch.OutOfMemoryError):
    """Raised on the other ranks when one has run out of memory."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"Rank {rank} ran out of memory.")
        self.rank = rank


class Votes(CollectiveListener):
    """A few numbers that tell every rank, before each collective, whether another has failed.

    Attributes:
        status: The outcome of the last vote. Once it is not FINE, the attempt is over on every rank.
    """

    def __init__(self) -> None:
        self._rank, self._count = dist.get_rank(), dist.get_world_size()
        self._maxima = Maxima(6)
        self.status = Status.FINE
        self.has_another_stopped = False
        self._culprit = 0

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        self.go_on(Occasion.OTHER_COLLECTIVE)
        return launch()

    def go_on(self, occasion: Occasion, first: int = 0, second: int = 0, third: int = 0) -> list[int]:
        """Return the largest of each number over the ranks, or raise if one of them has failed."""
        highest, lowest, *numbers = self._cast(Status.FINE, [occasion, -occasion, first, second, third], None)
        if self.status is not Status.FINE:
            raise self.error()
        if highest == Occasion.STOP:
            self.has_another_stopped = True
            raise CannotRecover("Another rank has given up.")
        if highest != -lowest:
            raise CannotRecover(
                "The ranks are not running the same layers in the same order, which FSDP2 requires of them."
            )
        return numbers

    def agree_to_stop(self, *numbers: int) -> list[int] | None:
        """As `go_on`, but returns None unless every rank has come to stop."""
        ballot = [Occasion.STOP, -Occasion.STOP, *numbers]
        highest, lowest, *largest = self._cast(Status.FINE, ballot, _FAILED_RANK_PATIENCE)
        return largest if self.status is Status.FINE and highest == -lowest else None

    def fail(self, status: Status) -> None:
        self._cast(status, [0] * 5, _FAILED_RANK_PATIENCE)

    def error(self) -> Exception:
        """What the vote's outcome means for a rank that had nothing as bad to report."""
        if self.status is Status.RESTART:
            return Restart("another rank starts again")
        if self.status is Status.OOM:
            return PeerOutOfMemory(self._culprit)
        return RuntimeError(f"The step raised an error on rank {self._culprit}. Its log has the details.")

    def _cast(self, status: Status, numbers: list[int], timeout: timedelta | None) -> list[int]:
        first, *rest = self._maxima.over_ranks([status * self._count + self._rank, *numbers], timeout)
        self.status, self._culprit = Status(first // self._count), first % self._count
        return rest


# Keep a framework's collectives from hanging the job while it writes the checkpoint of a device OOM.


class SavingAlone(CollectiveListener):
    """The other ranks wait in another collective. So a barrier is left out, and any other is refused."""

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        call = internals.Collective(operator, arguments)
        if call.name != "barrier":
            raise CannotRecover(
                f"saving takes a collective (`{call.name}`), and the other ranks are in a step"
            )
        return call.finished_result()


class SavingTogether(CollectiveListener):
    """Gathering shards takes device memory. A rank that runs out of it comes to another collective."""

    def __init__(self, votes: Votes) -> None:
        self._votes, self._are_in_step = votes, True

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        with suppress(CannotRecover):
            self.require_all_at("the end")

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        self.require_all_at(internals.Collective(operator, arguments).kind())
        return launch()

    def require_all_at(self, place: str) -> None:
        if self._are_in_step:
            number = zlib.crc32(place.encode())
            highest, lowest, _ = self._votes.go_on(Occasion.SAVING, number, -number)
            self._are_in_step = highest == -lowest
        if not self._are_in_step:
            raise CannotRecover("writing it failed on some of the ranks, probably for lack of device memory")
