"""Questions about tensors and autograd graphs, and a base class for tensors that have no memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def total_bytes(tensors: Iterable[Tensor]) -> int:
    """The size of their elements. Unlike `nbytes` it takes a sparse tensor, and a lazy one counts as 0."""
    return sum(one.numel() * one.element_size() for one in tensors if not nn.parameter.is_lazy(one))


def lazy_tensors_of(module: nn.Module) -> list[Tensor]:
    """Its own parameters and buffers that its first call has yet to make."""
    own: list[Any] = [*module._parameters.values(), *module._buffers.values()]
    return [one for one in own if type(one) in _LAZY]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def leaves_of(nodes: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors that a backward pass from these autograd nodes gives a gradient."""
    return (node.variable for node in nodes_below(nodes) if type(node).__name__ == "AccumulateGrad")


def nodes_below(nodes: Sequence[Any]) -> Iterator[Any]:
    """These autograd nodes, and all that a backward pass from them reaches."""
    pending = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def is_dense(array: Any) -> bool:
    """False for sparse and nested tensors. NumPy's arrays are all dense."""
    return not isinstance(array, Tensor) or (array.layout == torch.strided and not array.is_nested)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, of no subclass, and not made in inference mode."""
    return type(tensor) in PLAIN_TENSORS and is_dense(tensor) and not tensor.is_inference()


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs operators its own way, and so may have no memory of its own."""
    return kind_overrides_dispatch(type(tensor))


def kind_overrides_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def without_subclass(tensor: Tensor) -> Tensor:
    """The plain tensor inside a subclass that only adds attributes, as MONAI's `MetaTensor` does."""
    if type(tensor) in PLAIN_TENSORS or overrides_dispatch(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share memory, as in a broadcast mask. It cannot be written, and its copy is large."""
    strides = tensor.stride()
    return 0 in strides and any(
        size > 1 and not step for step, size in zip(strides, tensor.shape, strict=True)
    )


def is_freed(tensor: Tensor) -> bool:
    """Whether a library has taken a dense tensor's memory away until it needs it again, as FSDP does."""
    return torch._C._has_storage(tensor) and not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors view this storage, including those that only C++ holds."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # One reference is `storage` itself.


def as_bits(tensor: Tensor) -> Tensor:
    """A view of the tensor as integers of the same width. A complex number becomes two."""
    stored = tensor.conj() if tensor.is_conj() else tensor.resolve_neg()  # Those flags forbid such a view.
    real = torch.view_as_real(stored) if stored.is_complex() else stored
    return real.view(_INTEGERS[real.element_size()])


def sampled(tensor: Tensor, count: int, any_layout: bool = False) -> Tensor:
    """A vector of about `count` values from all over this rank's shard. Nothing more is ever copied.

    The values follow the order in memory, unless `any_layout` asks for a sample that ignores the strides.
    """
    if type(tensor) in PLAIN_TENSORS and not tensor.is_sparse and tensor.is_contiguous():
        step = (size := tensor.numel()) // count | 1  # Every batch comes here, so this is one operator.
        return tensor.detach().as_strided((-(-size // step),), (step,))
    tensor = without_subclass(tensor).detach()
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values().flatten()
    if not (tensor.is_contiguous() or any_layout):
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    step = tensor.numel() // count | 1  # An odd step does not keep to one column of an even width.
    if step == 1 or tensor.ndim == 1 or tensor.is_contiguous():
        return tensor.flatten()[::step]
    positions = torch.arange(0, tensor.numel(), step, device=tensor.device)  # `flatten` would copy it all.
    # `take` has no kernel for some dtypes, such as float8.
    return (tensor if tensor.is_complex() else as_bits(tensor)).take(positions).view(tensor.dtype)


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """The index in its storage of a dense tensor's first element, and of the one after its last."""
    steps = ((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first, first + sum(steps) + 1


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_METADATA = names(
    "shape size ndim dim ndimension numel nelement __len__ dtype itemsize element_size nbytes is_complex "
    "is_floating_point device get_device is_cuda is_cpu is_meta is_mps is_xpu layout is_sparse is_nested "
    "is_quantized is_mkldnn is_inference requires_grad is_leaf grad_fn _version __hash__"
)

P = TypeVar("P", bound="Placeholder")


def function_name(function: Callable[..., Any]) -> str:
    """The name of a torch function, a tensor's method, or the attribute that is being read."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]


class Placeholder(Tensor):
    """A tensor with no memory. It answers questions about its metadata, and hands other uses to `on_use`."""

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
        if function_name(func) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _first(cls, args, kwargs).on_use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _first(cls, args, kwargs).on_hidden_use(func, args, kwargs or {})


def _first(kind: type[P], args: Any, kwargs: Any) -> P:
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, kind))
