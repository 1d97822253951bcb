"""The logits, labels and losses that the Trainer's evaluation collects move to the host when they must."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import transformers.trainer
from torch import Tensor
from transformers.trainer_pt_utils import EvalLoopContainer

from oomguard.batches import tensors
from oomguard.core import Core
from oomguard.memory.recognise import is_oom
from oomguard.paging.card import is_away
from oomguard.patching import patched


def collecting_for(core: Callable[[], Core]) -> AbstractContextManager[None]:
    """The Trainer keeps its containers in local variables, so their class is the only way to them."""
    return patched(transformers.trainer, "EvalLoopContainer", partial(_Container, core))


class _Container(EvalLoopContainer):
    """It joins each batch to all before it. Once those are on the host, it starts a new part."""

    def __init__(self, core: Callable[[], Core], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._core, self._earlier_parts = core, list[Any]()

    def add(self, new: Any) -> None:
        core = self._core()
        core.offloader.collectors.add(self)
        if self.do_nested_concat and any(map(is_away, tensors(self.tensors))):
            self._start_new_part()
        try:
            return super().add(new)
        except Exception as error:
            if not is_oom(error) or not core.offloader.move(self.collected(), skip_census=True):
                raise
            core.note_paged("the collecting of results", error)
        self._start_new_part()
        super().add(new)

    def collected(self) -> list[Tensor]:
        return list(tensors([*self._earlier_parts, self.tensors]))

    def to_cpu_and_numpy(self) -> None:
        self._start_new_part()
        while self._earlier_parts:
            self.tensors = self._earlier_parts.pop(0)
            super().to_cpu_and_numpy()

    def _start_new_part(self) -> None:
        if self.tensors is not None:
            self._earlier_parts.append(self.tensors)
        self.tensors: Any = None
