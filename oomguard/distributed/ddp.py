"""DDP: a rank recovers alone, while the others wait for it in their all-reduce.

However often a rank repeats or splits a batch, it issues the collectives of one unguarded pass, in their
order. A first attempt on the whole batch is DDP untouched. Any other bypasses DDP's reducer,
and sends the finished gradients afterwards, unless the backward pass has collectives of its own. Those lie
between the reducer's, so a retry must then go through the reducer, from where the last attempt left it.

Each rank's loss is weighted within its own batch, as without a guard. A rank that skips a batch joins the
reduction with nothing to add. DDP's one-time rebuild of its buckets is paged, since it cannot be repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from oomguard.diagnostics.recognise import is_oom
from oomguard.distributed import internals
from oomguard.distributed.collectives import CollectiveLog
from oomguard.distributed.job import IndependentRanks
from oomguard.distributed.ranks import Save
from oomguard.errors import CannotRecover, OutOfRemedies
from oomguard.operators import CollectiveListener
from oomguard.paging.scope import paging
from oomguard.patching import patched
from oomguard.tensors import leaves_of


class SingleReduction:
    """Stands in for `wrapper.reducer`, so that a batch makes one reduction, however many passes it takes.

    Attributes:
        is_live: Whether the attempt under way hands its gradients to the reducer as they come.
        is_owed: Whether a pass has asked for a reduction that is still to be sent.
    """

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        collectives: CollectiveLog,
        parameters: Sequence[Tensor],
        reached: set[int],
        on_oom: Callable[[BaseException], None],
    ) -> None:
        self._reducer: Any = wrapper.reducer
        self._finds_unused = wrapper.find_unused_parameters
        self._may_rebuild = (
            not (wrapper._has_rebuilt_buckets or self._finds_unused) and wrapper.device_type == "cuda"
        )
        self._collectives, self._parameters, self._reached = collectives, parameters, reached
        self._on_oom = on_oom
        reached.clear()
        self.is_live = True
        self.is_owed = False
        self._prepared = self._rebuilt = False
        # The top of the graph for which the reducer is armed, if it is.
        self._armed_with: list[Any] | None = None
        # The ids of the parameters that the reducer waits for, once it is armed, and of those that it has.
        self._expected: set[int] | None = None
        self._done: set[int] = set()
        self._unsent: list[Tensor] | None = None  # Set once a failed attempt has left the reducer halfway.
        self._stand_ins: list[tuple[Tensor, Tensor]] = []
        self._discarding: list[Any] = []  # Autograd nodes, whose hooks last only as long as they do.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_forward(self) -> None:
        if not self._prepared or (self.is_live and self._unsent is None):
            self._prepared = True
            self._reducer.prepare_for_forward()

    def _rebuild_buckets(self) -> bool:
        if self._rebuilt:
            return False
        self._rebuilt = True
        try:
            with self._collectives.own(), paging(self._on_oom) if self._may_rebuild else nullcontext():
                return bool(self._reducer._rebuild_buckets())
        except RuntimeError as error:
            if is_oom(error):
                raise needs_memory("one-time rebuild of its buckets") from error
            raise

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        if not self.is_live:
            self.is_owed = True
        elif self._unsent is None:
            self._reducer.prepare_for_backward(outputs)
            self._armed_with = _built_in_nodes([output.grad_fn for output in outputs])

    def watching(self) -> AbstractContextManager[None]:
        """Surrounds an attempt. One that takes up a reduction halfway must finish it."""
        return _finishing(self._reducer) if self.is_live and self._expected is not None else nullcontext()

    def prepare_retry(self, is_live: bool) -> None:
        """Hide from the reducer what it must not see, since a failed attempt may have left it halfway.

        It cannot be disarmed, and the gradients that it has taken are complete and on their way. So
        their parameters are swapped for stand-ins that it has no hook on. Unless `is_live`, so are the rest.
        """
        if not (self.is_live or is_live):
            return
        if self.is_live:
            self._take_stock()
        self.close()
        self._reached.clear()
        self.is_live, self.is_owed = is_live, self._expected is not None and not is_live
        if self._expected is None and not self._done:
            return
        for parameter in self._parameters:
            if id(parameter) in self._done or not is_live:
                self._swap_out(parameter)

    def _take_stock(self) -> None:
        armed_with, self._armed_with = self._armed_with, None
        if armed_with is not None:
            self._expected = set(map(id, leaves_of(armed_with) if self._finds_unused else self._parameters))
        self._done |= self._reached
        if self._done and self._expected is not None:
            unsent = self._expected - self._done
            self._unsent = [parameter for parameter in self._parameters if id(parameter) in unsent]
            if not self._unsent:
                raise needs_memory("reduction of the gradients")

    def _swap_out(self, parameter: Tensor) -> None:
        """One that is done is frozen, except in a live attempt, whose backward pass must not change."""
        is_done = id(parameter) in self._done
        stand_in = parameter.detach().requires_grad_(
            parameter.requires_grad and (self.is_live or not is_done)
        )
        if stand_in.requires_grad and is_done:
            with torch.enable_grad():
                self._discarding.append(torch.autograd.graph.get_gradient_edge(stand_in).node)
            self._discarding[-1].register_prehook(lambda _: (None,))
        elif stand_in.requires_grad:
            stand_in.grad, parameter.grad = parameter.grad, None
        internals.exchange(parameter, stand_in)
        self._stand_ins.append((parameter, stand_in))

    def send(self) -> None:
        """Reduce the gradients as they stand, through the reducer, so that buckets and comm hooks apply."""
        self.close()
        unsent = self._unsent or [parameter for parameter in self._parameters if parameter.requires_grad]
        try:
            with _finishing(self._reducer):
                with torch.enable_grad():
                    top = _Touch.apply(*unsent)  # type: ignore[no-untyped-call]
                if self._unsent is None:
                    if not self._prepared:
                        self._reducer.prepare_for_forward()
                    self._reducer.prepare_for_backward([top])
                top.backward(top.detach())
        except RuntimeError as error:
            if is_oom(error):
                raise needs_memory("reduction of the gradients") from error
            raise

    def close(self) -> None:
        """Swap the real parameters back in, with the gradients that the stand-ins collected."""
        self._armed_with = None
        self._discarding.clear()
        while self._stand_ins:
            parameter, stand_in = self._stand_ins.pop()
            internals.exchange(parameter, stand_in)
            if stand_in.requires_grad and id(parameter) not in self._done:
                parameter.grad = stand_in.grad


@contextmanager
def _finishing(reducer: Any) -> Iterator[None]:
    """Surrounds the rest of a reduction, which goes wrong if memory had run out in the reducer's own hook."""
    try:
        yield
    except RuntimeError as error:
        if "marked as ready twice" in str(error):
            raise needs_memory("reduction of the gradients") from error
        raise
    try:
        reducer._check_reducer_finalized()
    except RuntimeError as error:
        raise needs_memory("reduction of the gradients") from error


class _Touch(torch.autograd.Function):
    """Its backward pass fires the reducer's hook on each parameter, adds nothing and allocates nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _built_in_nodes(nodes: list[Any]) -> list[Any]:
    """Replace each custom `Function`'s node by those below it. On torch 2.11 it dies with its output."""
    found, seen = [], set()
    while nodes:
        if not isinstance(node := nodes.pop(), BackwardCFunction):
            found.append(node)
        elif node not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
    return found


def needs_memory(what: str) -> CannotRecover:
    return CannotRecover(
        f"Memory ran out inside DDP's own {what}, which cannot be repeated on one rank. Leave it more room: "
        "set gradient_as_bucket_view=True, which saves a copy of the gradients, or a `micro_batch_size`."
    )


class SavingAlone(CollectiveListener):
    """While one rank saves, the others wait in a collective. So this skips a barrier, and refuses others."""

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        call = internals.Collective(operator, arguments)
        if call.name != "barrier":
            raise CannotRecover(
                f"saving takes a collective (`{call.name}`), and the other ranks are in a step"
            )
        return call.finished_result()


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
        self._reduction = SingleReduction(
            wrapper, self._collectives, self._parameters, self._reached, self._on_oom
        )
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
        self._reduction = SingleReduction(
            wrapper, self._collectives, self._parameters, self._reached, self._on_oom
        )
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
    def attempt(self, is_unwatched: bool, whole: bool) -> Iterator[None]:
        if self._batches.is_first_attempt:
            self._reduction.is_live = is_unwatched
        with super().attempt(is_unwatched, whole), self._reduction.watching():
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
            self._reduction.prepare_retry(is_live=self._collectives.is_needed_in_backward)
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

    def _save_as_first(self, error: OutOfRemedies, why_not_saved: str | None, save: Save) -> None:
        """Its weights are whole, since it has made no step that waits for a collective to finish."""
        if not self.can_save_alone:
            return super()._save_as_first(error, why_not_saved, save)
        if any(
            name in self._wrapper.parameters_to_ignore for name, _ in self._wrapper.module.named_parameters()
        ):
            why_not_saved = why_not_saved or "each rank has parameters of its own, which DDP ignores"
        with SavingAlone(), patched(self, "is_saving_alone", True):
            return save(error, why_not_saved)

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
            with self._collectives.own():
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
