"""Keep tensors' values to compare later: all of a small tensor's, and a few of a large one's.

A tensor's version counts its writes in place. A write through `.data` or in inference mode moves no version,
and shows only in the values. Keeping them never waits for a GPU, and comparing them waits once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import chain, compress
from operator import attrgetter, ne
from typing import NoReturn

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from oomguard.diagnostics.recognise import is_oom
from oomguard.host_copies import QueuedCopy, StreamPosition, has_same_values, host_copy, host_zeros
from oomguard.operators import unobserved
from oomguard.tensors import is_freed, sampled

# Is told that a copy did not fit on the device. If it returns, that copy is made on the host.
OnOOM = Callable[[BaseException], None]
_shape, _dtype, _kind_of = attrgetter("shape"), attrgetter("dtype"), attrgetter("device", "dtype")


def _raise(error: BaseException) -> NoReturn:
    raise error


class FlatCopy:
    """The values of some tensors of one device and dtype. One kernel copies them all, if it stays there.

    With `on_host` the copy takes none of the device's memory, even where the CPU is the device.
    """

    _arrival: StreamPosition | None = None

    def __init__(self, tensors: Sequence[Tensor], on_host: bool = False, on_oom: OnOOM = _raise) -> None:
        self._shapes, self._on_host = list(map(_shape, tensors)), on_host
        with unobserved():
            try:
                if not on_host or tensors[0].is_cpu:
                    self._flat = _concatenated(tensors, self._shapes, on_host)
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
        self._flat, self._on_host = host_copy(self._read()), True

    def send_to_host(self) -> None:
        """Free the GPU's memory with no wait, unless there is too little pinned memory for that."""
        if not self._flat.is_cuda:
            return
        with unobserved():
            try:
                device, self._flat = self._flat.device, self._flat.to("cpu", non_blocking=True)
                self._arrival = StreamPosition(device)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                self._flat = host_copy(self._flat)

    def values(self) -> list[Tensor]:
        """On the host, each with a storage of its own, since `torch.save` writes all of a view's."""
        return list(map(host_copy, self._unflattened(host_copy(self._read()))))

    def views(self) -> list[Tensor]:
        """Each tensor's values, where the copy lies."""
        return self._unflattened(self._read())

    def differences(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """By index, the earlier values of the tensors that have others now."""
        later = FlatCopy(tensors, self._on_host)
        with unobserved():
            copies = [one._read() if one._flat.is_cpu else QueuedCopy(one._flat) for one in (self, later)]
            before, now = (one if isinstance(one, Tensor) else one.read() for one in copies)
            if self._shapes == later._shapes and has_same_values(before, now):
                return {}
            pairs = enumerate(zip(self._unflattened(before), later._unflattened(now), strict=True))
            return {index: old for index, (old, new) in pairs if not has_same_values(old, new)}

    def is_same_as(self, other: FlatCopy) -> bool:
        return self._shapes == other._shapes and has_same_values(self._read(), other._read())

    def _read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.wait()
        return self._flat

    def _unflattened(self, flat: Tensor) -> list[Tensor]:
        return list(map(Tensor.view, flat.split(list(map(torch.Size.numel, self._shapes))), self._shapes))


def _concatenated(tensors: Sequence[Tensor], shapes: Sequence[torch.Size], on_host: bool) -> Tensor:
    dimensions = set(map(len, shapes))
    # Flattening takes longer than the copy, and BatchNorm's buffers need none.
    parts = list(tensors if dimensions in ({0}, {1}) else map(Tensor.flatten, tensors))
    join = torch.stack if dimensions == {0} else torch.cat
    if on_host and (size := sum(map(torch.Size.numel, shapes))):
        dtype = _widest_dtype(tensors)
        return join(parts, out=torch.frombuffer(bytearray(size * dtype.itemsize), dtype=dtype))
    flat = join(parts)
    return flat.detach() if flat.requires_grad else flat


@torch.no_grad()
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


def _widest_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """They had one when they were grouped, but the step may have assigned to `.data` since."""
    dtypes: set[torch.dtype] = set(map(_dtype, tensors))
    return reduce(torch.promote_types, dtypes)


class Samples:
    """About `count` values from all over each of some dense tensors, which it does not keep alive."""

    def __init__(
        self, tensors: Sequence[Tensor], count: int, on_host: bool, any_layout: bool = False
    ) -> None:
        self._count, self._any_layout = count, any_layout
        # The values follow the order in memory, which `x.data = x.data.t()` leaves as it is.
        self._strides = list(map(Tensor.stride, tensors))
        self._groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, kind in enumerate(map(_kind_of, tensors)):
            self._groups.setdefault(kind, []).append(index)
        self._copies = {kind: FlatCopy(self._views(tensors, kind), on_host) for kind in self._groups}

    def changed(self, tensors: Sequence[Tensor], waits: bool = True) -> set[int]:
        """The indices of those that show a write. Unless it `waits`, the values on a GPU are left out."""
        found = set(compress(range(len(tensors)), map(ne, map(Tensor.stride, tensors), self._strides)))
        for kind, copy in self._copies.items():
            if waits or kind[0].type == "cpu":
                found.update(
                    map(self._groups[kind].__getitem__, copy.differences(self._views(tensors, kind)))
                )
        return found

    def changed_in(self, later: Samples) -> set[int]:
        """The indices of those whose `later` samples differ. A move or a wider dtype is no write."""
        with unobserved():
            copies = self._copies.values(), later._copies.values()
            if self._groups == later._groups and all(map(FlatCopy.is_same_as, *copies)):
                return set()
            now = later._by_index()
            pairs = self._by_index().items()
            return {at for at, old in pairs if not has_same_values(old, now[at].to(old.dtype))}

    def move_to_host(self) -> None:
        for copy in self._copies.values():
            copy.move_to_host()

    def send_to_host(self) -> None:
        for copy in self._copies.values():
            copy.send_to_host()

    def _by_index(self) -> dict[int, Tensor]:
        groups = (zip(self._groups[kind], copy.views(), strict=True) for kind, copy in self._copies.items())
        return dict(chain.from_iterable(groups))

    def _views(self, tensors: Sequence[Tensor], kind: tuple[torch.device, torch.dtype]) -> list[Tensor]:
        with unobserved():
            views = samples_of(map(tensors.__getitem__, self._groups[kind]), self._count, self._any_layout)
            # One whose memory the step has replaced by some of another kind counts as empty.
            return [one if _kind_of(one) == kind else one.new_empty(0).to(*kind) for one in views]


def samples_of(tensors: Iterable[Tensor], count: int, any_layout: bool = False) -> list[Tensor]:
    """About `count` values of each, or none if a library has freed its memory."""
    views = []
    for tensor in tensors:
        try:
            views.append(sampled(tensor, count, any_layout))
        except RuntimeError:
            if not is_freed(tensor):
                raise
            views.append(tensor.detach().new_empty(0))
    return views
