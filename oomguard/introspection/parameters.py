"""The tensors that an optimizer trains, and those that a loss depends on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    return list(chain.from_iterable(groups))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def leaves_of(nodes: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these autograd nodes gives a gradient."""
    pending = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
