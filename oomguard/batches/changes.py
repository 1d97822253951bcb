"""Notices that a step wrote into its batch, which would make a retry see other data."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.copies import arrays_in
from oomguard.batches.leaves import Path, field_name, is_atom
from oomguard.batches.tree import leaves
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import as_bits, is_dense, sampled

KEPT_WHOLE = 1024  # An array of up to this many elements is its own checksum.
SAMPLED = 256  # About this many elements of a larger one are kept beside its sum.


class Watch:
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
