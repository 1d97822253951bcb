"""What an ATen operator reads and writes, and how one over lists of tensors comes apart."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_OVER_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. A DTensor stands for its local shard."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
        elif type(value) is Tensor or type(value) is torch.nn.Parameter:
            found.append(value)
        elif is_traceable_wrapper_subclass(value):
            found += tensors_in(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            found.append(value)
    return found


def storages_of(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Sparse tensors show no storage, and are left out."""
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided]


class Call(NamedTuple):
    """An operator with its arguments."""

    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def targets(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        return tensors_in(
            self.args[position] if position < len(self.args) else self.kwargs.get(name)
            for position, name in _written_arguments(self.operator)
        )

    @property
    def is_collective(self) -> bool:
        return "c10d" in self.operator.namespace

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def returns_something(self) -> bool:
        return bool(self.operator._schema.returns)

    @property
    def is_over_lists(self) -> bool:
        return self.operator.name().startswith(_OVER_LISTS) and any(type(a) is list for a in self.args)

    def may_fail_midway(self) -> bool:
        """Writing to a list allocates for each tensor that is sparse, or on a CPU, which casts in a copy."""
        targets = self.targets()
        return any(t.is_cpu for t in targets) or bool(targets and any(t.is_sparse for t in self.operands()))

    def unrolled(self) -> Iterator[Call]:
        """The same work as a call over lists, as one call for each position in them."""
        names = [argument.name for argument in self.operator._schema.arguments]
        for index in range(max(len(value) for value in self.args if type(value) is list)):
            args = tuple(
                value[index : index + 1] if type(value) is list or name == "scalars" else value
                for name, value in zip(names, self.args, strict=False)
            )
            yield Call(self.operator, args, self.kwargs)


@functools.cache
def _written_arguments(operator: OpOverload) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
