"""Saves the weights and inputs that a step overwrites, just before it does. Copying all is too slow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oomguard.introspection.operators import OperatorMode, unobserved
from oomguard.introspection.schemas import Call
from oomguard.introspection.tensors import is_dense, is_expanded, overrides_dispatch, version
from oomguard.memory.host.budget import host_budget
from oomguard.memory.host_tensors import host_copy
from oomguard.snapshot.tensors import overwrite

Table = dict[str, Any]  # A module's parameters.


class _Original:
    """One tensor as it was. `data` keeps its memory and shape, which the step may replace."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data, self.version = tensor, tensor.data, version(tensor)
        self.values: Tensor | None = None
        self.is_written = self.was_undone = False  # Since it was last restored, and ever.

    @property
    def is_replaced(self) -> bool:
        now, then = self.tensor, self.data
        is_same_view = (now.shape, now.stride(), now.dtype) == (then.shape, then.stride(), then.dtype)
        return now.untyped_storage() is not then.untyped_storage() or not is_same_view

    @property
    def is_lost(self) -> bool:
        return self.values is None and version(self.tensor) != self.version

    def restore(self) -> None:
        self.was_undone, self.is_written = self.was_undone or self.is_written or self.is_replaced, False
        if self.values is not None:
            overwrite(self.data, self.values)
        if self.is_replaced:
            self.tensor.data = self.data


class Originals(OperatorMode):
    """Surrounds calls of the step. Compiled code stays compiled, so what it overwrites is not saved."""

    _host_has_room = True

    def __init__(self, weights: Iterable[Tensor], tables: Iterable[Table], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        with torch._C.DisableTorchFunction():
            places = ((table, name, one) for table in tables for name, one in table.items())
            self._places = [place for place in places if place[2] is not None and _has_memory(place[2])]
            self._weights = list(map(_Original, filter(_has_memory, weights)))
            self._inputs = [_Original(one) for one in inputs if _has_memory(one) and not one.requires_grad]
            self._by_storage: defaultdict[int, list[_Original]] = defaultdict(list)
            for original in (*self._weights, *self._inputs):
                self._by_storage[id(original.data.untyped_storage())].append(original)

    @property
    def is_complete(self) -> bool:
        """Whether every write so far can be undone."""
        with torch._C.DisableTorchFunction():
            return self._host_has_room and not any(one.is_lost for one in self._weights)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (call := Call(op, args, kwargs)).traits.written:
            with torch._C.DisableTorchFunction():
                for target in filter(_has_memory, call.targets()):
                    self._save(self._by_storage.get(id(target.untyped_storage()), ()))
        return op(*args, **kwargs)

    def replaced_parameter(self) -> Tensor | None:
        """One in whose place the step has put a new `nn.Parameter`."""
        return next((one for _, _, one in self._replaced_places()), None)

    def shows_writes(self) -> bool:
        """A single number, such as a temperature that is clamped, does not count."""
        if self.replaced_parameter() is not None:
            return True
        with torch._C.DisableTorchFunction():
            originals = (*self._inputs, *(one for one in self._weights if one.data.numel() > 1))
            return any(
                one.is_written or one.was_undone or one.is_replaced or one.is_lost for one in originals
            )

    def has_lost_a_write(self) -> bool:
        """Whether a write to a weight was undone, and has not been made again."""
        with torch._C.DisableTorchFunction():
            return any(one.was_undone and not (one.is_written or one.is_replaced) for one in self._weights)

    def restore_weights(self) -> None:
        for table, name, parameter in self._replaced_places():
            table[name] = parameter
        with torch._C.DisableTorchFunction():
            for original in self._weights:
                original.restore()

    def restore_inputs(self) -> None:
        """Their versions go back too, so that only the writes that were not seen still show."""
        with torch._C.DisableTorchFunction():
            for original in self._inputs:
                if original.is_lost or (original.values is None and not original.is_replaced):
                    continue
                original.restore()
                if not original.tensor.is_inference():
                    torch._C._autograd._unsafe_set_version_counter((original.tensor,), (original.version,))

    def _replaced_places(self) -> Iterator[tuple[Table, str, Tensor]]:
        places = self._places
        return ((table, name, one) for table, name, one in places if name in table and table[name] is not one)

    def _save(self, originals: Sequence[_Original]) -> None:
        for original in originals:
            original.is_written = True
            if original.values is None and not (original.is_lost or is_expanded(original.data)):
                self._host_has_room = self._host_has_room and host_budget.take(original.data.nbytes)
                with unobserved():
                    original.values = host_copy(original.data) if self._host_has_room else None


def _has_memory(tensor: Tensor) -> bool:
    is_real = not (torch.nn.parameter.is_lazy(tensor) or overrides_dispatch(tensor) or tensor.is_meta)
    return is_real and is_dense(tensor) and not tensor.is_quantized and torch._C._has_storage(tensor)
