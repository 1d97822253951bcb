"""The ranks share values and failures through a `Board`, which needs no collective."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomguard.errors import CannotRecover

T = TypeVar("T")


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
            # This import is not at the top, because some builds of torch have no `torch.distributed`.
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
