"""The guard's part of the process group's key-value store, and the threads that watch it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from oomguard.distributed import internals

POLL_SECONDS = 1.0
WAIT_SECONDS = 5.0  # How long a rank waits for a message to be posted, or read.


class JobStore:
    """The keys of this start of the job.

    torchrun's store outlives its workers, and its machines may count the restarts differently. So each rank
    signs in to the latest start, and opens the next if its place there is taken.
    """

    def __init__(self) -> None:
        self.root = internals.store_section(f"oomguard/{dist.get_world_size()}")
        self._rank, self._numbers = dist.get_rank(), Counter[str]()
        self.start = latest = self.root.add("latest", 0)
        if not self._sign_in():
            self.root.compare_set("latest", str(latest), str(latest + 1))
            self.follow()

    def follow(self) -> None:
        """A rank that died before it had signed in leaves a free place in a start that is over."""
        if (latest := self.root.add("latest", 0)) > self.start:
            self.start = latest
            self._sign_in()

    def numbered(self, kind: str) -> Section:
        """The n-th section of a `kind` on one rank is the n-th on every other."""
        self._numbers[kind] += 1
        return Section(self, f"{kind}/{self._numbers[kind]}")

    def _sign_in(self) -> bool:
        return bool(self.root.add(f"{self.start}/member/{self._rank}", 1) == 1)


_current: list[JobStore] = []


def job_store() -> JobStore:
    if not _current or _current[0].root.underlying_store is not internals.store():
        _current[:] = [JobStore()]
    return _current[0]


class Section:
    """The keys under one name, with the methods of torch's `Store`."""

    def __init__(self, job: JobStore, name: str) -> None:
        self._job, self._name = job, name

    def set(self, key: str, value: Any) -> None:
        self._job.root.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        return bytes(self._job.root.get(self._key(key)))

    def add(self, key: str, amount: int) -> int:
        return int(self._job.root.add(self._key(key), amount))

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._job.root.check(list(map(self._key, keys))))

    def set_once(self, key: str, value: str) -> str:
        """Return the value of whichever rank came first."""
        return str(self._job.root.compare_set(self._key(key), "", value).decode())

    def _key(self, key: str) -> str:
        return f"{self._job.start}/{self._name}/{key}"


class Watcher:
    """Calls `look` on a thread, until that returns True. It reaches a rank that is blocked elsewhere."""

    def __init__(self, job: JobStore, look: Callable[[], bool | None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(job, look), name="oomguard-store", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(WAIT_SECONDS)

    def _run(self, job: JobStore, look: Callable[[], bool | None]) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                job.follow()
                if look():
                    return
            except RuntimeError:  # Rank 0 hosts the store, and may exit first.
                return
