"""Two torch modes that hand each call to a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard.optimizer.operators import Call, tensors_in, traits_of

Kwargs = dict[str, Any] | None
# These read the tensors in a list without telling the dispatcher.
_READ_LISTS = ("tensor", "as_tensor", "asarray", "new_tensor")


class Operators(TorchDispatchMode):
    """Sees each ATen operator, on plain tensors."""

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[Any], args: tuple[Any, ...] = (), kwargs: Kwargs = None
    ) -> Any:
        if FakeTensor in types:  # DTensor, working out the shape of a result.
            return func(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A DTensor comes back as local operators and collectives, each of which can be retried alone.
            return NotImplemented
        return self._handle(Call(func, traits_of(func), args, kwargs or {}))


class Functions(TorchFunctionMode):
    """Sees each torch function and tensor method, with the tensors that it may read directly."""

    def __init__(self, handle: Callable[[str, list[Tensor], Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: Kwargs = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):  # Such as `.grad` and `.shape`, which touch no data.
            return func(*args)
        operands = [argument for argument in args if isinstance(argument, Tensor)]
        if name in _READ_LISTS:
            operands = tensors_in((args, kwargs))
        return self._handle(name, operands, partial(func, *args, **(kwargs or {})))
