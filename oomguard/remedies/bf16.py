"""The remedy "bf16" turns on autocast."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from oomguard.caveats import Caveat
from oomguard.errors import CannotRecover, append_line
from oomguard.remedies.base import Plan, Remedy

_NOTE = (
    "oomguard: the guard turned bf16 autocast on to fit in memory, so tensors that were float32 may now be "
    'bfloat16. Convert them with .float(), or take "bf16" out of `remedies`.'
)


class Bf16(Remedy):
    """This runs the forward pass under bf16 autocast, for float32 parameters without mixed precision."""

    title = "bf16"
    participle = "in bf16"
    offer = "it about halves the memory of activations, but changes the numbers"
    advice = "train in bf16 mixed precision from the start"
    caveat = Caveat("bf16", "bf16 autocast was turned on.", "It stays on, and changes the numbers.")
    stays_on = True

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        return "in bf16"

    def why_unusable(self, device: torch.device) -> str | None:
        if not _is_supported(device):
            return f"the device ({device}) does not support it"
        if self.scope.mixed_precision or torch.is_autocast_enabled(device.type):
            return "mixed precision is already on"
        parameters = self.scope.model_index.trained_parameters()
        has_float32 = any(p.dtype == torch.float32 for p in parameters)  # Quick, for every batch in bf16.
        if not has_float32 and (dtypes := {p.dtype for p in parameters if p.is_floating_point()}):
            return f"it needs float32 weights, and these are {', '.join(sorted(map(str, dtypes)))}"
        return None

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, torch.OutOfMemoryError | CannotRecover):
                append_line(error, _NOTE)
            raise

    def around_forward(self, level: int, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16)


@functools.cache
def _is_supported(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu"
