"""Opens one container of any supported type, and makes a new one of the same type."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from oomguard.batches.leaves import is_atom
from oomguard.introspection.objects import PLAIN_TYPES, Slots, is_array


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

    def rebuild(self, children: list[Any]) -> Any:
        """A new container of this type that holds `children`."""
        if issubclass(self.type, tuple):
            return self.fill(children)
        container, storage = empty(self.type)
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


def empty(kind: Any) -> tuple[Any, Any]:
    """An empty container, and the object to fill. Constructors are avoided, since they convert and check."""
    if kind is MappingProxyType:
        items: dict[Any, Any] = {}
        return MappingProxyType(items), items
    base = dict if issubclass(kind, dict) else list if issubclass(kind, list) else kind
    new = base.__new__(kind)
    return new, new


def clear(container: Any) -> None:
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
