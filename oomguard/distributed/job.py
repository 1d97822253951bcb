"""What all jobs of several processes share, and the rules for ranks that recover on their own."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch.distributed as dist
from torch import nn

from oomguard.caveats import Caveat
from oomguard.distributed import internals
from oomguard.distributed.ranks import NO_AGREEMENT, Ranks, Save
from oomguard.distributed.store import DO_NOT_SAVE, StoreChannel
from oomguard.distributed.tape import CANNOT_SPLIT, Tape
from oomguard.errors import CannotRecover, OutOfRemedies, append_line
from oomguard.log import logger


class DistributedRanks(Ranks):
    """The ranks of any job of several processes, which stop together."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._channel = StoreChannel(type(self).__name__)
        weakref.finalize(self, self._channel.close)  # Its thread must not outlive a job that is collected.
        if self.count > 1:
            internals.report_collectives()

    def allowed_wait(self, seconds: float) -> float:
        timeout = internals.shortest_timeout().total_seconds()
        if self.count == 1 or seconds <= timeout / 2:
            return seconds
        logger.info(
            f"oomguard (rank {self.rank}): `wait` is cut to {timeout / 2:.0f} s, which is half of the "
            "process group's `timeout`. To wait longer, raise that too."
        )
        return timeout / 2

    def stop(self, error: OutOfRemedies, obstacle: str | None, save: Save) -> OutOfRemedies:
        """The others stay blocked until the checkpoint is whole, or the launcher would end its writer."""
        if self.count == 1:
            return super().stop(error, obstacle, save)
        if not self._channel.is_first_to_stop():
            first = self._channel.read_stop(wait=internals.shortest_timeout().total_seconds())
            return self._follow(first, error, save)
        try:
            self._save_as_first(error, obstacle, save)
        finally:
            self._channel.post_stop(error)
        if obstacle is not None or self.in_lockstep:
            append_line(error, DO_NOT_SAVE)
        return error

    def _save_as_first(self, error: OutOfRemedies, obstacle: str | None, save: Save) -> None:
        save(error, obstacle or NO_AGREEMENT)

    def _follow(self, first: OutOfRemedies | None, own: OutOfRemedies, save: Save) -> OutOfRemedies:
        """Stop with the error of the rank that was first to give up. This rank's own goes to its log."""
        if first is None:
            append_line(own, DO_NOT_SAVE)
            return super().stop(own, NO_AGREEMENT, save)
        logger.error(str(own))
        return first  # It has that rank's checkpoint already.

    def reason_to_stop(self, error: BaseException) -> OutOfRemedies | None:
        return self._channel.read_stop() if isinstance(error, RuntimeError) else None

    def publish(self, summary: str) -> None:
        self._channel.publish(summary)

    def summaries(self) -> dict[int, str]:
        return self._channel.summaries()

    def share(self, caveat: Caveat) -> None:
        self._channel.share(caveat)

    def shared(self) -> list[Caveat]:
        return self._channel.shared()

    def close(self) -> None:
        self._channel.close()

    def _raise_if_stopped(self) -> None:
        if self._channel.known_stop() is not None:
            raise RuntimeError("Another rank has stopped the job.")  # `reason_to_stop` has the reason.


class IndependentRanks(DistributedRanks):
    """Ranks that recover on their own. A `Tape` answers the collectives of a step that one repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._batches = _Batches()

    @property
    def _tape(self) -> Tape:
        return self._batches.tape

    @contextmanager
    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> Iterator[None]:
        self._raise_if_stopped()
        batches = self._batches
        batches.expects_collectives = batches.had_collectives.get(training, False)
        batches.is_first_attempt = True
        try:
            with batches.tape if self.count > 1 else nullcontext():
                yield
        finally:
            batches.had_collectives[training], batches.tape = batches.tape.is_needed, Tape()

    def attempt(self, native: bool, whole: bool) -> AbstractContextManager[object]:
        self._tape.rewind(whole, may_send_in_backward=not self._holds_back_gradients)
        return super().attempt(native, whole)

    def end_attempt(self, is_complete: bool) -> None:
        if is_complete:
            self._tape.check_end()

    def forward(self) -> AbstractContextManager[object]:
        return self._tape.forward()

    def before_retry(self) -> None:
        self._batches.is_first_attempt = False

    def why_cannot_split(self) -> str | None:
        """The last batch decides only for a first attempt, since not every batch need have a collective."""
        batches = self._batches
        is_expected = batches.expects_collectives and batches.is_first_attempt
        return CANNOT_SPLIT if batches.tape.is_needed or is_expected else None

    def caveat(self) -> Caveat | None:
        return self._tape.caveat

    def finish(self, skipped: bool) -> None:
        if skipped and (self._tape.is_needed or self._batches.expects_collectives):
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
        self.tape = Tape()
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
