"""Copy a batch or an output with its tensors moved, cloned or detached."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.tree import FLAT_TYPES, arrays_in, build, tensors, tree_of
from oomguard.objects import is_array
from oomguard.tensors import extent_of, is_dense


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
    if type(output) is dict and FLAT_TYPES.issuperset(map(type, output.values())):
        return {key: item.detach() if type(item) is torch.Tensor else item for key, item in output.items()}
    return build(tree_of(output), _detach)


def _detach(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    holds_graph = any(tensor.requires_grad for tensor in tensors(leaf))
    return _converted(leaf, _detach) if holds_graph else leaf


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
