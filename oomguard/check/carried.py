"""Notice a state that one call of a step leaves for the next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.compiled import uncompiled
from oomguard.introspection.operators import OperatorMode
from oomguard.rollback.attributes import Attributes


class CarriedState(OperatorMode):
    """Build it after a call on `rows` rows, and make the next while `watching`.

    A stored output is replaced and never read, and a cache is read and not replaced. A state is both.
    """

    def __init__(self, attributes: Attributes, rows: int | None) -> None:
        super().__init__()
        self._attributes = attributes
        stored = attributes.stored(rows)
        # Weakly, since they may be every layer's attention map.
        self.suspects = WeakIdKeyDictionary({tensor: name for name in stored for tensor in stored[name]})
        self._read: set[str] = set()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        self._read.update(filter(None, map(self.suspects.get, operands)))
        return op(*args, **kwargs)

    run_higher_order = run

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.suspects:
            yield
            return
        with uncompiled(), self:
            yield

    def found(self, rows: int | None) -> set[str]:
        """The attributes that hold a state. Call after that second call, with its rows."""
        stored = self._attributes.stored(rows)
        return {name for name in self._read & stored.keys() if stored[name][0] not in self.suspects}
