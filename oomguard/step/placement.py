"""Move a batch, or each part of it, from the host to the device on which the model computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomguard.batches import to_device
from oomguard.memory.readback import StreamPosition


@dataclass
class Needs:
    """What a step's errors have shown about where it needs its batch."""

    lengths_on_host: bool = False
    batch_on_host: bool = False


class Placement:
    """Moves the parts of one batch. On CUDA the copies are only queued, so the host does not wait.

    Args:
        batch: The tensors of the whole batch.
        devices: Those on which the model computes, the first layer's first. Empty if it has no weights.
    """

    def __init__(self, batch: Sequence[Tensor], devices: Sequence[torch.device], needs: Needs) -> None:
        self._needs = needs
        # A batch that is partly there has been placed on purpose: sequence lengths belong on the host.
        is_placed = not devices or any(tensor.device == devices[0] for tensor in batch)
        self._target = None if is_placed else devices[0]
        # Weights may rest on the host and be used on a GPU, so a batch goes there only if the step needs it.
        self._begins_on_host = len(devices) > 1 and devices[0].type == "cpu"
        self._queues = not is_placed and devices[0].type == "cuda" and all(tensor.is_cpu for tensor in batch)
        self._is_pinned = self._queues and any(tensor.is_pinned() for tensor in batch)
        self._last_copy: tuple[StreamPosition, Any] | None = None

    def learn_from(self, error: Exception) -> bool:
        """Whether placing the batch otherwise, as it will be from now on, may prevent this error."""
        needs, text = self._needs, str(error)
        if self._target is None:
            return False
        if self._begins_on_host and not needs.batch_on_host and "to be on the same device" in text:
            needs.batch_on_host = True
        elif not needs.lengths_on_host and "'lengths' argument should be a 1D CPU" in text:
            needs.lengths_on_host = True
        else:
            return False
        return True

    def place(self, part: Any) -> Any:
        if self._target is None or (self._begins_on_host and not self._needs.batch_on_host):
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


class LengthsOnHost(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the host, where they were until the batch was moved."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))
