"""Remove the forward hooks that an attempt has put on the model, as for collecting features."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle


class NewHooks:
    """torch numbers its hooks in order, so noting the next number is all that a healthy step costs."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._first = modules, RemovableHandle.next_id

    def remove(self) -> bool:
        """Returns whether there were any."""
        tables = (table for m in self._modules for table in (m._forward_pre_hooks, m._forward_hooks))
        found = [(table, key) for table in tables for key in table if key >= self._first]
        for table, key in found:
            del table[key]
        return bool(found)
