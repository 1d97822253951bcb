"""Make a check fit in memory: compare fewer rows, drop the activations, and mind the host's limit."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oomguard.check.passes import CheckedStep
from oomguard.context import Span
from oomguard.introspection.operators import OperatorMode
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.memory.host.limits import host_room
from oomguard.memory.recognise import is_oom
from oomguard.options import Options

# An estimate of host memory misses what operators use inside, and what grows faster than the number of rows.
_SAFETY_FACTOR = 2
NO_ROOM = "two micro-batches of the smallest size did not fit together"


class RowChoice(NamedTuple):
    """One way to compare gradients: on how many rows, and with what help."""

    rows: int | None  # None stands for two real micro-batches.
    levels: Mapping[str, int]  # Of the exact remedies that are turned on.


class RowChoices:
    """Tries two real micro-batches, then one, then ever fewer rows. `left[0]` is the current choice."""

    def __init__(self, step: CheckedStep, spans: Sequence[Span], skips_two_micro_batches: bool) -> None:
        self._ranks, self._smallest, self._spans = step.context.ranks, step.smallest, spans
        planner = step.context.planner
        self.aids = aids = planner.aids_for_a_check(step.request)
        sizes = sizes_to_compare(self._ranks.least(spans[0][1]), step.smallest)
        choices = [RowChoice(rows, levels) for rows in (None, *sizes) for levels in ({}, *aids[:1])]
        if skips_two_micro_batches and sizes:
            choices = [choice for choice in choices if choice.rows is not None]
        elif planner.has_failed and aids:
            del choices[0]  # Two micro-batches would hardly fit as they are.
        # All remedies together are slow, so they come last, for the fewest rows.
        self.left = choices + [RowChoice(choices[-1].rows, levels) for levels in aids[1:]]
        self.is_uneven = True  # A small third piece shows that other cuts need no check of their own.

    def drop(self) -> None:
        self.left, self.is_uneven = self.left[1:], True

    def cut_evenly(self) -> None:
        self.is_uneven = False

    def pieces(self, start: int) -> list[Span]:
        """Cut the chosen rows near `start` in two, or in three if both sizes could hide groups of rows."""
        rows, smallest, ranks = self.left[0].rows, self._smallest, self._ranks
        if rows is None:
            first = min(sum(stop <= start for _, stop in self._spans), len(self._spans) - 2)
            start, sizes = self._spans[first][0], [b - a for a, b in self._spans[first : first + 2]]
        else:
            start, sizes = min(start, self._spans[-1][1] - rows), [rows - rows // 2, rows // 2]
        small = smallest + (math.gcd(smallest, *sizes) > 1)
        may_hide_groups = self.is_uneven and ranks.any(math.gcd(*sizes) > 1)
        self.is_uneven = may_hide_groups and not ranks.any(sizes[1] - small < smallest)
        if self.is_uneven:
            sizes = [sizes[0], small, sizes[1] - small]
        return list(pairwise(accumulate(sizes, initial=start)))


def sizes_to_compare(largest: int, smallest: int) -> list[int]:
    """Falling numbers of rows that can be cut in two. Powers of two keep most groups of rows whole."""
    sizes = [largest, *(2**power for power in reversed(range(largest.bit_length()))), 2 * smallest]
    return [rows for rows in dict.fromkeys(sizes) if 2 * smallest <= rows <= largest]


def obstacle_of(error: Exception) -> str:
    """Why a comparison that raised this error could not be made."""
    return NO_ROOM if is_oom(error) else f"the step raised an error on a few rows ({describe_error(error)})"


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class NeedsActivations(Exception):
    """The step ran backward on dropped activations. Its own class keeps this apart from the step's errors."""


@contextmanager
def activations_dropped() -> Iterator[None]:
    """Let a forward pass build its graph, which shows the terms of the loss, but save no large tensor."""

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
    """Measures the CPU tensors that operators return, since a host that runs out kills the process."""

    def __init__(self) -> None:
        super().__init__()
        self._peak = self._total = self._alive = 0

    def has_room(self, options: Options, peaks: int, totals: int = 0) -> bool:
        """A pass without activations needs the peak of the bytes, and one with them at most the total."""
        needed, limit = _SAFETY_FACTOR * (peaks * self._peak + totals * self._total), options.host_limit
        return not needed or needed <= host_room(limit if isinstance(limit, int) else None)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        is_view = any(one.alias_info for one in op._schema.returns)
        for tensor in () if is_view else tree_leaves(result):
            if type(tensor) in PLAIN_TENSORS and tensor.is_cpu and is_dense(tensor):
                self._add(tensor.untyped_storage())
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()
        self._total += size
        self._alive += size
        self._peak = max(self._peak, self._alive)
        weakref.finalize(storage, self._remove, size)

    def _remove(self, size: int) -> None:
        self._alive -= size
