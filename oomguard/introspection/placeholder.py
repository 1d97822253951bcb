"""The base of tensors that have a shape, a dtype and a device, and no memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_METADATA = names(
    "shape size ndim dim ndimension numel nelement __len__ dtype itemsize element_size nbytes is_complex "
    "is_floating_point device get_device is_cuda is_cpu is_meta is_mps is_xpu layout is_sparse is_nested "
    "is_quantized is_mkldnn is_inference requires_grad is_leaf grad_fn _version __hash__"
)

P = TypeVar("P", bound="Placeholder")


def name_of(function: Callable[..., Any]) -> str:
    """The name of a torch function, a tensor's method, or the attribute that is being read."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]


class Placeholder(Tensor):
    """Answers questions about its metadata, and hands every other use to `on_use`."""

    @classmethod
    def shaped(cls: type[P], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> P:
        return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_hidden_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """It has reached an operator past Python, where autograd has already taken it for a real tensor."""
        return self.on_use(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _first(cls, args, kwargs).on_use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _first(cls, args, kwargs).on_hidden_use(func, args, kwargs or {})


def _first(kind: type[P], args: Any, kwargs: Any) -> P:
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, kind))
