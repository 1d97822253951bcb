"""Keep one batch's gradients apart from those of the earlier batches, and the same parameters trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, count, repeat
from operator import attrgetter, is_not, ne
from typing import Any

import torch
from torch import Tensor

from oomguard.errors import RetryBatch
from oomguard.model_index import ModelIndex
from oomguard.tensors import gradients_of

ADDED_IN_HALF_PRECISION = 4  # Gradients of micro-batches or chunks. More are added up in float32.
_requires_grad = attrgetter("requires_grad")
_grad, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")


class Gradients:
    """The gradients of one batch. Between `set_aside` and `merge`, `.grad` holds only the current attempt's.

    A backward pass that fails halfway has reached some parameters and not others. With the earlier
    gradients out of its way, dropping the rest undoes it. `inputs` are the batch's tensors, which may
    collect gradients too.
    """

    def __init__(self, parameters: list[Tensor], inputs: Sequence[Tensor]) -> None:
        self._constant_inputs = [tensor for tensor in inputs if not tensor.requires_grad]
        self.reach_the_inputs = len(self._constant_inputs) < len(inputs)
        if self.reach_the_inputs:
            parameters = parameters + [one for one in inputs if one.requires_grad and one.is_leaf]
        self.parameters = parameters
        self.are_aside = False
        self._earlier: dict[int, Tensor] = {}
        self._sums: dict[int, Tensor] = {}  # In float32, of the micro-batches' half-precision gradients.

    def set_aside(self, hooks_run: bool = False) -> None:
        """If `hooks_run`, the gradients stay where a hook needs them: it must find the window's sum."""
        if self.are_aside:
            return
        gradients = list(map(_grad, self.parameters))
        if any(map(is_not, gradients, repeat(None))):
            if hooks_run and are_used_in_backward(self.parameters):
                return
            self._earlier = {index: one for index, one in enumerate(gradients) if one is not None}
        self.are_aside = True
        for index in self._earlier:
            self.parameters[index].grad = None

    def offloadable(self) -> list[Tensor]:
        """The earlier gradients that have memory of their own: not views of a larger buffer."""
        return [
            gradient for gradient in self._earlier.values() if gradient.is_cuda and gradient._base is None
        ]

    def drop(self) -> None:
        self._sums = {}
        if self.are_aside:
            for parameter in self.parameters:
                parameter.grad = None
        for tensor in self._constant_inputs:
            if tensor.requires_grad and tensor.is_leaf:  # The step has set it, as for a gradient penalty.
                tensor.requires_grad_(False).grad = None

    def abandon(self) -> None:
        """Leave `.grad` as it was before the batch."""
        self.drop()
        self.merge()

    @torch.no_grad()
    def carry(self, place: Callable[[list[Tensor]], object] | None) -> None:
        """Move half-precision gradients into sums in float32. Adding many in 16 bits loses small ones.

        `place` gets each new sum, and may move it to the host.
        """
        for index, parameter in enumerate(self.parameters):
            gradient = parameter.grad
            if gradient is None or gradient.element_size() > 2 or gradient.is_sparse:
                continue
            if index in self._sums:
                self._sums[index].add_(gradient)
            else:
                self._sums[index] = gradient.float()
                if place is not None:
                    place([self._sums[index]])
            parameter.grad = None

    def has_half_precision(self) -> bool:
        return any(gradient.element_size() <= 2 for gradient in gradients_of(self.parameters))

    @torch.no_grad()
    def conclude(self, factor: float) -> None:
        """Scale this batch's gradients, and round the sums in float32 once."""
        if factor != 1 and (gradients := gradients_of(self.parameters)):
            torch._foreach_mul_(gradients, factor)
        while self._sums:
            index, total = self._sums.popitem()
            parameter = self.parameters[index]
            parameter.grad = torch.empty_like(parameter).copy_(total.mul_(factor))

    @property
    def merging_allocates(self) -> bool:
        return any(map(_is_sparse, self._earlier.values()))

    def merge(self) -> None:
        """Add the new gradients into the earlier ones, and make those `.grad` again."""
        if self._earlier:
            self._add_earlier()
        self.are_aside, self._earlier = False, {}

    @torch.no_grad()
    def _add_earlier(self) -> None:
        sums, additions = [], []
        for index, earlier in self._earlier.items():
            parameter = self.parameters[index]
            new = parameter.grad
            if new is not None and earlier.is_sparse:
                parameter.grad = new + earlier
            else:
                parameter.grad = earlier
                if new is not None:
                    sums.append(earlier)
                    additions.append(new)
        if sums:
            torch._foreach_add_(sums, additions)


class FrozenParameters:
    """Has each call of the step on one batch find the same parameters frozen, though it may change that.

    The step may remember such a change where no rollback reaches, and so make it only once. The change is
    then made for it, and nothing more is undone in this batch.
    """

    def __init__(self, parameters: Sequence[Tensor], model_index: ModelIndex) -> None:
        self._parameters, self._model_index = parameters, model_index
        # Before this attempt's first call. DDP freezes some for a retry, so each attempt has its own.
        self._flags: list[bool] | None = None
        self._undone: dict[int, bool] = {}  # By index, what the next call is expected to set again.
        self._is_running = False

    def before_call(self) -> None:
        if self._flags is None:
            self._flags = self._read()
        else:
            self._restore()
        self._is_running = True

    def after_call(self) -> None:
        self._is_running, undone, self._undone = False, self._undone, {}
        if once := {at: flag for at, flag in undone.items() if self._parameters[at].requires_grad != flag}:
            for index, flag in once.items():
                self._parameters[index].requires_grad = flag
            self._parameters, self._flags = (), None
            raise RetryBatch("the step freezes or unfreezes some parameters only once")

    def end_attempt(self) -> None:
        self._restore()
        self._flags = None

    def _read(self) -> list[bool]:
        with torch._C.DisableTorchFunction():  # Or a check's mode would be asked about each.
            return list(map(_requires_grad, self._parameters))

    def _restore(self) -> None:
        if self._flags is None or (now := self._read()) == self._flags:
            return
        if self._model_index.have_optimizers_changed():  # It has added a group, which a rollback leaves.
            self._flags = now
        for index in compress(count(), map(ne, now, self._flags)):
            self._parameters[index].requires_grad = self._flags[index]
            # A call that was cut short may have frozen it only for a while.
            if now[index] or not self._is_running:
                self._undone[index] = now[index]


class GradientHooks:
    """Holds back the user's hooks on parameters, so that they see a batch's gradient once and whole.

    So a nonlinear hook, such as a clamp, gives the same result as it does on the whole batch.
    """

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._before = [parameter for parameter in parameters if parameter._backward_hooks]
        self.after = [parameter for parameter in parameters if parameter._post_accumulate_grad_hooks]
        self._reached: list[Any] = []

    @contextmanager
    def muted(self) -> Iterator[None]:
        # Autograd holds these very dictionaries, so they are emptied and not replaced.
        tables = [p._backward_hooks for p in self._before]
        tables += [p._post_accumulate_grad_hooks for p in self.after]
        saved = [table.copy() for table in tables]
        for table in tables:
            table.clear()
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.update(hooks)

    @torch.no_grad()
    def call_before_accumulation(self) -> None:
        self._reached = [parameter for parameter in self.after if parameter.grad is not None]
        for parameter in self._before:
            for hook in list(parameter._backward_hooks.values()) if parameter.grad is not None else ():
                replacement = hook(parameter.grad)
                if replacement is not None:
                    parameter.grad = replacement

    @torch.no_grad()
    def call_after_accumulation(self) -> None:
        for parameter in reversed(self._reached):
            for hook in list(parameter._post_accumulate_grad_hooks.values()):
                hook(parameter)


def are_used_in_backward(parameters: Sequence[Any]) -> bool:
    """Whether a hook or an optimizer gets each gradient as soon as it is there."""
    return any(p._post_accumulate_grad_hooks or has_own_optimizer(p) for p in parameters)


def has_own_optimizer(parameter: Tensor) -> bool:
    """Whether `_apply_optimizer_in_backward` has given it an optimizer, whose hook cannot be held back."""
    return "_in_backward_optimizers" in vars(parameter)
