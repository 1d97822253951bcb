"""One batch's use of DDP's reducer: exactly one reduction, however many passes it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oomguard.distributed import internals
from oomguard.distributed.collectives import Collectives
from oomguard.errors import CannotRecover
from oomguard.introspection.tensors import leaves_of
from oomguard.memory.recognise import is_oom


class Reduction:
    """Stands in for `wrapper.reducer`, and passes on only what one native pass would ask of it.

    Attributes:
        native: Whether the attempt under way is the native first one.
        is_owed: Whether a pass has asked for a reduction that is still to be sent.
    """

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        collectives: Collectives,
        parameters: Sequence[Tensor],
        reached: set[int],
    ) -> None:
        self._reducer: Any = wrapper.reducer
        self._finds_unused = wrapper.find_unused_parameters
        self._collectives, self._parameters, self._reached = collectives, parameters, reached
        reached.clear()
        self.native = True
        self.is_owed = False
        self._prepared = self._rebuilt = False
        # The top of the graph for which the reducer is armed, if it is.
        self._armed_with: list[Any] | None = None
        self._unsent: list[Tensor] | None = None
        self._stand_ins: list[tuple[Tensor, Tensor]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_forward(self) -> None:
        if self.native or not self._prepared:
            self._prepared = True
            self._reducer.prepare_for_forward()

    def _rebuild_buckets(self) -> bool:
        if self._rebuilt:
            return False
        self._rebuilt = True
        try:
            with self._collectives.own():
                return bool(self._reducer._rebuild_buckets())
        except RuntimeError as error:
            if is_oom(error):
                raise needs_memory("one-time rebuild of its buckets") from error
            raise

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        if self.native:
            self._reducer.prepare_for_backward(outputs)
            self._armed_with = [output.grad_fn for output in outputs]
        else:
            self.is_owed = True

    def bypass_reducer(self) -> None:
        """Hide the next attempts from the reducer, which the failed native one may have left halfway.

        It cannot be disarmed, and the gradients that it has taken are complete and on their way. So
        each parameter gives way to a stand-in that the reducer has no hook on, frozen if it is done.
        """
        armed_with, self._armed_with = self._armed_with, None
        if armed_with is None and not self._reached:
            return
        self.is_owed = armed_with is not None
        done = set(self._reached)
        if done and armed_with is not None:
            expected = set(map(id, leaves_of(armed_with) if self._finds_unused else self._parameters))
            self._unsent = [p for p in self._parameters if id(p) in expected - done]
            if not self._unsent:
                raise needs_memory("reduction of the gradients")
        for parameter in self._parameters:
            is_trained = parameter.requires_grad and id(parameter) not in done
            stand_in = parameter.detach().requires_grad_(is_trained)
            if stand_in.requires_grad:
                stand_in.grad, parameter.grad = parameter.grad, None
            internals.exchange(parameter, stand_in)
            self._stand_ins.append((parameter, stand_in))

    def send(self) -> None:
        """Reduce the gradients as they stand, through the reducer, so that buckets and comm hooks apply."""
        self.close()
        unsent = self._unsent or [parameter for parameter in self._parameters if parameter.requires_grad]
        try:
            with torch.enable_grad():
                top = _Touch.apply(*unsent)  # type: ignore[no-untyped-call]
            if self._unsent is None:
                if not self._prepared:
                    self._reducer.prepare_for_forward()
                self._reducer.prepare_for_backward([top])
            top.backward(top.detach())
        except RuntimeError as error:
            if is_oom(error) or "marked as ready twice" in str(error):
                raise needs_memory("reduction of the gradients") from error
            raise
        try:
            self._reducer._check_reducer_finalized()
        except RuntimeError as error:
            raise needs_memory("reduction of the gradients") from error

    def close(self) -> None:
        """Swap the real parameters back in, with the gradients that the stand-ins collected."""
        self._armed_with = None
        while self._stand_ins:
            parameter, stand_in = self._stand_ins.pop()
            internals.exchange(parameter, stand_in)
            if stand_in.requires_grad:
                parameter.grad = stand_in.grad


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
