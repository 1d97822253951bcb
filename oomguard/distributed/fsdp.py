"""FSDP2: every layer is a collective, so all ranks fail together and make the same next attempt.

Before each collective the ranks vote on whether all are still going. The votes have a gloo group of their
own, which binds to the address of the host's name, or else to loopback, unless `GLOO_SOCKET_IFNAME` is set.
A stop in the optimizer's step leaves no checkpoint, since other ranks may have made that step.
"""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.module import register_module_forward_pre_hook

from oomguard.diagnostics.recognise import classify
from oomguard.distributed import internals
from oomguard.distributed.job import DO_NOT_SAVE, DistributedRanks, StopNotice
from oomguard.distributed.ranks import Save
from oomguard.distributed.store import WAIT_SECONDS
from oomguard.distributed.unsupported import refuse
from oomguard.errors import CannotRecover, OutOfRemedies, RetryBatch, append_line
from oomguard.log import logger
from oomguard.operators import CollectiveListener
from oomguard.patching import patched
from oomguard.remedies import BatchSize

_TAG = 0
_FAILED_RANK_PATIENCE = timedelta(seconds=120)  # How long it waits for the others to reach their next vote.


@lru_cache(maxsize=1)
def _side_group(world: object) -> Any:
    """Return a gloo group for these messages alone, so that they never wait for the device.

    There is one for each `world`, since a process may end its group and start another.
    """
    return internals.host_backend(dist.new_group(backend="gloo"))


class Maxima:
    """Finds the largest of a few numbers over n ranks in log2(n) rounds. gloo's all-reduce takes 2(n - 1).

    In each round a rank sends the largest numbers that it knows of to the rank 1, 2, 4, ... places on. Some
    reach it twice, which does not change a maximum. So the number of ranks need be no power of two.
    """

    def __init__(self, length: int) -> None:
        self._group = _side_group(dist.group.WORLD)
        rank, count = dist.get_rank(), dist.get_world_size()
        distances = [2**power for power in range((count - 1).bit_length())]
        self._outgoing = [_Message((rank + distance) % count, length) for distance in distances]
        self._incoming = [_Message((rank - distance) % count, length) for distance in distances]

    def over_ranks(self, numbers: Sequence[int], timeout: timedelta | None) -> list[int]:
        """All ranks must call this. Without a `timeout`, the group's own applies."""
        largest, limit = list(numbers), () if timeout is None else (timeout,)
        # gloo sends only once the receiver has said that it is ready, so all rounds say that at the start.
        arrivals = [self._group.recv([one.tensor], one.peer, _TAG) for one in self._incoming]
        departures = []
        for outgoing, incoming, arrival in zip(self._outgoing, self._incoming, arrivals, strict=True):
            outgoing.numbers[:] = array("q", largest)
            departures.append(self._group.send([outgoing.tensor], outgoing.peer, _TAG))
            arrival.wait(*limit)
            largest = list(map(max, largest, incoming.numbers))
        for departure in departures:
            departure.wait(*limit)
        return largest


class _Message:
    """`numbers` and `tensor` share their memory, which does not come from torch's allocator."""

    def __init__(self, peer: int, length: int) -> None:
        self.peer, self.numbers = peer, array("q", [0] * length)
        self.tensor = torch.frombuffer(self.numbers, dtype=torch.int64)


class Status(IntEnum):
    """How an attempt stands on one rank. The highest of the ranks' wins the vote."""

    FINE = 0
    RESTART = 1
    OOM = 2
    ERROR = 3


class Occasion(IntEnum):
    """What a vote comes before. Ranks that vote on different occasions are out of step."""

    GATHER = 1
    SCATTER = 2
    OTHER_COLLECTIVE = 3
    DECISION = 4
    END = 5
    SAVING = 6
    STOP = 7


class PeerOutOfMemory(torch.OutOfMemoryError):
    """Raised on the other ranks when one has run out of memory."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"Rank {rank} ran out of memory.")
        self.rank = rank


class Votes(CollectiveListener):
    """A few numbers that tell every rank, before each collective, whether another has failed.

    Attributes:
        status: The outcome of the last vote. Once it is not FINE, the attempt is over on every rank.
    """

    def __init__(self) -> None:
        self._rank, self._count = dist.get_rank(), dist.get_world_size()
        self._maxima = Maxima(6)
        self.status = Status.FINE
        self.has_another_stopped = False
        self._culprit = 0

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        self.go_on(Occasion.OTHER_COLLECTIVE)
        return launch()

    def go_on(self, occasion: Occasion, first: int = 0, second: int = 0, third: int = 0) -> list[int]:
        """Return the largest of each number over the ranks, or raise if one of them has failed."""
        highest, lowest, *numbers = self._cast(Status.FINE, [occasion, -occasion, first, second, third], None)
        if self.status is not Status.FINE:
            raise self.error()
        if highest == Occasion.STOP:
            self.has_another_stopped = True
            raise CannotRecover("Another rank has given up.")
        if highest != -lowest:
            raise CannotRecover(
                "The ranks are not running the same layers in the same order, which FSDP2 requires of them."
            )
        return numbers

    def agree_to_stop(self) -> bool:
        """Whether every rank has come to stop."""
        ballot = [Occasion.STOP, -Occasion.STOP, 0, 0, 0]
        highest, lowest, *_ = self._cast(Status.FINE, ballot, _FAILED_RANK_PATIENCE)
        return self.status is Status.FINE and highest == -lowest

    def fail(self, status: Status) -> None:
        self._cast(status, [0] * 5, _FAILED_RANK_PATIENCE)

    def error(self) -> Exception:
        """What the vote's outcome means for a rank that had nothing as bad to report."""
        if self.status is Status.RESTART:
            return RetryBatch("another rank starts again")
        if self.status is Status.OOM:
            return PeerOutOfMemory(self._culprit)
        return RuntimeError(f"The step raised an error on rank {self._culprit}. Its log has the details.")

    def _cast(self, status: Status, numbers: list[int], timeout: timedelta | None) -> list[int]:
        first, *rest = self._maxima.over_ranks([status * self._count + self._rank, *numbers], timeout)
        self.status, self._culprit = Status(first // self._count), first % self._count
        return rest


class SavingTogether(CollectiveListener):
    """Gathering shards takes device memory. A rank that runs out of it comes to another collective."""

    def __init__(self, votes: Votes) -> None:
        self._votes, self._are_in_step = votes, True

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        with suppress(CannotRecover):
            self.require_all_at("the end")

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        self.require_all_at(internals.Collective(operator, arguments).kind())
        return launch()

    def require_all_at(self, place: str) -> None:
        if self._are_in_step:
            number = zlib.crc32(place.encode())
            highest, lowest, _ = self._votes.go_on(Occasion.SAVING, number, -number)
            self._are_in_step = highest == -lowest
        if not self._are_in_step:
            raise CannotRecover("writing it failed on some of the ranks, probably for lack of device memory")


class FSDPRanks(DistributedRanks):
    """The ranks of an FSDP2 job."""

    decides_alone, is_sharded = False, True

    def __init__(self, modules: Sequence[Any]) -> None:
        if not hasattr(modules[0], "reset_iter_state"):
            raise ValueError(
                f"oomguard cannot protect FSDP2 on torch {torch.__version__}, which has no way to abandon a "
                "pass halfway (`FSDPModule.reset_iter_state`). Use torch 2.13 or later, or DDP."
            )
        self._modules, self._groups = modules, internals.parameter_groups(modules)
        if any(group.mesh_info.mesh.size() != dist.get_world_size() for group in self._groups):
            refuse("FSDP2 on only some of the ranks, as in pipeline or expert parallelism")
        super().__init__()
        self._votes = Votes()
        self._failed_here = True
        self._is_between_attempts = False  # After one that has failed on all ranks.
        self._kinds_run: set[bool] = set()  # Training, evaluation or both, once an attempt has been complete.
        self._training = True
        if self.rank == 0:
            logger.warning(
                "oomguard: FSDP2 support is experimental. It has been run on gloo, and not on NCCL."
            )

    @contextmanager
    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> Iterator[None]:
        self._raise_if_stopped()
        self._training, self._failed_here = training, True
        for module in self._modules if training else ():
            module.reshard()  # After evaluation the root shows unsharded parameters, which keep no `.grad`.
        gather = partial(_Voted, self._votes, Occasion.GATHER, _gather_in_place)
        scatter = partial(_Voted, self._votes, Occasion.SCATTER, _scatter_in_place)
        is_first = training not in self._kinds_run
        with (
            internals.intercepting(self._modules, self._groups, gather, scatter),
            register_module_forward_pre_hook(self._refuse_unguarded_module) if is_first else nullcontext(),
        ):
            try:
                yield
            finally:
                self._is_between_attempts = False

    @contextmanager
    def attempt(self, is_unwatched: bool, whole: bool) -> Iterator[None]:
        votes = self._votes
        votes.status, self._is_between_attempts = Status.FINE, False
        try:
            with votes:
                yield
        except CannotRecover:
            raise  # `stop` wakes the others.
        except Exception as error:
            self._failed_here = votes.status is Status.FINE
            if self._failed_here and self.reason_to_stop(error) is None:
                self._report(error)
            raise

    def end_attempt(self, is_complete: bool) -> None:
        if is_complete:
            self._votes.go_on(Occasion.END)
            self._kinds_run.add(self._training)
        else:
            self._report(RetryBatch())

    def before_retry(self) -> None:
        internals.reset(self._modules)
        self._is_between_attempts = True

    def agree_on(self, size: BatchSize) -> BatchSize:
        """The heaviest of the ranks' batches. Each cuts its own into the same number of micro-batches."""
        rows = size.rows or 1
        width = size.elements // rows
        rows, width, uncuttable = self._votes.go_on(Occasion.DECISION, rows, width, size.rows is None)
        return BatchSize(None if uncuttable else rows, rows * width)

    def any(self, flag: bool) -> bool:
        return bool(self._votes.go_on(Occasion.DECISION, flag)[0])

    def least(self, number: int) -> int:
        return -self._votes.go_on(Occasion.DECISION, -number)[0]

    def stop(self, error: OutOfRemedies, why_not_saved: str | None, save: Save) -> OutOfRemedies:
        if self._votes.has_another_stopped:
            return self._follow(self._news.read_stop(wait=WAIT_SECONDS), error, save)
        if not self._is_between_attempts or (agreed := self._agree_to_stop(error, why_not_saved)) is None:
            return super().stop(error, why_not_saved, save)
        error, why_not_saved = agreed
        saving = SavingTogether(self._votes)
        with saving, patched(self, "meet", partial(saving.require_all_at, "a meeting")):
            save(error, why_not_saved)
        if why_not_saved is not None:
            append_line(error, DO_NOT_SAVE)
        return error

    def _agree_to_stop(
        self, error: OutOfRemedies, why_not_saved: str | None
    ) -> tuple[OutOfRemedies, str | None] | None:
        """If all gave up, return the error of one that ran out of memory, and any reason not to save."""
        self._board.post("reason", (StopNotice.of(error, self.rank), self._failed_here, why_not_saved))
        with suppress(RuntimeError):  # The others have not come, or the connections are broken.
            if self._votes.agree_to_stop() and len(reasons := self._board.collect("reason")) == self.count:
                notices = [notice for notice, has_failed, _ in reasons.values() if has_failed]
                if notices and not self._failed_here:
                    error = notices[-1].error()
                return error, next((why for *_, why in reasons.values() if why is not None), None)
        return None

    def _refuse_unguarded_module(self, module: nn.Module, _: object) -> None:
        if isinstance(module, FSDPModule) and module not in self._modules:
            raise ValueError(
                f"The step runs a sharded {type(module).__name__} that the guard was not given, and could "
                "not reset after an OOM. Give it every sharded model, frozen or not, in one `nn.ModuleList`."
            )

    def _report(self, error: Exception) -> None:
        is_restart = isinstance(error, RetryBatch)
        status = Status.RESTART if is_restart else Status.ERROR if classify(error) is None else Status.OOM
        try:
            self._votes.fail(status)
        except RuntimeError as silence:
            if status is Status.ERROR or self.reason_to_stop(silence) is not None:
                return
            raise CannotRecover(
                "The other ranks did not come to their next vote. They may be waiting for this one in "
                "communication that does not go through `torch.distributed`. Move it out of the step."
            ) from error
        if self._votes.status is not status:
            self._failed_here = False
            raise self._votes.error() from None


class _Voted:
    """FSDP2's all-gather or reduce-scatter, launched only once every rank has said that it will join."""

    def __init__(self, votes: Votes, occasion: Occasion, on_gloo: Callable[..., None], own: Any) -> None:
        self._votes, self._occasion, self._on_gloo, self._own = votes, occasion, on_gloo, own
        self.allocate = own.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any) -> Any:
        self._votes.go_on(self._occasion)
        # gloo's own versions allocate, and a failure there would come after the vote.
        launch = self._on_gloo if internals.runs_on_gloo(group, input_tensor.device) else self._own
        with CollectiveListener():  # It has had its vote.
            return launch(output_tensor, input_tensor, group, **options)


def _gather_in_place(output: Tensor, shard: Tensor, group: Any, **_: Any) -> None:
    slots = output.view(group.size(), -1)
    slots[group.rank()].copy_(shard)
    for rank, slot in enumerate(slots):
        dist.broadcast(slot, group=group, group_src=rank)


def _scatter_in_place(output: Tensor, gradients: Tensor, group: Any, op: Any, **_: Any) -> None:
    dist.all_reduce(gradients, op, group)
    output.copy_(gradients.view(group.size(), -1)[group.rank()])
