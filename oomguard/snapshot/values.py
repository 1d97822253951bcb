"""Keep tensors' values to compare later: all of a small tensor's, and a few of a large one's.

A tensor's version counts its writes in place. A write through `.data` or in inference mode moves no version,
and shows only in the values. Keeping them never waits for a GPU, and comparing them waits once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress
from operator import attrgetter, ne
from typing import NoReturn

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from oomguard.diagnostics.recognise import is_oom
from oomguard.operators import unobserved
from oomguard.paging.host_tensors import QueuedCopy, has_same_values, host_copy, host_zeros
from oomguard.tensors import is_freed, sampled

# Is told that a copy did not fit on the device. If it returns, that copy is made on the host.
OnOOM = Callable[[BaseException], None]
_shape, _dtype, _kind_of = attrgetter("shape"), attrgetter("dtype"), attrgetter("device", "dtype")


def _raise(error: BaseException) -> NoReturn:
    raise error


class FlatCopy:
    """The values of some tensors of one device and dtype. One kernel copies them all, unless `on_host`."""

    def __init__(self, tensors: Sequence[Tensor], on_host: bool = False, on_oom: OnOOM = _raise) -> None:
        self._shapes = shapes = list(map(_shape, tensors))
        with torch.set_grad_enabled(False), unobserved():  # `no_grad` makes three such objects.
            try:
                self._flat = _flat_on_host(tensors) if on_host else _concatenated(tensors, shapes)
                return
            except RuntimeError as error:  # The device is full, or has no such kernel for this dtype.
                if is_oom(error):
                    on_oom(error)
            self._flat = _flat_on_host(tensors)

    def copy_again(self, tensors: Sequence[Tensor]) -> None:
        """Into the same memory, since a failed allocation would leave the old values."""
        with torch.inference_mode(self._flat.is_inference()), torch.no_grad(), unobserved():
            torch._foreach_copy_(_unflatten_dense_tensors(self._flat, tensors), list(tensors))

    def move_to_host(self) -> None:
        self._flat = host_copy(self._flat)

    def values(self) -> list[Tensor]:
        """On the host, each with a storage of its own, since `torch.save` writes all of a view's."""
        return list(map(host_copy, self._unflattened(host_copy(self._flat))))

    def differences(self, later: FlatCopy) -> dict[int, Tensor]:
        """By index, the earlier values of the tensors that have others in `later`."""
        with unobserved():
            copies = [one._flat if one._flat.is_cpu else QueuedCopy(one._flat) for one in (self, later)]
            before, now = (one if isinstance(one, Tensor) else one.read() for one in copies)
            if self._shapes == later._shapes and has_same_values(before, now):
                return {}
            pairs = enumerate(zip(self._unflattened(before), later._unflattened(now), strict=True))
            return {index: old for index, (old, new) in pairs if not has_same_values(old, new)}

    def _unflattened(self, flat: Tensor) -> list[Tensor]:
        return list(map(Tensor.view, flat.split(list(map(torch.Size.numel, self._shapes))), self._shapes))


def _concatenated(tensors: Sequence[Tensor], shapes: Sequence[torch.Size]) -> Tensor:
    dimensions = set(map(len, shapes))
    # Flattening takes longer than the copy, and BatchNorm's buffers need none.
    join = torch.stack if dimensions == {0} else torch.cat
    parts = list(tensors if dimensions in ({0}, {1}) else map(Tensor.flatten, tensors))
    if not tensors[0].is_cpu or not (size := sum(map(torch.Size.numel, shapes))):
        return join(parts)
    # Where the CPU is the device, the copy must not take a batch's room in torch's allocator.
    dtype = _widest_dtype(tensors)
    return join(parts, out=torch.frombuffer(bytearray(size * dtype.itemsize), dtype=dtype))


def _widest_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """They had one when they were grouped, but an assignment to `.data` may have changed some since."""
    dtypes: set[torch.dtype] = set(map(_dtype, tensors))
    return reduce(torch.promote_types, dtypes)


def _flat_on_host(tensors: Sequence[Tensor]) -> Tensor:
    sizes = [tensor.numel() for tensor in tensors]
    flat = host_zeros([sum(sizes)], _widest_dtype(tensors))
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        try:
            part.view(tensor.shape).copy_(tensor)
        except torch.OutOfMemoryError:  # A GPU gathers a strided tensor before it sends it.
            if tensor.ndim != 1:
                raise
            for target, value in zip(part, tensor, strict=True):
                target.copy_(value)
    return flat


class Samples:
    """About `count` values from all over each of some dense tensors, which it does not keep alive."""

    def __init__(
        self, tensors: Sequence[Tensor], count: int, on_host: bool = False, on_oom: OnOOM = _raise
    ) -> None:
        self._count, self._on_host = count, on_host
        # The values follow the order in memory, which `x.data = x.data.t()` leaves as it is.
        self._strides = list(map(Tensor.stride, tensors))
        self._groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, kind in enumerate(map(_kind_of, tensors)):
            self._groups.setdefault(kind, []).append(index)
        self._copies = {kind: self._read(tensors, kind, on_oom) for kind in self._groups}

    def changed(self, tensors: Sequence[Tensor], waits: bool = True, on_oom: OnOOM = _raise) -> set[int]:
        """The indices of those that show a write. Unless it `waits`, the values on a GPU are left out."""
        found = set(compress(range(len(tensors)), map(ne, map(Tensor.stride, tensors), self._strides)))
        for kind, copy in self._copies.items():
            if waits or kind[0].type == "cpu":
                differences = copy.differences(self._read(tensors, kind, on_oom))
                found.update(map(self._groups[kind].__getitem__, differences))
        return found

    def move_to_host(self) -> None:
        self._on_host = True
        for copy in self._copies.values():
            copy.move_to_host()

    def _read(
        self, tensors: Sequence[Tensor], kind: tuple[torch.device, torch.dtype], on_oom: OnOOM
    ) -> FlatCopy:
        """A tensor has no values if its memory was freed, or replaced by some of another kind."""
        views, count = [], self._count
        with unobserved():
            for tensor in map(tensors.__getitem__, self._groups[kind]):
                view = None
                try:
                    if _kind_of(tensor) == kind:
                        view = sampled(tensor, count)
                except RuntimeError:
                    if not is_freed(tensor):
                        raise
                views.append(torch.empty(0, device=kind[0], dtype=kind[1]) if view is None else view)
        return FlatCopy(views, self._on_host, on_oom)
