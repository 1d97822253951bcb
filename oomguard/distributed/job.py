"""What all jobs of several processes share, and the rules for ranks that recover on their own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

import torch.distributed as dist
from torch import nn

from oomguard.distributed import internals
from oomguard.distributed.collectives import BeforeCollectives, Collectives
from oomguard.distributed.store_channel import StoreChannel
from oomguard.errors import CannotRecover, OutOfRemedies
from oomguard.ranks import Ranks


class DistributedRanks(Ranks):
    """The ranks of any job of several processes, which stop together."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._channel = StoreChannel()
        weakref.finalize(self, self._channel.close)  # Its thread must not outlive a job that is collected.
        self._collectives = Collectives()

    def stop(self, error: OutOfRemedies) -> OutOfRemedies:
        self._channel.post_stop(error)
        return error

    def reason_to_stop(self, error: BaseException) -> OutOfRemedies | None:
        return self._channel.read_stop() if isinstance(error, RuntimeError) else None

    def publish(self, summary: str) -> None:
        self._channel.publish(summary)

    def summaries(self) -> dict[int, str]:
        return self._channel.summaries()

    def close(self) -> None:
        self._channel.close()

    def _raise_if_stopped(self) -> None:
        if self._channel.known_stop() is not None:
            raise RuntimeError("Another rank has stopped the job.")  # `reason_to_stop` has the reason.


class IndependentRanks(DistributedRanks):
    """Ranks that recover on their own. They refuse to retry or split a step that contains a collective."""

    def __init__(self) -> None:
        super().__init__()
        self._native = True
        self._thorough = False
        self._ever_collective = False
        self._collective_in_batch = False

    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> AbstractContextManager[object]:
        self._raise_if_stopped()
        self._collective_in_batch = False
        return super().batch(training, after_buffer_sync)

    def attempt(self, native: bool, thorough: bool) -> AbstractContextManager[object]:
        self._native, self._thorough = native, thorough
        if self._collective_in_batch:
            _refuse_collective()
        return super().attempt(native, thorough)

    @contextmanager
    def forward(self) -> Iterator[None]:
        blocks = not self._native and (self._thorough or self._ever_collective) and self.count > 1
        before = self._collectives.foreign()
        try:
            with BeforeCollectives(self._collectives, _refuse_collective) if blocks else nullcontext():
                yield
        finally:
            if self.count > 1 and self._collectives.foreign() != before:
                self._ever_collective = self._collective_in_batch = True
        if self._collective_in_batch and not self._native:
            _refuse_collective()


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


def _refuse_collective() -> NoReturn:
    raise CannotRecover(
        "The step contains a collective (SyncBatchNorm, a gathered loss, a metric with dist_sync_on_step), "
        "so this rank cannot repeat or split it while the others do not. Use a smaller batch on every rank, "
        "or move the collective out of the step."
    )


def _refuse_hidden_wrapper(*_: object) -> None:
    if internals.running_wrapper() is not None:
        raise ValueError(
            "The step runs the model through DistributedDataParallel, but the guard was given the module "
            "inside it, and a retry would hang the job. Build the guard from the wrapper."
        )
