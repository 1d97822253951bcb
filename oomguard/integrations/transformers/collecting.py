"""The logits, labels and losses that the Trainer's evaluation collects move to the host when they must."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import transformers.trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.trainer_pt_utils import EvalLoopContainer

from oomguard.batches import tensors
from oomguard.core import Core
from oomguard.memory.host.budget import HostBudget
from oomguard.memory.host_tensors import host_copy
from oomguard.patching import patched


def collecting_for(core: Callable[[], Core]) -> AbstractContextManager[None]:
    """The Trainer keeps its containers in local variables, so their class is the only way to them."""
    return patched(transformers.trainer, "EvalLoopContainer", partial(_Container, core))


class _Container(EvalLoopContainer):
    """It does what `eval_accumulation_steps` does, but only when memory is short."""

    def __init__(self, core: Callable[[], Core], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._core = core

    def add(self, new: Any) -> None:
        results = self._core().results
        results.holders.add(self)
        # A batch's joined outputs may have stayed on the host, and only arrays can be joined with those.
        if self.do_nested_concat and _devices(new) != _devices(self.tensors):
            self.to_cpu_and_numpy()
        results.with_room(partial(super().add, new))

    def bytes_on_device(self) -> int:
        return sum(tensor.nbytes for tensor in tensors(self.tensors))

    def move_to_host(self, budget: HostBudget) -> bool:
        # The new arrays are joined with the earlier ones into a copy of both.
        earlier = sum(getattr(array, "nbytes", 0) for array in tree_leaves(self.arrays))
        if not budget.take(2 * self.bytes_on_device() + earlier):
            return False
        self.tensors = tree_map_only(Tensor, host_copy, self.tensors)
        self.to_cpu_and_numpy()
        return True


def _devices(data: Any) -> list[Any]:
    return [tensor.device for tensor in tensors(data)]
