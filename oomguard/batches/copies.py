"""Finds the tensors in a batch or an output, and copies it with them moved, cloned or detached."""

from __future__ import annotations

import copy
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.tree import Link, Path, attributes, build, field_name, is_atom, leaves, opened, tree_of
from oomguard.objects import PLAIN_TYPES, is_array
from oomguard.tensors import as_bits, extent_of, is_dense, sampled

MAX_SEARCHED = 2000  # Values looked at inside one object of unknown layout, nearest first.
_FLAT_TYPES = PLAIN_TYPES | {torch.Tensor}


def arrays_in(leaf: Any, seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Search a leaf, which may be an object of any class, for tensors and NumPy arrays.

    Searches that share `seen` visit each object only once between them.
    """
    waiting: deque[tuple[Path, Any]] = deque([((), leaf)])
    seen = set() if seen is None else seen
    limit = len(seen) + MAX_SEARCHED
    while waiting and len(seen) < limit:
        path, value = waiting.popleft()
        if is_array(value):
            yield path, value
        elif library := libraries.of(value):
            yield from (((*path, *inner), array) for inner, array in library.arrays(value))
        elif id(value) not in seen and not is_atom(value) and not isinstance(value, Link):
            seen.add(id(value))
            waiting.extend(((*path, key), child) for key, child in _contents(value))


def tensors(data: Any) -> Iterator[torch.Tensor]:
    kind, seen = type(data), set[int]()
    found = data.values() if kind is dict else data if kind is list or kind is tuple else (data,)
    if _FLAT_TYPES.issuperset(map(type, found)):
        return iter([value for value in found if type(value) is torch.Tensor])
    arrays = (array for _, leaf in leaves(tree_of(data)) for _, array in arrays_in(leaf, seen))
    return (array for array in arrays if isinstance(array, torch.Tensor))


def to_device(data: Any, device: torch.device | str, non_blocking: bool = False) -> Any:
    """A copy of `data` with its tensors on the device, or `data` itself if they are all there already."""
    target = torch.device(device)

    def is_elsewhere(value: Any) -> bool:
        places = (tensor.device for tensor in tensors(value))
        return any(at.type != target.type or target.index not in (None, at.index) for at in places)

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(target, non_blocking=non_blocking)
        if not is_elsewhere(leaf):
            return leaf
        if not hasattr(leaf, "to"):
            return _converted(leaf, moved)
        own = copy.copy(leaf)  # Many `to` methods work in place, and some return nothing.
        result = own.to(target, non_blocking=non_blocking) if libraries.of(leaf) else own.to(target)
        return own if result is None else result

    return build(tree_of(data), moved) if is_elsewhere(data) else data


def cloned(data: Any) -> Any:
    """A copy that shares no memory and no autograd graph with `data`. Tensors that overlapped still do."""
    shared = _clones_of_overlapping(tensors(data))

    def clone(array: Any) -> Any:
        return shared[id(array)] if id(array) in shared else _clone(array)

    return build(tree_of(data), lambda leaf: _converted(leaf, clone))


def detached(output: Any) -> Any:
    """A copy of the structure whose tensors are detached from the autograd graph."""
    # These two cases are nearly every step's, so they skip the tree.
    if type(output) is torch.Tensor:
        return output.detach()
    if type(output) is dict and _FLAT_TYPES.issuperset(map(type, output.values())):
        return {key: item.detach() if type(item) is torch.Tensor else item for key, item in output.items()}
    return build(tree_of(output), _detach)


def _detach(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    holds_graph = any(tensor.requires_grad for tensor in tensors(leaf))
    return _converted(leaf, _detach) if holds_graph else leaf


def _contents(value: Any) -> list[tuple[Any, Any]]:
    branch = opened(value)
    if branch is None:
        return list(attributes(value).items())
    return [] if branch.plain else list(zip(branch.keys, branch.children, strict=True))


def _clones_of_overlapping(found: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the `id` of each original. A write to `tokens[:, :-1]` must show in `tokens[:, 1:]`."""
    groups: defaultdict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in found:
        if type(tensor) is torch.Tensor and is_dense(tensor) and tensor.numel() and not tensor.is_quantized:
            groups[tensor.untyped_storage(), tensor.dtype][id(tensor)] = tensor
    clones = {}
    for group in groups.values():
        spans = sorted(map(extent_of, group.values()))
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            start, stop = spans[0][0], max(span[1] for span in spans)
            memory = next(iter(group.values())).detach().as_strided((stop - start,), (1,), start).clone()
            for key, one in group.items():
                view = memory.as_strided(one.shape, one.stride(), one.storage_offset() - start)
                clones[key] = view.detach().requires_grad_(one.requires_grad)
    return clones


def _clone(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy()


def _converted(leaf: Any, convert: Callable[[Any], Any]) -> Any:
    if is_array(leaf):
        return convert(leaf)
    if library := libraries.of(leaf):
        return library.apply(leaf, convert)
    # `deepcopy` treats the entries of its memo as already copied.
    memo = {id(array): convert(array) for _, array in arrays_in(leaf)}
    return copy.deepcopy(leaf, memo) if memo else leaf


def bytes_of(data: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(data))


# Notices that a step wrote into its batch, which would make a retry see other data.

KEPT_WHOLE = 1024  # An array of up to this many elements is its own checksum.
SAMPLED = 256  # About this many elements of a larger one are kept beside its sum.


class ChangeDetector:
    """Records the version or a checksum of each array in a tree. That never waits for the device.

    Give `versions` if the tree holds only tensors, and their versions were read earlier.
    """

    def __init__(self, tree: Any, versions: list[int] | None = None) -> None:
        self.arrays: list[tuple[Path, Any]] = []
        # Objects of unknown layout are not copied, so setting their attributes changes the batch too.
        self._objects: list[tuple[Path, Any, list[tuple[Path, Any]]]] = []
        seen: set[int] = set()
        for path, leaf in leaves(tree):
            if is_array(leaf):
                self.arrays.append((path, leaf))
            elif not is_atom(leaf):
                found = list(arrays_in(leaf, seen))
                self.arrays += [((*path, *inner), array) for inner, array in found]
                if libraries.of(leaf) is None:
                    self._objects.append((path, leaf, found))
        self._marks = [_mark(array) for _, array in self.arrays] if versions is None else [*zip(versions)]

    def changed_field(self) -> str | None:
        for (path, array), mark in zip(self.arrays, self._marks, strict=True):
            if not _same(mark, _mark(array)):
                return field_name(path)
        seen: set[int] = set()
        for path, holder, found in self._objects:
            now = dict(arrays_in(holder, seen))
            for inner, array in found:
                # The step may have linked the objects anew, so that an earlier search came by first.
                if now.get(inner) is not array and dict(arrays_in(holder)).get(inner) is not array:
                    return field_name((*path, *inner))
        return None


def _mark(array: Any) -> tuple[Any, ...]:
    if not isinstance(array, torch.Tensor):
        return _numpy_checksum(array)
    if not array.is_inference():
        return (array._version,)
    if array.is_nested:
        array = array.values()
    elif not is_dense(array):
        array = array._values() if array.is_sparse else array.values()
    return () if array.is_meta or array.is_quantized else _tensor_checksum(array)


def _tensor_checksum(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The bits are summed, not the values: that is exact in any order, and NaN equals itself."""
    tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    bits = as_bits(tensor)
    if bits.numel() <= KEPT_WHOLE:
        return (bits.clone(),)
    # A wider sum would copy the tensor. The sample shows what a sum cannot: flips, shuffles, negation.
    return bits.sum(dtype=bits.dtype), sampled(bits, SAMPLED).clone()


def _numpy_checksum(array: Any) -> tuple[Any, ...]:
    if array.size <= KEPT_WHOLE or array.dtype.kind not in "biuf" or array.itemsize > 8:
        return array.shape, zlib.crc32(array.tobytes())
    bits = array.view(f"u{array.itemsize}")
    step = array.size // SAMPLED | 1
    return array.shape, int(bits.sum(dtype=bits.dtype)), bits.flat[::step].tobytes()


def _same(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    return len(before) == len(after) and all(
        torch.equal(old, new) if isinstance(old, torch.Tensor) else old == new
        for old, new in zip(before, after, strict=True)
    )
