"""Let ranks that must make the same attempts agree, before each collective, that all are still going."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from oomguard.distributed.maxima import Maxima
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.collectives import CollectiveListener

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
