"""Host copies of what a collective has sent or received."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from oomguard.memory.host_tensors import has_same_values, host_copy
from oomguard.memory.readback import StreamPosition
from oomguard.memory.recognise import is_oom
from oomguard.split.differences import distance, sampled_values

# Chunks sum in another order, as some GPU kernels do, and float32 may have been computed in TF32 or bf16.
_ROUNDING, _ROUNDING_IN_FLOAT64 = 2e-2, 1e-6


def _queued_copy(tensor: Tensor) -> Tensor:
    if tensor.is_cuda:
        try:
            return tensor.detach().to("cpu", non_blocking=True)
        except RuntimeError as error:
            if not is_oom(error):  # That may be a refusal to pin more, and pageable memory will do.
                raise
    return host_copy(tensor)


class Payload:
    """Copies tensors to the host. From a GPU the copies are only queued, and waited for if they are read."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = list(map(_queued_copy, tensors))
        self._positions = [StreamPosition(tensor.device) for tensor in tensors[:1] if tensor.is_cuda]

    def write_to(self, tensors: Sequence[Tensor]) -> None:
        for tensor, copy in zip(tensors, self._arrived(), strict=True):
            tensor.data.copy_(copy)  # As with a collective, the tensor's version does not move.

    def is_close_to(self, tensors: Sequence[Tensor], is_pickle: bool) -> bool:
        """Whether these hold the same, up to rounding. With `is_pickle`, bytes stand for an object."""
        for tensor, copy in zip(tensors, self._arrived(), strict=True):
            if has_same_values(tensor, copy):
                continue
            if is_pickle:
                compare = _are_close_objects if tensor.dtype == torch.uint8 else _are_close
            else:
                compare = _are_close_counts if _is_count(tensor) else _are_close
            if not compare(host_copy(tensor), copy):
                return False
        return True

    def has_same_counts_as(self, tensors: Sequence[Tensor]) -> bool:
        pairs = zip(tensors, self._arrived(), strict=True)
        return all(has_same_values(tensor, copy) for tensor, copy in pairs if _is_count(tensor))

    def _arrived(self) -> list[Tensor]:
        for position in self._positions:
            position.wait()
        return self._copies


def _is_count(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.dtype in (torch.int32, torch.int64)


def _are_close_counts(one: Tensor, other: Tensor) -> bool:
    """Rounding can break a tie the other way, and so move a count such as that of the right tokens."""
    return _are_close(float(one), float(other))


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return distance([one], [other]) <= _ROUNDING
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return pickle.dumps(one) == pickle.dumps(other)
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    allowed = _ROUNDING_IN_FLOAT64 if one.dtype == torch.float64 else _ROUNDING
    ours, theirs = sampled_values([one, other])
    return distance(ours, theirs) <= allowed


def _are_close_objects(*pickles: Tensor) -> bool:
    """torch pads a pickle with whatever is in memory, and a pickled tensor holds its address."""
    try:
        # Both come from this process.
        (ours, layout), (theirs, other) = (tree_flatten(pickle.loads(bytes(p.tolist()))) for p in pickles)
    except Exception as error:
        if is_oom(error):
            raise
        return False  # It has grown, and is cut off at the length that was announced.
    return layout == other and all(map(_are_close, ours, theirs))
