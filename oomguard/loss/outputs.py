"""Finds the loss in a training step's output, which is a loss, a mapping with a "loss" key, or None."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oomguard.errors import CannotRecover
from oomguard.loss.graph import LossGraph
from oomguard.loss.labels import label_counts
from oomguard.loss.recording import Recording


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if output is None or isinstance(loss, Tensor):
        return loss
    raise TypeError(
        f"The step returned a {type(output).__name__} with no loss tensor. Return the loss, a mapping "
        'with a "loss" key, or None to skip the batch.'
    )


def graph_of(
    output: Any, rows: int, micro_batch: Callable[[], Any], recording: Recording | None = None
) -> LossGraph:
    """Read the graph of this output's loss. `micro_batch` returns the micro-batch that gave the output."""
    loss = loss_of(output)
    if loss is not None and loss.numel() != 1:
        raise CannotRecover(f"The loss has the shape {tuple(loss.shape)}. Reduce it to a single number.")
    return LossGraph(loss, rows, lambda: label_counts(micro_batch()), recording)


def joined_with_loss(outputs: Sequence[Any], value: float, join: Callable[[Sequence[Any]], Any]) -> Any:
    """Join the outputs of the micro-batches into one, whose loss is `value`."""
    first = next((output for output in outputs if output is not None), None)
    if (own := loss_of(first)) is None:
        return None
    loss = torch.full_like(own, value)
    if isinstance(first, Tensor):
        return loss
    if any(output is None for output in outputs):
        return {"loss": loss}  # The other values would lack the rows of those micro-batches.
    for output in outputs:
        output["loss"] = value  # Joining keeps its place and the mapping's type.
    joined = join(outputs)
    joined["loss"] = loss
    return joined
