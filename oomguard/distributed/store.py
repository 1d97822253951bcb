"""The guard's part of the process group's key-value store, and the threads that watch it."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from oomguard.caveats import Caveat
from oomguard.distributed import internals
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies
from oomguard.log import logger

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


# The ranks tell each other why the job stops, and what each has to report, without a collective.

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


# The ranks agree on a batch at which to stop. While none wants to, that takes no message at all.
#
# One rank posts its wish. Each rank's thread replies with the batch that the rank has come to, and all go on
# to the batch after the furthest. They stop only if all of them arrive there, so uneven batches cannot hang
# them.

VOTE_SECONDS = 15.0
_POLL_SECONDS = 0.005
MAX_ROUNDS = 3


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
        deadline = time.monotonic() + min(VOTE_SECONDS, internals.shortest_timeout().total_seconds() / 4)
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


# Takes each rank's part of a checkpoint to the rank that writes it, with no collective.

# A rank may have to finish a step, or fetch a batch, before it has the answer.
ANSWER_SECONDS = 60.0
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
        deadline = time.monotonic() + (ANSWER_SECONDS if patience is None else patience)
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
        deadline = time.monotonic() + ANSWER_SECONDS
        try:
            while (answer := self.answer(question)) is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        except Exception:
            logger.exception(f"oomguard (rank {self._rank}): its part of the last checkpoint has failed.")
            return b""
        return answer
