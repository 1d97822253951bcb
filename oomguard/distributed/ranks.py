"""`Ranks` is all that the rest of the guard knows of a job's ranks. This imports no `torch.distributed`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from oomguard.caveats import Caveat
from oomguard.errors import OutOfRemedies
from oomguard.patching import NO_CONTEXT
from oomguard.remedies import BatchSize

# Writes the last checkpoint and adds the outcome to the error. The second argument says why it may not.
Save = Callable[[OutOfRemedies, str | None], None]
NO_AGREEMENT = "the ranks could not agree on the stop"


class Ranks:
    """The one rank of a single process, and the interface for jobs of several.

    Attributes:
        decides_alone: This process may act on what only it has seen, such as an error. Under FSDP2 it may
            not, since all ranks make the same attempts. `agree_on`, `any` and `least` are then collectives,
            which all ranks must call in one order.
        is_sharded: A library frees and refills the weights, and reduces the gradients in every backward pass.
        can_save_alone: As under DDP. While it `is_saving_alone`, the others wait in a collective.
    """

    rank = 0
    count = 1
    name = ""  # For messages, such as "rank 3". It is empty if there are no others.
    decides_alone = True
    is_sharded = False
    can_save_alone = False
    is_saving_alone = False

    @property
    def has_peers(self) -> bool:
        return self.count > 1

    @property
    def steps_after_skipping(self) -> bool:
        """Whether the optimizer must step after a skipped batch, because the other ranks have run theirs."""
        return self.has_peers and self.decides_alone

    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> AbstractContextManager[object]:
        """Surrounds all attempts at one batch."""
        return NO_CONTEXT

    def attempt(self, is_unwatched: bool, whole: bool) -> AbstractContextManager[object]:
        """Surrounds one attempt. An unwatched one is the first, and runs as it would without a guard."""
        return NO_CONTEXT

    def end_attempt(self, is_complete: bool) -> None:
        """The last call inside `attempt`, unless that raises. After an incomplete one, all start again."""

    def forward(self) -> AbstractContextManager[object]:
        """Surrounds one call of the user's step."""
        return NO_CONTEXT

    @property
    def reduces_during_backward(self) -> bool:
        """Whether this attempt sends gradients as they come, which needs the window's sums in `.grad`."""
        return False

    def before_retry(self) -> None:
        """Prepare for another attempt, or raise `CannotRecover`."""

    def why_cannot_split(self) -> str | None:
        """Why this batch must stay whole, as a sentence."""
        return None

    def caveat(self) -> Caveat | None:
        """Why the attempt that has just succeeded may not agree with what the other ranks were sent."""
        return None

    def allowed_wait(self, seconds: float) -> float:
        """How many of these seconds this rank may wait for memory, while the others wait for it."""
        return seconds

    def leave_room(self, device: torch.device, has_just_failed: bool) -> None:
        """Call this for each batch once the run has had an OOM, so that collectives find memory."""

    def finish(self, skipped: bool) -> None:
        """The batch is done and its gradients are in place: catch up with the other ranks."""

    def agree_on(self, size: BatchSize) -> BatchSize:
        return size

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on any of the ranks that decide together with this one."""
        return flag

    def least(self, number: int) -> int:
        """The smallest `number` among the ranks that decide together with this one."""
        return number

    def stop(self, error: OutOfRemedies, why_not_saved: str | None, save: Save) -> OutOfRemedies:
        """Call `save` once, make the other ranks stop too, and return the error to raise."""
        save(error, why_not_saved)
        return error

    def meet(self) -> None:
        """Call before waiting for the others in a save. Raises if they are in a collective instead."""

    def reason_to_stop(self, error: BaseException) -> OutOfRemedies | None:
        """If `error` is this rank's sign that another has stopped, the error to raise instead."""
        return None

    def publish(self, summary: str) -> None:
        """Make this rank's part of the report available to the others."""

    def summaries(self) -> dict[int, str]:
        """What the other ranks have published."""
        return {}

    def share(self, caveat: Caveat) -> None:
        """Tell the other ranks, whose result depends on this one's. It waits for none of them."""

    def shared(self) -> list[Caveat]:
        """What other ranks have shared since the last call."""
        return []

    def close(self) -> None:
        """Remove whatever was attached to the model."""
