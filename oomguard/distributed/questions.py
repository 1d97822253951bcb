"""Takes each rank's part of a checkpoint to the rank that writes it, with no collective."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from oomguard.distributed.job_store import Section
from oomguard.errors import CannotRecover
from oomguard.log import logger

# A rank may have to finish a step, or fetch a batch, before it has the answer.
PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.005
_PIECE_BYTES = 2**22  # torch's store drops a connection that sends more than 8 MiB at once.


class Questions:
    """Each rank has one place for its answer. Where it is blocked in a step, a thread answers for it.

    Attributes:
        answer: Is called on that thread, and again for as long as it returns None.
    """

    def __init__(self, store: Section, rank: int, count: int) -> None:
        self._store, self._rank, self._count = store, rank, count
        self.answer: Callable[[str], bytes | None] = lambda question: None
        self._has_heard = False

    def offer(self, question: str, answer: bytes) -> None:
        """For a question that all ranks come to by themselves. It waits for none of them."""
        for at in range(0, len(answer), _PIECE_BYTES):
            self._store.set(f"answer/{self._rank}/{at}", answer[at : at + _PIECE_BYTES])
        self._store.set(f"answer/{self._rank}", f"{len(answer)} {question}")

    def gather(self, question: str, patience: float | None = None) -> list[bytes]:
        """Every rank's answer. Raises `CannotRecover` if one does not come."""
        deadline = time.monotonic() + (PATIENCE_SECONDS if patience is None else patience)
        return [self._answer_of(rank, question, deadline) for rank in range(self._count)]

    def ask(self, question: str) -> list[bytes]:
        """For the one question that ends a job, whose other ranks do not expect it."""
        self._store.set("question", question)
        self.listen()
        return self.gather(question)

    def listen(self) -> None:
        if not self._has_heard and self._store.check(["question"]):
            self._has_heard = True
            threading.Thread(target=self._reply, name="oomguard-answer", daemon=True).start()

    def _answer_of(self, rank: int, question: str, deadline: float) -> bytes:
        while (size := self._size_of_answer(rank, question)) is None:
            if time.monotonic() > deadline:
                raise CannotRecover(f"rank {rank} did not come to the point from which the run would go on")
            time.sleep(_POLL_SECONDS)
        if not size:
            raise CannotRecover(f"rank {rank} could not say where it is in the data. Its log has the details")
        return b"".join(self._store.get(f"answer/{rank}/{at}") for at in range(0, size, _PIECE_BYTES))

    def _size_of_answer(self, rank: int, question: str) -> int | None:
        if not self._store.check([f"answer/{rank}"]):
            return None
        size, _, answered = self._store.get(f"answer/{rank}").decode().partition(" ")
        return int(size) if answered == question else None

    def _reply(self) -> None:
        with suppress(RuntimeError):  # The store may be gone.
            question = self._store.get("question").decode()
            if (answer := self._await_answer(question)) is not None:
                self.offer(question, answer)

    def _await_answer(self, question: str) -> bytes | None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while (answer := self.answer(question)) is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        except Exception:
            logger.exception(f"oomguard (rank {self._rank}): its part of the last checkpoint has failed.")
            return b""
        return answer
