"""FSDP2: every layer is a collective, so all ranks fail together and make the same next attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.module import register_module_forward_pre_hook

from oomguard.diagnostics.recognise import classify
from oomguard.distributed import internals
from oomguard.distributed.job import DistributedRanks
from oomguard.distributed.ranks import Save
from oomguard.distributed.store import DO_NOT_SAVE, WAIT_SECONDS
from oomguard.distributed.unsupported import refuse
from oomguard.distributed.votes import Occasion, SavingTogether, Status, Votes
from oomguard.errors import CannotRecover, OutOfRemedies, Restart, append_line
from oomguard.log import logger
from oomguard.operators import CollectiveListener
from oomguard.patching import patched
from oomguard.remedies import BatchSize


class FSDPRanks(DistributedRanks):
    """The ranks of an FSDP2 job."""

    in_lockstep = True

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
    def attempt(self, native: bool, whole: bool) -> Iterator[None]:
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
            self._report(Restart())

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

    def stop(self, error: OutOfRemedies, obstacle: str | None, save: Save) -> OutOfRemedies:
        if self._votes.has_another_stopped:
            return self._follow(self._channel.read_stop(wait=WAIT_SECONDS), error, save)
        if not self._is_between_attempts or (agreed := self._agree_to_stop(error, obstacle)) is None:
            return super().stop(error, obstacle, save)
        error, obstacle = agreed
        saving = SavingTogether(self._votes)
        with saving, patched(self, "meet", partial(saving.require_all_at, "a meeting")):
            save(error, obstacle)
        if obstacle is not None:
            append_line(error, DO_NOT_SAVE)
        return error

    def _agree_to_stop(
        self, error: OutOfRemedies, obstacle: str | None
    ) -> tuple[OutOfRemedies, str | None] | None:
        """If all have given up, the error of one that ran out of memory itself, and any rank's obstacle."""
        with suppress(RuntimeError):  # The others have not come, or the connections are broken.
            self._channel.leave_reason(error, obstacle)
            ballot = [self.rank if applies else -1 for applies in (self._failed_here, obstacle is not None)]
            if (agreed := self._votes.agree_to_stop(*ballot, 0)) is not None:
                culprit, hindered, _ = agreed
                if culprit >= 0 and not self._failed_here:
                    error = self._channel.reason_of(culprit)[0]
                return error, None if hindered < 0 else self._channel.reason_of(hindered)[1]
        return None

    def _refuse_unguarded_module(self, module: nn.Module, _: object) -> None:
        if isinstance(module, FSDPModule) and module not in self._modules:
            raise ValueError(
                f"The step runs a sharded {type(module).__name__} that the guard was not given, and could "
                "not reset after an OOM. Give it every sharded model, frozen or not, in one `nn.ModuleList`."
            )

    def _report(self, error: Exception) -> None:
        is_restart = isinstance(error, Restart)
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
