"""One batch's use of DDP's reducer: exactly one reduction, however many passes it takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oomguard.distributed import internals
from oomguard.distributed.tape import Tape
from oomguard.errors import CannotRecover
from oomguard.introspection.tensors import leaves_of
from oomguard.memory.recognise import is_oom
from oomguard.paging.scope import paging


class Reduction:
    """Stands in for `wrapper.reducer`, and passes on only what one native pass would ask of it.

    Attributes:
        is_live: Whether the attempt under way hands its gradients to the reducer as they come.
        is_owed: Whether a pass has asked for a reduction that is still to be sent.
    """

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        tape: Tape,
        parameters: Sequence[Tensor],
        reached: set[int],
        on_oom: Callable[[BaseException], None],
    ) -> None:
        self._reducer: Any = wrapper.reducer
        self._finds_unused = wrapper.find_unused_parameters
        self._may_rebuild = (
            not (wrapper._has_rebuilt_buckets or self._finds_unused) and wrapper.device_type == "cuda"
        )
        self._tape, self._parameters, self._reached = tape, parameters, reached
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
            with self._tape.own(), paging(self._on_oom) if self._may_rebuild else nullcontext():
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
            self._armed_with = [output.grad_fn for output in outputs]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds an attempt. One that takes up a reduction halfway must finish it."""
        if not self.is_live or self._expected is None:
            yield
            return
        with _finishing(self._reducer):
            yield

    def prepare_retry(self, is_live: bool) -> None:
        """Hide from the reducer what it must not see, since a failed attempt may have left it halfway.

        It cannot be disarmed, and the gradients that it has taken are complete and on their way. So
        their parameters give way to stand-ins that it has no hook on. Unless `is_live`, the others do too.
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


def needs_memory(what: str) -> CannotRecover:
    return CannotRecover(
        f"Memory ran out inside DDP's own {what}, which cannot be repeated on one rank. Leave it more room: "
        "set gradient_as_bucket_view=True, which saves a copy of the gradients, or a `micro_batch_size`."
    )
