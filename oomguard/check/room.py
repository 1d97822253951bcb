"""Make a check fit: drop the activations, and on a CPU keep within the host's memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oomguard.introspection.operators import OperatorMode
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.memory.host.limits import host_room
from oomguard.options import Options

# An estimate misses what operators use inside, and what grows faster than the number of rows.
_SAFETY_FACTOR = 2


class NeedsActivations(Exception):
    """A class of its own, so that it is never taken for an error that the step raises by itself."""


@contextmanager
def activations_dropped() -> Iterator[None]:
    """The forward pass builds its graph, which shows the terms of the loss, but keeps no large tensor."""

    def pack(tensor: Tensor) -> Tensor | None:
        # Counts and targets stay, since the denominators are read from them.
        is_kept = tensor.numel() <= 1 or not (tensor.is_floating_point() and tensor.ndim > 1)
        return tensor.detach() if is_kept else None

    def unpack(kept: Tensor | None) -> Tensor:
        if kept is None and torch._C._current_graph_task_id() != -1:
            raise NeedsActivations("the step computes gradients itself, which needs its activations")
        return torch.empty(0, device="cpu") if kept is None else kept

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


class HostMeter(OperatorMode):
    """Adds up the CPU tensors that operators return. A host that runs out kills the process with no error.

    Attributes:
        peak: The most bytes that were alive at once, which is what a pass without activations needs.
        total: All the bytes, which is the most that a pass with activations can need.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.total = self._alive = 0

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        is_view = any(one.alias_info for one in op._schema.returns)
        for tensor in () if is_view else tree_leaves(result):
            if type(tensor) in PLAIN_TENSORS and tensor.is_cpu and is_dense(tensor):
                self._add(tensor.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()
        self.total += size
        self._alive += size
        self.peak = max(self.peak, self._alive)
        weakref.finalize(storage, self._remove, size)

    def _remove(self, size: int) -> None:
        self._alive -= size


def host_has_room(estimate: float, options: Options) -> bool:
    limit = options.host_limit
    return not estimate or _SAFETY_FACTOR * estimate <= host_room(limit if isinstance(limit, int) else None)
