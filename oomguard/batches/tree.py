"""Take nested containers apart into a tree, and build new containers of the same types from it.

The tree records what each container held at one moment, so later changes to the containers do not affect it.
torch's pytree would not do: it does not open a `BatchEncoding`, a plain dataclass or a subclass of `dict`,
and it cannot follow samples that refer to one another, as the nodes of a graph do.
"""

from __future__ import annotations

import copy
import dataclasses
import datetime
import enum
import math
import numbers
import os
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import libraries
from oomguard.errors import CannotRecover
from oomguard.objects import PLAIN_TYPES, Slots, is_array, is_instance
from oomguard.tensors import extent_of, is_dense

# The keys that lead from a batch or an output to one of its fields.
Path = tuple[Any, ...]

_ATOMS = (
    *(str, bytes, numbers.Number, enum.Enum, os.PathLike, datetime.date, datetime.timedelta, uuid.UUID),
    *(type, types.ModuleType, slice, set, frozenset, torch.Size, torch.dtype, torch.device, torch.Generator),
)


class CannotSplit(CannotRecover):
    """A batch cannot be cut, or its outputs cannot be joined. The message names the field and the fix."""


def is_number(value: Any) -> bool:
    if is_array(value):
        return bool(value.ndim == 0)
    return isinstance(value, numbers.Number) or is_instance(value, "numpy", "bool_")


def is_atom(value: object) -> bool:
    """Whether this is a single value, with no samples inside it."""
    if type(value) in PLAIN_TYPES or isinstance(value, _ATOMS):
        return True
    return is_instance(value, "numpy", "generic") or (callable(value) and not hasattr(value, "__getitem__"))


def element_count(array: Any) -> int:
    return int(array.numel() if isinstance(array, torch.Tensor) else array.size)


def field_name(path: Path, root: str = "batch") -> str:
    """The name of a field in messages, such as `labels`, `targets[0].boxes` or `batch[1]`."""
    name = "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)
    return name[1:] if name.startswith(".") else root + name


def last_name(path: Path) -> str:
    return path[-1].lower() if path and isinstance(path[-1], str) else ""


@dataclass(slots=True, eq=False)
class Branch:
    """One container in a tree. Its children are branches, links or leaves."""

    type: Any
    keys: Sequence[Any]
    children: list[Any]
    # Puts children into an empty container. For a tuple it takes only the children, and returns the tuple.
    fill: Callable[..., Any]
    plain: bool  # It holds only numbers, strings and None. Long lists of these are never walked.
    size: float = math.inf  # How many nodes a walk visits. Infinite if it is unfinished or holds a link.

    @property
    def is_sequence(self) -> bool:
        """Whether the children have positions and no names, so that they may be fields or samples."""
        return isinstance(self.keys, range)

    def members(self) -> dict[Any, Any]:
        return dict(zip(self.keys, self.children, strict=True))

    def rebuild(self, children: list[Any]) -> Any:
        """A new container of this type that holds `children`."""
        if issubclass(self.type, tuple):
            return self.fill(children)
        container, storage = _empty(self.type)
        self.fill(storage, children)
        return container


def opened(value: Any) -> Branch | None:
    """A branch whose children are the container's own items, or None if `value` is no container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return _branch(kind, range(len(value)), list(value), tuple if kind is tuple else list.extend)
    if kind is dict or kind is MappingProxyType:
        keys, items = list(value), list(value.values())
        return _branch(kind, keys, items, lambda new, values: new.update(zip(keys, values, strict=True)))
    if is_array(value) or is_atom(value):
        return None
    if isinstance(value, tuple | list):
        names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
        state = attributes(value)
        fill = partial(_new_tuple, kind, state) if isinstance(value, tuple) else partial(_fill_list, state)
        return _branch(kind, names if len(names) == len(value) else range(len(value)), list(value), fill)
    if isinstance(value, Mapping):
        return _opened_mapping(value)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace) or is_cache(kind):
        state = attributes(value)
        return _branch(kind, list(state), list(state.values()), partial(_fill_record, list(state)))
    return None


def attributes(value: Any) -> dict[str, Any]:
    return {**getattr(value, "__dict__", {}), **Slots(value)}


def is_cache(kind: type) -> bool:
    """Whether this is a Transformers key-value cache, or a layer of one."""
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def _branch(kind: type, keys: Sequence[Any], children: list[Any], fill: Callable[..., Any]) -> Branch:
    return Branch(kind, keys, children, fill, PLAIN_TYPES.issuperset(map(type, children)))


def _opened_mapping(value: Mapping[Any, Any]) -> Branch | None:
    """Open a subclass of dict, or a wrapper of one like `BatchEncoding`. Attributes count as fields."""
    kind, state, store = type(value), attributes(value), None
    if isinstance(value, dict):
        items = dict(value.items())
    else:  # `store` names the attribute that holds the items.
        store = next((n for n, v in state.items() if isinstance(v, dict) and list(v) == list(value)), None)
        if store is None:
            return None
        items = dict(state.pop(store))
    if isinstance(value, defaultdict):
        state["default_factory"] = value.default_factory
    skipped = {*items, "skip_tensor_conversion"}  # The latter is a `BatchFeature`'s list of keys.
    extra = {name: held for name, held in state.items() if name not in skipped and not is_atom(held)}
    own_dict = getattr(value, "__dict__", None) is value  # The idiom `self.__dict__ = self`.
    keys = list(items)

    def fill(new: Any, children: list[Any]) -> None:
        new_items = dict(zip(keys, children, strict=False))
        new_state = {name: new_items.get(name, held) for name, held in state.items()}
        new_state.update(zip(extra, children[len(keys) :], strict=True))
        if store is not None:
            new_state[store] = new_items
        else:
            base: Any = OrderedDict if isinstance(new, OrderedDict) else dict
            for key, item in new_items.items():
                base.__setitem__(new, key, item)
        _with_attributes(new, {"__dict__": new} if own_dict else new_state)

    return _branch(kind, [*items, *extra], [*items.values(), *extra.values()], fill)


def _empty(kind: Any) -> tuple[Any, Any]:
    """An empty container, and the object to fill. No constructor or `__post_init__` converts values again."""
    if kind is MappingProxyType:
        items: dict[Any, Any] = {}
        return MappingProxyType(items), items
    base = dict if issubclass(kind, dict) else list if issubclass(kind, list) else kind
    new = base.__new__(kind)
    return new, new


def _clear(container: Any) -> None:
    if isinstance(container, list | dict):
        container.clear()
    getattr(container, "__dict__", {}).clear()
    Slots(container).clear()


def _fill_list(state: dict[str, Any], new: list[Any], children: list[Any]) -> None:
    list.extend(_with_attributes(new, state), children)


def _fill_record(names: list[str], new: Any, children: list[Any]) -> None:
    _with_attributes(new, dict(zip(names, children, strict=True)))


def _new_tuple(kind: Any, state: dict[str, Any], children: list[Any]) -> Any:
    if hasattr(kind, "n_sequence_fields"):  # A named tuple made in C, such as `torch.max` returns.
        return kind(children)
    return _with_attributes(tuple.__new__(kind, children), state)


def _with_attributes(new: Any, state: dict[str, Any]) -> Any:
    for name, held in state.items():
        object.__setattr__(new, name, held)  # Also works on a frozen dataclass.
    return new


MAX_DEPTH = 32
# A container that occurs twice is a branch in both places, so that it can be cut like any other. Repeats
# of repeats would multiply, so larger ones draw on an allowance, and become links once that is used up.
_SMALL_BRANCH = 32
_ALLOWANCE = 4096
_ALLOWANCE_PER_CHILD = 4


@dataclass(slots=True, eq=False)
class Link:
    """A reference to a branch that keeps the tree free of cycles and of great depth."""

    branch: Branch
    original: Any  # The user's own container.
    is_first: bool = False  # The branch lay too deep, and occurs nowhere else in the tree.


def tree_of(value: Any) -> Any:
    """Take `value` apart, opening each container once. A value that is no container is its own tree."""
    return value if isinstance(value, Tensor) else _TreeMaker(value).tree


class _TreeMaker:
    """Makes the tree of one value, depth first, and remembers the containers that it has opened."""

    def __init__(self, value: Any) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}  # Holds each value, so that its id is not reused.
        self._too_deep: list[Branch] = []
        self._allowance: float = _ALLOWANCE
        self.tree = self._node(value, 0)
        while self._too_deep:
            self._descend(self._too_deep.pop(), 0)

    def _node(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor) or type(value) in PLAIN_TYPES:
            return value
        if id(value) in self._seen:
            _, node = self._seen[id(value)]
            if isinstance(node, Branch) and node.size > _SMALL_BRANCH:
                if node.size > self._allowance:
                    return Link(node, value)
                self._allowance -= node.size
            return node
        library = libraries.of(value)
        node = library.shallow_copy(value) if library else opened(value) or value
        self._seen[id(value)] = value, node
        if isinstance(node, Branch):
            if depth == MAX_DEPTH:
                self._too_deep.append(node)
                return Link(node, value, is_first=True)
            self._descend(node, depth)
        return node

    def _descend(self, branch: Branch, depth: int) -> None:
        size: float = 1
        if not branch.plain:
            self._allowance += _ALLOWANCE_PER_CHILD * len(branch.children)
            branch.children = [self._node(child, depth + 1) for child in branch.children]
            for child in branch.children:
                size += child.size if type(child) is Branch else math.inf if type(child) is Link else 1
        branch.size = size


def unlinked(node: Any) -> Any:
    """The branch that a link refers to, or else the node itself."""
    return node.branch if isinstance(node, Link) else node


def leaves(node: Any, with_plain: bool = False) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each leaf. Those in plain branches, which may be long, only on request."""
    waiting: list[tuple[Path, Any]] = [((), node)]
    while waiting:
        path, node = waiting.pop()
        if type(node) is Link:
            if node.is_first:
                waiting.append((path[:MAX_DEPTH], node.branch))  # Or a long chain would give long paths.
        elif type(node) is not Branch:
            yield path, node
        elif with_plain or not node.plain:
            members = zip(reversed(node.keys), reversed(node.children), strict=True)
            waiting += [((*path, key), child) for key, child in members]


def _fresh(leaf: Any) -> Any:
    library = libraries.of(leaf)
    return library.shallow_copy(leaf) if library else leaf


class Builder:
    """Builds new containers from a tree. What the originals shared, the copies share, cycles included."""

    def __init__(self, convert: Callable[[Any], Any] = _fresh) -> None:
        self._convert = convert
        self._built: dict[int, Any] = {}  # By the id of the node.
        # Containers are made empty and filled later, so that they can refer to one another.
        self._unfilled: list[tuple[Branch, Any]] = []

    def build(self, node: Any) -> Any:
        built = self._start(node)
        while self._unfilled:
            branch, storage = self._unfilled.pop()
            branch.fill(storage, self._children(branch))
        return built

    def refill(self, container: Any, tree: Any) -> None:
        """Put the contents of a tree back into the container that it was made from."""
        self._reuse(container, tree)
        self.build(tree)

    def _reuse(self, container: Any, node: Any) -> None:
        if library := libraries.of(container):
            library.refill(container, _fresh(node))
        elif isinstance(node, Branch) and id(node) not in self._built:
            self._built[id(node)] = container
            if isinstance(container, tuple):
                for item, child in zip(container, node.children, strict=True):
                    self._reuse(item, child)
            elif node.type is not MappingProxyType:
                _clear(container)
                self._unfilled.append((node, container))

    def _children(self, branch: Branch) -> list[Any]:
        return branch.children if branch.plain else list(map(self._start, branch.children))

    def _start(self, node: Any) -> Any:
        node = node.branch if type(node) is Link else node
        if id(node) not in self._built:
            if type(node) is not Branch:
                self._built[id(node)] = self._convert(node)
            elif issubclass(node.type, tuple):
                self._build_tuple(node)
            else:
                self._built[id(node)], storage = _empty(node.type)
                self._unfilled.append((node, storage))
        return self._built[id(node)]

    def _build_tuple(self, outermost: Branch) -> None:
        """A tuple cannot be filled later, so the tuples inside it come first, however deep they lie."""
        waiting = [(outermost, False)]
        while waiting:
            branch, is_ready = waiting.pop()
            if is_ready:
                self._built[id(branch)] = branch.fill(self._children(branch))
            elif id(branch) not in self._built:
                waiting.append((branch, True))
                inner = map(unlinked, () if branch.plain else branch.children)
                waiting += [(b, False) for b in inner if type(b) is Branch and issubclass(b.type, tuple)]


def build(tree: Any, convert: Callable[[Any], Any] = _fresh) -> Any:
    """New containers around the converted leaves of a tree."""
    return Builder(convert).build(tree)


_MAX_SEARCHED = 2000  # Values looked at inside one object of unknown layout, nearest first.
FLAT_TYPES = PLAIN_TYPES | {torch.Tensor}


def arrays_in(leaf: Any, seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Search a leaf, which may be an object of any class, for tensors and NumPy arrays.

    Searches that share `seen` visit each object only once between them.
    """
    waiting: deque[tuple[Path, Any]] = deque([((), leaf)])
    seen = set() if seen is None else seen
    limit = len(seen) + _MAX_SEARCHED
    while waiting and len(seen) < limit:
        path, value = waiting.popleft()
        if is_array(value):
            yield path, value
        elif library := libraries.of(value):
            yield from (((*path, *inner), array) for inner, array in library.arrays(value))
        elif id(value) not in seen and not is_atom(value) and not isinstance(value, Link):
            seen.add(id(value))
            branch = opened(value)
            if branch is None or not branch.plain:
                members = attributes(value) if branch is None else branch.members()
                waiting.extend(((*path, key), child) for key, child in members.items())


def tensors(data: Any) -> Iterator[torch.Tensor]:
    """All the tensors in a batch or an output."""
    kind, seen = type(data), set[int]()
    found = data.values() if kind is dict else data if kind is list or kind is tuple else (data,)
    if FLAT_TYPES.issuperset(map(type, found)):
        return iter([value for value in found if type(value) is torch.Tensor])
    arrays = (array for _, leaf in leaves(tree_of(data)) for _, array in arrays_in(leaf, seen))
    return (array for array in arrays if isinstance(array, torch.Tensor))


# Copies of a batch or an output, with its tensors moved, cloned or detached.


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
