"""Rolls back an action that cannot be finished, so that a checkpoint may still be written."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from oomguard.memory.host.budget import host_budget
from oomguard.memory.host_tensors import read_bytes, write_bytes

# The most that is copied to the host before any OOM, in case one comes.
PRECAUTION_BYTES = 256 * 2**20


class Backup:
    """An empty backup, which can roll an action back only until that overwrites something."""

    def __init__(self, is_complete: bool = True) -> None:
        self.is_complete = is_complete  # It holds everything that the action has changed.
        self.new_storages: WeakSet[UntypedStorage] = WeakSet()  # Writes to these need no undoing.

    def before_write(self, storage: UntypedStorage, met_oom: bool) -> None:
        """Is called before each write to a storage that is older than the action."""
        self.is_complete = False

    def restore(self) -> bool:
        """Roll back, and return whether everything is now as it was before the action."""
        return self.is_complete


class FirstStepBackup(Backup):
    """Copies what a step overwrites while it creates optimizer state, which may turn out never to fit."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        changing: list[dict[Any, Any]] = [vars(optimizer), *optimizer.param_groups]
        changing += [optimizer.state, *optimizer.state.values()]
        changing += [value for value in vars(optimizer).values() if isinstance(value, dict)]
        self._dicts = [(current, dict(current)) for current in changing]
        self._originals: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._copied_bytes = 0

    def before_write(self, storage: UntypedStorage, met_oom: bool) -> None:
        if storage in self._originals:
            return
        self._copied_bytes += storage.nbytes()
        if (met_oom or self._copied_bytes <= PRECAUTION_BYTES) and host_budget.take(storage.nbytes()):
            self._originals[storage] = read_bytes(storage)
        else:
            self.is_complete = False
            self._originals.clear()

    def restore(self) -> bool:
        for current, original in self._dicts:
            current.clear()
            current.update(original)
        for storage, content in self._originals.items():
            write_bytes(storage, content)
        # A new storage that is still alive is state kept somewhere else, such as in an inner optimizer.
        return self.is_complete and not self.new_storages
