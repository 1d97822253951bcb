"""Remove the forward hooks that an attempt has put on the model, as for collecting features."""

from __future__ import annotations

from torch.utils.hooks import RemovableHandle

from oomguard.introspection.model_index import Inventory


class NewHooks:
    """torch numbers its hooks in order, so noting the next number is all that a healthy step costs."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._first = inventory, RemovableHandle.next_id

    def remove(self) -> bool:
        """Returns whether there were any."""
        new = set(range(self._first, RemovableHandle.next_id)) - self._inventory.earlier_hooks
        found = [(table, key) for table in self._inventory.hook_tables() for key in new.intersection(table)]
        for table, key in found:
            del table[key]
        return bool(found)
