"""Read small tensors from a GPU with one wait for all of them.

Each `.item()` makes the host wait until the device has done all its work, and the device then idles until
the host has queued more. A copy to pinned memory is only queued, so many can share one wait.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense

_numbers = itertools.count(1)
# For each stream, a number above that of every position that it is known to have passed.
_passed: dict[Any, int] = {}


class StreamPosition:
    """The end of what has been queued on a GPU's current stream so far."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._number = torch.cuda.current_stream(device), next(_numbers)

    @property
    def is_passed(self) -> bool:
        """Whether some wait has shown that the device got this far. Does not ask the device."""
        return _passed.get(self._stream, 0) > self._number

    def wait(self) -> None:
        if not self.is_passed:
            now = next(_numbers)
            self._stream.synchronize()
            _passed[self._stream] = now


class HostCopy:
    """The present values of a vector, or of a tensor with one element, on their way to the host.

    Make all the copies first, and then read them.
    """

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


class Scalars:
    """Reads tensors of one element, at no wait of their own if they were `announced` before another read."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, HostCopy]] = {}  # Holds each, so that its id is not reused.

    def announce(self, values: Iterable[object]) -> None:
        """Whatever is not such a tensor is passed over."""
        for value in values:
            if isinstance(value, Tensor) and id(value) not in self._copies and _is_readable(value):
                self._copies[id(value)] = value, HostCopy(value)

    def read_all(self, values: Sequence[Any]) -> list[Any]:
        """The values, with a Python number in the place of each such tensor."""
        self.announce(values)
        return [self._copies[id(one)][1].item() if id(one) in self._copies else one for one in values]


def _values_of(tensor: Tensor) -> list[Any]:
    return [tensor.item()] if tensor.numel() == 1 else tensor.tolist()


def _is_readable(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() == 1 and not tensor.is_meta
