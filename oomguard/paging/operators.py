"""What the pager must know of an operator: how it reads its operands, and what to undo before a retry."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.devices import indexed
from oomguard.introspection.schemas import Call
from oomguard.introspection.tensors import PLAIN_TENSORS, overrides_dispatch

Undo = list[Callable[[], object]]

# These get copies on the card. Reading in place is always right, and quick if each value is read only once.
_READS_OFTEN = re.compile(
    r"mm|mv|dot|linear|matmul|einsum|conv|attention|norm|softmax|pool|upsample|sampler|dist|sort|topk|loss"
    r"|dropout|backward|^(cat|clone|_to_copy|sum|mean|var|std|index_select|gather)$"
)
_NEVER_COPIED = re.compile(r"rnn|sparse|nested|convert")


class Habits:
    """What one operator's name and tags say."""

    def __init__(self, operator: Any) -> None:
        self.operator, name = operator, operator.overloadpacket.__name__
        # In inference mode `reshape` and `to` arrive whole, and may copy.
        is_composite = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        self.is_view = (operator.is_view and not is_composite) or name == "_unsafe_view"
        is_listed = torch.Tag.pointwise in operator.tags or _READS_OFTEN.search(name)
        self.reads_often = operator.namespace == "aten" and bool(is_listed) and not _NEVER_COPIED.search(name)
        self.only_allocates = name.endswith("_like") or name.startswith("new_")
        self.shares = name == "record_stream"  # Another stream goes on using its operand.
        self.flattens = name in ("allgather_", "reduce_scatter_")  # Into a buffer that it allocates.
        self.updates_statistics = "backward" not in name


_habits: dict[int, Habits] = {}  # By the operator's `id`, since its own hash is a Python call.


def habits_of(operator: Any) -> Habits:
    return _habits.get(id(operator)) or _habits.setdefault(id(operator), Habits(operator))


def on_gpu(values: Iterable[Any], found: list[Tensor]) -> list[Tensor]:
    """Add the dense CUDA tensors among these, and the two parts of each sparse one, to `found`."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cuda and (type(value) in PLAIN_TENSORS or not overrides_dispatch(value)):
                if value.layout is torch.strided:
                    if not (value.is_nested or value._is_zerotensor()):
                        found.append(value)
                elif value.is_sparse:
                    found += value._indices(), value._values()
        elif type(value) in (list, tuple):
            on_gpu(value, found)
    return found


def device_of(call: Call, operands: list[Tensor]) -> torch.device | None:
    """The GPU on which the call allocates."""
    device: torch.device | None = call.kwargs.get("device")
    if device is not None and device.type == "cuda":
        return indexed(device)
    return operands[0].device if operands else None


def undo_for(call: Call) -> Undo:
    """An operator may draw random numbers or update its statistics, and only then run out of memory."""
    traits, undo = call.traits, Undo()
    if traits.statistics and habits_of(call.operator).updates_statistics:
        statistics = on_gpu((call.args[index] for index in traits.statistics), [])
        undo += [partial(one.data.copy_, one.clone()) for one in statistics]
    if traits.is_random and (device := device_of(call, on_gpu(call.args, []))) is not None:
        given = [one for one in (*call.args, *call.kwargs.values()) if isinstance(one, torch.Generator)]
        generator = given[0] if given else torch.cuda.default_generators[device.index]
        if generator.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            undo.append(partial(generator.set_offset, generator.get_offset()))
    return undo
