"""Tell whether a tensor has been written to.

Its version counts writes in place, and is nearly free to read. It misses those through `.data` or NumPy, and
those in inference mode. Where they matter, a few `sampled` values or a `checksum` show them.
"""

from __future__ import annotations

import functools
import math
import threading
import zlib
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import increment_version

from oomguard.operators import unobserved
from oomguard.tensors import (
    PLAIN_TENSORS,
    as_bits,
    is_copy_on_write,
    is_dense,
    is_in_backward,
    is_plain,
    sampled,
)

_KEPT_WHOLE = 1024  # An array of up to this many elements is its own checksum.
_SAMPLED = 256  # About this many elements of a larger one are kept beside its sum.
_version = attrgetter("_version")


def version(tensor: Tensor) -> int:
    """The count of in-place writes. It misses those through `.data` and those in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares the version of `tensor` and none of its memory."""
    counter = tensor.detach()
    if is_plain(tensor) and not torch.is_inference_mode_enabled():  # There, new data would have no version.
        counter.data = tensor.new_empty(0)
    return counter


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """A faster `version` for many tensors."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # One was made in inference mode.
        return list(map(version, tensors))


def checksum(tensor: Tensor) -> Tensor:
    """Add up the tensor's bits as integers, which gives the same in any order. NaN then equals NaN."""
    with unobserved():
        bits = as_bits(tensor.detach())
        return bits.sum(dtype=bits.dtype)  # A wider sum would copy the tensor.


def checksums_by_position(tensor: Tensor) -> Tensor:
    """Like `checksum`, for the rows and columns of a contiguous tensor laid out as a square.

    They also show values that have only changed places, as in a mask of constant sparsity.
    """
    with unobserved():
        bits = as_bits(tensor.detach().flatten()).flatten()
        side = math.isqrt(len(bits))
        square, rest = bits[: side**2].view(side, side), bits[side**2 :]
        return torch.cat([square.sum(0, dtype=bits.dtype), square.sum(1, dtype=bits.dtype), rest])


class WriteDetector:
    """Tells whether a tensor or a NumPy array has been written to. Building one never waits for the device.

    It compares the version. An inference tensor and a NumPy array have none, and get a checksum. The version
    misses writes through `.data` or `.numpy()`, and a large array's checksum a reordering of a few elements.
    """

    def __init__(self, array: Any, earlier_version: int | None = None) -> None:
        self.array = array
        self._before = _fingerprint(array) if earlier_version is None else (earlier_version,)

    def has_changed(self) -> bool:
        now = _fingerprint(self.array)
        return len(now) != len(self._before) or not all(
            torch.equal(old, new) if isinstance(old, Tensor) else old == new
            for old, new in zip(self._before, now, strict=True)
        )


def _fingerprint(array: Any) -> tuple[Any, ...]:
    """The sample beside the checksum shows what a sum cannot: flips, shuffles and negation."""
    if not isinstance(array, Tensor):
        if array.size <= _KEPT_WHOLE or array.dtype.kind not in "biuf" or array.itemsize > 8:
            return array.shape, zlib.crc32(array.tobytes())
        bits = array.view(f"u{array.itemsize}")
        return array.shape, int(bits.sum(dtype=bits.dtype)), bits.flat[:: bits.size // _SAMPLED | 1].tobytes()
    if not array.is_inference():
        return (array._version,)
    if not is_dense(array):
        array = array._values() if array.is_sparse else array.values()
    if array.is_meta or array.is_quantized:
        return ()
    bits = as_bits(array.as_subclass(Tensor))
    if bits.numel() <= _KEPT_WHOLE:
        return (bits.clone(),)
    return checksum(bits), sampled(bits, _SAMPLED).clone()


_COUNTING_KEY = torch.DispatchKey.ADInplaceOrView  # The stage of the dispatcher that counts writes.
_library = torch.library.Library("aten", "IMPL")
_open: list[counting_writes] = []  # The innermost last.


class counting_writes:
    """By the end of this block, every foreach operator in it has added one to its tensors' versions.

    torch's dispatcher counts the writes of an ordinary in-place operator, on every device. An operator over a
    list of tensors is left to count its own, and on CUDA some do not, such as `_foreach_lerp_` and
    `_foreach_zero_`. Those get a kernel that does it for them.

    Autograd refuses a saved tensor whose version has moved, and a step must run as it does without a
    guard. So the missing counts are added only at the end, or by `count_pending_writes`.

    It is a class and not a generator, which is slower, because every step enters it.
    """

    def __init__(self, device: torch.device) -> None:
        add_missing_kernels(device)
        self.thread = threading.get_ident()
        self.pending: list[Tensor] = []

    def __enter__(self) -> None:
        _open.append(self)

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        if self.pending:
            increment_version(self.pending)
            self.pending = []


def count_pending_writes(among: Iterable[Tensor] | None = None) -> None:
    """Bring these tensors' versions up to date now, or every tensor's."""
    if (block := _innermost()) is not None and block.pending:
        increment_version(due := _sharing_memory(block.pending, block.pending if among is None else among))
        counted = set(map(id, due))
        block.pending = [tensor for tensor in block.pending if id(tensor) not in counted]


def written_since(tensors: Sequence[Tensor], versions: list[int]) -> list[Tensor]:
    """Those that no longer have these versions, or will not once the pending writes are counted."""
    now, block = versions_of(tensors), _innermost()
    counted = [] if now == versions else list(compress(tensors, map(ne, now, versions)))
    return counted + _sharing_memory(tensors, block.pending) if block and block.pending else counted


def _sharing_memory(tensors: Iterable[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    storages = {one.untyped_storage() for one in others if is_plain(one)}
    return [one for one in tensors if is_plain(one) and one.untyped_storage() in storages]


def _innermost() -> counting_writes | None:
    """This thread's innermost block. On a GPU, backward runs on another thread, and takes the newest."""
    thread, blocks = threading.get_ident(), _open[::-1]
    own = next((block for block in blocks if block.thread == thread), None)
    return blocks[0] if own is None and blocks and is_in_backward() else own


@functools.cache
def foreach_writers() -> tuple[OpOverload, ...]:
    """Every in-place foreach operator of this torch."""
    names = (name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_"))
    packets = (getattr(torch.ops.aten, name) for name in names)
    return tuple(getattr(packet, overload) for packet in packets for overload in packet.overloads())


def is_counted(operator: OpOverload) -> bool:
    """Whether versions show this operator's writes, inside `counting_writes`."""
    return operator in foreach_writers() or operator.has_kernel_for_dispatch_key(_COUNTING_KEY)


@functools.cache
def add_missing_kernels(device: torch.device) -> None:
    """Find out by running them which operators need a kernel on this device. On a CPU none does."""
    if device.type in ("cpu", "meta"):
        return
    with torch.inference_mode(False), torch.no_grad():
        for operator in foreach_writers():
            if not _counts_its_writes(operator, device):
                _add_kernel(operator)


def _counts_its_writes(operator: OpOverload, device: torch.device) -> bool:
    empty = torch.empty(0, dtype=torch.float32, device=device)  # Takes no memory, and launches no kernel.
    samples = {"List[Tensor]": [empty], "List[number]": [1.0], "number": 1.0}
    required = [str(one.type) for one in operator._schema.arguments if not one.has_default_value()]
    try:
        operator(*(samples[kind] for kind in required))
    except (KeyError, RuntimeError):  # An operator that cannot be asked in this way is not trusted.
        return False
    return version(empty) > 0


def _add_kernel(operator: OpOverload) -> None:
    def kernel(keys: Any, written: list[Tensor], *args: Any, **kwargs: Any) -> None:
        counter = _innermost()
        are_plain = bool(written) and type(written[0]) in PLAIN_TENSORS and is_dense(written[0])
        watched = counter is not None and bool(written) and type(written[0]) in PLAIN_TENSORS
        before = version(written[0]) if watched else None
        operator.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, written, *args, **kwargs)
        if counter is not None and watched and version(written[0]) == before:
            counter.pending += written
        if are_plain and not torch._C._len_torch_dispatch_stack() and is_copy_on_write(written[0]):
            for tensor in written:  # Another thread is paging, and knows of a write only by this request.
                tensor.data_ptr()

    if not operator.has_kernel_for_dispatch_key(_COUNTING_KEY):
        _library.impl(operator, kernel, _COUNTING_KEY.name, with_keyset=True)
