"""The ranks agree on a batch at which to stop. While none wants to, that takes no message at all.

One rank posts its wish. Each rank's thread replies with the batch that the rank has come to, and all go on to
the batch after the furthest. They stop only if all of them arrive there, so uneven batches cannot hang them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from oomguard.distributed import internals
from oomguard.distributed.job_store import Section

PATIENCE_SECONDS = 15.0
MAX_ROUNDS = 3
_POLL_SECONDS = 0.01


class StopVote:
    """One rank's part in that vote."""

    def __init__(self, store: Section, rank: int, count: int) -> None:
        self._store, self._rank, self._count = store, rank, count
        self._lock = threading.Lock()
        self._batches = self._round = 0
        self._has_replied = False
        self._target: int | None = None

    @property
    def has_failed(self) -> bool:
        return self._round >= MAX_ROUNDS

    def should_stop(self, wants_to_stop: bool, place: object, may_wait: int) -> bool:
        """Call this at every batch. `place` must be the same on all ranks, if they are to stop there.

        At a batch that is a poor place to stop, `may_wait` says by how many the ranks may pass the target.
        """
        with self._lock:
            self._batches += 1
        if wants_to_stop and not self._has_replied and not self.has_failed:
            self._store.set(self._key("wish"), "")
            self.listen()
        if not self._has_replied:
            return False
        if self._target is None and self._wait_for(lambda: self._store.check(self._of_all("reply"))):
            self._target = 1 + max(int(self._store.get(key)) for key in self._of_all("reply"))
        if self._target is not None and self._batches < self._target + may_wait and not self._is_decided():
            return False
        is_agreed = (
            self._store.set_once(self._key("decision"), "stop" if self._meet(place) else "go") == "stop"
        )
        with self._lock:
            self._round, self._has_replied, self._target = self._round + 1, False, None
        return is_agreed

    def listen(self) -> None:
        if not self._has_replied and self._store.check([wish := self._key("wish")]):
            with self._lock:
                if not self._has_replied and wish == self._key("wish"):
                    self._store.set(self._key(f"reply/{self._rank}"), str(self._batches))
                    self._has_replied = True

    def _meet(self, place: object) -> bool:
        if self._target is None:
            return False
        self._store.set(self._key(f"place/{self._rank}"), repr(place))
        keys = self._of_all("place")
        return self._wait_for(lambda: self._store.check(keys)) and len(set(map(self._store.get, keys))) == 1

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        """The others may be waiting for this rank in a collective, which must not time out meanwhile."""
        deadline = time.monotonic() + min(PATIENCE_SECONDS, internals.shortest_timeout().total_seconds() / 4)
        while not condition():
            if time.monotonic() > deadline or self._is_decided():
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _is_decided(self) -> bool:
        return self._store.check([self._key("decision")])

    def _of_all(self, name: str) -> list[str]:
        return [self._key(f"{name}/{rank}") for rank in range(self._count)]

    def _key(self, name: str) -> str:
        return f"vote/{self._round}/{name}"
