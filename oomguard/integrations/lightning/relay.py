"""Under `ddp_spawn` the workers' guards are copies. A relay takes what they saw back to the original.

Each worker leaves a file as it exits, since Lightning returns nothing from a worker that raises, and
nothing from any but the first.
"""

from __future__ import annotations

import os
import pickle
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from oomguard.integrations.lightning.internals import launcher
from oomguard.reporting.journal import Journal


class Account(NamedTuple):
    """This is what one worker's guard knew at its end."""

    rank: int
    journal: Journal
    learned: Mapping[str, Any]
    other_ranks: Mapping[int, str]


class Relay:
    """Each guard has one. `receive` gets the workers' accounts by rank, and whether none is missing.

    `original` is the address of the guard that this one was copied from, if it is a copy.
    """

    def __init__(self, receive: Callable[[list[Account], bool], None], original: str | None = None) -> None:
        self._receive, self._original, self._process = receive, original, os.getpid()
        self._take_new_address()

    def send_at_exit(self, trainer: Any, account: Callable[[], Account]) -> None:
        """Call this as a run begins. It does nothing unless this process is such a worker."""
        address = self._original if os.getpid() == self._process else self.address  # A fork makes no copy.
        if address is not None and launcher.has_workers(trainer):
            Finalize(None, _send, (address, account), exitpriority=0)  # A forked worker skips `atexit`.
            launcher.add_to_results(trainer, _Arrival(address, trainer.num_devices))

    def collect(self, workers: int) -> None:
        """Call this in the parent, once the workers have ended."""
        folder = _folder(self.address)
        accounts = [pickle.loads(file.read_bytes()) for file in folder.glob("*.pickle")]
        shutil.rmtree(folder, ignore_errors=True)
        del _RELAYS[self.address]
        self._take_new_address()  # Other users have seen this one, and could put a folder of theirs there.
        self._receive(sorted(accounts, key=lambda account: account.rank), len(accounts) >= workers)

    def _take_new_address(self) -> None:
        self.address = secrets.token_hex(16)
        _RELAYS[self.address] = self


_RELAYS: WeakValueDictionary[str, Relay] = WeakValueDictionary()


class _Arrival:
    """Unpickling this tells the relay that its workers have ended. Lightning has no hook for that."""

    def __init__(self, address: str, workers: int) -> None:
        self._arguments = address, workers

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(address: str, workers: int) -> None:
    if (relay := _RELAYS.get(address)) is not None:
        relay.collect(workers)


def _send(address: str, account: Callable[[], Account]) -> None:
    with suppress(OSError):  # The parent then says that an account is missing.
        _folder(address).mkdir(mode=0o700, exist_ok=True)
        draft = _folder(address) / str(os.getpid())
        draft.write_bytes(pickle.dumps(account()))
        draft.rename(draft.with_suffix(".pickle"))


def _folder(address: str) -> Path:
    return Path(tempfile.gettempdir(), f"oomguard-{address}")
