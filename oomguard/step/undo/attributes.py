"""What a step keeps in the attributes of the user's own modules: outputs, caches, running statistics.

Tensors go back. A plain number may count attempts on purpose, so it goes back only with tensors that it
may describe, as the length of a cached table does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.introspection.generators import Handle, handle_of
from oomguard.introspection.tensors import version
from oomguard.step.inventory import Inventory
from oomguard.step.undo.buffers import Buffers

# A dictionary with more entries is a vocabulary or the like, and too dear to search on every step.
_MAX_ENTRIES = 100
_NUMBERS = (bool, int, float)
_ABSENT = object()

_Table = dict[Any, Any]


class Attributes:
    """Without `buffers`, other threads are running the model too, and its layers are left alone."""

    def __init__(self, inventory: Inventory, buffers: Buffers | None) -> None:
        self._inventory, self._buffers = inventory, buffers
        self._modules = [inventory.model] if buffers is None else inventory.custom_modules
        self._before = list(map(dict.copy, map(vars, self._modules)))
        # What may change in place, each with its module, its name and its state now.
        self._lists: list[tuple[nn.Module, str, list[Any], int]] = []
        self._tensors: list[tuple[nn.Module, str, Tensor, int]] = []
        self._tables: list[tuple[_Table, _Table]] = []
        self._generators: list[tuple[Handle, Any]] = []
        for module, name in inventory.stateful_attributes():
            value = vars(module).get(name)
            if value is not None and (buffers is not None or module is inventory.model):
                self._note(module, name, value)

    def restore(self) -> None:
        for module, before, changed in self._changes():
            now = vars(module)
            names = _holding_tensors(now, before, changed)
            if self._numbers_describe_tensors(module, before, names):
                names += [name for name in changed if type(now.get(name)) in _NUMBERS]
            _put_back(now, before, names)
        for now, before in self._tables:
            _put_back(now, before, _holding_tensors(now, before, _replaced(now, before)))
        for _, _, items, length in self._lists:
            if _holds_tensors(items[length:]):
                del items[length:]
        for handle, state in self._generators:
            handle.set(state)

    def left_changed(self) -> list[str]:
        """The names of those that `restore` has not put back."""
        found = [(module, name) for module, name, items, length in self._lists if len(items) > length]
        found += [(module, name) for module, name, tensor, count in self._tensors if version(tensor) != count]
        for module, before, changed in self._changes():
            now = vars(module)
            found += [
                (module, n) for n in changed if type(now.get(n)) in _NUMBERS and now[n] != before.get(n)
            ]
        return sorted({self._inventory.path_of(module, name) for module, name in found})

    def _note(self, module: nn.Module, name: str, value: object) -> None:
        if isinstance(value, Tensor):
            self._tensors.append((module, name, value, version(value)))
        elif isinstance(value, list):
            self._lists.append((module, name, value, len(value)))
        elif isinstance(value, dict):
            if len(value) <= _MAX_ENTRIES:
                self._tables.append((value, dict(value)))
                self._lists += [(module, name, v, len(v)) for v in value.values() if isinstance(v, list)]
        elif handle := handle_of(value):
            self._generators.append((handle, handle.get()))

    def _changes(self) -> Iterator[tuple[nn.Module, _Table, list[str]]]:
        for module, before in zip(self._modules, self._before, strict=True):
            if changed := _replaced(vars(module), before):
                yield module, before, changed

    def _numbers_describe_tensors(self, module: nn.Module, before: _Table, replaced: list[str]) -> bool:
        buffers = [] if self._buffers is None else self._buffers.changed_in(module)
        if module is not self._inventory.model:
            return bool(replaced or buffers)
        # The model itself is where users count things, beside any tensors. Only a cache that has grown tells.
        pairs = [*buffers, *((before.get(name), vars(module).get(name)) for name in replaced)]
        return any(
            isinstance(new, Tensor) and new.grad_fn is None and new.shape != getattr(old, "shape", None)
            for old, new in pairs
        )


def _replaced(now: _Table, before: _Table) -> list[Any]:
    keys = (now.keys() | before.keys()) - {"training"}  # `Snapshot` has the modes.
    return [key for key in keys if now.get(key, _ABSENT) is not before.get(key, _ABSENT)]


def _holding_tensors(now: _Table, before: _Table, keys: Iterable[Any]) -> list[Any]:
    return [key for key in keys if _holds_tensors([now.get(key), before.get(key)])]


def _put_back(now: _Table, before: _Table, names: Iterable[str]) -> None:
    for name in names:
        if name in before:
            now[name] = before[name]
        else:
            now.pop(name, None)


def _holds_tensors(thing: object) -> bool:
    return next(tensors(thing), None) is not None
