"""What a step keeps in the attributes of the user's own modules: outputs, caches, running statistics.

A layer whose tensors have changed goes back whole, since its other attributes may describe them, as the
length of a cached table does. Elsewhere a number may count attempts on purpose, and stays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.batches.leaves import PLAIN_TYPES
from oomguard.introspection.generators import Handle, handle_of
from oomguard.introspection.tensors import is_dense
from oomguard.step.inventory import Inventory
from oomguard.step.undo.buffers import Buffers
from oomguard.step.undo.changed import Changed, Witness, large_tensors_in
from oomguard.step.undo.contents import Contents, Entries, Version, contents_of
from oomguard.step.undo.hooks import NewHooks

# Of the layers' larger tensors, so much may be kept alive after the step has replaced it: a hidden state.
KEPT_BYTES = 2**20
_member_tables = attrgetter("_parameters", "_buffers", "_modules")


class Attributes:
    """Args:
    modules: The model, and those of its layers that are to go back.
    buffers: None while other threads are running the model too.
    needed: The names of attributes to keep at any size.

    Attributes:
        lost: The names of those that were too large to keep, and that `restore` has found replaced.
    """

    def __init__(
        self, inventory: Inventory, modules: list[nn.Module], buffers: Buffers | None, needed: Set[str]
    ) -> None:
        self._inventory, self._buffers = inventory, buffers
        self._before = dict(zip(modules, map(dict.copy, map(vars, modules)), strict=True))
        self._members = list(map(len, chain.from_iterable(map(_member_tables, modules))))
        self._contents: defaultdict[nn.Module, list[tuple[str, Contents]]] = defaultdict(list)
        self._generators: list[tuple[Handle, Any]] = []
        self._hooks = NewHooks(inventory) if buffers is not None else None
        self._room, self._needed = KEPT_BYTES, needed
        self.lost: set[str] = set()
        for module, name in inventory.stateful_attributes():
            if module in self._before and type(value := self._before[module].get(name)) not in PLAIN_TYPES:
                self._note(module, name, value)

    def restore(self, cut_short: bool) -> list[str]:
        """Returns the flags that stay set while a buffer beside them goes back.

        `cut_short` says that the step did not return, so it had no chance to remove its own hooks.
        """
        found = self._changes()
        self.lost.update(self._inventory.path_of(m, name) for m in found for name in found[m].lost)
        changes = {module: changed for module, changed in found.items() if not changed.lost}
        # Any flag may say that something was set up, anywhere in the model.
        undoes_set_up = any(self._undoes_set_up(module, changed) for module, changed in changes.items())
        had_flags = undoes_set_up and any(changed.flags for changed in changes.values())
        unhooked = (cut_short or had_flags) and self._hooks is not None and self._hooks.remove()
        for module, changed in changes.items():
            names = changed.names() - set(changed.numbers) if unhooked else set()
            names.update(changed.flags if undoes_set_up or unhooked else ())
            changed.restore(names | self._due(module, changed))
        for handle, state in self._generators:
            handle.set(state)
        model = self._inventory.model
        stays = model in changes and not (undoes_set_up or unhooked) and self._changed_buffers(model)
        return changes[model].flags if stays else []

    def left_changed(self) -> list[str]:
        """The names of the numbers and containers that differ from before the batch."""
        return sorted(
            self._inventory.path_of(module, name)
            for module, changed in self._changes().items()
            for name in {*changed.numbers, *changed.lost, *dict(changed.in_place)}
        )

    def numbers_left_in_layers(self) -> list[str]:
        """After `restore`, the names of those that differ, but for the model's own and private ones."""
        layers = {m: changed for m, changed in self._changes().items() if m is not self._inventory.model}
        numbers = ((m, name) for m in layers for name in layers[m].numbers if not name.startswith("_"))
        return sorted(self._inventory.path_of(*number) for number in numbers)

    def stored(self, rows: int | None) -> dict[str, list[Tensor]]:
        """By name, the tensors that the step has stored. With `rows`, those with so many in any dimension."""
        return {
            self._inventory.path_of(module, name): found
            for module, changed in self._changes().items()
            for name, new in changed.new_values().items()
            if (found := [t for t in tensors(new) if is_dense(t) and (rows is None or rows in t.shape)])
        }

    def left_written(self) -> list[str]:
        """After `restore`, the names of the tensors that were too large to copy, and were written to."""
        changes = self._changes()
        return [self._inventory.path_of(m, name) for m in changes for name in changes[m].written()]

    def _note(self, module: nn.Module, name: str, value: object) -> None:
        large = [] if module is self._inventory.model else large_tensors_in(value)
        if large and self._inventory.path_of(module, name) in self._needed:
            large = []
        size = sum(tensor.nbytes for tensor in large)
        if size > self._room or any(tensor.requires_grad for tensor in large):
            self._before[module][name] = Witness(large[0])
            if isinstance(value, Tensor):
                self._contents[module].append((name, Version(value)))
        elif found := contents_of(value):
            self._contents[module] += [(name, contents) for contents in found]
        elif handle := handle_of(value):
            self._generators.append((handle, handle.get()))
        self._room -= size * (size <= self._room)

    def _changes(self) -> dict[nn.Module, Changed]:
        """But for modules that have gained a weight, a buffer or a layer: those stay, so all must."""
        tables = ((module, table) for module in self._before for table in _member_tables(module))
        grown = {m for (m, table), count in zip(tables, self._members, strict=True) if len(table) != count}
        settled = (module for module in self._before if module not in grown)
        changes = {m: Changed.since(vars(m), self._before[m], self._contents.get(m, ())) for m in settled}
        return {module: changed for module, changed in changes.items() if changed.names()}

    def _due(self, module: nn.Module, changed: Changed) -> set[str]:
        """What goes back on the module's own account."""
        with_tensors = changed.with_tensors()
        if not with_tensors and not self._changed_buffers(module):
            return set()
        if self._goes_back_whole(module, changed):
            return changed.names()
        return with_tensors | (changed.replaced.keys() - set(changed.numbers))

    def _goes_back_whole(self, module: nn.Module, changed: Changed) -> bool:
        """The model itself is where users count things, beside any tensors. Only a grown cache tells."""
        entries = (one.changes() for _, one in changed.in_place if isinstance(one, Entries))
        return module is not self._inventory.model or any(
            isinstance(new, Tensor) and new.grad_fn is None and new.shape != getattr(old, "shape", None)
            for changes in (self._changed_buffers(module), changed.replaced.values(), *entries)
            for old, new in changes
        )

    def _undoes_set_up(self, module: nn.Module, changed: Changed) -> bool:
        """Whether more goes back than outputs in a list, or the model's own buffers."""
        lists = {name for name, _ in changed.in_place if isinstance(vars(module).get(name), list)}
        if changed.with_tensors() - lists:
            return True
        return bool(self._changed_buffers(module)) and self._goes_back_whole(module, changed)

    def _changed_buffers(self, module: nn.Module) -> list[tuple[Any, Any]]:
        return [] if self._buffers is None else self._buffers.changed_in(module)
