"""The ranks bring their parts of one checkpoint together, even while some are in a step.

Each rank has its own part of a checkpoint's record: its position in the data, its RNG states and its metrics.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.ranks import Ranks
from oomguard.distributed.vote import StopVote
from oomguard.errors import CannotRecover, Diagnosis
from oomguard.log import logger
from oomguard.objects import class_names
from oomguard.patching import patched

# Some builds of torch have no `torch.distributed`, so `store` is imported only in a job.
if TYPE_CHECKING:
    from oomguard.distributed.store import Board


Part = dict[str, Any]
PartAt = Callable[[str], Part | None]

# How long an ordinary save waits for the other ranks. They may not be saving at all, so it does so once.
GRACE_SECONDS = 10.0
ANSWER_SECONDS = 60.0  # A rank may have to finish a step, or fetch a batch, before it has its part.
_GLOBAL_GENERATORS = ("torch", "cuda", "python", "numpy")
_NOT_FROM_RANK_ZERO = (
    "A rank other than 0 wrote it, so it lacks what only rank 0 holds, such as a moving average kept there."
)


class CheckpointGroup(ControlGroup):
    """These are the ranks that write one checkpoint.

    Args:
        part_at: Returns this rank's part at a restart point, or None if it has not come there. It is called
            on another thread, for a rank that saves while this one is in a step.
    """

    def __init__(self, model: nn.Module | None, part_at: PartAt = lambda tick: None) -> None:
        super().__init__(model)
        self.is_alone, self._grace = self.count == 1, GRACE_SECONDS
        if not self.is_alone:
            self._parts, self.vote = _Parts(self._board, part_at), StopVote(self._board, self._timeout)
            self._board.watch(self._parts.listen, self.vote.listen)

    def gather(self, own: Part, place: str, is_writer: bool, patience: float | None = None) -> list[Part]:
        """Return all ranks' parts to the rank that writes them. All ranks call this at the same `place`."""
        if self.is_alone:
            return [own]
        self._parts.offer(place, own)
        return self._parts.gather(place, patience or ANSWER_SECONDS) if is_writer else [own]

    def gather_if_all_save(self, own: Part, place: str, is_writer: bool) -> list[Part] | None:
        """Do the same for a save of the user's, which the other ranks may not be making. None if so."""
        try:
            return self.gather(own, place, is_writer, self._grace)
        except CannotRecover:
            self._grace = GRACE_SECONDS / 20
        return None

    def ask(self, tick: str) -> list[Part]:
        """Return all ranks' parts at this restart point, while the others are in a step."""
        return self._parts.ask(tick)

    def agree_to_stop(
        self, diagnosis: Diagnosis | None, place: object, may_wait: int
    ) -> tuple[int, Diagnosis] | None:
        """Call this at every batch. Where all ranks are to stop, it returns which has asked, and why."""
        if not self.vote.should_stop(diagnosis is not None, place, may_wait):
            return None
        return next((rank, one) for rank, one in enumerate(self.share(diagnosis)) if one)

    @contextmanager
    def at_a_stop(self, ranks: Ranks, optimizers: Sequence[Optimizer]) -> Iterator[ControlGroup]:
        """Yield the ranks that write a stop's checkpoint: all, or this one while the others are in a step."""
        group = ControlGroup(None) if ranks.is_saving_alone else self
        if ranks.is_saving_alone and any("ZeroRedundancyOptimizer" in class_names(one) for one in optimizers):
            raise CannotRecover(
                "the optimizer's state is spread over the ranks, and the others are in a step"
            )
        with patched(group, "before_waiting", ranks.meet):
            yield group


class _Parts:
    """This takes each rank's part to the rank that writes them. A part replaces that rank's earlier one."""

    def __init__(self, board: Board, part_at: PartAt) -> None:
        self._board, self._part_at = board, part_at
        self._lock, self._has_answered = threading.Lock(), False

    def offer(self, place: str, part: Part | None) -> None:
        """Post this rank's part, or None for one that it has failed to make. This waits for nobody."""
        torch.save(part, file := io.BytesIO())
        self._board.post("part", (place, file.getvalue()))
        self._board.post("offered", place)

    def gather(self, place: str, seconds: float) -> list[Part]:
        """Return every rank's part. Raises `CannotRecover` if one does not come."""
        board = self._board
        board.wait(lambda: list(board.collect("offered").values()) == [place] * board.count, seconds)
        posted, parts = board.collect("part"), []
        for rank in range(board.count):
            its_place, data = posted.get(rank, (None, b""))
            if its_place != place:
                raise CannotRecover(f"rank {rank} did not come to the point from which the run would go on")
            parts.append(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
            if parts[-1] is None:
                raise CannotRecover(f"rank {rank} could not say where it is in the data. Its log says why")
        return parts

    def ask(self, tick: str) -> list[Part]:
        """Have the other ranks' threads offer their parts. This ends the job, so it happens only once."""
        self._board.set("asked", tick)
        self.listen()
        return self.gather(tick, ANSWER_SECONDS)

    def listen(self) -> None:
        with self._lock:
            if self._has_answered or (tick := self._board.get("asked")) is None:
                return
            try:
                if (part := self._part_at(tick)) is None:
                    return  # This rank may yet come there.
                self.offer(tick, part)
            except Exception:
                logger.exception(f"oomguard (rank {self._board.rank}): its part of the checkpoint failed.")
                self.offer(tick, None)
            self._has_answered = True


def remark_on_writer(ranks: Ranks) -> str | None:
    return _NOT_FROM_RANK_ZERO if ranks.is_saving_alone and ranks.rank != 0 else None


def own_part(parts: Sequence[Mapping[str, Any]], rank: int) -> Mapping[str, Any]:
    """A rank that has none takes another's, but must not draw the same numbers or count the same samples."""
    if rank < len(parts):
        return parts[rank]
    borrowed = parts[rank % len(parts)]
    return {key: _without_global_states(one) for key, one in borrowed.items() if key != "metrics"}


def _without_global_states(data: Any) -> Any:
    if type(data) is dict:
        return {
            key: _without_global_states(one) for key, one in data.items() if key not in _GLOBAL_GENERATORS
        }
    return type(data)(map(_without_global_states, data)) if type(data) in (list, tuple) else data


class StepEvent:
    """This marks the end of the work that a GPU has been given so far. On other devices it does nothing."""

    def __init__(self, device: torch.device | None) -> None:
        is_cuda = device is not None and device.type == "cuda"
        self._event = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def side_stream(self) -> AbstractContextManager[object]:
        """Enter a stream that waits only for this. The step's own may be stuck in a collective."""
        if self._event is None:
            return nullcontext()
        stream = torch.cuda.Stream(self._event.device)
        stream.wait_event(self._event)
        return torch.cuda.stream(stream)
