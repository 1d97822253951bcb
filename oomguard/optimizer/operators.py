"""What an ATen operator reads and writes, and how one over lists of tensors comes apart."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from oomguard.introspection.tensors import PLAIN_TENSORS

_aten = torch.ops.aten
_CREATES = re.compile(r"aten::(.*_like|new_.*|zero_|fill_)(\..*)?")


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
    """Sparse tensors show no storage, and are left out."""
    return [tensor.untyped_storage() for tensor in tensors_in(values) if tensor.layout is torch.strided]


class Traits(NamedTuple):
    """What an operator's name and schema say about it."""

    written: list[tuple[int, str]]  # The position and name of each argument that it writes to.
    over_lists: bool
    returns: bool
    allocates: bool  # Its results are new storages, not views or arguments.
    collective: bool
    repeatable: bool  # Running it twice changes nothing.
    atomic: bool  # It has written nothing when it runs out of memory. An extension's may have.


@functools.cache
def traits_of(operator: OpOverload) -> Traits:
    arguments, results = operator._schema.arguments, operator._schema.returns
    written = [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
    collective = "c10d" in operator.namespace
    return Traits(
        written=written,
        over_lists=operator.name().startswith(("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_"))
        and any(isinstance(argument.type, torch.ListType) for argument in arguments),
        returns=bool(results),
        # `torch.tensor` ends in lift_fresh.
        allocates=not any(result.alias_info for result in results) or operator is _aten.lift_fresh.default,
        collective=collective,
        repeatable=not (written or collective or torch.Tag.nondeterministic_seeded in operator.tags),
        atomic=not written or collective or operator.namespace == "aten",
    )


class Call(NamedTuple):
    """An operator with its arguments."""

    operator: OpOverload
    traits: Traits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def operands(self) -> tuple[Any, ...]:
        return self.args, self.kwargs

    def targets(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        return tensors_in(
            self.args[position] if position < len(self.args) else self.kwargs.get(name)
            for position, name in self.traits.written
        )

    def computes(self) -> bool:
        """Whether it works on the values of more than a counter, and does not only create or view."""
        is_view = not (self.traits.allocates or self.traits.written)
        if is_view or _CREATES.fullmatch(self.operator.name()):
            return False
        return any(tensor.numel() > 1 for tensor in tensors_in(self.args))

    def may_fail_midway(self) -> bool:
        """Whether a write to a list allocates as it goes: for sparse tensors, or to cast on a CPU."""
        if not self.traits.written:
            return False
        if self.operator is _aten._foreach_add_.List:  # Common, and takes no number to cast.
            return any(
                one.dtype != other.dtype or other.is_sparse for one, other in zip(*self.args, strict=True)
            )
        return self.targets()[0].is_cpu or any(tensor.is_sparse for tensor in tensors_in(self.args))

    def unrolled(self) -> Iterator[Call]:
        """The same work as a call over lists, as one call for each position in them."""
        names = [argument.name for argument in self.operator._schema.arguments]
        for index in range(max(len(value) for value in self.args if type(value) is list)):
            args = tuple(
                value[index : index + 1] if type(value) is list or name == "scalars" else value
                for name, value in zip(names, self.args, strict=False)
            )
            yield self._replace(args=args)
