"""The ranks agree on a batch at which to stop, and write a checkpoint together, through a `Board`."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomguard.errors import CannotRecover

# Some builds of torch have no `torch.distributed`, so `store` and `internals` are imported only in a job.
if TYPE_CHECKING:
    from oomguard.distributed.store import Board

T = TypeVar("T")

VOTE_SECONDS = 15.0
MAX_ROUNDS = 3
# A backend keeps its keys under its group's name and its device's, as in "1//cpu//0/1".
_BACKENDS_KEY = re.compile(r"(?:^|//)(?:cpu|cuda|xpu)//")


class ControlGroup:
    """The ranks that train one model. With no model, a rank is alone.

    Attributes:
        before_waiting: Is called before this rank waits for the others.
    """

    def __init__(self, model: nn.Module | None) -> None:
        members = [0] if model is None else _members(model)
        self.rank, self.count = members.index(dist.get_rank()) if len(members) > 1 else 0, len(members)
        self.before_waiting: Callable[[], None] = lambda: None
        self._shares = 0
        if self.count > 1:
            from oomguard.distributed import internals, store

            self._timeout = internals.shortest_timeout()
            self._board = store.Board(f"control/{members[0]}", self.rank, self.count)
            weakref.finalize(self, self._board.close)

    def close(self) -> None:
        if self.count > 1:
            self._board.close()

    def announce(self, value: object) -> None:
        """Leave a value for the other ranks, if this is the first."""
        if self.count > 1 and self.rank == 0:
            self._board.set("announced", value)

    def announced(self) -> Any:
        return self._board.get("announced") if self.rank > 0 else None

    def share(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. All ranks must call this."""
        if self.count == 1:
            return [value]
        self.before_waiting()
        self._shares += 1
        name, board = f"share/{self._shares}", self._board
        board.post(name, value)
        if len(values := board.collect(name, self._timeout)) < self.count:
            raise CannotRecover("not all ranks came to write it")
        board.add(name, 1)
        board.wait_for_readers(name)
        return list(values.values())

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, raise on all, so that none is left waiting."""
        try:
            result, failure = action(), None
        except CannotRecover as refusal:
            failure = str(refusal)
        except Exception as error:
            where = f" on rank {self.rank}" if self.count > 1 else ""
            failure = f"writing it failed{where} ({_describe(error)})"
        if failure := next(filter(None, self.share(failure)), None):
            raise CannotRecover(failure)
        return result


class StopVote:
    """One rank's part in choosing the batch at which all stop. While none wants to, it takes no message.

    One rank posts its wish. Each rank's thread replies with the batch that the rank has come to, and all go
    on to the batch after the furthest. They stop only if all arrive there, so uneven batches cannot hang
    them. `timeout` is that of a collective, in which the others may be waiting for this rank.
    """

    def __init__(self, board: Board, timeout: float) -> None:
        self._board, self._timeout = board, timeout
        self._lock = threading.Lock()
        self._batches = self._round = 0
        self._has_replied = False
        self._target: int | None = None

    @property
    def has_failed(self) -> bool:
        return self._round >= MAX_ROUNDS or self._board.is_lost

    def should_stop(self, wants_to_stop: bool, place: object, may_wait: int) -> bool:
        """Call this at every batch. `place` must be the same on all ranks, if they are to stop there.

        At a batch that is a poor place to stop, `may_wait` says by how many the ranks may pass the target.
        """
        with self._lock:
            self._batches += 1
        if wants_to_stop and not self._has_replied and not self.has_failed:
            self._board.set(self._key("wish"), True)
            self.listen()
        if not self._has_replied:
            return False
        if self._target is None and (replies := self._from_all("reply")):
            self._target = 1 + max(replies)
        have_met = False
        if self._target is not None:
            if self._batches < self._target + may_wait and not self._is_decided():
                return False
            self._board.post(self._key("place"), repr(place))
            have_met = len(set(self._from_all("place"))) == 1
        is_agreed = bool(self._board.set_once(self._key("decision"), have_met))
        with self._lock:
            self._round, self._has_replied, self._target = self._round + 1, False, None
        return is_agreed

    def listen(self) -> None:
        if not self._has_replied and self._board.get(wish := self._key("wish")):
            with self._lock:
                if not self._has_replied and wish == self._key("wish"):
                    self._board.post(self._key("reply"), self._batches)
                    self._has_replied = True

    def _from_all(self, name: str) -> list[Any]:
        """Return every rank's value, or none if one is missing."""
        found = self._board.collect(self._key(name), min(VOTE_SECONDS, self._timeout / 4), self._is_decided)
        return list(found.values()) if len(found) == self._board.count else []

    def _is_decided(self) -> bool:
        return self._board.get(self._key("decision")) is not None

    def _key(self, name: str) -> str:
        return f"vote/{self._round}/{name}"


def forget_addresses() -> None:
    """Call this on one rank, once every group has connected.

    torchrun's store outlives its workers. A new worker that finds an old one's address there tries to
    connect to it, and the restart fails or hangs (https://github.com/pytorch/pytorch/issues/135712).
    """
    will_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if will_restart and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and dist.is_initialized():
        from oomguard.distributed import internals

        with suppress(RuntimeError, AttributeError):  # Not every store can list its keys.
            store = internals.store()
            for key in filter(_BACKENDS_KEY.search, store.list_keys()):
                store.delete_key(key)


def _members(model: nn.Module) -> list[int]:
    if not (dist.is_available() and dist.is_initialized()):
        return [0]
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if wrapper is None:
        return list(range(dist.get_world_size()))
    return list(dist.get_process_group_ranks(wrapper.process_group))


def _describe(error: BaseException) -> str:
    """`torch.save` follows a full disk's error with one of its own, which does not name the cause."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"
