"""The ranks stop at the same batch, and write a checkpoint together, through the process group's store."""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomguard.errors import CannotRecover

T = TypeVar("T")

_POLL_SECONDS = 0.002


class ControlGroup:
    """The ranks that train one model. With no model, a rank is alone.

    It takes no collective, so it needs no device memory and no backend, and building one waits for nobody.

    Attributes:
        before_waiting: Is called before this rank waits for the others.
    """

    def __init__(self, model: nn.Module | None) -> None:
        members = [0] if model is None else _members(model)
        self.rank, self.count = members.index(dist.get_rank()) if len(members) > 1 else 0, len(members)
        self.before_waiting: Callable[[], None] = lambda: None
        self._shares = 0
        if self.count > 1:
            # These imports are not at the top, because some builds of torch have no `torch.distributed`.
            from oomguard.distributed import internals
            from oomguard.distributed.store import WAIT_SECONDS, Questions, StopVote, Watcher, job_store

            job = job_store()
            self._store = job.numbered(f"control/{members[0]}")
            self._patience = internals.shortest_timeout().total_seconds()
            self._patience_at_exit = WAIT_SECONDS
            self.questions = Questions(self._store, self.rank, self.count)
            self.vote = StopVote(self._store, self.rank, self.count)
            watcher = Watcher(job, partial(_listen, self.questions, self.vote))
            self._close = weakref.finalize(self, watcher.close)

    def close(self) -> None:
        if self.count > 1:
            self._close()

    def announce(self, value: object) -> None:
        """Leave a value for the other ranks, if this is the first."""
        if self.count > 1 and self.rank == 0:
            self._store.set("announced", pickle.dumps(value))

    def announced(self) -> Any:
        is_there = self.rank > 0 and self._store.check(["announced"])
        return pickle.loads(self._store.get("announced")) if is_there else None

    def share(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. All ranks must call this."""
        if self.count == 1:
            return [value]
        self.before_waiting()
        self._shares += 1
        name, store = f"share/{self._shares}", self._store
        keys = [f"{name}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], pickle.dumps(value))
        if not _wait_for(partial(store.check, keys), self._patience):
            raise CannotRecover("not all ranks came to write it")
        values = [pickle.loads(store.get(key)) for key in keys]
        store.add(name, 1)
        if self.rank == 0:  # It hosts the store, and may be about to exit.
            _wait_for(lambda: store.add(name, 0) == self.count, self._patience_at_exit)
        return values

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


def _members(model: nn.Module) -> list[int]:
    if not (dist.is_available() and dist.is_initialized()):
        return [0]
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if wrapper is None:
        return list(range(dist.get_world_size()))
    return list(dist.get_process_group_ranks(wrapper.process_group))


def _listen(*listeners: Any) -> None:
    for listener in listeners:
        listener.listen()


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    """The store's own `wait` would keep this process's other threads from using it."""
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met


def _describe(error: BaseException) -> str:
    """`torch.save` follows a full disk's error with one of its own, which does not name the cause."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"
