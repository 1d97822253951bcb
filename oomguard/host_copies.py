"""Copy tensors to the host, and compare them there.

The functions do without torch's allocator, so that they work when that has run out.

The classes read from a GPU with one wait for many tensors. Each `.item()` makes the CPU wait until the GPU
has done all its work, and the GPU then idles until the CPU has queued more. A copy to pinned memory is only
queued, so make them all, and then read them.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._mode_utils import no_dispatch

from oomguard.operators import unobserved
from oomguard.tensors import PLAIN_TENSORS

_kept: list[Tensor] = []


def host_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Never an inference tensor, which could not be written to or saved for backward later.
    with torch.inference_mode(False):
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def host_copy(tensor: Tensor) -> Tensor:
    """Copy a dense tensor to the host."""
    with torch.inference_mode(False), torch.no_grad():
        return host_zeros(tensor.shape, tensor.dtype).copy_(tensor)


def read_bytes(storage: UntypedStorage) -> Tensor:
    """A copy of the whole storage, on the host."""
    with no_dispatch():
        return host_copy(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def write_bytes(storage: UntypedStorage, content: Tensor) -> None:
    with no_dispatch():
        storage.copy_(content.untyped_storage())


def has_same_values(tensor: Tensor, copy: Tensor) -> bool:
    """Compare bit for bit, so that NaN equals NaN. This runs on the host, since the device may be full."""
    if tensor.shape != copy.shape:
        return False
    with unobserved():
        return torch.equal(_bytes_on_host(tensor), _bytes_on_host(copy))


def _bytes_on_host(tensor: Tensor) -> Tensor:
    is_as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    on_host = tensor.detach() if tensor.is_cpu and is_as_stored else host_copy(tensor)
    return on_host.as_strided([tensor.numel()], [1]).view(torch.uint8)


def keep_reserve() -> None:
    """Hold a few KiB for the last checkpoint, which needs a tensor of that size to read the RNG state."""
    if not _kept:
        with suppress(RuntimeError):  # A run that is this short of memory may still fit without it.
            _kept.append(torch.get_rng_state())


def release_reserve() -> None:
    _kept.clear()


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


class QueuedCopy:
    """A copy of a tensor on the host. From a GPU it is only queued, and waited for when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True) if tensor.is_cuda else host_copy(tensor)
        self._position = StreamPosition(tensor.device) if tensor.is_cuda else None

    def read(self) -> Tensor:
        if self._position is not None:
            self._position.wait()
        return self._copy


class HostCopy:
    """A copy to the host of a vector or a single number, which is only waited for when it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._queued: QueuedCopy | None = None
        if tensor.is_cuda and type(tensor) in PLAIN_TENSORS:
            self._queued = QueuedCopy(tensor)
        else:
            self._values = _values_of(tensor)

    def values(self) -> list[Any]:
        if self._queued is not None:
            self._values, self._queued = _values_of(self._queued.read()), None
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
