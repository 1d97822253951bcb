"""Any job of several processes stops together. Without FSDP2, each of its ranks recovers alone.

The first rank to give up writes the checkpoint and posts its reason. It then breaks the connections, which
wakes the ranks that wait for it in a collective. On NCCL a peer may be blocked anywhere, so the aim there is
only a prompt stop with the reason in its log.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from oomguard.backoff import Backoff
from oomguard.caveats import Caveat
from oomguard.diagnostics.device import release
from oomguard.distributed import internals
from oomguard.distributed.collectives import CANNOT_SPLIT, CollectiveLog
from oomguard.distributed.ranks import NO_AGREEMENT, Ranks, Save
from oomguard.distributed.store import Board
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.log import logger

DO_NOT_SAVE = (
    "Do not save the weights that this rank has in memory. The stop has broken off the ranks' work, so they "
    "may hold a step that is unfinished, or that was made with unreduced gradients."
)


class StopNotice(NamedTuple):
    """One rank's `OutOfRemedies`, as the others get it."""

    text: str
    diagnosis: Diagnosis
    checkpoint: str | None

    @classmethod
    def of(cls, error: OutOfRemedies, rank: int) -> StopNotice:
        text = f"rank {rank} cannot go on, so every rank stops: {str(error).removeprefix('oomguard: ')}"
        return cls(text, Diagnosis(error.diagnosis.cause, error.diagnosis.text), error.checkpoint)

    def error(self, *more_lines: str) -> OutOfRemedies:
        return OutOfRemedies(
            "\n".join([f"oomguard: {self.text}", *more_lines]), self.diagnosis, self.checkpoint
        )


class News:
    """The stop and the caveats that ranks tell each other, which a thread fetches. A step asks for nothing.

    A rank may be blocked outside the guard, where only a thread can tell it why, and free it. Guards of one
    `kind` share their caveats in the order in which they are built.
    """

    def __init__(self, kind: str) -> None:
        rank, count = dist.get_rank(), dist.get_world_size()
        self.board = Board("job", rank, count, is_for_the_job=True)
        self.stop: StopNotice | None = None
        self._caveat_board, self._caveats_read = Board(f"caveats/{kind}", rank, count), 0
        self._caveats: list[Caveat] = []
        self._lock = threading.RLock()
        self.board.watch(self._look)

    def post_stop(self, error: OutOfRemedies) -> None:
        with self._lock:
            self.stop = StopNotice.of(error, self.board.rank)
            self.board.set("stop", self.stop)
            self.board.add("readers", 1)
        self._disconnect()

    def read_stop(self, wait: float = 0.0) -> OutOfRemedies | None:
        self.board.wait(self._fetch_stop, wait)
        if self.stop is None:
            return None
        self._disconnect()
        return self.stop.error(DO_NOT_SAVE)

    def post_caveat(self, caveat: Caveat) -> None:
        board = self._caveat_board
        board.set(str(board.add("count", 1)), (board.rank, caveat.code, caveat.text))

    def take_caveats(self) -> list[Caveat]:
        self._fetch_caveats()
        return [self._caveats.pop(0) for _ in list(self._caveats)]

    def _fetch_caveats(self) -> None:
        if self._caveat_board.is_lost:
            return  # A forked worker may have inherited the lock while it was held.
        with self._lock:
            while posted := self._caveat_board.get(str(self._caveats_read + 1)):
                self._caveats_read += 1
                if posted[0] != self.board.rank:
                    self._caveats.append(Caveat(*posted[1:]))

    def _fetch_stop(self) -> StopNotice | None:
        with self._lock:
            if self.stop is None and (stop := self.board.get("stop")):
                self.stop = stop
                logger.error(f"oomguard (rank {self.board.rank}): {stop.text}\n{DO_NOT_SAVE}")
                self.board.add("readers", 1)
        return self.stop

    def _look(self) -> None:
        self._fetch_caveats()  # The store may be gone by the time that they are asked for.
        if self._fetch_stop():
            self.board.close()
            self._break_connections()

    def _disconnect(self) -> None:
        self._break_connections()
        self.board.wait_for_readers("readers")

    def _break_connections(self) -> None:
        if self.board.job.is_current:
            internals.break_connections()


class DistributedRanks(Ranks):
    """The ranks of any job of several processes, which stop together."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._news = News(type(self).__name__)
        self._board = self._news.board
        weakref.finalize(self, self._board.close)  # Its thread must not outlive a job that is collected.
        self.publish("")  # In place of an earlier guard's summary.
        self._releases = Backoff()
        if self.count > 1:
            self.name = f"rank {self.rank}"
            internals.report_collectives()

    def leave_room(self, device: torch.device, has_just_failed: bool) -> None:
        """NCCL allocates at the first use of each algorithm, and outside torch's cache."""
        if self.count > 1 and (self._releases.due() or has_just_failed):
            release(device)

    def allowed_wait(self, seconds: float) -> float:
        """The others wait in a collective meanwhile, which must not time out."""
        timeout = internals.shortest_timeout()
        if self.count == 1 or seconds <= timeout / 2:
            return seconds
        logger.info(
            f"oomguard (rank {self.rank}): `wait` is cut to {timeout / 2:.0f} s, which is half of the "
            "process group's `timeout`. To wait longer, raise that too."
        )
        return timeout / 2

    def stop(self, error: OutOfRemedies, why_not_saved: str | None, save: Save) -> OutOfRemedies:
        """The others stay blocked until the checkpoint is whole, or the launcher would end its writer."""
        if self.count == 1:
            return super().stop(error, why_not_saved, save)
        if self._board.add("stopping", 1) > 1:
            first = self._news.read_stop(wait=internals.shortest_timeout())
            return self._follow(first, error, save)
        try:
            self._save_as_first(error, why_not_saved, save)
        finally:
            self._news.post_stop(error)
        if why_not_saved is not None or self.is_sharded:
            append_line(error, DO_NOT_SAVE)
        return error

    def _save_as_first(self, error: OutOfRemedies, why_not_saved: str | None, save: Save) -> None:
        save(error, why_not_saved or NO_AGREEMENT)

    def _follow(self, first: OutOfRemedies | None, own: OutOfRemedies, save: Save) -> OutOfRemedies:
        """Stop with the error of the rank that was first to give up. This rank's own goes to its log."""
        if first is None:
            append_line(own, DO_NOT_SAVE)
            return super().stop(own, NO_AGREEMENT, save)
        logger.error(str(own))
        return first  # It has that rank's checkpoint already.

    def reason_to_stop(self, error: BaseException) -> OutOfRemedies | None:
        return self._news.read_stop() if isinstance(error, RuntimeError) else None

    def publish(self, summary: str) -> None:
        self._board.post("summary", summary)

    def summaries(self) -> dict[int, str]:
        return {
            rank: one for rank, one in self._board.collect("summary").items() if one and rank != self.rank
        }

    def share(self, caveat: Caveat) -> None:
        self._news.post_caveat(caveat)

    def shared(self) -> list[Caveat]:
        return self._news.take_caveats()

    def close(self) -> None:
        self._board.close()

    def _raise_if_stopped(self) -> None:
        if self._news.stop is not None:
            raise RuntimeError("Another rank has stopped the job.")  # `reason_to_stop` has the reason.


class IndependentRanks(DistributedRanks):
    """These ranks recover alone. A `CollectiveLog` answers the collectives of a step that one repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._batches = _Batches()

    @property
    def _collectives(self) -> CollectiveLog:
        return self._batches.collectives

    @contextmanager
    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> Iterator[None]:
        self._raise_if_stopped()
        batches = self._batches
        batches.expects_collectives = batches.had_collectives.get(training, False)
        batches.is_first_attempt = True
        try:
            with batches.collectives if self.count > 1 else nullcontext():
                yield
        finally:
            batches.had_collectives[training], batches.collectives = (
                batches.collectives.is_needed,
                CollectiveLog(),
            )

    def attempt(self, is_unwatched: bool, whole: bool) -> AbstractContextManager[object]:
        self._collectives.rewind(whole, may_send_in_backward=not self._holds_back_gradients)
        return super().attempt(is_unwatched, whole)

    def end_attempt(self, is_complete: bool) -> None:
        if is_complete:
            self._collectives.check_end()

    def forward(self) -> AbstractContextManager[object]:
        return self._collectives.forward()

    def before_retry(self) -> None:
        self._batches.is_first_attempt = False

    def why_cannot_split(self) -> str | None:
        """The last batch decides only for a first attempt, since not every batch need have a collective."""
        batches = self._batches
        is_expected = batches.expects_collectives and batches.is_first_attempt
        return CANNOT_SPLIT if batches.collectives.is_needed or is_expected else None

    def caveat(self) -> Caveat | None:
        return self._collectives.caveat

    def finish(self, skipped: bool) -> None:
        if skipped and (self._collectives.is_needed or self._batches.expects_collectives):
            raise CannotRecover(f"Nothing that is allowed makes the batch fit. {CANNOT_SPLIT}")

    @property
    def _holds_back_gradients(self) -> bool:
        """Whether the other ranks send gradients during their backward pass, and this attempt does not."""
        return False


class _Batches(threading.local):
    """The batch under way, and what the earlier ones have shown. Several threads may evaluate at once."""

    expects_collectives = False
    is_first_attempt = True

    def __init__(self) -> None:
        self.collectives = CollectiveLog()
        self.had_collectives: dict[bool, bool] = {}  # For the last batch of training, and of evaluation.


class UnwrappedRanks(IndependentRanks):
    """A model that each rank has to itself, as in evaluation, or whose gradients the user syncs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._checked = False

    @contextmanager
    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> Iterator[None]:
        check = training and not self._checked
        self._checked |= check
        hook = self._model.register_forward_pre_hook(_refuse_hidden_wrapper) if check else nullcontext()
        with hook, super().batch(training, after_buffer_sync):
            yield


def _refuse_hidden_wrapper(*_: object) -> None:
    if internals.running_wrapper() is not None:
        raise ValueError(
            "The step runs the model through DistributedDataParallel, but the guard was given the module "
            "inside it, and a retry would hang the job. Build the guard from the wrapper."
        )
