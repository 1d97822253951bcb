"""The ranks agree on a batch at which to stop, and write one checkpoint together, through a `Board`.

Each rank has its own part of a checkpoint's record: its position in the data, its RNG states and its metrics.
"""

from __future__ import annotations

import io
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from oomguard.distributed.ranks import Ranks
from oomguard.errors import CannotRecover, Diagnosis
from oomguard.log import logger
from oomguard.objects import class_names, is_instance
from oomguard.patching import patched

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


def stable_parameters(parameters: Sequence[Tensor], trained: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return those that can be watched. FSDP2 swaps a module's parameters in and out, and frees them."""
    return trained if any(map(_is_sharded, (*trained, *parameters))) else parameters


def whole(value: Any) -> Any:
    """Return `value` with every sharded tensor in it gathered on the host. All ranks must call this."""
    if isinstance(value, dict):
        return type(value)((key, whole(item)) for key, item in value.items())
    return value.full_tensor().cpu() if _is_sharded(value) else value


def placed_like(parameter: Any, gradient: Tensor) -> Any:
    """Return a whole gradient on the parameter's device, and sharded as it is."""
    if _is_sharded(parameter):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return gradient.to(parameter.device)


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")
