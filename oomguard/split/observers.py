"""Observers of a step's operators, for calls on rows that no check has vouched for yet."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from oomguard.introspection.operators import Run, arguments_of, name_of
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.memory.host.limits import host_room

# An estimate of host memory misses what operators use inside, and what grows faster than the number of rows.
_SAFETY_FACTOR = 2
_ALONG_A_DIMENSION = (
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
    "gather",
    "scatter",
)
_BY_SEVERAL = ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put")


def check_indices(run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Raise an `IndexError` as a CPU does. On a GPU, an index out of range would end the whole process.

    Some rows may be all that a step can index into, as with a graph's nodes and its edges.
    """
    if _takes_indices(op):
        for indices, size, ignored in _indices_of(name_of(op), arguments_of(op, args, kwargs)):
            if (
                not indices.is_cpu
                and indices.numel()
                and type(indices) in PLAIN_TENSORS
                and not indices.is_meta
            ):
                indices = indices if ignored is None else indices.masked_fill(indices == ignored, 0)
                lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
                may_be_negative = name_of(op) in (*_BY_SEVERAL, "take", "put", "index_fill")
                if highest >= size or lowest < -size * may_be_negative:
                    index = highest if highest >= size else lowest
                    raise IndexError(f"index {index} is out of bounds for a dimension of size {size}")
    return run(op, args, kwargs)


@functools.cache
def _takes_indices(op: Any) -> bool:
    name = name_of(op)
    is_lookup = name.startswith(("embedding", "nll_loss", *_ALONG_A_DIMENSION))
    return (is_lookup or name in (*_BY_SEVERAL, "take", "put")) and "backward" not in name


def _indices_of(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int | None]]:
    """Each tensor of indices, the size of what it indexes, and the index that is skipped."""
    if name in _BY_SEVERAL:
        dim = 0
        for indices in given["indices"]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and not given["self"].is_cpu:
                yield indices.to(given["self"].device), given["self"].shape[dim], None
            dim += indices.ndim if is_mask else 1
    elif name.startswith("nll_loss"):
        yield given["target"], given["self"].shape[min(1, given["self"].ndim - 1)], given["ignore_index"]
    elif name.startswith("embedding"):
        yield given["indices"], len(given["weight" if "weight" in given else "self"]), None
    elif name in ("take", "put"):
        yield given["index"], given["self"].numel(), None
    elif isinstance(given.get("dim"), int) and given["self"].ndim:
        yield given["index"], given["self"].shape[given["dim"]], None


class FirstRowsOnly(TorchFunctionMode):
    """Makes `x[:k]` take one row where k lies between the rows of this call and those of the whole batch.

    Such a slice would take all of these rows, and so hide that it leaves some of the batch's out.
    """

    def __init__(self, rows: int, batch_rows: int) -> None:
        super().__init__()
        self._rows, self._batch_rows = rows, batch_rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].shape[:1] == (self._rows,):
            first, *others = args[1] if type(args[1]) is tuple and args[1] else [args[1]]
            is_head = isinstance(first, slice) and not first.start and type(first.stop) is int
            if is_head and self._rows < first.stop < self._batch_rows:
                return func(args[0], (slice(1), *others))
        return func(*args, **(kwargs or {}))


class ArgumentUse:
    """Notices a step that works on the loop's whole batch, and not on the micro-batch that it was given."""

    def __init__(self, given: Sequence[Tensor], whole: Sequence[Tensor]) -> None:
        self._given = set(map(id, given))
        self._whole = set(map(id, whole)) - self._given
        self._uses_given = self._uses_whole = False

    @property
    def is_ignored(self) -> bool:
        return self._uses_whole and not self._uses_given

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._uses_given:
            used = set(map(id, tree_leaves((args, kwargs))))
            self._uses_given = not used.isdisjoint(self._given)
            self._uses_whole |= not used.isdisjoint(self._whole)
        return run(op, args, kwargs)


class HostMeter:
    """Measures the CPU tensors that operators return, since a host that runs out kills the process."""

    def __init__(self) -> None:
        self.peak = self._total = self._alive = 0

    def has_room(self, limit: int | str | None, peaks: float, totals: float = 0) -> bool:
        """A pass without activations needs the peak of the bytes, and one with them at most the total."""
        needed = _SAFETY_FACTOR * (peaks * self.peak + totals * self._total)
        return not needed or needed <= host_room(limit if isinstance(limit, int) else None)

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = run(op, args, kwargs)
        for tensor in () if _returns_a_view(op) else result if isinstance(result, tuple | list) else [result]:
            if type(tensor) in PLAIN_TENSORS and tensor.is_cpu and is_dense(tensor):
                storage = tensor.untyped_storage()
                self._total += (size := storage.nbytes())
                self._alive += size
                self.peak = max(self.peak, self._alive)
                weakref.finalize(storage, self._remove, size)
        return result

    def _remove(self, size: int) -> None:
        self._alive -= size


@functools.cache
def _returns_a_view(op: Any) -> bool:
    return any(one.alias_info for one in op._schema.returns)


class NeedsActivations(Exception):
    """The step ran backward on dropped activations. Its own class keeps this apart from the step's errors."""


@contextmanager
def activations_dropped() -> Iterator[None]:
    """Let a forward pass build its graph, which shows the loss's denominators, but save no large tensor."""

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
