"""The ranks agree on a batch at which to stop."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

# Some builds of torch have no `torch.distributed`, so `store` is imported only in a job.
if TYPE_CHECKING:
    from oomguard.distributed.store import Board


VOTE_SECONDS = 15.0
MAX_ROUNDS = 3


class StopVote:
    """One rank's part in choosing the batch at which all stop. While none wants to, it takes no message.

    One rank posts its wish. Each rank's thread replies with the batch that the rank has come to, and all go
    on to the batch after the furthest. They stop only if all arrive there, so uneven batches cannot hang
    them. `timeout` is that of a collective, in which the others may be waiting for this rank.
    """

    def __init__(self, board: Board, timeout: float) -> None:
        self._board, self._timeout = board, timeout
        self._lock = threading.Lock()
        self._batches = self._round = 0
        self._has_replied = False
        self._target: int | None = None

    @property
    def has_failed(self) -> bool:
        return self._round >= MAX_ROUNDS or self._board.is_lost

    def should_stop(self, wants_to_stop: bool, place: object, may_wait: int) -> bool:
        """Call this at every batch. `place` must be the same on all ranks, if they are to stop there.

        At a batch that is a poor place to stop, `may_wait` says by how many the ranks may pass the target.
        """
        with self._lock:
            self._batches += 1
        if wants_to_stop and not self._has_replied and not self.has_failed:
            self._board.set(self._key("wish"), True)
            self.listen()
        if not self._has_replied:
            return False
        if self._target is None and (replies := self._from_all("reply")):
            self._target = 1 + max(replies)
        have_met = False
        if self._target is not None:
            if self._batches < self._target + may_wait and not self._is_decided():
                return False
            self._board.post(self._key("place"), repr(place))
            have_met = len(set(self._from_all("place"))) == 1
        is_agreed = bool(self._board.set_once(self._key("decision"), have_met))
        with self._lock:
            self._round, self._has_replied, self._target = self._round + 1, False, None
        return is_agreed

    def listen(self) -> None:
        if not self._has_replied and self._board.get(wish := self._key("wish")):
            with self._lock:
                if not self._has_replied and wish == self._key("wish"):
                    self._board.post(self._key("reply"), self._batches)
                    self._has_replied = True

    def _from_all(self, name: str) -> list[Any]:
        """Return every rank's value, or none if one is missing."""
        found = self._board.collect(self._key(name), min(VOTE_SECONDS, self._timeout / 4), self._is_decided)
        return list(found.values()) if len(found) == self._board.count else []

    def _is_decided(self) -> bool:
        return self._board.get(self._key("decision")) is not None

    def _key(self, name: str) -> str:
        return f"vote/{self._round}/{name}"
