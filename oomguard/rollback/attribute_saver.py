"""Save the tensors and NumPy arrays that attributes hold."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.tensors import is_expanded, sampled, version
from oomguard.memory.host_tensors import has_same_values
from oomguard.rollback.objects import LOST, Place, StandIn

_SAMPLED_VALUES = 32


class WeakTensor(StandIn):
    """A tensor that is too large to keep alive through a step, such as an attention map."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)

    def resolve(self) -> Any:
        tensor = self._tensor()
        return LOST if tensor is None else tensor


class SavedTensor:
    """Notices a write to a tensor, and with `copies` can take it back. Does not keep the tensor alive."""

    def __init__(self, tensor: Tensor, place: Place, copies: bool) -> None:
        self.place = place
        self._tensor, self._version = weakref.ref(tensor), version(tensor)
        self._copy = tensor.detach().clone() if copies else None
        is_watched = not (copies or tensor.requires_grad or is_expanded(tensor))
        self._sample = _sample_of(tensor).clone() if is_watched else None

    def is_written(self, may_wait: bool) -> bool:
        """A write through `.data` shows only in the values. To read a GPU's, the host must wait for it."""
        if (tensor := self._tensor()) is None:
            return False
        if version(tensor) != self._version:
            return True
        if not may_wait and not tensor.is_cpu:
            return False
        if self._copy is not None:
            return not has_same_values(tensor, self._copy)
        return self._sample is not None and not has_same_values(_sample_of(tensor), self._sample)

    def restore(self) -> bool:
        """Returns whether that was possible."""
        tensor = self._tensor()
        if tensor is None or self._copy is None or self._copy.shape != tensor.shape:
            return tensor is None
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(self._copy)
        if tensor.requires_grad and tensor._base is None:  # As after `total += loss`.
            tensor.detach_()
        self._version = version(tensor)
        return True


class SavedArray:
    """The same for a NumPy array, whose writes show only in its values."""

    def __init__(self, array: Any, place: Place, copies: bool) -> None:
        self.place, self._array = place, weakref.ref(array)
        self._copy = array.copy() if copies else None
        self._sample = None if copies else _sampled_bytes(array)

    def is_written(self, may_wait: bool) -> bool:
        if (array := self._array()) is None:
            return False
        if self._copy is None:
            return _sampled_bytes(array) != self._sample
        return bool(array.tobytes() != self._copy.tobytes())

    def restore(self) -> bool:
        array = self._array()
        if array is not None and self._copy is not None and array.shape == self._copy.shape:
            array[...] = self._copy
        return not self.is_written(True)


def _sampled_bytes(array: Any) -> bytes:
    return bytes(array.flat[:: array.size // _SAMPLED_VALUES | 1].tobytes())


def _sample_of(tensor: Tensor) -> Tensor:
    return sampled(tensor, _SAMPLED_VALUES)
