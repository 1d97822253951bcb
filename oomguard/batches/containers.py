"""Take nested containers apart, and build new ones of the same types."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch

from oomguard.batches import libraries
from oomguard.batches.leaves import Path, is_atom
from oomguard.introspection.objects import PLAIN_TYPES, Slots, is_array

MAX_DEPTH = 32  # What lies deeper, or contains itself, counts as an object of unknown layout.


@dataclass(slots=True)
class Branch:
    """What a container held at one moment. Its children are branches or leaves."""

    type: type
    keys: Sequence[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]
    plain: bool = False  # Only numbers, strings and None: long lists of these are never walked.

    @property
    def is_sequence(self) -> bool:
        """Whether the children have positions and no names, so that they may be fields or samples."""
        return isinstance(self.keys, range)


def snapshot(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """The value as a tree of branches, which later changes to its containers do not affect."""
    if isinstance(value, torch.Tensor) or type(value) in PLAIN_TYPES:
        return value
    if library := libraries.of(value):
        return library.shallow_copy(value)
    branch = opened(value) if len(ancestors) < MAX_DEPTH and id(value) not in ancestors else None
    if branch is None:
        return value
    if not branch.plain:
        ancestors = (*ancestors, id(value))
        branch.children = [snapshot(child, ancestors) for child in branch.children]
    return branch


def _fresh(leaf: Any) -> Any:
    library = libraries.of(leaf)
    return library.shallow_copy(leaf) if library else leaf


def build(node: Any, convert: Callable[[Any], Any] = _fresh) -> Any:
    """New containers around the converted leaves of a snapshot."""
    if not isinstance(node, Branch):
        return convert(node)
    if node.plain:
        return node.rebuild(node.children)
    return node.rebuild([build(child, convert) for child in node.children])


def refill(container: Any, node: Any) -> None:
    """Put the contents of a snapshot back into the very container that it was taken of."""
    if library := libraries.of(container):
        library.refill(container, build(node))
    elif isinstance(node, Branch) and isinstance(container, tuple):
        for item, child in zip(container, node.children, strict=True):
            refill(item, child)
    elif isinstance(node, Branch):
        fresh = build(node)
        if isinstance(container, list):
            container[:] = fresh
        elif isinstance(container, dict):
            _replace_items(container, fresh)
        if hasattr(container, "__dict__") and vars(container) is not container:
            _replace_items(vars(container), vars(fresh))
        _replace_items(Slots(container), Slots(fresh))


def _replace_items(mapping: MutableMapping[Any, Any], items: Mapping[Any, Any]) -> None:
    mapping.clear()
    for key, item in items.items():  # Transformers' outputs refuse `update`.
        mapping[key] = item


def leaves(node: Any, path: Path = (), with_plain: bool = False) -> Iterator[tuple[Path, Any]]:
    """The leaves of a snapshot. Those of plain containers, which may be long, only on request."""
    if not isinstance(node, Branch):
        yield path, node
    elif with_plain or not node.plain:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from leaves(child, (*path, key), with_plain)


def opened(value: Any) -> Branch | None:
    """One level of a container, or None for anything else."""
    kind = type(value)
    if kind is tuple or kind is list:
        return _branch(kind, range(len(value)), list(value), kind)
    if kind is dict or kind is MappingProxyType:
        keys = list(value)
        return _branch(kind, keys, list(value.values()), lambda new: kind(dict(zip(keys, new, strict=True))))
    if is_array(value) or is_atom(value):
        return None
    if isinstance(value, tuple | list):
        names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", ())
        rebuild = partial(_new_sequence, kind, attributes(value))
        return _branch(kind, names if len(names) == len(value) else range(len(value)), list(value), rebuild)
    if isinstance(value, Mapping):
        return _opened_mapping(value)
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace) or is_cache(kind):
        state = attributes(value)
        return _branch(kind, list(state), list(state.values()), partial(_new_record, kind, list(state)))
    return None


def attributes(value: Any) -> dict[str, Any]:
    return {**getattr(value, "__dict__", {}), **Slots(value)}


def is_cache(kind: type) -> bool:
    """Whether this is a Transformers key-value cache, or a layer of one."""
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def _branch(kind: type, keys: Sequence[Any], children: list[Any], rebuild: Callable[..., Any]) -> Branch:
    return Branch(kind, keys, children, rebuild, PLAIN_TYPES.issuperset(map(type, children)))


def _opened_mapping(value: Mapping[Any, Any]) -> Branch | None:
    """A subclass of dict, or a class that wraps one as `BatchEncoding` does. Attributes count as fields."""
    kind, state, store = type(value), attributes(value), None
    if isinstance(value, dict):
        items = dict(value.items())
    else:
        store = next((n for n, v in state.items() if isinstance(v, dict) and list(v) == list(value)), None)
        if store is None:
            return None
        items = dict(state.pop(store))
    if isinstance(value, defaultdict):
        state["default_factory"] = value.default_factory
    skipped = {*items, "skip_tensor_conversion"}  # The latter is a `BatchFeature`'s list of keys.
    extra = {name: held for name, held in state.items() if name not in skipped and not is_atom(held)}
    own_dict = getattr(value, "__dict__", None) is value
    shell = _MappingShell(kind, list(items), list(extra), state, store, own_dict)
    return _branch(kind, [*items, *extra], [*items.values(), *extra.values()], shell.fill)


@dataclass(slots=True)
class _MappingShell:
    """All of a mapping but its contents. Constructors are avoided: they convert, check and differ."""

    type: Any
    keys: list[Any]
    extra: list[str]
    state: dict[str, Any]
    store: str | None  # The attribute that holds the items, where the mapping is not itself a dict.
    own_dict: bool  # The idiom `self.__dict__ = self`.

    def fill(self, children: list[Any]) -> Any:
        items = dict(zip(self.keys, children, strict=False))
        state = {name: items.get(name, held) for name, held in self.state.items()}
        state.update(zip(self.extra, children[len(items) :], strict=True))
        if self.store is not None:
            state[self.store] = items
            return _new_record(self.type, list(state), list(state.values()))
        base: Any = OrderedDict if issubclass(self.type, OrderedDict) else dict
        new = base.__new__(self.type)
        for key, item in items.items():
            base.__setitem__(new, key, item)
        return _with_attributes(new, {"__dict__": new} if self.own_dict else state)


def _new_sequence(kind: Any, state: dict[str, Any], children: list[Any]) -> Any:
    if hasattr(kind, "n_sequence_fields"):  # A named tuple made in C, such as `torch.max` returns.
        return kind(children)
    if issubclass(kind, tuple):
        return _with_attributes(tuple.__new__(kind, children), state)
    new = list.__new__(kind)
    list.extend(new, children)
    return _with_attributes(new, state)


def _new_record(kind: Any, names: list[str], children: list[Any]) -> Any:
    return _with_attributes(kind.__new__(kind), dict(zip(names, children, strict=True)))


def _with_attributes(new: Any, state: dict[str, Any]) -> Any:
    for name, held in state.items():
        object.__setattr__(new, name, held)  # Also works on a frozen dataclass.
    return new
