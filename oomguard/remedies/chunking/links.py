"""Notices when a step relies on one output of an encoder being computed from another.

That is no longer so once the chunks' outputs are joined. The values and the parameters' gradients stay right,
but a hook, a write or `autograd.grad` on the earlier output would miss the later one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor


def sources_of(output: Tensor, outputs: Collection[Tensor]) -> list[Tensor]:
    """Those of `outputs` that this one is computed from."""
    nodes: list[Any] = [one.grad_fn for one in outputs if one.grad_fn is not None]
    oldest = min((node._sequence_nr() for node in nodes), default=0)
    seen: set[Any] = set()
    waiting: list[Any] = [] if output.grad_fn is None else [output.grad_fn]
    while waiting:
        if (node := waiting.pop())._sequence_nr() > oldest:
            found = {source for source, _ in node.next_functions if source is not None} - seen
            seen |= found
            waiting += found
    return [one for one in outputs if one.grad_fn in seen]


class Link(torch.autograd.Function):
    """Puts a joined output after its sources in the graph. Backward reports whether those were touched."""

    @staticmethod
    def forward(ctx: Any, report: Callable[[bool], None], output: Tensor, *sources: Tensor) -> Tensor:
        ctx.report, ctx.sources = report, [(one, one._version) for one in sources]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.report(
            any(one._backward_hooks or one.retains_grad or one._version != then for one, then in ctx.sources)
        )
        return None, gradient, *[None] * len(ctx.sources)
