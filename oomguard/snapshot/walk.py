"""Find and save all that a step can reach: its models, its own variables, and whatever those hold.

Most of what a model holds never changes: configs, lists of names, buffers' identities. Walking that in Python
would be most of a healthy step's cost. So it is walked once, into a `ModelContents`. Each batch then only
compares it by identity and reads the modules' numbers and flags, both in C. Only what has been seen to change
is walked for each batch.

A dict's version would be quicker to compare, but on Python 3.13 it misses assignments to attributes.
"""

from __future__ import annotations

import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence, Set
from contextlib import suppress
from itertools import chain, compress, repeat
from operator import is_, is_not, itemgetter, ne, not_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer

from oomguard.backoff import Backoff
from oomguard.host_copies import LaterAnswer
from oomguard.model_index import ModelIndex, hook_tables_of
from oomguard.objects import PLAIN_TYPES, TORCHS_ATTRIBUTES, is_array, is_metric, runs_users_code
from oomguard.patching import Route
from oomguard.snapshot.containers import (
    ABSENT,
    Limits,
    Place,
    Saved,
    as_it_is,
    is_container,
    is_iterator,
    position_of,
    resolved,
)
from oomguard.snapshot.files import could_be_file, is_open_file
from oomguard.snapshot.rng import handle_of
from oomguard.snapshot.tensors import SMALL_BYTES, LargeTensor, Reference, WeakTensor
from oomguard.snapshot.variables import CALLABLES, Cells, CodeSaver, Globals, Names
from oomguard.tensors import PLAIN_TENSORS, is_dense, is_expanded, is_plain, without_subclass

# These keep a healthy step cheap. What lies beyond them is not seen.
LIMITS = Limits(depth=8, length=1024, opened_length=32, values=20_000)
# A large tensor is copied in a step's first batch, up to this in all, in case that batch writes to it.
_TRIAL_BYTES = 512 * 2**20
REPLACED_BYTES = 16 * 2**20  # In all, of the large tensors that layers replace in every batch.
_LONGEST, _SMALL_ITEMS = 2**20, 2**22  # The items, and the bytes in them, of a container that is tried whole.
_DATA_NAMES = ("dataset", "datasets", "loader", "loaders")  # A list of samples may serve as either.
_STOCK_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
_NEVER_CHANGED = (TORCHS_ATTRIBUTES - {"_buffers", "training"}) | {"_defaults", "_persistent", "_reductions"}
_TORCHS_TABLES = _NEVER_CHANGED | {"_buffers"}
_WRAPPERS = ("torch.nn.parallel", "torch.distributed.algorithms", "torch._dynamo")

Attribute = tuple[nn.Module, str]
# The tensors of one device and dtype with their places, by those two and by whether they are buffers.
Groups = dict[tuple[torch.device, torch.dtype, bool], tuple[list[Tensor], list[Place]]]
# Weak references to large tensors of which there is no copy, and their places, by whether they are buffers.
Watched = dict[bool, tuple[list[Reference], list[Place]]]


class Reach:
    """What the batches so far have shown about the state that one step function reaches.

    Attributes:
        is_written: By name, whether the step writes to a large tensor.
        checksums: Whether one has changed in the last review, which finds writes that move no version.
        replaced: The names of the large tensors that the step replaced in its last batch.
        opened: The names of the long containers inside which the step changes something.
        copies_on_host: The device has had no room for the copies.
        opaque_types: The classes, such as a Trainer's parts, whose objects have shown nothing to save.
    """

    def __init__(self) -> None:
        self.reviews = Backoff()
        self.other_models: dict[int, ModelCache] = {}
        self.is_written: dict[str, bool] = {}
        self.checksums: dict[str, LaterAnswer] = {}
        self.replaced: set[str] = set()
        self.opened: set[str] = set()
        self.copies_on_host = False
        self.forget_code()

    def forget_code(self) -> None:
        """The user's code may have gained a global, and a class that was made at run time may be gone."""
        self.globals, self.opaque_types = Globals(), {*PLAIN_TYPES, Route}


class ModelCache:
    """Holds the latest `ModelContents` of one model, and replaces them when they are out of date."""

    def __init__(self, index: ModelIndex, name: str = "") -> None:
        self.index, self._name = index, name
        self._changes: Counter[tuple[str, str]] = Counter()
        self._quiet: frozenset[str] = frozenset()
        self._latest: ModelContents | None = None

    def note_quiet(self, names: Set[str]) -> None:
        """A batch has neither written to these large tensors nor replaced them, so they need no walk."""
        if not names <= self._quiet:
            self._quiet, self._latest = self._quiet | names, None

    def read(self) -> ModuleAttributes:
        latest = self._latest
        if latest is None or (values := latest.read_if_current()) is None:
            if latest is not None:
                self._changes.update((self.index.path_of(m), name) for m, name in latest.changed_attributes())
            # One change says little, since moving a model replaces every buffer.
            changing = {key for key, count in self._changes.items() if count > 1}
            latest = self._latest = ModelContents(self.index, self._name, changing, self._quiet)
            values = latest.read_plain_values()
        return ModuleAttributes(latest, values)


class ModelContents:
    """The saved containers of one model that do not change. Threads share this object, so nor does it.

    Attributes:
        changing: The attributes that must be walked for each batch.
        wrappers: The modules, such as DDP, whose attributes are saved but not looked into.
        groups, watched: The small tensors, and the large ones that are given as quiet.
        seen: By id, the modules and all that is saved here, for another walk to skip.
    """

    def __init__(self, index: ModelIndex, name: str, changing: set[tuple[str, str]], quiet: Set[str]) -> None:
        self.index, self.modules, self._name, self._may_be_quiet = index, index.modules, name, quiet
        self.layers = index.layers
        self.seen: dict[int, Any] = {id(module): module for module in self.modules}
        self.wrappers = [one for one in self.modules if type(one).__module__.startswith(_WRAPPERS)]
        self.changing: list[Attribute] = []
        self.containers: list[Saved] = []
        self.groups: Groups = {}
        self.watched: Watched = {}
        self._tables, self._lengths = index.attribute_tables, list(map(len, index.attribute_tables))
        self._constant: dict[Attribute, _Identities] = {}
        self._plain: list[Attribute] = []  # Those that hold a number, a flag or a string.
        # By the module's id: its attributes, and where its own are among the plain ones.
        self._then: dict[int, dict[str, Any]] = {}
        self._spans: dict[int, range] = {}
        constant, custom = list[Attribute](), set(map(id, index.custom_modules))
        for module in (one for one in self.modules if not type(one).__module__.startswith(_WRAPPERS)):
            self._then[id(module)], path, first = vars(module).copy(), index.path_of(module), len(self._plain)
            for key, value in self._then[id(module)].items():
                if key in _NEVER_CHANGED or (key == "_buffers" and not (value or id(module) in custom)):
                    continue
                is_state = is_metric(module) and key in module._defaults
                if is_state or (path, key) in changing or module in index.lazy:
                    self.changing.append((module, key))
                elif type(value) in PLAIN_TYPES:
                    self._plain.append((module, key))
                else:
                    constant.append((module, key))
            self._spans[id(module)] = range(first, len(self._plain))
        # What a changing attribute reaches is left to it, such as a config that all layers share.
        reached = Walk(None, dict(self.seen))
        for module, key in self.changing:
            reached.save(self._then[id(module)][key], Place(None, key))
        left = reached.seen.keys() - self.seen.keys()
        self.seen.update(reached.seen)
        for module, key in constant:
            self._add_constant(module, key)
        self.seen = {key: value for key, value in self.seen.items() if key not in left}
        for module, key in self.changing:
            self._then[id(module)][key] = None  # It would keep a large tensor alive.
        self.quiet_names = frozenset(one.name for _, places in self.watched.values() for one in places)
        self._plain_places = _tables_and_names(self._plain)
        self._changing_places = _tables_and_names(self.changing)
        self._all = _Identities(list(self._constant), self.containers, self.seen)
        # Another thread may have written since the copies were made, and `_all` would vouch for them.
        self._is_reusable = not any(saved.changes() for saved in self.containers) and all(
            vars(module).get(key) is resolved(self._then[id(module)][key]) for module, key in self._constant
        )

    def place_of(self, module: nn.Module) -> Place:
        return Place(None, ".".join(filter(None, (self._name, self.index.path_of(module)))))

    def read_plain_values(self) -> list[Any]:
        return list(map(dict.get, *self._plain_places, repeat(ABSENT)))

    def read_if_current(self) -> list[Any] | None:
        """Like `read_plain_values`, but None unless those are all that has changed in what is saved here."""
        has_same_attributes = (
            self._is_reusable
            and self.index.modules is self.modules
            and list(map(len, self._tables)) == self._lengths
            and all(map(dict.__contains__, *self._changing_places))
        )
        if not has_same_attributes or not self._all.are_unchanged():
            return None
        values = self.read_plain_values()
        # A number becomes a tensor as soon as one is added to it, and a None may become a list.
        return values if PLAIN_TYPES.issuperset(map(type, values)) else None

    def attributes_of(self, module: nn.Module, values: list[Any]) -> dict[str, Any]:
        """Put together the module's `__dict__` as it was when `values` were read. torch's tables stay."""
        now, plain = vars(module), {self._plain[at][1]: values[at] for at in self._spans[id(module)]}
        return self._then[id(module)] | {key: now[key] for key in now.keys() & _TORCHS_TABLES} | plain

    def changed_since(self, values: list[Any]) -> tuple[list[nn.Module], list[Saved]]:
        """Return the modules and the containers that may have changed since `values` were read."""
        modules = list(compress(self.modules, map(ne, map(len, self._tables), self._lengths)))
        modules += map(itemgetter(0), compress(self._plain, map(is_not, self.read_plain_values(), values)))
        if self._is_reusable and self._all.are_unchanged():
            return modules, []
        then = self._then
        modules += [m for m, key in self._constant if vars(m).get(key) is not then[id(m)][key]]
        return modules, self.containers

    def changed_attributes(self) -> list[Attribute]:
        """Return those that are saved here, but should have been walked."""
        changed = [attribute for attribute, held in self._constant.items() if not held.are_unchanged()]
        return changed + [(m, key) for m, key in self._plain if type(vars(m).get(key)) not in PLAIN_TYPES]

    def _add_constant(self, module: nn.Module, key: str) -> None:
        walk, known = Walk(None, self.seen, may_be_quiet=self._may_be_quiet), len(self.seen)
        then = self._then[id(module)]
        kept = walk.save_attribute(Saved(module, vars, self.place_of(module), {}), key, then[key])
        if walk.must_be_repeated or walk.generators or not all(map(_is_fully_saved, walk.containers)):
            for _ in range(len(self.seen) - known):
                self.seen.popitem()
            self.changing.append((module, key))
            return
        then[key] = kept
        self.containers += walk.containers
        self._constant[module, key] = _Identities([(module, key)], walk.containers, self.seen)
        _extend(self.groups, walk.groups)
        _extend(self.watched, walk.watched)


class ModuleAttributes:
    """The attributes of each module of one model before a batch. Most get their `Saved` only when asked."""

    def __init__(self, contents: ModelContents, values: list[Any]) -> None:
        self.contents, self._values = contents, values
        # The batch may replace the quiet tensors, so they must be held for as long as it lasts.
        self._held = [tensor() for references, _ in contents.watched.values() for tensor in references]
        self._saved: dict[int, Saved] = {}
        for module in (*contents.wrappers, *map(itemgetter(0), contents.changing)):
            if id(module) not in self._saved:
                self._saved[id(module)] = Saved(module, vars, contents.place_of(module), vars(module).copy())

    def saved(self, module: nn.Module) -> Saved:
        if id(module) not in self._saved:
            before = self.contents.attributes_of(module, self._values)
            self._saved[id(module)] = Saved(module, vars, self.contents.place_of(module), before)
        return self._saved[id(module)]

    def suspects(self) -> list[Saved]:
        """The modules and the containers that may have changed."""
        modules, containers = self.contents.changed_since(self._values)
        for module in modules:
            self.saved(module)
        layers = (
            Saved(parent._modules, as_it_is, self.contents.place_of(parent), then)
            for parent, then in self.contents.layers.replaced()
        )
        return [*self._saved.values(), *containers, *layers]


class Walk(CodeSaver):
    """Saves what some values hold. Without a `reach` it only finds out whether they need a walk each time.

    Attributes:
        groups: The small tensors, which it has yet to copy.
        large: The large tensors, except those of models that the step is known to leave alone.
        watched: Those too, and the others of which it has made no copy.
        parameters: Those that it has met outside any model, as in a variable.
        on_trial: The names of the long containers that a review has saved whole, to see if that is needed.
        must_be_repeated: It has met something that a `ModelContents` cannot stand for.
    """

    def __init__(
        self,
        reach: Reach | None,
        seen: dict[int, Any],
        is_review: bool = False,
        may_be_quiet: Set[str] = frozenset(),
    ) -> None:
        super().__init__(LIMITS, Globals() if reach is None else reach.globals, seen)
        self.models: list[ModuleAttributes] = []
        self.groups: Groups = {}
        self.watched: Watched = {}
        self.large: list[LargeTensor] = []
        self.iterators: list[tuple[object, Place, Hashable]] = []
        self.files: list[object] = []
        self.metrics: list[Any] = []
        self.other_models: dict[int, ModelCache] = {}
        self.parameters: list[Tensor] = []
        self.must_be_repeated = False
        self.on_trial: set[str] = set()
        self.is_review, self._may_be_quiet = is_review, may_be_quiet
        if reach is not None:
            self.opaque_types = reach.opaque_types
        self._reach, self._room, self._room_for_layers = reach, _TRIAL_BYTES, REPLACED_BYTES

    def save_model(self, cache: ModelCache) -> None:
        self.models.append(tables := cache.read())
        contents = tables.contents
        self.metrics += contents.index.metrics
        self.seen |= contents.seen
        self._most_seen += len(contents.seen)
        for module, key in contents.changing:
            saved = tables.saved(module)
            if type(value := saved.contents.get(key)) not in PLAIN_TYPES:
                saved.contents[key] = self.save_attribute(saved, key, value)
        if contents.watched and self._reach is not None:
            self._keep_quiet(self._reach, contents)
        for hook in chain.from_iterable(map(dict.values, contents.index.hook_tables())):
            if runs_users_code(hook):  # It may be the method of a callback, which is otherwise not saved.
                self.save_callable(hook)
            elif not isinstance(hook, CALLABLES):
                self.save(hook, Place(None, type(hook).__name__))

    def save_attribute(self, module: Saved, key: str, value: Any) -> Any:
        if key == "_buffers":  # They go by the names that they have as attributes.
            if type(value) is dict or type(value) is OrderedDict:
                self._fill(Saved(value, as_it_is, module.place, dict(value)), 0)
            else:  # A scripted module's buffers can only be written to.
                for name, buffer in value.items():
                    self.save(buffer, Place(Saved(value, as_it_is, module.place, {}), name))
        elif type(value) is list and is_metric(module.owner) and id(value) not in self.seen:
            # At any length, since a metric's `forward` empties its lists.
            self.seen[id(value)] = value
            self.containers.append(Saved(value, None, Place(module, key), value[:]))
        else:
            return self.save(value, Place(module, key))
        return value

    def save_step(self, function: Any) -> None:
        """Save the variables of a step, the object whose method it is, and the globals that they name."""
        self.save_callable(function)
        self._found.add_classes(self.models[0].contents.index.custom_classes)
        self.save_globals()

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        if type(value) is nn.Parameter:
            self.parameters.append(value)
        is_data = isinstance(place.key, str) and place.key.endswith(_DATA_NAMES)
        is_skipped = is_data and isinstance(value, (list, tuple, dict, Tensor))
        return value if is_skipped else super().save(value, place, depth)

    def _save_new(self, value: Any, place: Place, depth: int) -> Any:
        if type(value) is Tensor:  # Most are, as a metric's states are.
            return self._keep_array(value, place)
        if isinstance(value, CALLABLES):
            if self._reach is None:
                self.must_be_repeated |= runs_users_code(value)
            else:
                self.save_callable(value, depth)
        elif isinstance(value, nn.Module):
            self._save_other_model(value, place)
        elif is_open_file(value):
            self.files.append(value)
            self.must_be_repeated = True
        elif is_iterator(value):
            self.iterators.append((value, place, position_of(value)))
            self.must_be_repeated = True
        else:
            if self._reach is not None and type(value).__module__ != "builtins":
                if is_container(value):
                    self._found.add_classes([type(value)])
                elif not (is_array(value) or handle_of(value) or could_be_file(value)):
                    self._reach.opaque_types.add(type(value))
            return super()._save_new(value, place, depth)
        return value

    def _save_owner(self, owner: Any, depth: int) -> None:
        """That of the step itself is saved whatever its kind, and may be a Trainer."""
        place = Place(None, type(owner).__name__)
        if depth or isinstance(owner, nn.Module):
            self.save(owner, place, depth + 1)
        elif not isinstance(owner, type) and not type(owner).__module__.startswith(("oomguard", "builtins")):
            self._found.add_classes([type(owner)])
            self.save_attributes(owner, place)

    def _save_other_model(self, module: nn.Module, place: Place) -> None:
        """Save a model that the guard was not given, such as a teacher or a metric."""
        if not (is_metric(module) or module._modules or module._buffers or any(hook_tables_of(module))):
            self._found.add_classes([type(module)])
            self.save_attributes(module, place, TORCHS_ATTRIBUTES)  # A single layer is like any helper.
            self.parameters += module.parameters()
            return
        self.must_be_repeated = True
        if self._reach is None or isinstance(module, torch.jit.ScriptModule):
            return
        if any(id(child) in self.seen for child in module.children()):  # Such as a wrapper of the model.
            if not type(module).__module__.startswith(_WRAPPERS):
                self.save_attributes(module, place, _NEVER_CHANGED)
            for name, child in module.named_children():
                self.save(child, Place(None, f"{place.name}.{name}"))
            return
        cache = self._reach.other_models.get(id(module)) or ModelCache(ModelIndex(module), place.name)
        cache.index.refresh()
        self.other_models[id(module)] = cache
        self.save_model(cache)

    def _takes_whole(self, container: Any, place: Place) -> bool:
        if self._reach is None or len(container) > _LONGEST:
            return False
        if place.name in self._reach.opened:
            return True
        # Collected outputs or a dataset would be dear to copy. Meters and sums for each class are small.
        first = next(iter(container.values() if isinstance(container, dict) else container))
        is_trial = self.is_review and _bytes_in(first) * len(container) <= _SMALL_ITEMS
        self.on_trial.update([place.name] * is_trial)
        return is_trial

    def _keep_array(self, array: Any, place: Place) -> Any:
        tensor = _as_tensor(array)
        if tensor is None:
            return array
        if tensor.nbytes <= SMALL_BYTES:
            _extend(self.groups, {(tensor.device, tensor.dtype, is_in_buffers(place)): ([tensor], [place])})
        elif self._reach is not None:
            return self._keep_large(self._reach, array, tensor, place)
        elif place.name in self._may_be_quiet and _is_attribute(tensor, place):
            # It is held weakly, so that moving the model frees it.
            self._watch(weakref.ref(tensor), place)
            return WeakTensor(tensor, place, None)
        else:
            self.must_be_repeated = True
        return array

    def _keep_quiet(self, reach: Reach, model: ModelContents) -> None:
        """Another step may have found them quiet, or this one may have begun to write to some."""
        if set(map(reach.is_written.get, model.quiet_names)) == {False}:
            _extend(self.watched, model.watched)
            return
        for references, places in model.watched.values():
            for reference, place in zip(references, places, strict=True):
                if reach.is_written.get(place.name) is False or (tensor := reference()) is None:
                    self._watch(reference, place)
                else:
                    self._keep_large(reach, tensor, tensor, place)

    def _watch(self, reference: Reference, place: Place) -> None:
        _extend(self.watched, {is_in_buffers(place): ([reference], [place])})

    def _keep_large(self, reach: Reach, array: Any, tensor: Tensor, place: Place) -> Any:
        name = place.name
        is_written, is_replaced = reach.is_written.get(name), name in reach.replaced
        is_trial = is_written is None and not is_replaced and tensor.nbytes <= self._room
        self._room -= tensor.nbytes * is_trial
        # A layer's own attribute mostly holds its last output, which a reference would keep on the device.
        holder = None if place.holder is None else place.holder.owner
        is_in_layer = isinstance(holder, nn.Module) and holder is not self.models[0].contents.index.model
        is_weak = tensor is array and (is_trial or is_replaced) and (is_in_layer or reach.copies_on_host)
        copies = bool(is_written or is_trial)
        if is_weak and not copies:
            copies = not is_in_layer or tensor.nbytes <= self._room_for_layers
            self._room_for_layers -= tensor.nbytes * (copies and is_in_layer)
        self.large.append(large := LargeTensor(tensor, place, copies, keeps_alive=tensor is not array))
        if not large.has_copy:
            self._watch(large.reference, place)
        return large.stand_in() if is_weak else array


class _Identities:
    """Remembers, by identity, what some attributes and the saved containers under them hold now.

    What has a stand-in among the `seen` values is not kept alive.
    """

    def __init__(self, attributes: Sequence[Attribute], saved: Sequence[Saved], seen: dict[int, Any]) -> None:
        self._owners = [one.owner for one in saved if one.view is vars]
        self._containers = [one.container() for one in saved]
        self._others = [one for one in self._containers if not isinstance(one, dict)]
        # Most modules' `_buffers` are empty, and need only be seen to stay so.
        entries = [(vars(module), key) for module, key in attributes if key != "_buffers" or module._buffers]
        for one, container in zip(saved, self._containers, strict=True):
            skipped = _NEVER_CHANGED if isinstance(one.owner, nn.Module) else ()
            if isinstance(container, dict):
                entries += [(container, key) for key in list(container) if key not in skipped]
        is_weak = [type(seen.get(id(table.get(key)))) is WeakTensor for table, key in entries]
        weak, entries = list(compress(entries, is_weak)), list(compress(entries, map(not_, is_weak)))
        self._weak_places = list(map(itemgetter(0), weak)), list(map(itemgetter(1), weak)), repeat(ABSENT)
        self._weak_items = list(map(weakref.ref, map(dict.get, *self._weak_places)))
        self._dicts, self._keys = list(map(itemgetter(0), entries)), list(map(itemgetter(1), entries))
        self._lengths, self._items = list(map(len, self._containers)), list(self._read())

    def are_unchanged(self) -> bool:
        if list(map(len, self._containers)) != self._lengths or not all(map(is_, self._read(), self._items)):
            return False
        if not (held := list(map(weakref.ref.__call__, self._weak_items))):
            return True
        are_alive = type(None) not in map(type, held)
        return are_alive and all(map(is_, map(dict.get, *self._weak_places), held))

    def _read(self) -> Iterable[Any]:
        entries = map(dict.get, self._dicts, self._keys, repeat(ABSENT))
        return chain(entries, map(vars, self._owners), chain.from_iterable(self._others))


def _extend(groups: dict[Any, tuple[list[Any], list[Place]]], more: Groups | Watched) -> None:
    for kind, (items, places) in more.items():
        own = groups.setdefault(kind, ([], []))
        own[0].extend(items)
        own[1].extend(places)


def _is_attribute(tensor: Tensor, place: Place) -> bool:
    """Whether an attribute or a buffer holds this very tensor, and it is a plain one."""
    holder = place.holder
    is_held = holder is not None and holder.view is not None and holder.container().get(place.key) is tensor
    return is_held and is_plain(tensor)


def is_in_buffers(place: Place) -> bool:
    holder = place.holder
    return holder is not None and holder.view is as_it_is and not isinstance(holder.owner, Cells | Names)


def _as_tensor(array: Any) -> Tensor | None:
    """A plain tensor that shares the array's memory. None if no step could write to it in place."""
    if not isinstance(array, Tensor):
        with suppress(TypeError, ValueError):  # torch has no such dtype, or no negative strides.
            return torch.from_numpy(array) if array.flags.writeable else None
        return None
    if isinstance(array, UninitializedBuffer) or type(tensor := without_subclass(array)) not in PLAIN_TENSORS:
        return None
    is_usable = is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized or is_expanded(tensor))
    return tensor if is_usable and not (tensor.requires_grad and tensor.is_leaf) else None


def _bytes_in(item: Any) -> int:
    """Those of the arrays that it is or directly holds."""
    inner = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else [item]
    return sum(one.nbytes for one in inner if is_array(one) and is_dense(one))


def _is_fully_saved(saved: Saved) -> bool:
    """A long list or a set is not looked into, and may hold tensors that must not be kept alive."""
    if type(saved) is not Saved or type(saved.container()) not in _STOCK_CONTAINERS:
        return False
    return LIMITS.opens(saved.contents) or PLAIN_TYPES.issuperset(map(type, saved.contents))


def _tables_and_names(attributes: Sequence[Attribute]) -> tuple[list[Any], list[Any]]:
    return [vars(module) for module, _ in attributes], [name for _, name in attributes]
