"""Adds up the chunks' gradients of half-precision weights in float32, as one kernel on all rows does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from oomguard.introspection.tensors import PLAIN_TENSORS, nodes_below


def sum_in_float32(outputs: Iterable[Tensor], parameters: Iterable[Tensor], hooks: ExitStack) -> None:
    """Take each gradient for these parameters off its way to autograd, which would add them in 16 bits."""
    halves = (one for one in parameters if one.element_size() <= 2 and type(one) in PLAIN_TENSORS)
    sums = {id(one): _Sum() for one in halves if one.requires_grad}
    for node in nodes_below([one.grad_fn for one in outputs] if sums else []):
        if own := sums.get(id(getattr(node, "variable", None))):
            hooks.enter_context(node.variable.register_hook(own.deliver))
        targets = [sums.get(id(getattr(child, "variable", None))) for child, _ in node.next_functions]
        if any(targets):
            hooks.enter_context(node.register_hook(partial(_divert, targets)))


class _Sum:
    _total: Tensor | None = None

    def take(self, gradient: Tensor | None) -> Tensor | None:
        """Returns what autograd gets in its place: zeros once, so that it calls `deliver`."""
        if gradient is None or gradient.is_sparse or gradient.requires_grad:
            return gradient
        if self._total is not None:
            self._total.add_(gradient)
            return None
        self._total = gradient.float()
        return gradient.new_zeros(()).expand_as(gradient)

    def deliver(self, from_elsewhere: Tensor) -> Tensor | None:
        total, self._total = self._total, None
        return None if total is None else total.add_(from_elsewhere).to(from_elsewhere.dtype)


def _divert(
    targets: Sequence[_Sum | None], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(one if own is None else own.take(one) for own, one in zip(targets, gradients, strict=True))
