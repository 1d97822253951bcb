"""A rank that saves alone asks the others for their parts. They are blocked, so a thread answers for each."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from oomguard.errors import CannotRecover
from oomguard.log import logger

# A rank may have to finish a step, or fetch a batch, before it has the answer.
PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.02
_PIECE_BYTES = 2**22  # torch's store drops a connection that sends more than 8 MiB at once.


class Questions:
    """One question, and each rank's answer, in the process group's store."""

    def __init__(self, store: Any, rank: int, count: int) -> None:
        self._store, self._rank, self._count = store, rank, count
        self.answer: Callable[[str], bytes | None] = lambda question: None
        self._has_heard = False

    def ask(self, question: str) -> list[bytes]:
        self._store.set("question", question)
        self.listen()
        deadline = time.monotonic() + PATIENCE_SECONDS
        return [self._answer_of(rank, deadline) for rank in range(self._count)]

    def listen(self) -> None:
        """Start to answer, if there is a question. The caller must stay free to break the connections."""
        if not self._has_heard and self._store.check(["question"]):
            self._has_heard = True
            threading.Thread(target=self._reply, name="oomguard-answer", daemon=True).start()

    def _answer_of(self, rank: int, deadline: float) -> bytes:
        while not self._store.check([f"answer/{rank}"]):
            if time.monotonic() > deadline:
                raise CannotRecover(f"rank {rank} did not come to the point from which the run would go on")
            time.sleep(_POLL_SECONDS)
        if not (size := int(self._store.get(f"answer/{rank}"))):
            raise CannotRecover(f"rank {rank} could not say where it is in the data. Its log has the details")
        return b"".join(self._store.get(f"answer/{rank}/{at}") for at in range(0, size, _PIECE_BYTES))

    def _reply(self) -> None:
        with suppress(RuntimeError):  # The store may be gone.
            answer = self._await_answer(self._store.get("question").decode())
            if answer is not None:
                for at in range(0, len(answer), _PIECE_BYTES):
                    self._store.set(f"answer/{self._rank}/{at}", answer[at : at + _PIECE_BYTES])
                self._store.set(f"answer/{self._rank}", str(len(answer)))

    def _await_answer(self, question: str) -> bytes | None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while (answer := self.answer(question)) is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        except Exception:
            logger.exception(f"oomguard (rank {self._rank}): its part of the last checkpoint has failed.")
            return b""
        return answer
