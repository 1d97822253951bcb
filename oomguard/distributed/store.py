"""A `Board` passes values between the ranks through the process group's key-value store.

That takes no collective, so it needs no device memory, and reaches a rank that is blocked in a step. Nothing
here can hang: every wait has a time limit, and ends at once if the store is lost.
"""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from oomguard.distributed import internals

POLL_SECONDS = 1.0  # For the thread that watches a board.
WAIT_SECONDS = 5.0  # How long a rank waits for a message to be posted, or read.
_PAUSE_SECONDS = 0.003
_PIECE_BYTES = 2**22  # torch's store drops a connection that sends more than 8 MiB at once.


class JobStore:
    """The keys of this start of the job.

    torchrun's store outlives its workers, and its machines may count the restarts differently. So each rank
    signs in to the latest start, and opens the next if its place there is taken.
    """

    def __init__(self) -> None:
        self.root = internals.store_section(f"oomguard/{dist.get_world_size()}")
        self.boards_built = Counter[str]()
        self._rank = dist.get_rank()
        self.start = latest = self.root.add("latest", 0)
        if not self._sign_in():
            self.root.compare_set("latest", str(latest), str(latest + 1))
            self.follow()

    @property
    def is_current(self) -> bool:
        """False once the process has ended its group, and perhaps started another."""
        return dist.is_initialized() and self.root.underlying_store is internals.store()

    def follow(self) -> None:
        """Go on to a later start. A rank that died before signing in leaves a free place in an old one."""
        if (latest := self.root.add("latest", 0)) > self.start:
            self.start = latest
            self._sign_in()

    def _sign_in(self) -> bool:
        return bool(self.root.add(f"{self.start}/member/{self._rank}", 1) == 1)


_current: list[JobStore] = []


def job_store() -> JobStore:
    if not _current or not _current[0].is_current:
        _current[:] = [JobStore()]
    return _current[0]


class Board:
    """The values under one name, which `count` ranks share. Building one waits for nobody.

    The store outlives a guard. So the n-th board of a name on one rank is the n-th on every other, unless
    `is_for_the_job` makes them all one.
    """

    def __init__(self, name: str, rank: int, count: int, is_for_the_job: bool = False) -> None:
        self.job, self.rank, self.count = job_store(), rank, count
        self.job.boards_built[name] += not is_for_the_job
        self._name = f"{name}/{self.job.boards_built[name]}"
        self._process, self._has_failed = os.getpid(), False
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None

    @property
    def is_lost(self) -> bool:
        """Rank 0 hosts the store and may exit first, and a forked worker must not use its parent's socket."""
        return self._has_failed or os.getpid() != self._process

    # Values that any rank may write.

    def set(self, key: str, value: object) -> None:
        """The number of further pieces comes with the first, which is written last."""
        data = pickle.dumps(value)
        first, *others = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        for index, piece in enumerate(others):
            self._call("set", self._key(f"{key}/piece/{index}"), piece)
        self._call("set", self._key(key), b"%d " % len(others) + first)

    def get(self, key: str) -> Any:
        """Return None if it has not been set."""
        if not self._has(key) or not (head := self._call("get", self._key(key))):
            return None
        count, _, first = head.partition(b" ")
        others = [self._call("get", self._key(f"{key}/piece/{index}")) for index in range(int(count))]
        return None if self.is_lost else pickle.loads(b"".join([first, *others]))

    def set_once(self, key: str, value: object) -> Any:
        """Return the value of whichever rank came first. It must be small."""
        self._call("compare_set", self._key(key), "", b"0 " + pickle.dumps(value))
        return self.get(key)

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, and return its sum."""
        return int(self._call("add", self._key(key), amount) or 0)

    # A value from each rank.

    def post(self, name: str, value: object) -> None:
        self.set(f"{name}/{self.rank}", [value])

    def collect(self, name: str, seconds: float = 0.0, unless: Callable[[], object] = bool) -> dict[int, Any]:
        """Wait until all ranks have posted or `unless` holds, and return the posted values by rank."""
        keys = [f"{name}/{rank}" for rank in range(self.count)]
        self.wait(lambda: self._has(*keys) or unless(), seconds)
        return {rank: posted[0] for rank, posted in enumerate(map(self.get, keys)) if posted}

    # Waiting.

    def wait(self, condition: Callable[[], object], seconds: float) -> None:
        """This polls, since the store's own `wait` would keep the process's other threads from using it."""
        deadline = time.monotonic() + seconds
        while not condition() and not self.is_lost and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)

    def wait_for_readers(self, counter: str) -> None:
        """Keep rank 0, which hosts the store, from exiting until every rank has added one to `counter`."""
        if self.rank == 0:
            self.wait(lambda: self.add(counter, 0) >= self.count, WAIT_SECONDS)

    def watch(self, *looks: Callable[[], None]) -> None:
        """Call these now and then on a thread, until the board is closed or lost."""

        def run() -> None:
            while not self._closed.wait(POLL_SECONDS) and not self.is_lost:
                try:
                    self.job.follow()
                except RuntimeError:
                    self._has_failed = True
                for look in looks:
                    look()

        self._watcher = threading.Thread(target=run, name="oomguard-store", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """End the thread. The board can still be used."""
        self._closed.set()
        if self._watcher is not None and self._watcher is not threading.current_thread():
            self._watcher.join(WAIT_SECONDS)

    def _has(self, *keys: str) -> bool:
        return bool(self._call("check", list(map(self._key, keys))))

    def _key(self, key: str) -> str:
        return f"{self.job.start}/{self._name}/{key}"

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return None if self.is_lost else getattr(self.job.root, method)(*arguments)
        except RuntimeError:
            self._has_failed = True
            return None
