"""Find the tensors in a batch or an output, and copy it with them moved, cloned or detached."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.containers import attributes, build, leaves, opened, snapshot
from oomguard.batches.leaves import Path, is_atom
from oomguard.introspection.objects import is_array

MAX_SEARCHED = 2000  # Values looked at inside one object of unknown layout, nearest first.


def arrays_in(leaf: Any) -> Iterator[tuple[Path, Any]]:
    """The tensors and NumPy arrays that a leaf is or holds, as far as they can be found."""
    waiting: deque[tuple[Path, Any]] = deque([((), leaf)])
    seen: set[int] = set()
    while waiting and len(seen) < MAX_SEARCHED:
        path, value = waiting.popleft()
        if is_array(value):
            yield path, value
        elif library := libraries.of(value):
            yield from (((*path, *inner), array) for inner, array in library.arrays(value))
        elif not is_atom(value) and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(((*path, key), child) for key, child in _contents(value))


def tensors(data: Any) -> Iterator[torch.Tensor]:
    for _, leaf in leaves(snapshot(data)):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        else:
            yield from (array for _, array in arrays_in(leaf) if isinstance(array, torch.Tensor))


def to_device(data: Any, device: torch.device | str, non_blocking: bool = False) -> Any:
    """`data` with its tensors on the device: the same object, if they all are there already."""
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

    return build(snapshot(data), moved) if is_elsewhere(data) else data


def cloned(data: Any) -> Any:
    """A copy that shares no memory and no graph with `data`."""
    return build(snapshot(data), lambda leaf: _converted(leaf, _clone))


def detached(output: Any) -> Any:
    """The same structure, with no hold on the autograd graph."""

    def released(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach()
        holds_graph = any(tensor.requires_grad for tensor in tensors(leaf))
        return _converted(leaf, released) if holds_graph else leaf

    return build(snapshot(output), released)


def _contents(value: Any) -> list[tuple[Any, Any]]:
    branch = opened(value)
    if branch is None:
        return list(attributes(value).items())
    return [] if branch.plain else list(zip(branch.keys, branch.children, strict=True))


def _clone(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy()


def _converted(leaf: Any, convert: Callable[[Any], Any]) -> Any:
    if is_array(leaf):
        return convert(leaf)
    if library := libraries.of(leaf):
        return library.apply(leaf, convert)
    # `deepcopy` takes what its memo holds as copied already.
    memo = {id(array): convert(array) for _, array in arrays_in(leaf)}
    return copy.deepcopy(leaf, memo) if memo else leaf
