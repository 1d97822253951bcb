"""Save the contents of containers, objects and random generators, and write back only what has changed.

A `Saver` descends into a value, and makes one shallow copy, a `Saved`, of each container and object in it. It
leaves alone what runs the loop, feeds it or records it, such as a Trainer, a DataLoader or a logger.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, MutableMapping, Set, Sized
from contextlib import suppress
from itertools import islice, zip_longest
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from oomguard.objects import PLAIN_TYPES, Slots, is_array, slot_names
from oomguard.snapshot.rng import Handle, handle_of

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
_COLLECTIONS = (dict, list, deque, set)
_MOST_FIELDS = 32
_MAX_WRAPPERS = 4  # Iterators inside one another.
_MACHINERY_NAMES = ("Loader", "Dataset", "DataModule", "Logger", "Writer")


@functools.lru_cache(maxsize=4096)
def is_helper(kind: type) -> bool:
    """Whether a rollback restores the attributes of this class's objects, if a model holds one."""
    if issubclass(kind, nn.Module) or hasattr(kind, "__next__"):
        return False
    if issubclass(kind, LRScheduler) or kind.__name__ == "AcceleratedScheduler":
        return True
    return kind is not object and not any(map(_is_machinery, kind.__mro__))


def is_container(value: object) -> bool:
    """Whether a rollback restores its items or its attributes."""
    kind: type = type(value)
    if isinstance(value, _COLLECTIONS):
        return not _has_machinerys_name(kind)
    return is_helper(kind)


def is_machinery_package(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in _MACHINERY or module.startswith("ignite.engine")


def _is_machinery(base: type) -> bool:
    module = str(base.__module__)
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return base.__name__ not in _PLAIN_BASES and package != "collections"
    return is_machinery_package(module) or _has_machinerys_name(base)


def _has_machinerys_name(kind: type) -> bool:
    """The `MetricLogger` of torchvision's training scripts, and of its many copies, is a set of meters."""
    return kind.__name__.endswith(_MACHINERY_NAMES) and kind.__name__ != "MetricLogger"


ABSENT: Any = object()  # There is nothing under this key.
UNKNOWN: Any = object()  # There was something, of which there is no copy.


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
        """The value that it stands for."""


class Entry(NamedTuple):
    """One entry of a container that differs from when it was saved."""

    key: Any
    old: Any
    new: Any


class Place(NamedTuple):
    """Where a value was found: the saved container or object that holds it, and its key there."""

    holder: Saved | None
    key: Any

    @property
    def name(self) -> str:
        """The attributes and keys that lead here, as in `encoder.meters['loss'].total`."""
        if self.holder is None:
            return str(self.key)
        outer = self.holder.place.name
        return f"{outer}.{self.key}".removeprefix(".") if self.holder.view else f"{outer}[{self.key!r}]"

    @property
    def pattern(self) -> str:
        """Like `name`, but the same for all the items of a table, such as a meter for each class."""
        if self.holder is None:
            return str(self.key)
        outer = self.holder.place.pattern
        if self.holder.view:
            return f"{outer}.{self.key}".removeprefix(".")
        return f"{outer}[...]" if is_table(self.holder.contents, self.key) else f"{outer}[{self.key!r}]"


class Saved:
    """A shallow copy of one container, or of one object's attributes, which `view` gives as a mapping."""

    __slots__ = ("contents", "owner", "place", "view")

    def __init__(self, owner: Any, view: Callable[[Any], Any] | None, place: Place, contents: Any) -> None:
        self.owner, self.view, self.place, self.contents = owner, view, place, contents

    def container(self) -> Any:
        return self.owner if self.view is None else self.view(self.owner)

    def changes(self) -> list[Entry]:
        before, now = self.contents, _contents(self.container())
        if isinstance(now, set):
            return [Entry(member, ABSENT, member) for member in now ^ before]
        has_same_keys = len(before) == len(now) if isinstance(now, list) else before.keys() == now.keys()
        if has_same_keys and all(map(operator.is_, _values(before), _values(now))):
            return []
        pairs: Iterable[tuple[Any, tuple[Any, Any]]]
        if isinstance(now, list):
            pairs = enumerate(zip_longest(before, now, fillvalue=ABSENT))
        else:
            pairs = ((key, (before.get(key, ABSENT), now.get(key, ABSENT))) for key in before | now)
        entries = (Entry(key, resolved(old), new) for key, (old, new) in pairs if old is not new)
        return [entry for entry in entries if not _is_same(entry.old, entry.new)]

    def write_back(self, changes: Collection[Entry]) -> None:
        """Undo these changes. A mapping's other entries stay, and any other container is refilled whole."""
        container = self.container()
        if isinstance(container, MutableMapping):
            for key, old, _ in changes:  # One by one, since Transformers' outputs refuse `update`.
                put(container, key, old)
        elif changes:
            refill(container, map(resolved, self.contents))

    def saved_again(self) -> Saved:
        """A new copy of the same container, as it is now."""
        return Saved(self.owner, self.view, self.place, _contents(self.container()))


class SavedLength(Saved):
    """The length of a container that is too long to copy for every batch. A rollback only cuts it back."""

    __slots__ = ("_last", "_length")

    def __init__(self, owner: Any, place: Place) -> None:
        super().__init__(owner, None, place, ())
        self._length, self._last = len(owner), self._id_of_last(0)

    def changes(self) -> list[Entry]:
        owner, added = self.owner, len(self.owner) - self._length
        if added < 0 or self._id_of_last(added) != self._last or (added and isinstance(owner, set)):
            return [Entry(None, UNKNOWN, None)]
        if isinstance(owner, dict):
            return [Entry(key, ABSENT, new) for key, new in islice(reversed(owner.items()), added)][::-1]
        return [Entry(None, ABSENT, new) for new in islice(reversed(owner), added)][::-1] if added else []

    def write_back(self, changes: Collection[Entry]) -> None:
        while len(self.owner) > self._length:
            self.owner.popitem() if isinstance(self.owner, dict) else self.owner.pop()

    def _id_of_last(self, skipped: int) -> int:
        return 0 if isinstance(self.owner, set) else id(next(islice(reversed(self.owner), skipped, None)))


class _Tuple(StandIn):
    """Stands in for a tuple that holds a stand-in."""

    def __init__(self, kind: type[tuple[Any, ...]], items: list[Any]) -> None:
        self._kind, self._items = kind, items

    def resolve(self) -> Any:
        return tuple.__new__(self._kind, map(resolved, self._items))


class Saver(ABC):
    """Saves all the containers, objects and generators inside a value. A subclass handles the tensors."""

    def __init__(self, limits: Limits, seen: dict[int, Any] | None = None) -> None:
        self.containers: list[Saved] = []
        self.generators: list[tuple[Handle, Any]] = []
        self.seen = {} if seen is None else seen  # By id: each value met so far, its stand-in, or None.
        self.opaque_types: Set[type] = PLAIN_TYPES  # Their values hold nothing to save.
        self._limits, self._most_seen = limits, len(self.seen) + limits.values

    @abstractmethod
    def _keep_array(self, array: Any, place: Place) -> Any:
        """Returns the tensor or NumPy array, or a stand-in for it."""

    def _enters(self, thing: object) -> bool:
        """Whether to save the attributes of this object."""
        return is_container(thing)

    def _takes_whole(self, container: Any, place: Place) -> bool:
        """Whether to save all of a container that is beyond the limits."""
        return False

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        """Save all that `value` holds. Returns what to keep in its place: itself, or a stand-in."""
        if type(value) in PLAIN_TYPES:
            return value
        if id(value) in self.seen:
            return value if (kept := self.seen[id(value)]) is None else kept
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
        if isinstance(value, _COLLECTIONS):
            if not is_container(value):
                return value
            is_long = len(value) > self._limits.length and getattr(value, "maxlen", None) is None
            if is_long and not self._takes_whole(value, place):
                self.containers.append(SavedLength(value, place))
            else:
                self._fill(Saved(value, None, place, _contents(value)), depth)
        elif type(value) is Slots:
            self._fill(Saved(value, as_it_is, place, _contents(value)), depth)
        elif handle := handle_of(value):
            self.generators.append((handle, handle.get()))
        elif self._enters(value):
            views: list[Any] = [vars] * hasattr(value, "__dict__") + [Slots] * bool(slot_names(type(value)))
            for view in views:
                self._fill(Saved(value, view, place, _contents(view(value))), depth)
        return value

    def _fill(self, saved: Saved, depth: int, skipped: Collection[str] = ()) -> None:
        """Save the items of a container, and put their stand-ins in its saved contents."""
        self.containers.append(saved)
        contents = saved.contents
        is_dict, seen, opaque = type(contents) is dict, self.seen, self.opaque_types
        if opaque >= set(map(type, contents.values() if is_dict else contents)) or type(contents) is set:
            return
        if is_dict or self._limits.opens(contents) or self._takes_whole(contents, saved.place):
            for key, item in contents.items() if is_dict else enumerate(contents):
                if type(item) not in opaque and seen.get(id(item)) is not item and key not in skipped:
                    contents[key] = self.save(item, Place(saved, key), depth + 1)

    def _save_tuple(self, value: tuple[Any, ...], place: Place, depth: int) -> Any:
        if len(value) > self._limits.opened_length:
            return value
        items = [self.save(item, place, depth + 1) for item in value]
        can_be_rebuilt = type(value) is tuple or hasattr(value, "_fields")
        has_stand_ins = any(map(operator.is_not, items, value))
        return _Tuple(type(value), items) if can_be_rebuilt and has_stand_ins else value


def is_table(container: Sized, key: Any) -> bool:
    """Whether its items are all of one kind, one for each class or sample, and not fields of their own."""
    return len(container) > _MOST_FIELDS or (isinstance(container, dict) and not isinstance(key, str))


def as_it_is(mapping: Any) -> Any:
    """The view of a mapping whose keys are names of their own, as those of buffers and variables are."""
    return mapping


def resolved(kept: Any) -> Any:
    return kept.resolve() if StandIn in type(kept).__mro__ else kept


def put(mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    if value is not ABSENT:
        mapping[key] = value
    elif key in mapping:
        del mapping[key]


def refill(container: Any, items: Iterable[Any]) -> None:
    items = list(items)  # They may come from the container itself.
    container.clear()
    container.update(items) if isinstance(container, set) else container.extend(items)


def _contents(container: Any) -> Any:
    """A shallow copy. It does not index the container, which may mean something else in a subclass."""
    if type(container) is dict or type(container) is list:
        return container.copy()
    if isinstance(container, MutableMapping):
        return dict(container.items())
    return set(container) if isinstance(container, set) else list(container)


def _values(contents: Any) -> Iterable[Any]:
    return contents.values() if isinstance(contents, dict) else contents


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) in PLAIN_TYPES and bool(old == new)


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not hasattr(value, "write")


def position_of(iterator: Any, depth: int = _MAX_WRAPPERS) -> Hashable:
    """Return a value that differs once an item is drawn, unless that is a plain one, as in a count of calls.

    An iterator cannot be restored. If one of data has moved, a retry would skip that data, and so is refused.
    """
    if not is_iterator(iterator) or not depth:
        return None
    held = list(vars(iterator).values()) if hasattr(iterator, "__dict__") else gc.get_referents(iterator)
    held += gc.get_referents(*(one for one in held if type(one) is FrameType))  # Python 3.10's generators.
    held += [one for items in held if type(items) is tuple for one in items if is_iterator(one)]  # `zip`
    inner = tuple(position_of(one, depth - 1) for one in held if is_iterator(one))
    if hasattr(iterator, "__dict__") or isinstance(iterator, GeneratorType):
        return inner, *(one if type(one) in PLAIN_TYPES else id(one) for one in held)
    sources = (one for one in held if isinstance(one, list | tuple) and one)
    if all(type(items[0]) in PLAIN_TYPES for items in sources):
        return inner
    return inner, _place_in_cycle(iterator), operator.length_hint(iterator)


def _place_in_cycle(iterator: Any) -> Hashable:
    """Once its source has run out, only its pickle shows that. From Python 3.14 on, it has none."""
    if isinstance(iterator, itertools.cycle):
        with warnings.catch_warnings(), suppress(TypeError):
            warnings.simplefilter("ignore", DeprecationWarning)
            return operator.length_hint(iterator.__reduce__()[1][0])
    return None
