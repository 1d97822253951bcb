"""DDP: a rank recovers alone, while the others wait for it in their all-reduce.

However often a rank repeats or splits a batch, it issues the collectives of one native pass, in their
order. A first attempt on the whole batch is DDP untouched. Any other bypasses DDP's reducer,
and sends the finished gradients afterwards, unless the backward pass has collectives of its own. Those lie
between the reducer's, so a retry must then go through the reducer, from where the last attempt left it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oomguard.distributed import internals
from oomguard.distributed.job import IndependentRanks
from oomguard.distributed.reduction import Reduction, needs_memory
from oomguard.distributed.saving import SavingAlone
from oomguard.errors import CannotRecover, OutOfRemedies
from oomguard.memory.recognise import is_oom
from oomguard.patching import patched
from oomguard.ranks import Save


class DDPRanks(IndependentRanks):
    """The ranks of a DDP job."""

    def __init__(
        self, wrapper: DistributedDataParallel, on_paged: Callable[[str, BaseException], None]
    ) -> None:
        super().__init__()
        self._wrapper, self._on_oom = wrapper, partial(on_paged, "DDP's rebuild of its buckets")
        self._unhooked = internals.reduced_parameters(wrapper)
        self._parameters: list[Tensor] = []
        self._hooks: list[tuple[Any, Any]] = []
        self._reached: set[int] = set()
        self._reduction = Reduction(wrapper, self._tape, self._parameters, self._reached, self._on_oom)
        self._syncs_gradients = False
        # DDP broadcasts its buffers before a forward pass if the last one synced gradients.
        self._buffers_due = False
        self._broadcasts_made = self._broadcasts_asked = 0
        self._broadcasts_twice = False
        self.can_save_alone = 1 < self.count == wrapper.process_group.size()

    @contextmanager
    def batch(self, training: bool, after_buffer_sync: Callable[[], None]) -> Iterator[None]:
        wrapper = self._wrapper
        self._hook_parameters()
        self._syncs_gradients = training and wrapper.require_backward_grad_sync
        self._buffers_due, self._broadcasts_made = wrapper.require_forward_param_sync, 0
        self._reduction = Reduction(wrapper, self._tape, self._parameters, self._reached, self._on_oom)
        broadcast = partial(self._broadcast_buffers, wrapper._sync_buffers, after_buffer_sync)
        try:
            with (
                super().batch(training, after_buffer_sync),
                patched(wrapper, "reducer", self._reduction),
                patched(wrapper, "_sync_buffers", broadcast),
            ):
                yield
        finally:
            self._reduction.close()

    @contextmanager
    def attempt(self, native: bool, whole: bool) -> Iterator[None]:
        if self._batches.is_first_attempt:
            self._reduction.is_live = native
        with super().attempt(native, whole), self._reduction.watching():
            yield

    @contextmanager
    def forward(self) -> Iterator[None]:
        vars(self._wrapper)["require_forward_param_sync"] = self._buffers_due
        self._broadcasts_asked = 0
        with super().forward():
            yield

    @property
    def reduces_during_backward(self) -> bool:
        return self._reduction.is_live and self._syncs_gradients

    @property
    def _holds_back_gradients(self) -> bool:
        return self._syncs_gradients and not self._reduction.is_live

    def before_retry(self) -> None:
        super().before_retry()
        if self._syncs_gradients:
            self._reduction.prepare_retry(is_live=self._tape.is_needed_in_backward)
        else:
            self._reduction.is_live = False

    def finish(self, skipped: bool) -> None:
        super().finish(skipped)
        if skipped:
            self._catch_up_with_forward()
        if self._reduction.is_owed or (skipped and self._syncs_gradients):
            self._reduction.send()

    def close(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._hooks.clear()
        super().close()

    def _save_as_first(self, error: OutOfRemedies, obstacle: str | None, save: Save) -> None:
        """Its weights are whole, since it has made no step that waits for a collective to finish."""
        if not self.can_save_alone:
            return super()._save_as_first(error, obstacle, save)
        if any(
            name in self._wrapper.parameters_to_ignore for name, _ in self._wrapper.module.named_parameters()
        ):
            obstacle = obstacle or "each rank has parameters of its own, which DDP ignores"
        with SavingAlone(), patched(self, "is_saving_alone", True):
            return save(error, obstacle)

    def _hook_parameters(self) -> None:
        """Note which gradients the reducer has taken. With bucket views, their versions do not tell."""
        for parameter in [parameter for parameter in self._unhooked if parameter.requires_grad]:
            with torch.inference_mode(False), torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(parameter).node
            self._hooks.append((node, node.register_hook(partial(_note, self._reached, id(parameter)))))
            self._parameters.append(parameter)
        self._unhooked = [parameter for parameter in self._unhooked if not parameter.requires_grad]

    def _broadcast_buffers(self, broadcast: Callable[[], None], after: Callable[[], None]) -> None:
        self._broadcasts_asked += 1
        if self._broadcasts_asked <= self._broadcasts_made:
            return
        before = internals.collectives_launched()
        try:
            with self._tape.own():
                broadcast()
        except Exception as error:
            if is_oom(error) and internals.collectives_launched() != before:
                raise needs_memory("broadcast of buffers") from error
            raise
        self._broadcasts_made += 1
        self._broadcasts_twice |= self._broadcasts_made > 1
        if self._broadcasts_made == 1 and self._buffers_due:
            after()  # A retry must start from rank 0's buffers, not from this rank's older ones.

    def _catch_up_with_forward(self) -> None:
        """Issue the collectives of a forward pass that this rank may never have begun."""
        wrapper = self._wrapper
        if internals.running_wrapper() is not None:
            return  # The guard is used inside the wrapper's forward pass, which has issued them.
        if self._broadcasts_twice:
            raise CannotRecover(
                "The batch cannot be skipped on one rank, because the step calls the DDP model several times "
                "and each call broadcasts buffers. Build DDP with broadcast_buffers=False."
            )
        if self._syncs_gradients:
            self._reduction._rebuild_buckets()
        wrapper.require_forward_param_sync, self._broadcasts_asked = self._buffers_due, 0
        if wrapper.will_sync_module_buffers():
            wrapper._sync_buffers()
        wrapper.require_forward_param_sync = self._syncs_gradients


def _note(reached: set[int], key: int, _: Sequence[Any], __: Sequence[Any]) -> None:
    reached.add(key)
