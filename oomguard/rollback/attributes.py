"""Restore what a step has changed in the model, in the object that owns the step, and in what they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence, Set
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.objects import PLAIN_TYPES, TORCHS_ATTRIBUTES, is_metric
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense, is_expanded, without_subclass
from oomguard.rollback.attribute_saver import SavedArray, SavedTensor, WeakTensor
from oomguard.rollback.buffers import LARGE_BYTES_IN_ALL, SMALL_BYTES, Buffers
from oomguard.rollback.flags import RevertedFlags, is_flag
from oomguard.rollback.helpers import is_helper
from oomguard.rollback.hooks import NewHooks
from oomguard.rollback.objects import ABSENT, LOST, Change, Limits, Place, Saved, Saver

LIMITS = Limits(depth=6, length=1024, opened_length=32, values=20_000)
_NUMBERS = (bool, int, float)
_DATA_NAMES = ("dataset", "datasets", "loader", "loaders")  # A list of samples may serve as either.
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo")
_member_tables = attrgetter("_parameters", "_modules", "_buffers")

Changes = dict[Saved, list[Change]]


class Attributes(Saver):
    """Args:
        modules: Those of the model's modules that are to go back.
        owner: The object whose method the step is, if any.
        needed: The names of attributes whose tensors are to be saved at any size.

    Attributes:
        lost: After `restore`, the attributes whose earlier tensor was too large to keep, and is gone.
        unrestored: After `restore`, the other attributes that it had to leave changed.
        flags: Those that `restore` has reverted, if there are any.
    """

    def __init__(
        self, model_index: ModelIndex, modules: Sequence[nn.Module], owner: object, needed: Set[str]
    ) -> None:
        super().__init__(LIMITS)
        self.lost: set[str] = set()
        self.unrestored: set[str] = set()
        self.flags: RevertedFlags | None = None
        self._model_index, self._owner, self._needed = model_index, owner, needed
        self._hooks = NewHooks(model_index)
        self._arrays: list[SavedTensor | SavedArray] = []
        self._iterators: list[Saved] = []
        self._room = LARGE_BYTES_IN_ALL
        # A healthy step only copies the modules' dictionaries. Most get their `Saved` after a failure.
        self._before = dict(zip(modules, map(dict.copy, map(vars, modules)), strict=True))
        self._modules: dict[nn.Module, Saved] = {}
        self._members = self._count_members()
        self.seen.update(model_index.modules_by_id)
        for module, name in model_index.stateful_attributes():
            before = self._before.get(module, {})
            if type(value := before.get(name)) not in PLAIN_TYPES and self.seen.get(id(value)) is not value:
                before[name] = self.save(value, Place(self._saved(module), name))
        if isinstance(owner, nn.Module):
            self.save(owner, Place(None, type(owner).__name__))
        elif owner is not None:
            self.save_attributes(owner, Place(None, type(owner).__name__))
        self.seen.clear()

    def changed(self) -> set[str]:
        """The names of all that differs from before the batch."""
        written = {array.place.name for array in self._arrays if array.is_written(may_wait=False)}
        return written | _names(self._changes())

    def changed_plain_values(self) -> set[str]:
        """The names of those that `restore` would revert, and that hold no tensor."""
        changes = {
            saved: [one for one in found if not _has_tensor([one])]
            for saved, found in self._changes().items()
        }
        return _names(changes) - self.numbers_on_the_model()

    def numbers_on_the_model(self) -> set[str]:
        """The names of those that have changed. They see every attempt."""
        model = self._saved(self._model_index.model) if self._model_index.model in self._before else None
        return set() if model is None else _names({model: [*filter(_is_number, model.changes())]})

    def counters(self) -> dict[str, int]:
        """By name, how far each whole number has moved since before the batch."""
        return {Place(saved, change.key).name: change.new - change.old for saved, change in self._counters()}

    @contextmanager
    def counters_moved(self, names: Sequence[str], by: int, restore: Callable[[], None]) -> Iterator[None]:
        """Call `restore`, and then for a while set these counters to `by` more than before the batch."""
        found = [(saved, one) for saved, one in self._counters() if Place(saved, one.key).name in names]
        restore()
        values = [(saved.container(), one.key, saved.container()[one.key]) for saved, one in found]
        for saved, change in found:
            saved.container()[change.key] = change.old + by
        try:
            yield
        finally:
            for holder, key, value in values:
                holder[key] = value

    def stored(self, rows: int | None) -> dict[str, list[Tensor]]:
        """By name, the tensors that the step has stored. With `rows`, those with so many in any dimension."""
        stored: dict[str, list[Tensor]] = {}
        for saved, changes in self._changes().items():
            for change in (change for change in changes if change.new is not ABSENT):
                found = [t for t in tensors(change.new) if is_dense(t) and (rows is None or rows in t.shape)]
                if found:
                    stored.setdefault(Place(saved, change.key).name, []).extend(found)
        return stored

    def restore(self, step_was_interrupted: bool, buffers: Buffers | None, plain_values: bool) -> None:
        """Call before the buffers are restored. Without `plain_values`, only tensors go back."""
        self._drop_new_buffers()
        changes = self._restorable(self._changes())
        if not plain_values:
            changes = {
                saved: [one for one in found if _has_tensor([one])] for saved, found in changes.items()
            }
        written = [array for array in self._arrays if array.is_written(may_wait=True)]
        self.unrestored |= {array.place.name for array in written if not array.restore()}
        self.unrestored |= {saved.place.name for saved in self._iterators if saved.changes()}
        model = self._modules.get(self._model_index.model)
        numbers = [*filter(_is_number, changes.get(model, ()))] if model and plain_values else []
        if model is not None and numbers:
            changes[model] = [change for change in changes[model] if not _is_number(change)]
        # An interrupted step had no chance to remove its hooks, and any change may record that it added one.
        unhooked = (step_was_interrupted or any(changes.values())) and self._hooks.remove()
        if model is not None and numbers:
            changes[model] += self._describing(numbers, changes, unhooked or bool(written), buffers)
        for saved, found in changes.items():
            self._note_flags(saved, found, step_was_interrupted)
            saved.write_back(found)
        for handle, state in self.generators:
            handle.set(state)

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        is_data = isinstance(place.key, str) and place.key.endswith(_DATA_NAMES)
        return (
            value if is_data and isinstance(value, list | tuple | dict) else super().save(value, place, depth)
        )

    def _keep_array(self, array: Any, place: Place) -> Any:
        if not isinstance(array, Tensor):
            if array.flags.writeable:
                self._arrays.append(SavedArray(array, place, self._has_room(array.nbytes, place)))
            return array
        if type(without_subclass(array)) not in PLAIN_TENSORS or not is_dense(array) or array.is_meta:
            return array
        is_small = array.nbytes <= SMALL_BYTES
        is_kept = is_small if array.requires_grad else self._has_room(array.nbytes, place)
        copies = is_kept and not array.requires_grad and not is_expanded(array)
        self._arrays.append(SavedTensor(array, place, copies))
        # What the model itself holds is few, and often a state.
        is_the_models = place.root is self._modules.get(self._model_index.model)
        return array if is_kept or is_the_models or place.name in self._needed else WeakTensor(array)

    def _keep_container(self, saved: Saved) -> Any:
        saved.let_go()  # Or it would keep the large tensor alive, once the step has replaced it.
        return saved

    def _enters(self, thing: object) -> bool:
        kind: type = type(thing)
        return is_helper(kind)

    def _save_new(self, value: Any, place: Place, depth: int) -> Any:
        if isinstance(value, nn.Module):
            self._save_other_model(value, place)
            return value
        if hasattr(type(value), "__next__") and hasattr(
            value, "__dict__"
        ):  # It cannot go back, but may tell.
            self._iterators.append(Saved(value, vars, place, vars(value).copy()))
        return super()._save_new(value, place, depth)

    def _save_other_model(self, module: nn.Module, place: Place) -> None:
        """Such as a teacher, which the guard was not given."""
        if is_metric(module) or isinstance(module, torch.jit.ScriptModule):
            return
        place = Place(None, place.name)
        if not type(module).__module__.startswith(_WRAPPERS):
            self.save_attributes(module, place, TORCHS_ATTRIBUTES - {"_buffers"})
        for name, child in module._modules.items():
            self.save(child, Place(None, f"{place.key}.{name}"))

    def _has_room(self, size: int, place: Place) -> bool:
        if size <= SMALL_BYTES or (self._needed and place.name in self._needed):
            return True
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def _saved(self, module: nn.Module) -> Saved:
        if module not in self._modules:
            place = Place(None, self._model_index.path_of(module))
            self._modules[module] = Saved(module, vars, place, self._before[module])
        return self._modules[module]

    def _count_members(self) -> list[int]:
        return list(map(len, chain.from_iterable(map(_member_tables, self._model_index.custom_modules))))

    def _gains(self) -> Iterable[tuple[nn.Module, bool, int]]:
        """For each module that has gained members: whether of another kind than buffers, and its buffers."""
        gains = [now - before for now, before in zip(self._count_members(), self._members, strict=False)]
        modules = zip(self._model_index.custom_modules, gains[::3], gains[1::3], gains[2::3], strict=False)
        return (
            [(m, bool(a or b), buffers) for m, a, b, buffers in modules if a or b or buffers]
            if any(gains)
            else []
        )

    def _drop_new_buffers(self) -> None:
        for module, has_new_weights, count in self._gains():
            for _ in range(count if module in self._before and not has_new_weights else 0):
                module._buffers.popitem()

    def _changes(self) -> Changes:
        """But for modules that have gained a weight or a layer. Those stay, as a lazy layer's do."""
        grown = {module for module, has_new_weights, _ in self._gains() if has_new_weights}
        holders = chain(
            (self._saved(module) for module in self._before if module not in grown), self.containers
        )
        found = (
            (saved, [one for one in changes if not _is_the_guards(one)])
            for saved in holders
            if (changes := saved.changes())
        )
        return {saved: changes for saved, changes in found if changes}

    def _counters(self) -> list[tuple[Saved, Change]]:
        changes = self._changes().items()
        found = ((saved, one) for saved, own in changes if isinstance(saved.container(), dict) for one in own)
        return [(saved, change) for saved, change in found if type(change.old) is type(change.new) is int]

    def _restorable(self, changes: Changes) -> Changes:
        """What has lost a tensor stays whole, since the rest may describe it, as a table's length does."""
        restorable = {}
        for saved, found in changes.items():
            lost = [change for change in found if change.old is LOST]
            others = [change for change in found if change.old is not LOST]
            if not lost or saved.resolve() is self._owner:
                restorable[saved] = others
            elif saved.is_attributes:
                counters = [c for c in others if not _has_tensor([c]) and not str(c.key).startswith("_")]
                self.unrestored |= _names({saved: counters})
            # Without a tensor, it is a container that was too long to copy.
            (self.lost if any(one.key is not None for one in lost) else self.unrestored).update(
                _names({saved: lost})
            )
        return restorable

    def _describing(
        self, numbers: list[Change], others: Changes, undoes_set_up: bool, buffers: Buffers | None
    ) -> list[Change]:
        """Numbers on the model itself stay, since people count attempts there, but for these two kinds.

        A flag may say that something was set up, and a number may be the length of a cache that has grown.
        """
        model = self._model_index.model
        mappings = [saved for saved in others if isinstance(saved.container(), MutableMapping)]
        own_buffers = [] if buffers is None else buffers.changed_in(model)
        own = (
            c[1:]
            for saved in mappings
            if Place(saved, "").root is self._modules[model]
            for c in others[saved]
        )
        if any(_has_grown(old, new) for old, new in (*own, *own_buffers)):
            return numbers
        flags = [change for change in numbers if type(change.new) is bool]
        undoes_set_up = undoes_set_up or any(_has_tensor(others[saved]) for saved in mappings)
        if flags and (
            undoes_set_up or (buffers and any(map(buffers.changed_in, self._model_index.custom_modules)))
        ):
            return flags
        return []

    def _note_flags(self, saved: Saved, changes: list[Change], step_was_interrupted: bool) -> None:
        holder = saved.container()
        flags = [change for change in changes if is_flag(change) and change.key != "training"]
        if flags and isinstance(holder, MutableMapping):
            self.flags = self.flags or RevertedFlags()
            for flag in flags:
                self.flags.add(holder, flag, step_was_interrupted)


def _names(changes: Changes) -> set[str]:
    return {Place(saved, change.key).name for saved, found in changes.items() for change in found}


def _is_the_guards(change: Change) -> bool:
    """Checkpointing shadows this method for the length of an attempt."""
    return isinstance(change.key, str) and change.key == "forward" and callable(change.new)


def _is_number(change: Change) -> bool:
    return type(change.new) in _NUMBERS and change.key != "training" and not _has_tensor([change])


def _has_tensor(changes: Iterable[Change]) -> bool:
    values = [value for change in changes for value in change[1:] if value is not ABSENT]
    return any(value is LOST for value in values) or next(tensors(values), None) is not None


def _has_grown(old: Any, new: Any) -> bool:
    return isinstance(new, Tensor) and new.grad_fn is None and new.shape != getattr(old, "shape", None)
