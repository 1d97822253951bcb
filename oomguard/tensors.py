"""Inspect tensors: their kind, their autograd graph, whether they have changed, and their values on a GPU."""

from __future__ import annotations

import functools
import itertools
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_KEPT_WHOLE = 1024  # An array of up to this many elements is its own checksum.
_SAMPLED = 256  # About this many elements of a larger one are kept beside its sum.
_version = attrgetter("_version")
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    return list(chain.from_iterable(groups))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def leaves_of(nodes: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these autograd nodes gives a gradient."""
    return (node.variable for node in nodes_below(nodes) if type(node).__name__ == "AccumulateGrad")


def nodes_below(nodes: Sequence[Any]) -> Iterator[Any]:
    """These autograd nodes, and all that a backward pass from them reaches."""
    pending = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def is_dense(array: Any) -> bool:
    """False for sparse and nested tensors. NumPy's arrays are all dense."""
    return not isinstance(array, Tensor) or (array.layout == torch.strided and not array.is_nested)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, of no subclass, and not made in inference mode."""
    return type(tensor) in PLAIN_TENSORS and is_dense(tensor) and not tensor.is_inference()


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs operators its own way, and so may have no memory of its own."""
    return kind_overrides_dispatch(type(tensor))


def kind_overrides_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def without_subclass(tensor: Tensor) -> Tensor:
    """The plain tensor inside a subclass that only adds attributes, as MONAI's `MetaTensor` does."""
    if type(tensor) in PLAIN_TENSORS or overrides_dispatch(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share memory, as in a broadcast mask. It cannot be written, and its copy is large."""
    return any(size > 1 and not stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def version(tensor: Tensor) -> int:
    """The count of in-place writes. It misses those through `.data` and those in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares the version of `tensor` and none of its memory."""
    counter = tensor.detach()
    if is_plain(tensor) and not torch.is_inference_mode_enabled():  # There, new data would have no version.
        counter.data = tensor.new_empty(0)
    return counter


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors view this storage, including those that only C++ holds."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # One reference is `storage` itself.


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """A faster `version` for many tensors, none of which was made in inference mode."""
    return list(map(_version, tensors))


def as_bits(tensor: Tensor) -> Tensor:
    """A view of the tensor as integers of the same width. A complex number becomes two."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.element_size()])


def sampled(tensor: Tensor, count: int, any_layout: bool = False) -> Tensor:
    """A vector of about `count` values from all over this rank's shard. Nothing more is ever copied.

    The values follow the order in memory, unless `any_layout` asks for a sample that ignores the strides.
    """
    tensor = without_subclass(tensor).detach()
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values().flatten()
    if not (tensor.is_contiguous() or any_layout):
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    step = tensor.numel() // count | 1  # An odd step does not keep to one column of an even width.
    if step == 1 or tensor.ndim == 1 or tensor.is_contiguous():
        return tensor.flatten()[::step]
    positions = torch.arange(0, tensor.numel(), step, device=tensor.device)  # `flatten` would copy it all.
    # `take` has no kernel for some dtypes, such as float8.
    return (tensor if tensor.is_complex() else as_bits(tensor)).take(positions).view(tensor.dtype)


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """The index in its storage of a dense tensor's first element, and of the one after its last."""
    steps = ((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first, first + sum(steps) + 1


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
    """A checksum adds up the bits, not the values: that is exact in any order, and NaN equals itself.

    The sample beside it shows what a sum cannot: flips, shuffles and negation.
    """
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
    bits = as_bits(array.as_subclass(Tensor).resolve_conj().resolve_neg())
    if bits.numel() <= _KEPT_WHOLE:
        return (bits.clone(),)
    return bits.sum(dtype=bits.dtype), sampled(bits, _SAMPLED).clone()  # A wider sum would copy the tensor.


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
    if (block := _innermost()) is None or not block.pending:
        return
    tensors = block.pending if among is None else among
    wanted = {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}
    due = {id(tensor) for tensor in block.pending if is_plain(tensor) and tensor.untyped_storage() in wanted}
    increment_version([tensor for tensor in block.pending if id(tensor) in due])
    block.pending = [tensor for tensor in block.pending if id(tensor) not in due]


def _innermost() -> counting_writes | None:
    """This thread's innermost block. On a GPU, backward runs on another thread, and takes the newest."""
    thread, in_backward = threading.get_ident(), torch._C._current_graph_task_id() != -1
    blocks = _open[::-1]
    own = next((block for block in blocks if block.thread == thread), None)
    return blocks[0] if own is None and in_backward and blocks else own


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


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_METADATA = names(
    "shape size ndim dim ndimension numel nelement __len__ dtype itemsize element_size nbytes is_complex "
    "is_floating_point device get_device is_cuda is_cpu is_meta is_mps is_xpu layout is_sparse is_nested "
    "is_quantized is_mkldnn is_inference requires_grad is_leaf grad_fn _version __hash__"
)

P = TypeVar("P", bound="Placeholder")


def function_name(function: Callable[..., Any]) -> str:
    """The name of a torch function, a tensor's method, or the attribute that is being read."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]


class Placeholder(Tensor):
    """A tensor with no memory. It answers questions about its metadata, and hands other uses to `on_use`."""

    @classmethod
    def shaped(cls: type[P], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> P:
        return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_hidden_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """It has reached an operator past Python, where autograd has already taken it for a real tensor."""
        return self.on_use(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _first(cls, args, kwargs).on_use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _first(cls, args, kwargs).on_hidden_use(func, args, kwargs or {})


def _first(kind: type[P], args: Any, kwargs: Any) -> P:
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, kind))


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
    """A copy to the host of a vector or a single number, which is only waited for when it is read.

    Each `.item()` makes the host wait until the device has done all its work, and the device then idles until
    the host has queued more. A copy to pinned memory is only queued, so make them all, and then read them.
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


class Scalars:
    """Reads tensors of one element. All that were prefetched share one wait for the device."""

    def __init__(self) -> None:
        # By the tensor's id. Holds each tensor, so that its id is not reused, and its version.
        self._copies: dict[int, tuple[Tensor, int, HostCopy]] = {}

    def prefetch(self, values: Iterable[object]) -> None:
        """Start to copy the tensors of one element, and ignore the other values."""
        for value in values:
            if isinstance(value, Tensor) and is_dense(value) and value.numel() == 1 and not value.is_meta:
                known = self._copies.get(id(value))
                if known is None or known[1] != version(value):
                    self._copies[id(value)] = value, version(value), HostCopy(value)

    def read_all(self, values: Sequence[Any]) -> list[Any]:
        """The values, with each tensor of one element replaced by a Python number."""
        self.prefetch(values)
        return [self._copies[id(one)][2].item() if id(one) in self._copies else one for one in values]


def _values_of(tensor: Tensor) -> list[Any]:
    return [tensor.item()] if tensor.numel() == 1 else tensor.tolist()
