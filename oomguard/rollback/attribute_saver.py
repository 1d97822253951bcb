"""Save what an attribute holds before a batch: containers, helper objects, tensors and NumPy arrays."""

from __future__ import annotations

import weakref
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from oomguard.introspection.objects import TORCHS_ATTRIBUTES, is_metric
from oomguard.introspection.tensors import (
    PLAIN_TENSORS,
    is_dense,
    is_expanded,
    sampled,
    version,
    without_subclass,
)
from oomguard.memory.host_tensors import has_same_values
from oomguard.rollback.buffers import LARGE_BYTES_IN_ALL, SMALL_BYTES
from oomguard.rollback.objects import LOST, Limits, Place, Saved, Saver, StandIn

LIMITS = Limits(depth=6, length=1024, opened_length=32, values=20_000)
_SAMPLED_VALUES = 32
_DATA_NAMES = ("dataset", "datasets", "loader", "loaders")  # A list of samples may serve as either.
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo")


class AttributeSaver(Saver):
    """Saves attributes before a batch. It copies small tensors, and only watches large ones for writes.

    `seen` has, by id, what is saved elsewhere. The tensors of the `model` itself are kept alive at any size,
    and those in the attributes named in `needed` are copied at any size.
    """

    def __init__(
        self, seen: dict[int, Any], model: nn.Module | None = None, needed: Set[str] = frozenset()
    ) -> None:
        super().__init__(LIMITS, seen)
        self.arrays: list[SavedTensor | SavedArray] = []
        self.iterators: list[Saved] = []
        self._model, self._needed, self._room = model, needed, LARGE_BYTES_IN_ALL

    def save(self, value: Any, place: Place, depth: int = 1) -> Any:
        is_data = isinstance(place.key, str) and place.key.endswith(_DATA_NAMES)
        is_skipped = is_data and isinstance(value, list | tuple | dict)
        return value if is_skipped else super().save(value, place, depth)

    def _keep_array(self, array: Any, place: Place) -> Any:
        if not isinstance(array, Tensor):
            if array.flags.writeable:
                self.arrays.append(SavedArray(array, place, self._has_room(array.nbytes, place)))
            return array
        if type(without_subclass(array)) not in PLAIN_TENSORS or not is_dense(array) or array.is_meta:
            return array
        is_small = array.nbytes <= SMALL_BYTES
        is_kept = is_small if array.requires_grad else self._has_room(array.nbytes, place)
        copies = is_kept and not array.requires_grad and not is_expanded(array)
        self.arrays.append(SavedTensor(array, place, copies))
        # The model itself holds few tensors, and they are often a recurrent state.
        is_the_models = place.root is not None and place.root.resolve() is self._model
        return array if is_kept or is_the_models or place.name in self._needed else WeakTensor(array)

    def _keep_container(self, saved: Saved) -> Any:
        saved.let_go()  # Otherwise it would keep the large tensor alive, once the step has replaced it.
        return saved

    def _save_new(self, value: Any, place: Place, depth: int) -> Any:
        if isinstance(value, nn.Module):
            self._save_other_model(value, place)
            return value
        # An iterator cannot be restored, but its attributes may show that it has moved.
        if hasattr(type(value), "__next__") and hasattr(value, "__dict__"):
            self.iterators.append(Saved(value, vars, place, vars(value).copy()))
        return super()._save_new(value, place, depth)

    def _save_other_model(self, module: nn.Module, place: Place) -> None:
        """Save a model that the guard was not given, such as a teacher."""
        if is_metric(module) or isinstance(module, torch.jit.ScriptModule):
            return
        place = Place(None, place.name)
        if not type(module).__module__.startswith(_WRAPPERS):
            self.save_attributes(module, place, TORCHS_ATTRIBUTES - {"_buffers"})
        for name, child in module._modules.items():
            self.save(child, Place(None, f"{place.key}.{name}"))

    def _has_room(self, size: int, place: Place) -> bool:
        if size <= SMALL_BYTES or (self._needed and place.name in self._needed):
            return True
        fits = size <= self._room
        self._room -= size * fits
        return fits


class WeakTensor(StandIn):
    """Stands in for a tensor that is too large to keep alive through a step, such as an attention map."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)

    def resolve(self) -> Any:
        tensor = self._tensor()
        return LOST if tensor is None else tensor


class SavedTensor:
    """Notices a write to a tensor, and can undo it if `copies` is set. It does not keep the tensor alive."""

    def __init__(self, tensor: Tensor, place: Place, copies: bool) -> None:
        self.place = place
        self._tensor, self._version = weakref.ref(tensor), version(tensor)
        self._copy = tensor.detach().clone() if copies else None
        is_watched = not (copies or tensor.requires_grad or is_expanded(tensor))
        self._sample = sampled(tensor, _SAMPLED_VALUES).clone() if is_watched else None

    def is_written(self, may_wait: bool) -> bool:
        """A write through `.data` shows only in the values. A GPU's are read only if the host `may_wait`."""
        if (tensor := self._tensor()) is None:
            return False
        if version(tensor) != self._version:
            return True
        if not may_wait and not tensor.is_cpu:
            return False
        if self._copy is not None:
            return not has_same_values(tensor, self._copy)
        sample = self._sample
        return sample is not None and not has_same_values(sampled(tensor, _SAMPLED_VALUES), sample)

    def restore(self) -> bool:
        """Undo the writes, and return whether that was possible."""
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
    """Does the same for a NumPy array, which has no version counter, so that only its values show a write."""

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
