"""Save the attributes that hold only plain data once, and not before every batch.

Most of what a model holds never changes: configs, lists of names, sizes. Walking it in Python would be most
of a healthy step's cost. Comparing it by identity is done in C, and shows that the last copy is still good.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence, Set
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
    """Holds the latest `PlainData` of one model."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._unsteady: set[tuple[str, str]] = (
            set()
        )  # The module path and name of each attribute seen to change.
        self._latest: PlainData | None = None

    def up_to_date(self) -> PlainData:
        latest = self._latest
        if latest is None or not latest.is_current():
            changed = [] if latest is None else latest.changed_attributes()
            self._unsteady = self._unsteady | {(self._model_index.path_of(m), name) for m, name in changed}
            latest = self._latest = PlainData(self._model_index, self._unsteady)
        return latest


class PlainData:
    """Saved copies of the model's plain data, which is never changed, since threads share it.

    Args:
        unsteady: The module paths and names of the attributes that have been seen to change.

    Attributes:
        containers: The saved copies.
        seen: By id, the modules and all that those copies cover, for another saver to pass over.
        others: The attributes that must be saved before each batch, since they hold tensors or keep changing.
    """

    def __init__(self, model_index: ModelIndex, unsteady: Set[tuple[str, str]]) -> None:
        self._model_index, self._attributes = model_index, model_index.stateful_attributes()
        self.containers: list[Saved] = []
        self.seen: dict[int, Any] = {id(module): module for module in model_index.modules}
        self._numbers: list[Attribute] = []
        self._by_attribute: dict[Attribute, _Contents] = {}
        # What an attribute shares with one that changes is not plain either, so those are walked first.
        changing = {(m, name) for m, name in self._attributes if (model_index.path_of(m), name) in unsteady}
        changing |= {(m, name) for m, name in self._attributes if m in model_index.lazy}
        not_plain: dict[int, Any] = {}
        for attribute in sorted(self._attributes, key=lambda attribute: attribute not in changing):
            self._add(attribute, attribute in changing, not_plain)
        covered = {*self._numbers, *self._by_attribute}
        self.others = [attribute for attribute in self._attributes if attribute not in covered]
        self._number_places = _tables_and_names(self._numbers)
        self.contents = _Contents.of_all(self._by_attribute.values())

    def is_current(self) -> bool:
        return (
            self._model_index.stateful_attributes() is self._attributes
            and PLAIN_TYPES.issuperset(map(type, map(dict.get, *self._number_places)))
            and self.contents.are_unchanged()
        )

    def changed_attributes(self) -> list[Attribute]:
        changed = [
            attribute for attribute, contents in self._by_attribute.items() if not contents.are_unchanged()
        ]
        return changed + [attribute for attribute in self._numbers if not _is_plain_value(*attribute)]

    def _add(self, attribute: Attribute, changes: bool, not_plain: dict[int, Any]) -> None:
        module, name = attribute
        if _is_plain_value(module, name):
            self._numbers += [] if changes else [attribute]
            return
        saver, known = _PlainSaver(self.seen, not_plain), len(self.seen)
        holder = Saved(module, vars, Place(None, self._model_index.path_of(module)), {})
        saver.save(vars(module).get(name), Place(holder, name))
        if not changes and saver.found_only_plain_data():
            self.containers += saver.containers
            self._by_attribute[attribute] = saver.contents_under(attribute)
        else:
            not_plain.update(self.seen.popitem() for _ in range(len(self.seen) - known))


class _Contents:
    """What some attributes, objects and containers hold, by identity."""

    def __init__(
        self, attributes: Sequence[Attribute], owners: Sequence[object], containers: Sequence[Any]
    ) -> None:
        self._attributes, self._owners, self._containers = attributes, owners, containers
        self._places = _tables_and_names(attributes)
        self._mappings = [container for container in containers if isinstance(container, dict)]
        self._lengths, self._items = list(map(len, containers)), list(self._read())

    @classmethod
    def of_all(cls, each: Collection[_Contents]) -> _Contents:
        return cls(
            [attribute for one in each for attribute in one._attributes],
            [owner for one in each for owner in one._owners],
            [container for one in each for container in one._containers],
        )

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
    """Saves one attribute, and notes whether it has met anything that is not plain data."""

    def __init__(self, seen: dict[int, Any], not_plain: dict[int, Any]) -> None:
        super().__init__(seen)
        self._not_plain, self._is_plain = not_plain, True

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        if id(value) in self._not_plain:
            self._is_plain = False
            return value
        return super().save(value, place, depth)

    def found_only_plain_data(self) -> bool:
        has_state = not self._is_plain or self.generators or self.iterators
        return not has_state and all(map(_is_fully_saved, self.containers))

    def contents_under(self, attribute: Attribute) -> _Contents:
        owners = [saved.resolve() for saved in self.containers if saved.is_attributes]
        submodules = [owner._modules for owner in owners if isinstance(owner, nn.Module)]
        return _Contents(
            [attribute], owners, [*(saved.container() for saved in self.containers), *submodules]
        )

    def _keep_array(self, array: Any, place: Place) -> Any:
        self._is_plain = False
        return array


def _is_fully_saved(saved: Saved) -> bool:
    """A long list or a set is not looked into, and may hold tensors that must not be kept alive."""
    if type(saved) is not Saved or type(saved.container()) not in _STOCK_CONTAINERS:
        return False
    contents = saved.contents
    is_opened = isinstance(contents, dict) or (
        isinstance(contents, list) and len(contents) <= LIMITS.opened_length
    )
    return is_opened or PLAIN_TYPES.issuperset(map(type, contents))


def _is_plain_value(module: nn.Module, name: str) -> bool:
    return type(vars(module).get(name)) in PLAIN_TYPES


def _tables_and_names(attributes: Sequence[Attribute]) -> tuple[list[Any], list[Any]]:
    return [vars(module) for module, _ in attributes], [name for _, name in attributes]
