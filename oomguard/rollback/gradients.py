"""Keep one batch's gradients apart from those of the earlier batches in its window."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.parameters import gradients_of
from oomguard.memory.host_tensors import host_copy


class Inputs:
    """Attributes:
    need_gradients: Whether any did before the step saw them.
    trained: The leaves among those.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._constant = [tensor for tensor in tensors if not tensor.requires_grad]
        self.need_gradients = len(self._constant) < len(tensors)
        self.trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]

    def restore(self) -> None:
        for tensor in self._constant:
            if tensor.requires_grad and tensor.is_leaf:  # For a gradient penalty, say.
                tensor.requires_grad_(False).grad = None


class Gradients:
    """Between `set_aside` and `merge`, `.grad` holds only what the current attempt has added.

    A backward pass that fails halfway has reached some parameters and not others. With the earlier
    gradients out of its way, dropping the rest undoes it.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.are_aside = False
        self._earlier: dict[int, Tensor] = {}
        self._parked: set[int] = set()

    @property
    def has_earlier(self) -> bool:
        return bool(self._earlier)

    def are_used_in_backward(self) -> bool:
        """Whether a hook or an optimizer gets each gradient as soon as it is there."""
        parameters: Sequence[Any] = self.parameters
        return any(p._post_accumulate_grad_hooks or has_own_optimizer(p) for p in parameters)

    def set_aside(self) -> None:
        if self.are_aside:
            return
        self.are_aside = True
        gradients = map(attrgetter("grad"), self.parameters)
        self._earlier = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        for index in self._earlier:
            self.parameters[index].grad = None

    def parkable(self) -> list[int]:
        """The earlier gradients whose memory parking would free: not views of a larger buffer."""
        return [
            index
            for index, gradient in self._earlier.items()
            if index not in self._parked
            and type(gradient) is Tensor
            and gradient.layout == torch.strided
            and gradient.untyped_storage().nbytes() == gradient.nbytes
        ]

    def park(self) -> None:
        """Move the earlier gradients to the host, for a run that has no room for a second set."""
        for index in self.parkable():
            self._earlier[index] = host_copy(self._earlier[index])
            self._parked.add(index)

    def drop(self) -> None:
        if self.are_aside:
            for parameter in self.parameters:
                parameter.grad = None

    def scale(self, factor: float) -> None:
        gradients = gradients_of(self.parameters)
        if gradients and factor != 1:
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor)

    @property
    def merging_allocates(self) -> bool:
        return bool(self._parked) or any(gradient.is_sparse for gradient in self._earlier.values())

    def merge(self) -> None:
        """Put the earlier gradients back, with the new ones added. They stay the same tensors."""
        if self._earlier:
            self._add_earlier()
        self.are_aside, self._earlier, self._parked = False, {}, set()

    @torch.no_grad()
    def _add_earlier(self) -> None:
        sums, additions = [], []
        for index, earlier in self._earlier.items():
            parameter = self.parameters[index]
            new = parameter.grad
            if index in self._parked:
                parameter.grad = torch.empty_like(parameter, dtype=earlier.dtype).copy_(earlier)
                earlier = parameter.grad
            elif new is not None and earlier.is_sparse:
                parameter.grad, new = new + earlier, None
            else:
                parameter.grad = earlier
            if new is not None and index in self._parked:
                earlier.add_(new)  # At once, so that the two sets are never both whole.
            elif new is not None:
                sums.append(earlier)
                additions.append(new)
        if sums:
            torch._foreach_add_(sums, additions)


class GradientHooks:
    """The user's hooks on parameters, which must see a batch's gradient once and whole."""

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


def has_own_optimizer(parameter: Tensor) -> bool:
    """As `_apply_optimizer_in_backward` gives it, with a hook that cannot be held back."""
    return "_in_backward_optimizers" in vars(parameter)
