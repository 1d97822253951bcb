"""Remove the forward hooks that an attempt has put on the model, as for collecting features."""

from __future__ import annotations

from torch.utils.hooks import RemovableHandle

from oomguard.introspection.model_index import ModelIndex


class NewHooks:
    """torch numbers its hooks in order, so noting the next number is all that a healthy step costs."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index, self._first = model_index, RemovableHandle.next_id

    def remove(self) -> bool:
        """Returns whether there were any."""
        new = set(range(self._first, RemovableHandle.next_id)) - self._model_index.earlier_hooks
        found = [(table, key) for table in self._model_index.hook_tables() for key in new.intersection(table)]
        for table, key in found:
            del table[key]
        return bool(found)
