"""Take back an action that cannot be finished, so that a checkpoint may still be written."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from oomguard.optimizer.offload import HostOffload, read_bytes, write_bytes

# The most that is copied to the host before any OOM, in case one comes.
PRECAUTION_BYTES = 256 * 2**20


class Backup:
    """Keeps nothing, so it succeeds only for an action that has overwritten nothing."""

    def __init__(self) -> None:
        self.possible = True

    def before_write(self, storage: UntypedStorage, short_of_memory: bool) -> None:
        """Called before each write to a storage that is older than the action."""
        self.possible = False

    def apply(self, shelf: HostOffload) -> bool:
        """Whether everything is now as it was before the action."""
        return self.possible


class NoBackup(Backup):
    """For an action that has written already, or may have counted itself in Python."""

    def __init__(self) -> None:
        self.possible = False


class FirstStepBackup(Backup):
    """For a step that creates state, which may turn out never to fit. Copies what is overwritten."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        changing: list[dict[Any, Any]] = [vars(optimizer), *optimizer.param_groups]
        changing += [optimizer.state, *optimizer.state.values()]
        changing += [value for value in vars(optimizer).values() if isinstance(value, dict)]
        self._dicts = [(current, dict(current)) for current in changing]
        self._originals: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._copied_bytes = 0

    def before_write(self, storage: UntypedStorage, short_of_memory: bool) -> None:
        if storage in self._originals:
            return
        self._copied_bytes += storage.nbytes()
        if short_of_memory or self._copied_bytes <= PRECAUTION_BYTES:
            self._originals[storage] = read_bytes(storage)
        else:
            self.possible = False
            self._originals.clear()

    def apply(self, shelf: HostOffload) -> bool:
        for current, original in self._dicts:
            current.clear()
            current.update(original)
        for storage, content in self._originals.items():
            if storage in shelf.aside:
                shelf.aside[storage] = content
            else:
                write_bytes(storage, content)
        # A new storage that is still alive is state kept somewhere else, such as in an inner optimizer.
        return self.possible and not shelf.made
