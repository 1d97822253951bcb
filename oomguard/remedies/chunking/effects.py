"""Watches a module's operators for whatever would happen once for each chunk, and not once for the batch."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from oomguard.introspection.operators import Run
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.remedies.chunking.rows import NotChunkable


class Effects:
    """Refuses collectives and writes to older tensors before they happen, and notes new tensors and draws.

    Attributes:
        draws: How many values random operators have returned.
        numbers_read: The floats that have gone from a tensor to Python, as by `item`.
    """

    def __init__(self) -> None:
        self.draws = 0
        self.numbers_read: set[str] = set()
        self._new: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def has_left_tensors(self) -> bool:
        """Ask once the outputs are gone. What is left is in a list, a cache or some object of the step's."""
        if self._new:
            gc.collect()
        return bool(self._new)

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in op.namespace:
            raise NotChunkable("it communicates with other ranks")
        if any(storage not in self._new for storage in _storages(_written(op, args, kwargs))):
            raise NotChunkable("it writes to its arguments, or to another tensor that outlives the call")
        result = run(op, args, kwargs)
        self._new.update(_storages(result) - _storages((args, kwargs)))
        if op is torch.ops.aten._local_scalar_dense.default and isinstance(result, float):
            self.numbers_read.add(repr(result))
        if op is torch.ops.aten.lift_fresh.default:  # This is all that `torch.tensor` shows.
            self._new.update(_storages(result))
        if torch.Tag.nondeterministic_seeded in op.tags and "dropout_state" not in op.__name__:
            drawn = tree_leaves(result)[0]
            self.draws += drawn.numel() if isinstance(drawn, Tensor) else 0
        return result


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if torch.Tag.inplace_view in op.tags:
        return []
    declared = op._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    return [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]


def _storages(values: Any) -> set[UntypedStorage]:
    tensors = (one for one in tree_leaves(values) if type(one) in PLAIN_TENSORS)
    return {one.untyped_storage() for one in tensors if is_dense(one)}
