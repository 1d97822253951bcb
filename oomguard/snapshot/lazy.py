"""A lazy layer makes its parameters in its first call, and keeps them through a rollback.

A retry then skips the random draws that initialised them. So at that layer it jumps to the RNG state that
followed, and every later weight and dropout mask is drawn as it would have been.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oomguard.host_copies import host_copy
from oomguard.snapshot.rng import RandomState
from oomguard.snapshot.tensors import overwrite
from oomguard.tensors import lazy_tensors_of


class LazyLayer:
    """Follows one layer that is still lazy, through all the attempts at one batch."""

    def __init__(self, module: nn.Module, devices: Sequence[torch.device]) -> None:
        self._devices, self._tensors = devices, [(one, type(one)) for one in lazy_tensors_of(module)]
        # The RNG states on both sides of the hook that initialises it.
        self._before: RandomState | None = None
        self._after: RandomState | None = None
        self._buffers: list[tuple[Tensor, Tensor]] = []  # Those that it has made, and their first values.
        self._is_first_call = True
        self._hooks = (
            module.register_forward_pre_hook(self._enter, prepend=True),
            module.register_forward_pre_hook(self._leave),
        )

    def rewind(self) -> None:
        """Call this when the batch starts again. A layer that was only half made becomes lazy again."""
        self._is_first_call = True
        for buffer, values in self._buffers:
            overwrite(buffer, values)
        if self._before is not None and self._after is None:
            for tensor, kind in self._tensors:
                tensor.__class__ = kind
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(self, *_: object) -> None:
        is_first_call, self._is_first_call = self._is_first_call, False
        if self._before is None or self._after is None:
            self._before = RandomState(self._devices)
        elif is_first_call or not self._before.torch_has_drawn():  # The second is a block's recomputation.
            self._after.restore_torch()

    def _leave(self, *_: object) -> None:
        if self._after is None:
            made = (one for one, kind in self._tensors if kind is nn.UninitializedBuffer)
            self._buffers = [(one, host_copy(one)) for one in made if not nn.parameter.is_lazy(one)]
            self._after = RandomState(self._devices)
