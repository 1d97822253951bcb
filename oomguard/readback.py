"""Read small tensors from a GPU with one wait for all of them.

Each `.item()` makes the CPU wait until the GPU has done all its work, and the GPU then idles until the CPU
has queued more. A copy to pinned memory is only queued, so make them all, and then read them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oomguard.tensors import PLAIN_TENSORS

_numbers = itertools.count(1)
# Positions are numbered in order. Each stream is known to have passed those below its entry here.
_passed: dict[Any, int] = {}


class StreamPosition:
    """Marks the end of the work that has been queued on a GPU's current stream so far."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._number = torch.cuda.current_stream(device), next(_numbers)

    @property
    def is_passed(self) -> bool:
        """Whether an earlier wait has shown that the device got this far. Does not ask the device."""
        return _passed.get(self._stream, 0) > self._number

    def wait(self) -> None:
        if not self.is_passed:
            now = next(_numbers)
            self._stream.synchronize()
            _passed[self._stream] = now


class HostCopy:
    """A copy to the host of a vector or a single number, which is only waited for when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._queued: tuple[Tensor, StreamPosition] | None = None
        if tensor.is_cuda and type(tensor) in PLAIN_TENSORS:
            self._queued = tensor.detach().to("cpu", non_blocking=True), StreamPosition(tensor.device)
        else:
            self._values = _values_of(tensor)

    def values(self) -> list[Any]:
        if self._queued is not None:
            copy, position = self._queued
            position.wait()
            self._queued, self._values = None, _values_of(copy)
        return self._values

    def item(self) -> Any:
        return self.values()[0]


class LaterAnswer:
    """A boolean on a device that is read once it has arrived, and never waited for."""

    def __init__(self, answer: Tensor) -> None:
        self._copy = answer.to("cpu", non_blocking=answer.is_cuda)
        self._arrival = torch.cuda.current_stream(answer.device).record_event() if answer.is_cuda else None

    def get(self) -> bool | None:
        return bool(self._copy) if self._arrival is None or self._arrival.query() else None


class HostCopies:
    """A `HostCopy` of many vectors. Those on a GPU are concatenated, since each copy pins a block."""

    def __init__(self, vectors: Iterable[Tensor | None]) -> None:
        self._values: list[list[Any]] = []
        groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for index, vector in enumerate(vectors):
            self._values.append([] if vector is None or vector.is_cuda else _values_of(vector))
            if vector is not None and vector.is_cuda:
                groups[vector.device, vector.dtype][index] = vector
        self._queued: list[tuple[dict[int, int], HostCopy]] = []  # With the length of each vector in it.
        for group in groups.values():
            joined = torch.cat([*group.values()]) if len(group) > 1 else next(iter(group.values()))
            self._queued.append(({index: len(vector) for index, vector in group.items()}, HostCopy(joined)))

    def values(self) -> list[list[Any]]:
        """The values of each vector, and an empty list for each `None`."""
        for lengths, copy in self._queued:
            values = iter(copy.values())
            for index, length in lengths.items():
                self._values[index] = list(itertools.islice(values, length))
        return self._values


def _values_of(tensor: Tensor) -> list[Any]:
    return [tensor.item()] if tensor.numel() == 1 else tensor.tolist()
