"""Tells whether a hook has changed the weights since the last optimizer step."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor, nn

from oomguard.memory.host_tensors import has_same_values, host_copy

# A write through `.data` leaves no trace in a version, so some values of the first and last few are kept.
_SAMPLED_AT_EACH_END = 2
_VALUES = 16
_version = attrgetter("_version")


class WeightsMark:
    """Keeps every parameter's version and a few values. Taking a mark does not wait for the device.

    It takes over the memory of the `previous` mark, so that only the first one allocates.
    """

    def __init__(self, parameters: Sequence[Tensor], previous: WeightsMark | None = None) -> None:
        self._parameters, self._versions = parameters, list(map(_version, parameters))
        self._values: Tensor | None = None
        with suppress(RuntimeError), torch.no_grad():  # The device may be full. The versions must do then.
            if samples := self._samples():  # Sharded parameters give none.
                kept = None if previous is None else previous._values
                fits = kept is not None and len(kept) == sum(map(len, samples))
                self._values = torch.cat(samples, out=kept if fits else None)

    def has_changed(self) -> bool:
        if list(map(_version, self._parameters)) != self._versions:
            return True
        if self._values is None:
            return False
        now, then = self._samples(), host_copy(self._values)
        if sum(map(len, now)) != len(then):
            return True
        pairs = zip(now, then.split(list(map(len, now))), strict=True)
        return not all(has_same_values(host_copy(one).to(then.dtype), kept) for one, kept in pairs)

    def _samples(self) -> list[Tensor]:
        ends = (*self._parameters[:_SAMPLED_AT_EACH_END], *self._parameters[-_SAMPLED_AT_EACH_END:])
        plain = [one for one in ends if type(one) is nn.Parameter and one.device == ends[0].device]
        return [_spread(one) for one in plain if not one.is_sparse]


def _spread(tensor: Tensor) -> Tensor:
    """A view of a few values from all over the tensor."""
    step = tensor.numel() // _VALUES | 1
    return tensor.as_strided((tensor.numel() // step,), (step,))
