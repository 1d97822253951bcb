"""The ranks tell each other why the job stops, and what each has to report, without a collective."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from oomguard.caveats import Caveat
from oomguard.distributed import internals
from oomguard.distributed.job_store import WAIT_SECONDS, Section, Watcher, job_store
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.log import logger

DO_NOT_SAVE = (
    "Do not save the weights that this rank has in memory. The stop has broken off the ranks' work, so they "
    "may hold a step that is unfinished, or that was made with unreduced gradients."
)


class StoreChannel:
    """A store channel passes messages between ranks through the process group's key-value store."""

    def __init__(self, kind: str = "") -> None:
        """The n-th channel of a `kind` on one rank shares its caveats with the n-th on every other."""
        self._rank, self._count = dist.get_rank(), dist.get_world_size()
        self._job = job_store()
        self._store = Section(self._job, "channel")
        self._store_is_gone = False
        self._store.set(f"summary/{self._rank}", "")
        # The store outlives a guard too, and an earlier run's caveats are not this one's.
        self._caveats = self._job.numbered(f"caveats/{kind}")
        self._caveats_read = 0
        self._news: list[Caveat] = []
        self._fetching, self._process = threading.RLock(), os.getpid()
        self._stop: dict[str, Any] | None = None
        self._reading = threading.Lock()
        # A rank may be blocked outside the guard, where only a thread can tell it why, and free it.
        self._watcher = Watcher(self._job, self._look)

    def is_first_to_stop(self) -> bool:
        """True on only one of the ranks that give up. That one must call `post_stop`."""
        with self._tolerating_lost_store():
            return bool(self._store.add("stopping", 1) == 1)
        return True

    def post_stop(self, error: OutOfRemedies) -> None:
        """Store the reason, then wake the ranks that are waiting for this one in a collective."""
        with self._reading, self._tolerating_lost_store():
            self._stop = self._notice_of(error)
            self._store.set("stop", json.dumps(self._stop))
            self._store.add("readers", 1)
        self._disconnect()

    def known_stop(self) -> OutOfRemedies | None:
        return None if self._stop is None else _error_from(self._stop, DO_NOT_SAVE)

    def read_stop(self, wait: float = 0.0) -> OutOfRemedies | None:
        deadline = time.monotonic() + wait
        while not self._read() and not self._store_is_gone and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._stop is not None:
            self._disconnect()
        return self.known_stop()

    def leave_reason(self, error: OutOfRemedies, obstacle: str | None) -> None:
        """For a stop that all ranks come to by themselves, which leaves the connections as they are."""
        self._store.set(f"reason/{self._rank}", json.dumps([self._notice_of(error), obstacle]))

    def reason_of(self, rank: int) -> tuple[OutOfRemedies, str | None]:
        notice, obstacle = json.loads(self._store.get(f"reason/{rank}"))
        return _error_from(notice), obstacle

    def publish(self, summary: str) -> None:
        if not self._store_is_gone:
            with self._tolerating_lost_store():
                self._store.set(f"summary/{self._rank}", summary)

    def summaries(self) -> dict[int, str]:
        found = {}
        with self._tolerating_lost_store():
            for rank in range(self._count):
                if rank != self._rank and self._store.check([f"summary/{rank}"]):
                    found[rank] = self._store.get(f"summary/{rank}").decode()
        return {rank: summary for rank, summary in found.items() if summary}

    def share(self, caveat: Caveat) -> None:
        if not self._store_is_gone:
            with self._tolerating_lost_store():
                key = str(self._caveats.add("count", 1))
                self._caveats.set(key, json.dumps([self._rank, caveat.code, caveat.text]))

    def shared(self) -> list[Caveat]:
        if os.getpid() != self._process:
            return []  # A loader's forked worker must not talk over its parent's connection.
        with self._fetching:
            self._fetch_caveats()
            news, self._news = self._news, []
        return news

    def close(self) -> None:
        self._watcher.close()

    def _notice_of(self, error: OutOfRemedies) -> dict[str, Any]:
        text = str(error).removeprefix("oomguard: ")
        return {
            "text": f"rank {self._rank} cannot go on, so every rank stops: {text}",
            "cause": error.diagnosis.cause,
            "diagnosis": error.diagnosis.text,
            "checkpoint": error.checkpoint,
        }

    @contextmanager
    def _tolerating_lost_store(self) -> Iterator[None]:
        """Rank 0 hosts the store, and may exit before this rank."""
        try:
            yield
        except RuntimeError:
            self._store_is_gone = True

    def _fetch_caveats(self) -> None:
        with self._fetching, self._tolerating_lost_store():
            while not self._store_is_gone:
                if not self._caveats.check([key := str(self._caveats_read + 1)]):
                    return
                rank, code, text = json.loads(self._caveats.get(key))
                self._caveats_read += 1
                if rank != self._rank:
                    self._news.append(Caveat(code, text))

    def _read(self) -> bool:
        with self._reading, self._tolerating_lost_store():
            if self._stop is None and self._store.check(["stop"]):
                self._stop = stop = json.loads(self._store.get("stop"))
                logger.error(f"oomguard (rank {self._rank}): {stop['text']}\n{DO_NOT_SAVE}")
                self._store.add("readers", 1)
        return self._stop is not None

    def _disconnect(self) -> None:
        self._break_connections()
        # Rank 0 hosts the store, and may exit as soon as it has raised.
        deadline = time.monotonic() + WAIT_SECONDS * (self._rank == 0)
        with self._tolerating_lost_store():
            while time.monotonic() < deadline and self._store.add("readers", 0) < self._count:
                time.sleep(0.02)

    def _break_connections(self) -> None:
        # A process group that was started after this one must be left alone.
        if dist.is_initialized() and internals.store() is self._job.root.underlying_store:
            internals.break_connections()

    def _look(self) -> bool:
        self._fetch_caveats()  # The store may be gone by the time that they are asked for.
        if has_stopped := self._read():
            self._break_connections()
        return has_stopped or self._store_is_gone


def _error_from(notice: dict[str, Any], *more_lines: str) -> OutOfRemedies:
    message = "\n".join([f"oomguard: {notice['text']}", *more_lines])
    return OutOfRemedies(message, Diagnosis(notice["cause"], notice["diagnosis"]), notice["checkpoint"])
