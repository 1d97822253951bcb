"""Move a batch, or each micro-batch, from the CPU to the device on which the model computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomguard.batches import to_device
from oomguard.host_copies import StreamPosition


@dataclass
class HostInputs:
    """What a step's errors have shown that it needs on the host: sequence lengths, or its whole batch."""

    lengths: bool = False
    batch: bool = False


def is_placed(batch: Sequence[Tensor], devices: Sequence[torch.device]) -> bool:
    """A batch that is partly on the device is so on purpose: sequence lengths belong on the host."""
    return not devices or devices[0] in map(attrgetter("device"), batch)


class Placement:
    """Moves one batch or its micro-batches. On CUDA the copies are only queued, so the host does not wait.

    `batch` has the tensors of the whole batch, and `devices` are the model's, its first layer's first.
    """

    def __init__(
        self, batch: Sequence[Tensor], devices: Sequence[torch.device], host_inputs: HostInputs
    ) -> None:
        self._host_inputs = host_inputs
        self._target = devices[0]
        # Parameters may rest on the host and be used on a GPU, so a batch goes there only on demand.
        self._begins_on_host = len(devices) > 1 and devices[0].type == "cpu"
        self._queues = devices[0].type == "cuda" and all(tensor.is_cpu for tensor in batch)
        self._is_pinned = self._queues and any(tensor.is_pinned() for tensor in batch)
        self._last_copy: tuple[StreamPosition, Any] | None = None

    def can_avoid(self, error: Exception) -> bool:
        """Whether leaving more on the host may prevent this error."""
        return self._needs_batch(error) or self._needs_lengths(error)

    def avoid(self, error: Exception) -> None:
        if self._needs_batch(error):
            self._host_inputs.batch = True
        else:
            self._host_inputs.lengths = True

    def place(self, data: Any) -> Any:
        if self._begins_on_host and not self._host_inputs.batch:
            return data
        try:
            return to_device(data, self._target, non_blocking=self._queues)
        finally:
            if self._is_pinned:
                event = torch.cuda.current_stream(self._target).record_event()
                self._last_copy = StreamPosition(self._target), event

    def finish(self) -> None:
        """The device reads pinned memory only when it gets to the copy, and the user may now refill it."""
        if self._last_copy is not None and not self._last_copy[0].is_passed:
            self._last_copy[1].synchronize()  # For the copy alone, and not for the passes behind it.
        self._last_copy = None

    def _needs_batch(self, error: Exception) -> bool:
        was_left_on_host = self._begins_on_host and not self._host_inputs.batch
        return was_left_on_host and "to be on the same device" in str(error)

    def _needs_lengths(self, error: Exception) -> bool:
        return not self._host_inputs.lengths and "'lengths' argument should be a 1D CPU" in str(error)


class LengthsOnHost(TorchFunctionMode):
    """Gives `pack_padded_sequence` its lengths on the host, where they were until the batch was moved."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            args = (args[0], args[1].cpu(), *args[2:])
        return func(*args, **(kwargs or {}))
