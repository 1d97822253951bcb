"""Tells what an ATen operator reads and writes, and splits one over lists into one for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense

_aten = torch.ops.aten
_OVER_LISTS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. A DTensor stands for its local shard."""
    found: list[Tensor] = []
    for value in values:
        if type(value) in PLAIN_TENSORS:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
        elif is_traceable_wrapper_subclass(value):
            found += tensors_in(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            found.append(value)
    return found


def storages_in(values: Iterable[Any]) -> list[UntypedStorage]:
    """The storages of `tensors_in(values)`. Sparse tensors have none, and are left out."""
    return [tensor.untyped_storage() for tensor in tensors_in(values) if tensor.layout is torch.strided]


class Traits:
    """What an operator's name and schema say about it."""

    def __init__(self, operator: OpOverload) -> None:
        arguments, results = operator._schema.arguments, operator._schema.returns
        self.operator, self.returns = operator, bool(results)
        # The position and name of each argument that it writes to.
        self.written = [
            (i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write
        ]
        self.resizes = any(one.is_out for one in arguments) or operator.name().startswith("aten::resize")
        # The positions of batch norm's statistics, which it writes though its schema does not say so.
        self.statistics = [i for i, a in enumerate(arguments) if a.name in ("running_mean", "running_var")]
        takes_lists = any(isinstance(argument.type, torch.ListType) for argument in arguments)
        self.over_lists = takes_lists and operator.name().startswith(_OVER_LISTS)
        # Its results are new storages, not views or arguments. `torch.tensor` ends in lift_fresh.
        self.allocates = not any(one.alias_info for one in results) or operator is _aten.lift_fresh.default
        self.collective = "c10d" in operator.namespace
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.repeatable = not (self.written or self.collective or self.is_random)
        # It has written nothing when it runs out of memory. An extension's operator may have.
        self.atomic = not self.written or self.collective or operator.namespace == "aten"


_traits: dict[int, Traits] = {}  # By the operator's `id`, since its own hash is a Python call.


class Call:
    """One call of an operator, with its arguments."""

    def __init__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.traits = _traits.get(id(operator)) or _traits.setdefault(id(operator), Traits(operator))

    def run(self, args: tuple[Any, ...] | None = None) -> Any:
        """Call it, with other `args` if they are given."""
        resized = self.targets() if self.traits.resizes else ()
        layouts = [(one, one.shape, one.stride()) for one in resized if is_dense(one)]
        try:
            return self.operator._op(*(self.args if args is None else args), **self.kwargs)
        except RuntimeError:
            # torch sets the new shape before it allocates, so a retry would write past the storage's end.
            for tensor, shape, strides in layouts:
                if tensor.shape != shape:
                    tensor.as_strided_(shape, strides)
            raise

    def targets(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        return tensors_in(
            self.args[position] if position < len(self.args) else self.kwargs.get(name)
            for position, name in self.traits.written
        )

    def may_fail_midway(self) -> bool:
        """Whether it allocates between its writes to a list: for sparse tensors, or to cast on a CPU."""
        if not self.traits.written:
            return False
        if self.operator is _aten._foreach_add_.List:  # Common, and takes no number to cast.
            return any(
                one.dtype != other.dtype or other.is_sparse for one, other in zip(*self.args, strict=True)
            )
        return self.targets()[0].is_cpu or any(tensor.is_sparse for tensor in tensors_in(self.args))

    def run_unrolled(self, run: Callable[[Call], Any]) -> list[Tensor] | None:
        results = [run(single) for single in self.unrolled()]
        return tensors_in(results) if self.traits.returns else None

    def unrolled(self) -> Iterator[Call]:
        """Split a call over lists into one call for each position in them."""
        split = [
            type(value) is list or argument.name == "scalars"
            for argument, value in zip(self.operator._schema.arguments, self.args, strict=False)
        ]
        for index in range(max(len(value) for value in self.args if type(value) is list)):
            pairs = zip(self.args, split, strict=True)
            args = [value[index : index + 1] if is_split else value for value, is_split in pairs]
            yield Call(self.operator, tuple(args), self.kwargs)
