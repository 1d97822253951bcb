"""Finish an action that ran bare and failed halfway, by running it again without the writes it made.

A tensor's version counts the writes to it, so noting the versions is all that a healthy run costs.
This suits an action that makes the same writes in the same order every time, and none of whose later
writes needs a value that an earlier one overwrote.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from oomguard.errors import CannotRecover
from oomguard.introspection.tensors import versions_of
from oomguard.introspection.writes import is_counted
from oomguard.optimizer.operators import Call, storages_in, tensors_in

# The devices for which a contract test proves that each write is counted once.
PROVED_DEVICES = ("cpu", "cuda")


class CompletedWrites:
    """How far the bare run came: its first so many writes to `tensors`, which had `versions` before."""

    def __init__(self, tensors: Sequence[Tensor], versions: list[int]) -> None:
        self.writes_left = _count_writes(tensors, versions)
        self._storages = set(storages_in(tensors))
        self._tensor_ids = set(map(id, tensors))
        self._skipped_last = False

    def skips(self, call: Call) -> bool:
        """Whether the bare run made this write. Ask once about each, in order, with lists unrolled."""
        if call.operator.name().startswith("aten::_fused_"):
            return self._skips_fused(call)
        target = call.targets()[0]
        if id(target) not in self._tensor_ids and self._storages.isdisjoint(storages_in([target])):
            return False  # A temporary, which has to be computed again.
        if not is_counted(call.operator):
            raise CannotRecover(
                f"The update ran out of memory, and there is no telling whether its `{call.operator}` had "
                f"run by then. The guard does not support torch {torch.__version__}'s version of this "
                "optimizer: upgrade oomguard.",
                torn=True,
            )
        self._skipped_last = self.writes_left > 0
        self.writes_left -= self._skipped_last
        return self._skipped_last

    def _skips_fused(self, call: Call) -> bool:
        """A fused kernel changes no version. It follows its step counters, and usually allocates nothing."""
        copies = any(tensor.is_cpu and not tensor.is_contiguous() for tensor in tensors_in(call.args))
        if copies or "sgd" in call.operator.name():  # SGD has no counters.
            raise CannotRecover(
                "A fused optimizer ran out of memory, with no sign of how far it came. Use fused=False.",
                torn=True,
            )
        return self._skipped_last


def _count_writes(tensors: Sequence[Tensor], versions: list[int]) -> int:
    writes = 0
    for tensor, before, after in zip(tensors, versions, versions_of(tensors), strict=True):
        if before != after == tensor._version:
            writes += after - before
            increment_version(tensor)  # Views of one buffer share a version, which must count once.
    return writes
