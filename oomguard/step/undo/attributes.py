"""What a step keeps in the attributes of the user's own modules: outputs, caches, running statistics.

A layer whose tensors have changed goes back whole, since its other attributes may describe them, as the
length of a cached table does. Elsewhere a number or a flag may count attempts on purpose, and stays.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.introspection.generators import Handle, handle_of
from oomguard.introspection.tensors import is_dense
from oomguard.step.inventory import Inventory
from oomguard.step.undo.buffers import Buffers
from oomguard.step.undo.contents import ABSENT, Change, Contents, Entries, contents_of
from oomguard.step.undo.hooks import NewHooks

_NUMBERS = (bool, int, float)


class _Changed(NamedTuple):
    """All that has changed in one module."""

    module: nn.Module
    attributes: Entries
    replaced: dict[str, Change]
    in_place: list[tuple[str, Contents]]
    buffers: list[Change]


class Attributes:
    """Without `buffers`, other threads are running the model too, and its layers are left alone.

    Attributes:
        stale_flags: Flags of the model that stayed set while a buffer that they may describe went back.
    """

    def __init__(self, inventory: Inventory, buffers: Buffers | None) -> None:
        self._inventory, self._buffers = inventory, buffers
        self._modules = [inventory.model] if buffers is None else inventory.custom_modules
        self._before = list(map(dict.copy, map(vars, self._modules)))
        self._contents: dict[nn.Module, list[tuple[str, Contents]]] = {}
        self._generators: list[tuple[Handle, Any]] = []
        self._hooks = NewHooks(() if buffers is None else inventory.modules)
        self.stale_flags: list[str] = []
        for module, name in inventory.stateful_attributes():
            value = vars(module).get(name)
            if value is not None and (buffers is not None or module is inventory.model):
                self._note(module, name, value)

    def restore(self, cut_short: bool) -> None:
        """`cut_short` says that the step did not return, so it had no chance to remove its own hooks."""
        changes = list(self._changes())
        flags_went_back = [self._restore(changed) for changed in changes]
        if (cut_short or any(flags_went_back)) and self._hooks.remove():
            for changed in changes:  # Any of them may say that those hooks are installed.
                changed.attributes.restore(_names(changed.replaced, but=(int, float)))
        for handle, state in self._generators:
            handle.set(state)

    def left_changed(self) -> list[str]:
        """The names of the numbers and containers that differ from before the batch."""
        return sorted(
            {
                self._inventory.path_of(changed.module, name)
                for changed in self._changes()
                for name in (*_names_of_numbers(changed.replaced), *dict(changed.in_place))
            }
        )

    def with_new_tensors(self) -> list[str]:
        """The names of those whose tensors differ from before the batch."""
        return sorted(
            self._inventory.path_of(changed.module, name)
            for changed in self._changes()
            for name in _names_with_tensors(changed)
        )

    def replaced_with_rows(self, rows: int) -> list[str]:
        """The names of those that were set to something with this many rows, in any dimension."""
        return sorted(
            self._inventory.path_of(changed.module, name)
            for changed in self._changes()
            for name, (_, new) in changed.replaced.items()
            if any(rows in tensor.shape for tensor in tensors(new) if is_dense(tensor))
        )

    def _note(self, module: nn.Module, name: str, value: object) -> None:
        if found := contents_of(value):
            self._contents.setdefault(module, []).extend((name, contents) for contents in found)
        elif handle := handle_of(value):
            self._generators.append((handle, handle.get()))

    def _changes(self) -> Iterator[_Changed]:
        for module, before in zip(self._modules, self._before, strict=True):
            attributes = Entries(vars(module), before)
            # `Snapshot` has the modes, and a method that is shadowed may be the guard's own doing.
            replaced = {n: pair for n, pair in attributes.by_key().items() if not _is_machinery(n, pair)}
            in_place = [(name, one) for name, one in self._contents.get(module, ()) if one.changes()]
            if replaced or in_place:
                buffers = [] if self._buffers is None else self._buffers.changed_in(module)
                yield _Changed(module, attributes, replaced, in_place, buffers)

    def _restore(self, changed: _Changed) -> bool:
        """Returns whether a flag has gone back."""
        with_tensors = _names_with_tensors(changed)
        if not with_tensors and not changed.buffers:
            return False
        # The model itself is where users count things, beside any tensors.
        whole = changed.module is not self._inventory.model or _cache_has_grown(changed)
        flags = [name for name, (_, new) in changed.replaced.items() if type(new) is bool]
        changed.attributes.restore(_names(changed.replaced, but=() if whole else _NUMBERS))
        for name, contents in changed.in_place:
            if whole or name in with_tensors:
                contents.restore()
        if changed.buffers and not whole:
            self.stale_flags = flags
        return whole and bool(flags)


def _is_machinery(name: str, change: Change) -> bool:
    return name == "training" or (callable(change[1]) and not _holds_tensors([change]))


def _names(replaced: dict[str, Change], but: Sequence[type]) -> list[str]:
    return [name for name, (_, new) in replaced.items() if type(new) not in but]


def _names_of_numbers(replaced: dict[str, Change]) -> list[str]:
    return [name for name, (old, new) in replaced.items() if type(new) in _NUMBERS and not _same(old, new)]


def _same(old: object, number: float) -> bool:
    return type(old) in _NUMBERS and old == number


def _names_with_tensors(changed: _Changed) -> set[str]:
    replaced = {name for name, change in changed.replaced.items() if _holds_tensors([change])}
    return replaced | {name for name, contents in changed.in_place if _holds_tensors(contents.changes())}


def _cache_has_grown(changed: _Changed) -> bool:
    entries = (one.changes() for _, one in changed.in_place if isinstance(one, Entries))
    return any(
        isinstance(new, Tensor) and new.grad_fn is None and new.shape != getattr(old, "shape", None)
        for changes in (changed.buffers, changed.replaced.values(), *entries)
        for old, new in changes
    )


def _holds_tensors(changes: Iterable[Change]) -> bool:
    values = [value for change in changes for value in change if value is not ABSENT]
    return next(tensors(values), None) is not None
