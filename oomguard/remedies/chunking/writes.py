"""Notices writes to the tensors that lazy logits read later than the step meant them to."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.operators import unobserved
from oomguard.introspection.tensors import version, version_counter

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteWatch:
    """A write through `.data`, such as a teacher's moving average, shows only in a checksum."""

    def __init__(self) -> None:
        self._versions: list[tuple[Tensor, int]] = []
        self._checksums = WeakIdKeyDictionary()

    def add(self, tensor: Tensor) -> None:
        self._versions.append((version_counter(tensor), version(tensor)))
        owner = tensor if tensor._base is None else tensor._base
        if owner not in self._checksums and owner.itemsize in _INTEGERS:
            self._checksums[owner] = _checksum(owner)

    def has_seen_a_write(self) -> bool:
        if any(version(counter) != before for counter, before in self._versions):
            return True
        return not all(torch.equal(_checksum(tensor), before) for tensor, before in self._checksums.items())


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of integers is the same in any order, and needs no copy in a wider dtype."""
    integers = _INTEGERS[tensor.itemsize]
    with unobserved(), torch._C.DisableTorchFunction():
        return tensor.detach().view(integers).sum(dtype=integers)
