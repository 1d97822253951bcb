"""What kind of tensor this is, and whether it has changed."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_version = attrgetter("_version")


def is_dense(array: Any) -> bool:
    """False for sparse and nested tensors. NumPy's arrays are all dense."""
    return not isinstance(array, Tensor) or (array.layout == torch.strided and not array.is_nested)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, of no subclass, and not made in inference mode."""
    return type(tensor) in PLAIN_TENSORS and is_dense(tensor) and not tensor.is_inference()


def without_subclass(tensor: Tensor) -> Tensor:
    """The plain tensor inside a subclass that only adds attributes, as MONAI's `MetaTensor` does."""
    kind: Any = type(tensor)
    if kind in PLAIN_TENSORS or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_expanded(tensor: Tensor) -> bool:
    """Such a tensor, often a mask, cannot be written to, and its copy would be far larger."""
    return any(size > 1 and not stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def version(tensor: Tensor) -> int:
    """Counts the writes to a tensor, but for those through `.data` and those in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Quick, for tensors that were not made in inference mode."""
    return list(map(_version, tensors))


def sampled(tensor: Tensor, count: int) -> Tensor:
    """About `count` values from all over this rank's share of a tensor, without a copy of it."""
    tensor = without_subclass(tensor).detach()
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values().flatten()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    return tensor.flatten()[:: tensor.numel() // count | 1]
