"""The ranks use a process group of their own to stop at the same batch and write a checkpoint together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from oomguard.errors import CannotRecover
from oomguard.memory.host_tensors import host_zeros

T = TypeVar("T")


class ControlGroup:
    """A control group is a separate gloo group, which neither waits for the device nor needs its memory.

    Every rank must build one at the same point, and make the same calls. With no model, a rank is alone.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self.rank, self.count = 0, 1
        self._sent: Any = None
        self._flag = host_zeros([1], torch.uint8)
        if model is not None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._group = _side_group(model)
            self.rank, self.count = self._group.rank(), self._group.size()

    def should_stop(self, wants_to_stop: bool) -> bool:
        """Call this at every batch. It is True on all ranks at once, one batch after any wants to stop.

        Each call starts an all-reduce of one byte, which the next call reads, so that no rank waits for it.
        """
        if self.count == 1:
            return wants_to_stop
        sent, self._sent = self._sent, None
        if sent is not None:
            sent.wait()
            if self._flag.item():
                return True
        self._flag.fill_(wants_to_stop)
        self._sent = dist.all_reduce(self._flag, dist.ReduceOp.MAX, self._group, async_op=True)
        return False

    def share(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self._group)
        return values

    def collect(self, value: T) -> list[T]:
        """Return every rank's value on the first rank, and an empty list on the others."""
        if self.count == 1:
            return [value]
        values: list[Any] | None = [None] * self.count if self.rank == 0 else None
        dist.gather_object(value, values, group=self._group, group_dst=0)
        return values or []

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


def _side_group(model: nn.Module) -> Any:
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if wrapper is None or wrapper.process_group.size() == dist.get_world_size():
        return dist.new_group(backend="gloo")
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)


def _describe(error: BaseException) -> str:
    """`torch.save` follows a full disk's error with one of its own, which does not name the cause."""
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return f"{type(cause).__name__}: {cause}"
