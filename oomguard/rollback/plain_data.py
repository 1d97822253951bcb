"""Save the attributes that hold only plain data once, and not before every batch.

Most of what a model holds never changes: configs, lists of names, sizes. Walking it in Python would be most
of a healthy step's cost. Comparing it by identity is done in C, and shows that the last copy is still good.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Set
from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.objects import PLAIN_TYPES
from oomguard.rollback.attribute_saver import LIMITS, AttributeSaver
from oomguard.rollback.objects import Place, Saved

Attribute = tuple[nn.Module, str]

_STOCK_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


class PlainDataCache:
    """Holds the latest `PlainData` of one model, and replaces it when it is out of date."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._changing: Set[tuple[str, str]] = set()
        self._latest: PlainData | None = None

    def up_to_date(self) -> PlainData:
        latest = self._latest
        if latest is None or not latest.is_current():
            changed = [] if latest is None else latest.changed_attributes()
            self._changing = self._changing | {(self._model_index.path_of(m), name) for m, name in changed}
            latest = self._latest = PlainData(self._model_index, self._changing)
        return latest


class PlainData:
    """Saved copies of the model's plain data. This object never changes, since threads share it.

    `changing` has the module path and the name of each attribute that has been seen to change. Those, and
    the attributes that hold tensors, end up in `others`, and must be saved before each batch. `seen` has, by
    id, the modules and all that is saved here, for another saver to skip.
    """

    def __init__(self, model_index: ModelIndex, changing: Set[tuple[str, str]]) -> None:
        self._model_index, self.attributes = model_index, model_index.stateful_attributes()
        self.seen: dict[int, Any] = {id(module): module for module in model_index.modules}
        self._numbers: list[Attribute] = []
        self._by_attribute: dict[Attribute, _Contents] = {}
        self._values: dict[Attribute, Any] = {}
        self.containers: list[Saved] = []
        # What an attribute shares with one that changes is not plain either, so those are walked first.
        first = {(m, name) for m, name in self.attributes if (model_index.path_of(m), name) in changing}
        first |= {(m, name) for m, name in self.attributes if m in model_index.lazy}
        not_plain: dict[int, Any] = {}
        for attribute in sorted(self.attributes, key=lambda attribute: attribute not in first):
            self._add(attribute, attribute in first, not_plain)
        covered = {*self._numbers, *self._values}
        self.others = [attribute for attribute in self.attributes if attribute not in covered]
        self._number_places = _tables_and_names(self._numbers)
        self.contents = _Contents(self._values, self.containers)
        # Another thread may have written since the copies were made. `contents` would then vouch for them.
        is_replaced = any(vars(m).get(name) is not value for (m, name), value in self._values.items())
        self._is_reusable = not is_replaced and not any(saved.changes() for saved in self.containers)

    def is_current(self) -> bool:
        return (
            self._is_reusable
            and self._model_index.stateful_attributes() is self.attributes
            and PLAIN_TYPES.issuperset(map(type, map(dict.get, *self._number_places)))
            and self.contents.are_unchanged()
        )

    def changed_attributes(self) -> list[Attribute]:
        changed = [key for key, contents in self._by_attribute.items() if not contents.are_unchanged()]
        return changed + [
            (m, name) for m, name in self._numbers if type(vars(m).get(name)) not in PLAIN_TYPES
        ]

    def _add(self, attribute: Attribute, changes: bool, not_plain: dict[int, Any]) -> None:
        module, name = attribute
        if type(value := vars(module).get(name)) in PLAIN_TYPES:
            self._numbers += [] if changes else [attribute]
            return
        saver, known = _PlainSaver(self.seen, not_plain), len(self.seen)
        holder = Saved(module, vars, Place(None, self._model_index.path_of(module)), {})
        saver.save(value, Place(holder, name))
        has_state = changes or not saver.is_plain or saver.generators or saver.iterators
        if has_state or not all(map(_is_fully_saved, saver.containers)):
            not_plain.update(self.seen.popitem() for _ in range(len(self.seen) - known))
            return
        self.containers += saver.containers
        self._values[attribute] = value
        self._by_attribute[attribute] = _Contents([attribute], saver.containers)


class _Contents:
    """Remembers, by identity, what some attributes and the saved containers under them hold now."""

    def __init__(self, attributes: Collection[Attribute], saved: list[Saved]) -> None:
        self._places = _tables_and_names(attributes)
        self._owners = [one.resolve() for one in saved if one.is_attributes]
        self._containers = [one.container() for one in saved]
        self._containers += [owner._modules for owner in self._owners if isinstance(owner, nn.Module)]
        self._mappings = [container for container in self._containers if isinstance(container, dict)]
        self._lengths, self._items = list(map(len, self._containers)), list(self._read())

    def are_unchanged(self) -> bool:
        return list(map(len, self._containers)) == self._lengths and all(map(is_, self._read(), self._items))

    def _read(self) -> Iterable[Any]:
        return chain(
            map(dict.get, *self._places),
            map(vars, self._owners),
            chain.from_iterable(self._containers),
            chain.from_iterable(map(dict.values, self._mappings)),
        )


class _PlainSaver(AttributeSaver):
    """Saves one attribute, and notes whether it has met a tensor, an array or one of `not_plain`."""

    def __init__(self, seen: dict[int, Any], not_plain: dict[int, Any]) -> None:
        super().__init__(seen)
        self._not_plain, self.is_plain = not_plain, True

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        self.is_plain &= id(value) not in self._not_plain
        return value if id(value) in self._not_plain else super().save(value, place, depth)

    def _keep_array(self, array: Any, place: Place) -> Any:
        self.is_plain = False
        return array


def _is_fully_saved(saved: Saved) -> bool:
    """A long list or a set is not looked into, and may hold tensors that must not be kept alive."""
    if type(saved) is not Saved or type(saved.container()) not in _STOCK_CONTAINERS:
        return False
    return LIMITS.opens(saved.contents) or PLAIN_TYPES.issuperset(map(type, saved.contents))


def _tables_and_names(attributes: Collection[Attribute]) -> tuple[list[Any], list[Any]]:
    return [vars(module) for module, _ in attributes], [name for _, name in attributes]
