"""Move a batch, or each part of it, from the host to the device on which the model computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomguard.batches import to_device
from oomguard.memory.readback import StreamPosition


class Placement:
    """Moves the parts of one batch. On CUDA the copies are only queued, so the host does not wait.

    Args:
        batch: The tensors of the whole batch.
        devices: Those on which the model computes, the first layer's first. Empty if it has no weights.
    """

    def __init__(self, batch: Sequence[Tensor], devices: Sequence[torch.device]) -> None:
        self._target = _target(batch, devices)
        self._queues = self._target is not None and self._target.type == "cuda"
        self._queues = self._queues and all(tensor.is_cpu for tensor in batch)
        self._is_pinned = self._queues and any(tensor.is_pinned() for tensor in batch)
        self._last_copy: tuple[StreamPosition, Any] | None = None

    @property
    def moves(self) -> bool:
        return self._target is not None

    def place(self, part: Any) -> Any:
        if self._target is None:
            return part
        try:
            return to_device(part, self._target, non_blocking=self._queues)
        finally:
            if self._is_pinned:
                event = torch.cuda.current_stream(self._target).record_event()
                self._last_copy = StreamPosition(self._target), event

    def finish(self) -> None:
        """The device reads pinned memory only when it gets to the copy, and the user may now refill it."""
        if self._last_copy is not None and not self._last_copy[0].is_passed:
            self._last_copy[1].synchronize()  # For the copy alone, and not for the passes behind it.
        self._last_copy = None


def _target(batch: Sequence[Tensor], devices: Sequence[torch.device]) -> torch.device | None:
    if not devices or (devices[0].type == "cpu" and len(devices) > 1):
        return None  # A model that begins on the host and goes on elsewhere moves things by itself.
    # A batch that is partly there has been placed on purpose: sequence lengths belong on the host.
    return None if any(tensor.device == devices[0] for tensor in batch) else devices[0]


class LengthsOnHost(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the host, where they were until the batch was moved."""

    @staticmethod
    def would_prevent(error: Exception) -> bool:
        return "'lengths' argument should be a 1D CPU" in str(error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))
