"""Restore what a step has changed in the model, in the object that owns the step, and in what they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence, Set
from contextlib import contextmanager
from operator import is_not
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from oomguard.batches import tensors
from oomguard.introspection.model_index import ModelIndex, may_change
from oomguard.introspection.objects import PLAIN_TYPES, TORCHS_ATTRIBUTES
from oomguard.introspection.tensors import is_dense
from oomguard.rollback.attribute_saver import AttributeSaver
from oomguard.rollback.buffers import Buffers
from oomguard.rollback.flags import RevertedFlags, is_flag
from oomguard.rollback.objects import ABSENT, LOST, Change, Place, Saved, is_container
from oomguard.rollback.plain_data import PlainData

_NUMBERS = (bool, int, float)

Changes = dict[Saved, list[Change]]


class Attributes:
    """The attributes of every module, and all that they hold, as they were before one batch.

    `left_out` has the ids of modules not to restore. `owner` is the object whose method the step is, if any.

    Attributes:
        lost: After `restore`, the attributes whose earlier tensor was too large to keep, and is gone.
        unrestored: After `restore`, the other attributes that it had to leave changed.
        flags: The flags that `restore` has reverted, if there are any.
    """

    def __init__(
        self, model_index: ModelIndex, plain: PlainData, left_out: Set[int], owner: object, needed: Set[str]
    ) -> None:
        self.lost: set[str] = set()
        self.unrestored: set[str] = set()
        self.flags: RevertedFlags | None = None
        self._model_index, self._plain, self._left_out, self._owner = model_index, plain, left_out, owner
        self._first_new_hook = RemovableHandle.next_id  # torch numbers its hooks in order.
        # A healthy step only copies these dictionaries. Most modules get their `Saved` after a failure.
        self._listed, self._positions = model_index.modules, model_index.positions
        self._tables = model_index.attribute_tables
        self._before = list(map(dict.copy, self._tables))
        self._other_modes = [(module, module.training) for module in model_index.wrappers]
        self._modules: dict[int, Saved] = {}
        self._members = list(map(len, model_index.member_tables))
        self._saver = saver = AttributeSaver(plain.seen.copy(), model_index.model, needed)
        for module, name in plain.others:
            if id(module) not in left_out and type(vars(module).get(name)) not in PLAIN_TYPES:
                saved = self._saved(module)
                saved.contents[name] = saver.save(saved.contents.get(name), Place(saved, name))
        if isinstance(owner, nn.Module):
            saver.save(owner, Place(None, type(owner).__name__))
        elif owner is not None:
            saver.save_attributes(owner, Place(None, type(owner).__name__))
        saver.seen.clear()  # It would keep large tensors alive.
        self.generators = saver.generators

    def changed(self) -> set[str]:
        """The names of all that differs from before the batch."""
        written = {array.place.name for array in self._saver.arrays if array.is_written(may_wait=False)}
        return written | _names(self._changes())

    def changed_plain_values(self) -> set[str]:
        """The names of the values that `restore` would revert, and that hold no tensor."""
        return _names(_only(self._changes(), with_tensors=False)) - self.numbers_on_the_model()

    def numbers_on_the_model(self) -> set[str]:
        """The names of the changed numbers on the model itself, which are not restored."""
        if id(self._model_index.model) in self._left_out:
            return set()
        model = self._saved(self._model_index.model)
        return _names({model: [*filter(_is_number, model.changes())]})

    def counters(self) -> dict[str, int]:
        """By name, how much each integer has changed since before the batch."""
        return {Place(saved, change.key).name: change.new - change.old for saved, change in self._counters()}

    @contextmanager
    def counters_moved(self, names: Sequence[str], by: int, restore: Callable[[], None]) -> Iterator[None]:
        """Call `restore`, and inside this block set these counters to `by` more than before the batch."""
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
        """By name, the tensors that the step has stored. With `rows`, only those that have that size."""
        stored: dict[str, list[Tensor]] = {}
        for saved, changes in self._changes().items():
            for change in (change for change in changes if change.new is not ABSENT):
                found = [t for t in tensors(change.new) if is_dense(t) and (rows is None or rows in t.shape)]
                if found:
                    stored.setdefault(Place(saved, change.key).name, []).extend(found)
        return stored

    def restore_modes(self) -> None:
        """Restore every module's `training` flag, those of the modules that are left out too."""
        modes = [
            (module, before.get("training"))
            for module, before in zip(self._listed, self._before, strict=True)
        ]
        for module, training in modes + self._other_modes:
            if training is not None and module.training != training:
                module.training = training

    def restore(self, step_was_interrupted: bool, buffers: Buffers | None, plain_values: bool) -> None:
        """Call before the buffers are restored. Without `plain_values`, only tensors are restored."""
        self._drop_new_buffers()
        self._note_unsaved()
        changes = self._restorable(self._changes())
        if not plain_values:
            changes = _only(changes, with_tensors=True)
        written = [array for array in self._saver.arrays if array.is_written(may_wait=True)]
        self.unrestored |= {array.place.name for array in written if not array.restore()}
        self.unrestored |= {saved.place.name for saved in self._saver.iterators if saved.changes()}
        model = self._saved(self._model_index.model)
        numbers = [*filter(_is_number, changes.get(model, ()))]
        if numbers:
            changes[model] = [change for change in changes[model] if not _is_number(change)]
        # An interrupted step had no chance to remove its hooks, and a changed flag may stand for a new hook.
        unhooked = (step_was_interrupted or any(changes.values())) and self._remove_new_hooks()
        if numbers:
            changes[model] += self._numbers_to_restore(numbers, changes, unhooked or bool(written), buffers)
        for saved, found in changes.items():
            self._note_flags(saved, found, step_was_interrupted)
            saved.write_back(found)
        for handle, state in self.generators:
            handle.set(state)

    def _saved(self, module: nn.Module) -> Saved:
        if id(module) not in self._modules:
            before = self._before[self._positions[id(module)]]
            place = Place(None, self._model_index.path_of(module))
            self._modules[id(module)] = Saved(module, vars, place, before)
        return self._modules[id(module)]

    def _note_unsaved(self) -> None:
        """Name each container that was not saved, as when it has replaced a flag between two batches."""
        listed = set(self._plain.attributes)
        for module, before in zip(self._listed, self._before, strict=True):
            for name in () if id(module) in self._left_out else before.keys() - TORCHS_ATTRIBUTES:
                is_missed = (module, name) not in listed and may_change(before[name], False)
                if is_missed and is_container(before[name]):
                    self.unrestored.add(Place(self._saved(module), name).name)
                    self._model_index.forget_attributes()

    def _remove_new_hooks(self) -> bool:
        """Remove the forward hooks that the step has added, and return whether there were any."""
        new = set(range(self._first_new_hook, RemovableHandle.next_id)) - self._model_index.earlier_hooks
        found = [(table, key) for table in self._model_index.hook_tables() for key in new.intersection(table)]
        for table, key in found:
            del table[key]
        return bool(found)

    def _grown_modules(self) -> Iterator[tuple[nn.Module, bool, int]]:
        """Yield each custom module, whether it has a new parameter or layer, and how many new buffers."""
        members = list(map(len, self._model_index.member_tables))
        if members == self._members:
            return
        gains = [now - before for now, before in zip(members, self._members, strict=False)]
        for index, module in enumerate(self._model_index.custom_modules[: len(gains) // 3]):
            parameters, layers, buffers = gains[3 * index : 3 * index + 3]
            yield module, bool(parameters or layers), buffers

    def _drop_new_buffers(self) -> None:
        for module, has_new_parameters, count in self._grown_modules():
            for _ in range(0 if has_new_parameters or id(module) in self._left_out else count):
                module._buffers.popitem()

    def _changes(self) -> Changes:
        """All changes, except in modules that have gained a parameter or a layer, as a lazy layer does."""
        skipped = self._left_out | {id(module) for module, has_new, _ in self._grown_modules() if has_new}
        holders = [
            self._saved(module)
            for module, now, before in zip(self._listed, self._tables, self._before, strict=True)
            if (now.keys() != before.keys() or any(map(is_not, now.values(), before.values())))
            and id(module) not in skipped
        ]
        holders += self._saver.containers
        holders += () if self._plain.contents.are_unchanged() else self._plain.containers
        found = ((saved, [one for one in saved.changes() if not _is_the_guards(one)]) for saved in holders)
        return {saved: changes for saved, changes in found if changes}

    def _counters(self) -> list[tuple[Saved, Change]]:
        changes = self._changes().items()
        found = ((saved, one) for saved, own in changes if isinstance(saved.container(), dict) for one in own)
        return [(saved, change) for saved, change in found if type(change.old) is type(change.new) is int]

    def _restorable(self, changes: Changes) -> Changes:
        """Leave out an object that has lost a tensor, since its other attributes may describe the new one."""
        restorable = {}
        for saved, found in changes.items():
            lost = [change for change in found if change.old is LOST]
            others = [change for change in found if change.old is not LOST]
            if not lost or saved.resolve() is self._owner:
                restorable[saved] = others
            elif saved.is_attributes:
                counters = [c for c in others if not _has_tensor([c]) and not str(c.key).startswith("_")]
                self.unrestored |= _names({saved: counters})
            # A change without a key is that of a container that was too long to copy.
            names = self.lost if any(one.key is not None for one in lost) else self.unrestored
            names.update(_names({saved: lost}))
        return restorable

    def _numbers_to_restore(
        self, numbers: list[Change], others: Changes, undoes_set_up: bool, buffers: Buffers | None
    ) -> list[Change]:
        """People count attempts in numbers on the model itself, so only two kinds of those are restored.

        One is the length of a cache that has grown. The other is a flag that says that something was set up.
        """
        model, custom_modules = self._model_index.model, self._model_index.custom_modules
        mappings = [saved for saved in others if isinstance(saved.container(), MutableMapping)]
        held_by_model = (saved for saved in mappings if (saved.place.root or saved).resolve() is model)
        replaced = [(change.old, change.new) for saved in held_by_model for change in others[saved]]
        replaced += [] if buffers is None else buffers.changed_in([model])
        if any(_has_grown(old, new) for old, new in replaced):
            return numbers
        flags = [change for change in numbers if type(change.new) is bool]
        undoes_set_up = undoes_set_up or any(_has_tensor(others[saved]) for saved in mappings)
        return flags if flags and (undoes_set_up or (buffers and buffers.changed_in(custom_modules))) else []

    def _note_flags(self, saved: Saved, changes: list[Change], step_was_interrupted: bool) -> None:
        holder = saved.container()
        flags = [change for change in changes if is_flag(change) and change.key != "training"]
        if flags and isinstance(holder, MutableMapping):
            self.flags = self.flags or RevertedFlags()
            for flag in flags:
                self.flags.add(holder, flag, step_was_interrupted)


def _names(changes: Changes) -> set[str]:
    return {Place(saved, change.key).name for saved, found in changes.items() for change in found}


def _only(changes: Changes, with_tensors: bool) -> Changes:
    return {saved: [c for c in found if _has_tensor([c]) == with_tensors] for saved, found in changes.items()}


def _is_the_guards(change: Change) -> bool:
    """Whether the guard made this change: a remedy may replace `forward` during an attempt."""
    return isinstance(change.key, str) and change.key == "forward" and callable(change.new)


def _is_number(change: Change) -> bool:
    return type(change.new) in _NUMBERS and change.key != "training" and not _has_tensor([change])


def _has_tensor(changes: Iterable[Change]) -> bool:
    values = [value for change in changes for value in change[1:] if value is not ABSENT]
    return any(value is LOST for value in values) or next(tensors(values), None) is not None


def _has_grown(old: Any, new: Any) -> bool:
    return isinstance(new, Tensor) and new.grad_fn is None and new.shape != getattr(old, "shape", None)
