"""Save the contents of containers, objects and random generators, and write back only what has changed."""

from __future__ import annotations

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from torch import nn

from oomguard.introspection.generators import Handle, handle_of
from oomguard.introspection.objects import PLAIN_TYPES, Slots, is_array, slot_names

# The objects of these packages run the loop, feed it or record it, which cannot be rolled back.
_MACHINERY = frozenset(
    (
        *("torch", "torchdata", "torchmetrics", "triton", "oomguard"),
        *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers", "deepspeed"),
        *("ray", "hydra", "omegaconf", "optuna", "datasets", "tokenizers", "vllm"),
        *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "tensorboard", "tensorboardX", "loguru"),
        *("tqdm", "rich", "matplotlib", "pandas", "pytest", "_pytest"),
    )
)
# Of the standard library's classes, these only hold data or give a class its form.
_PLAIN_BASES = frozenset(
    ("object", "ABC", "Generic", "Protocol", "SimpleNamespace", "Namespace", "_AttributeHolder")
)
_MACHINERY_NAMES = ("Loader", "Dataset", "DataModule", "Logger", "Writer")


@functools.lru_cache(maxsize=4096)
def is_helper(kind: type) -> bool:
    """Whether a rollback restores the attributes of this class's objects, if a model holds one."""
    if issubclass(kind, nn.Module) or hasattr(kind, "__next__"):
        return False
    return kind is not object and not any(map(_is_machinery, kind.__mro__))


def is_container(value: object) -> bool:
    """Whether a rollback restores its items or its attributes."""
    kind: type = type(value)
    return isinstance(value, dict | list | deque | set) or is_helper(kind)


def _is_machinery(base: type) -> bool:
    module = str(base.__module__)
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return base.__name__ not in _PLAIN_BASES and package != "collections"
    is_listed = package in _MACHINERY or module.startswith("ignite.engine")
    return is_listed or base.__name__.endswith(_MACHINERY_NAMES)


ABSENT: Any = object()  # There is nothing under this key.
LOST: Any = object()  # There was something, but it was not kept alive, and is gone.


class Limits(NamedTuple):
    """The bounds on how much a `Saver` saves."""

    depth: int  # Of containers and objects inside one another.
    length: int  # Of a longer container only the length is saved, to cut it back to.
    opened_length: int  # A longer list is taken for collected outputs, and its items are not looked into.
    values: int  # Containers, objects and tensors in all.

    def opens(self, contents: Any) -> bool:
        return isinstance(contents, dict) or (
            isinstance(contents, list) and len(contents) <= self.opened_length
        )


class StandIn(ABC):
    """Takes the place of a saved value that must not be kept alive, such as an activation."""

    @abstractmethod
    def resolve(self) -> Any:
        """The value, or `LOST`."""


class Change(NamedTuple):
    """One entry of a container that differs from when it was saved."""

    key: Any
    old: Any
    new: Any


class Place(NamedTuple):
    """Where a value was found: the saved container or object that holds it, and its key there."""

    holder: Saved | None
    key: Any

    @property
    def root(self) -> Saved | None:
        """The outermost holder."""
        return None if self.holder is None else self.holder.place.root or self.holder

    @property
    def name(self) -> str:
        """The attributes that lead here, as in `encoder.meter.total`. Keys and indices are left out."""
        if self.holder is None:
            return str(self.key)
        outer = self.holder.place.name
        return f"{outer}.{self.key}".removeprefix(".") if self.holder.is_attributes else outer


class Saved(StandIn):
    """A shallow copy of one container, or of one object's attributes, which `view` gives as a mapping."""

    def __init__(self, owner: Any, view: Callable[[Any], Any] | None, place: Place, contents: Any) -> None:
        self.place, self.contents, self.is_attributes = place, contents, view is not None
        self._owner, self._id, self._view = owner, id(owner), view

    def let_go(self) -> None:
        """Stop keeping the owner alive. From now on it can be found only while its holder still has it."""
        self._owner = LOST

    def resolve(self) -> Any:
        if self._owner is not LOST or self.place.holder is None:
            return self._owner
        siblings = _flattened(_values(self.place.holder.container()))
        return next((value for value in siblings if id(value) == self._id), LOST)

    def container(self) -> Any:
        owner = self.resolve()
        return () if owner is LOST else owner if self._view is None else self._view(owner)

    def changes(self) -> list[Change]:
        if self.resolve() is LOST:
            return []  # Its holder reports that.
        before, now = self.contents, _contents(self.container())
        if isinstance(now, set):
            return [Change(member, ABSENT, member) for member in now ^ before]
        has_same_keys = len(before) == len(now) if isinstance(now, list) else before.keys() == now.keys()
        if has_same_keys and all(map(operator.is_, _values(before), _values(now))):
            return []
        pairs: Iterable[tuple[Any, tuple[Any, Any]]]
        if isinstance(now, list):
            pairs = enumerate(zip_longest(before, now, fillvalue=ABSENT))
        else:
            pairs = ((key, (before.get(key, ABSENT), now.get(key, ABSENT))) for key in before | now)
        changes = (Change(key, resolved(old), new) for key, (old, new) in pairs if old is not new)
        return [change for change in changes if not _is_same(change.old, change.new)]

    def write_back(self, changes: Collection[Change]) -> None:
        """Undo these changes. A mapping's other entries stay, and any other container is refilled whole."""
        container = self.container()
        if isinstance(container, MutableMapping):
            for key, old, _ in changes:  # One by one, since Transformers' outputs refuse `update`.
                if old is not ABSENT:
                    container[key] = old
                elif key in container:  # An object that is reached in two ways may be saved twice.
                    del container[key]
        elif changes:
            container.clear()
            refill = container.update if isinstance(container, set) else container.extend
            refill(map(resolved, self.contents))

    def saved_again(self) -> Saved:
        """A new copy of the same container, as it is now."""
        return Saved(self._owner, self._view, self.place, _contents(self.container()))


class SavedLength(Saved):
    """The length of a container that is too long to copy for every batch. A rollback only cuts it back."""

    def __init__(self, owner: Any, place: Place) -> None:
        super().__init__(owner, None, place, ())
        self._length, self._last = len(owner), self._id_of_last(0)

    def changes(self) -> list[Change]:
        owner, added = self._owner, len(self._owner) - self._length
        if added < 0 or self._id_of_last(added) != self._last or (added and isinstance(owner, set)):
            return [Change(None, LOST, None)]
        if isinstance(owner, dict):
            return [Change(key, ABSENT, new) for key, new in islice(reversed(owner.items()), added)]
        return [Change(None, ABSENT, new) for new in islice(reversed(owner), added)] if added else []

    def write_back(self, changes: Collection[Change]) -> None:
        for change in (change for change in changes if change.old is ABSENT):
            self._owner.pop(change.key) if isinstance(self._owner, dict) else self._owner.pop()

    def _id_of_last(self, skipped: int) -> int:
        return 0 if isinstance(self._owner, set) else id(next(islice(reversed(self._owner), skipped, None)))


class _Tuple(StandIn):
    """Stands in for a tuple that holds a stand-in."""

    def __init__(self, kind: type[tuple[Any, ...]], items: list[Any]) -> None:
        self._kind, self._items = kind, items

    def resolve(self) -> Any:
        items = [*map(resolved, self._items)]
        return LOST if any(item is LOST for item in items) else tuple.__new__(self._kind, items)


class Saver(ABC):
    """Saves all the containers, objects and generators inside a value. A subclass handles the tensors."""

    def __init__(self, limits: Limits, seen: dict[int, Any] | None = None) -> None:
        self.containers: list[Saved] = []
        self.generators: list[tuple[Handle, Any]] = []
        self.seen = {} if seen is None else seen  # By id: each value that has been met, or its stand-in.
        self._limits, self._most_seen = limits, len(self.seen) + limits.values

    @abstractmethod
    def _keep_array(self, array: Any, place: Place) -> Any:
        """Returns the tensor or NumPy array, or a stand-in for it."""

    def _enters(self, thing: object) -> bool:
        """Whether to save the attributes of this object."""
        return is_container(thing)

    def _keep_container(self, saved: Saved) -> Any:
        """Called for a container that holds a stand-in. Returns the container, or a stand-in for it."""
        return saved.resolve()

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        """Save all that `value` holds. Returns what to keep in its place: itself, or a stand-in."""
        if type(value) in PLAIN_TYPES:
            return value
        if id(value) in self.seen:
            return self.seen[id(value)]
        if depth > self._limits.depth or len(self.seen) > self._most_seen or isinstance(value, nn.Parameter):
            return value
        if isinstance(value, tuple):
            return self._save_tuple(value, place, depth)
        self.seen[id(value)] = value
        kept = self.seen[id(value)] = self._save_new(value, place, depth)
        return kept

    def save_attributes(self, owner: object, place: Place, skipped: Collection[str] = ()) -> None:
        """Save an object whatever its kind, without looking into the attributes that are `skipped`."""
        attributes = getattr(owner, "__dict__", None)
        if isinstance(attributes, dict) and id(attributes) not in self.seen:
            self.seen[id(attributes)] = attributes
            self._fill(Saved(owner, vars, place, attributes.copy()), 0, skipped)

    def _save_new(self, value: Any, place: Place, depth: int) -> Any:
        if is_array(value):
            return self._keep_array(value, place)
        if isinstance(value, dict | list | deque | set):
            if len(value) <= self._limits.length:
                return self._fill(Saved(value, None, place, _contents(value)), depth)
            self.containers.append(SavedLength(value, place))
        elif handle := handle_of(value):
            self.generators.append((handle, handle.get()))
        elif self._enters(value):
            views: list[Any] = [vars] * hasattr(value, "__dict__") + [Slots] * bool(slot_names(type(value)))
            kept = [self._fill(Saved(value, view, place, _contents(view(value))), depth) for view in views]
            return next((one for one in kept if one is not value), value)
        return value

    def _fill(self, saved: Saved, depth: int, skipped: Collection[str] = ()) -> Any:
        """Save the items of a container, and put their stand-ins in its saved contents."""
        self.containers.append(saved)
        contents, has_stand_ins = saved.contents, False
        if not PLAIN_TYPES.issuperset(map(type, _values(contents))) and self._limits.opens(contents):
            for key, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
                if type(item) not in PLAIN_TYPES and key not in skipped:
                    contents[key] = self.save(item, Place(saved, key), depth + 1)
                    has_stand_ins |= contents[key] is not item
        return self._keep_container(saved) if has_stand_ins and depth else saved.resolve()

    def _save_tuple(self, value: tuple[Any, ...], place: Place, depth: int) -> Any:
        if len(value) > self._limits.opened_length:
            return value
        items = [self.save(item, place, depth + 1) for item in value]
        can_be_rebuilt = type(value) is tuple or hasattr(value, "_fields")
        has_stand_ins = any(map(operator.is_not, items, value))
        return _Tuple(type(value), items) if can_be_rebuilt and has_stand_ins else value


def resolved(kept: Any) -> Any:
    return kept.resolve() if StandIn in type(kept).__mro__ else kept


def _contents(container: Any) -> Any:
    """A shallow copy. It does not index the container, which may mean something else in a subclass."""
    if isinstance(container, MutableMapping):
        return container.copy() if type(container) is dict else dict(container.items())
    return set(container) if isinstance(container, set) else list(container)


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, MutableMapping) else container


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple) else (value,)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) in PLAIN_TYPES and bool(old == new)
