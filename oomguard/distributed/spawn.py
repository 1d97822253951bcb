"""Under a launcher that spawns its ranks, their guards are copies. This takes what they saw to the original.

Each worker leaves a file as it exits, since Lightning's launcher returns nothing from a worker that raises,
and nothing from any but the first.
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

from oomguard.diagnostics.journal import Journal


class WorkerReport(NamedTuple):
    """This is what one worker's guard knew at its end."""

    rank: int
    journal: Journal
    learned: Mapping[str, Any]
    other_ranks: Mapping[int, str]


class Mailbox:
    """Each guard has one. `receive` gets the workers' reports by rank, and whether none is missing.

    `original` is the address of the guard that this one was copied from, if it is a copy.
    """

    def __init__(
        self, receive: Callable[[list[WorkerReport], bool], None], original: str | None = None
    ) -> None:
        self._receive, self._original, self._process = receive, original, os.getpid()
        self._take_new_address()

    def send_at_exit(self, report: Callable[[], WorkerReport], workers: int) -> object:
        """Call this in a worker. Unpickling the result in the parent has that collect the reports."""
        address = self._original if os.getpid() == self._process else self.address  # A fork makes no copy.
        if address is None:
            return None
        Finalize(None, _send, (address, report), exitpriority=0)  # A forked worker skips `atexit`.
        return _Notice(address, workers)

    def collect(self, workers: int) -> None:
        """Call this in the parent, once the workers have ended."""
        folder = _folder(self.address)
        reports = [pickle.loads(file.read_bytes()) for file in folder.glob("*.pickle")]
        shutil.rmtree(folder, ignore_errors=True)
        del _MAILBOXES[self.address]
        self._take_new_address()  # Other users have seen this one, and could put a folder of theirs there.
        self._receive(sorted(reports, key=lambda report: report.rank), len(reports) >= workers)

    def _take_new_address(self) -> None:
        self.address = secrets.token_hex(16)
        _MAILBOXES[self.address] = self


_MAILBOXES: WeakValueDictionary[str, Mailbox] = WeakValueDictionary()


class _Notice:
    """Unpickling this tells a mailbox that its workers have ended. Lightning has no hook for that."""

    def __init__(self, address: str, workers: int) -> None:
        self._arguments = address, workers

    def __reduce__(self) -> tuple[Any, ...]:
        return _collect, self._arguments


def _collect(address: str, workers: int) -> None:
    if (mailbox := _MAILBOXES.get(address)) is not None:
        mailbox.collect(workers)


def _send(address: str, report: Callable[[], WorkerReport]) -> None:
    with suppress(OSError):  # The parent then says that a report is missing.
        _folder(address).mkdir(mode=0o700, exist_ok=True)
        draft = _folder(address) / str(os.getpid())
        draft.write_bytes(pickle.dumps(report()))
        draft.rename(draft.with_suffix(".pickle"))


def _folder(address: str) -> Path:
    return Path(tempfile.gettempdir(), f"oomguard-{address}")
