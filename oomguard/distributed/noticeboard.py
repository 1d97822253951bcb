"""Messages between ranks that need no collective: why the job stops, and each rank's report."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from oomguard.distributed import internals
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.log import logger

_POLL_SECONDS = 1.0
# How long a rank waits for a stop's reason to be posted, or read.
_PATIENCE_SECONDS = 5.0


class Noticeboard:
    """Lives in the process group's key-value store."""

    def __init__(self) -> None:
        self._rank, self._count = dist.get_rank(), dist.get_world_size()
        self._store = internals.store_section("oomguard")
        self._store.set(f"summary/{self._rank}", "")
        self._notice: dict[str, str] | None = None
        self._reading = threading.Lock()
        self._closed = threading.Event()
        # A rank may be blocked outside the guard, where only a thread can tell it why, and free it.
        self._watcher = threading.Thread(target=self._watch, name="oomguard-noticeboard", daemon=True)
        self._watcher.start()

    def post_stop(self, error: OutOfRemedies) -> None:
        """Give the reason, then wake the ranks that are waiting for this one in a collective."""
        text = str(error).removeprefix("oomguard: ")
        notice = {"text": f"rank {self._rank} cannot go on, so every rank stops: {text}"}
        with self._reading, suppress(RuntimeError):  # The store has gone if its rank has.
            self._notice = notice | {"cause": error.diagnosis.cause, "diagnosis": error.diagnosis.text}
            self._store.compare_set("stop", "", json.dumps(self._notice))
            self._store.add("readers", 1)
        self._leave()

    def known_stop(self) -> OutOfRemedies | None:
        notice = self._notice
        if notice is None:
            return None
        diagnosis = Diagnosis(notice["cause"], notice["diagnosis"])  # type: ignore[arg-type]
        return OutOfRemedies(f"oomguard: {notice['text']}", diagnosis)

    def read_stop(self, expected: bool = False) -> OutOfRemedies | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS * expected
        while not self._read() and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._notice is not None:
            self._leave()
        return self.known_stop()

    def publish(self, summary: str) -> None:
        self._store.set(f"summary/{self._rank}", summary)

    def summaries(self) -> dict[int, str]:
        found = {}
        with suppress(RuntimeError):
            for rank in range(self._count):
                if rank != self._rank and self._store.check([f"summary/{rank}"]):
                    found[rank] = self._store.get(f"summary/{rank}").decode()
        return {rank: summary for rank, summary in found.items() if summary}

    def close(self) -> None:
        self._closed.set()
        if self._watcher is not threading.current_thread():
            self._watcher.join(_PATIENCE_SECONDS)

    def _read(self) -> bool:
        with self._reading, suppress(RuntimeError):
            if self._notice is None and self._store.check(["stop"]):
                self._notice = notice = json.loads(self._store.get("stop"))
                logger.error(f"oomguard (rank {self._rank}): {notice['text']}")
                self._store.add("readers", 1)
        return self._notice is not None

    def _leave(self) -> None:
        self._break_connections()
        # Rank 0 hosts the store, and may exit as soon as it has raised.
        deadline = time.monotonic() + _PATIENCE_SECONDS * (self._rank == 0)
        with suppress(RuntimeError):
            while time.monotonic() < deadline and self._store.add("readers", 0) < self._count:
                time.sleep(0.02)

    def _break_connections(self) -> None:
        # Not those of a process group that was started after this one.
        if dist.is_initialized() and internals.store() is self._store.underlying_store:
            internals.break_connections()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._read():
                self._break_connections()
                return
