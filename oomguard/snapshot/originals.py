"""`Originals` copies a weight or an input just before the step overwrites it, so that this can be undone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from oomguard.diagnostics.host_limits import host_budget
from oomguard.host_copies import has_same_values, host_copy
from oomguard.operators import Call, OperatorMode, tensors_in, unobserved
from oomguard.snapshot.tensors import overwrite
from oomguard.tensors import is_dense, is_expanded, overrides_dispatch
from oomguard.writes import version

Table = dict[str, Any]  # A module's parameters.
# Parts of the names of the operators by which a layer applies its weight to something. A constraint such as
# `w.copy_(w.clamp(-1, 1))` reads the weight too, but with none of these.
_LAYER_OPERATORS = ("mm", "matmul", "linear", "conv", "embedding", "_norm", "rnn")


class _Original:
    """One tensor as it was. `data` keeps its memory and shape, which the step may replace."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.values: Tensor | None = None
        self.is_written = self.was_undone = False  # Since it was last restored, and ever.
        self.was_used_first = False  # A call has applied it, and then written to it.
        self.first_write: Tensor | None = None  # What it held when it was first restored, on the host.
        self.take_as_it_is()

    def take_as_it_is(self) -> None:
        self.data, self.version = self.tensor.data, version(self.tensor)
        self.storage = self.data.untyped_storage()

    @property
    def is_replaced(self) -> bool:
        now, then = self.tensor, self.data
        is_same_view = (now.shape, now.stride(), now.dtype) == (then.shape, then.stride(), then.dtype)
        return now.untyped_storage() is not self.storage or not is_same_view

    @property
    def is_lost(self) -> bool:
        return self.values is None and version(self.tensor) != self.version

    @property
    def has_first_values(self) -> bool:
        first = self.data if self.values is None else self.values
        return not self.is_lost and has_same_values(self.tensor, first)

    @property
    def has_changed(self) -> bool:
        return self.is_written or self.is_replaced

    def restore(self) -> None:
        self.was_undone, self.is_written = self.was_undone or self.has_changed, False
        if self.values is not None:
            overwrite(self.data, self.values)
        if self.is_replaced:
            self.tensor.data = self.data


class Originals(OperatorMode):
    """Surrounds the calls of the step on one batch. Call `begin_call` before each.

    Compiled code stays compiled, so what that overwrites is not saved, and a retry is then refused.
    """

    _host_has_room = True

    def __init__(self, weights: Iterable[Tensor], tables: Iterable[Table], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        with torch._C.DisableTorchFunction():
            places = ((table, name, one) for table in tables for name, one in table.items())
            self._places = [place for place in places if place[2] is not None and _has_memory(place[2])]
            self._weights = {id(one): _Original(one) for one in filter(_has_memory, weights)}
            self._inputs = [_Original(one) for one in inputs if _has_memory(one) and not one.requires_grad]
        self._by_storage: defaultdict[int, list[_Original]] = defaultdict(list)
        for original in (*self._weights.values(), *self._inputs):
            self._by_storage[id(original.storage)].append(original)
        # For each result of `.to()` on a weight, as under autocast, the id of that weight's storage.
        self._casts: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._last_cast: int | None = None
        self.begin_call()

    def begin_call(self) -> None:
        # The ids of the storages that this call has written to, and that its layers have applied.
        self._written: set[int] = set()
        self._used: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call(op, args, kwargs)
        name = call.traits.name
        with torch._C.DisableTorchFunction():
            self._follow_moved_weight()
            operands = tensors_in(args)
            for weight in filter(None, map(self._weights.get, map(id, operands))):
                # It may have another `.data` only for a while, as when an average is swapped in.
                weight.is_written |= weight.tensor.untyped_storage() is not weight.storage
            if call.traits.written:
                for storage in _storages_of(call.targets()):
                    self._before_write(id(storage))
            elif len(operands) > 1 and _is_a_layers(name):
                self._used.update(self._casts.get(one, id(one)) for one in _storages_of(operands))
        result = op(*args, **kwargs)
        if name == "to_copy":
            with torch._C.DisableTorchFunction():
                for source, cast in zip(_storages_of(operands), _storages_of([result]), strict=False):
                    if id(source) in self._by_storage:
                        self._casts[cast] = self._last_cast = id(source)
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        with torch._C.DisableTorchFunction():
            self._follow_moved_weight()

    # What the step has done.

    @property
    def is_complete(self) -> bool:
        """Whether every write so far can be undone."""
        with torch._C.DisableTorchFunction():
            return self._host_has_room and not any(one.is_lost for one in self._weights.values())

    def written_in_last_call(self) -> set[int]:
        """The ids of those weights."""
        with torch._C.DisableTorchFunction():
            weights = self._weights.items()
            return {key for key, one in weights if id(one.storage) in self._written or one.is_replaced}

    def used_and_changed(self, are_first: bool) -> Tensor | None:
        """A weight that the step has applied before it wrote to it, so that another call sees other values.

        One that has been put back does not count, if the copies `are_first`, from before any call.
        """
        with torch._C.DisableTorchFunction():
            changed = (one for one in self._used_and_written() if not (are_first and one.has_first_values))
            return next((one.tensor for one in changed), None)

    def replaced_parameter(self) -> Tensor | None:
        """One in whose place the step has put a new `nn.Parameter`."""
        return next((one for _, _, one in self._replaced_places()), None)

    def shows_writes(self) -> bool:
        """A single number, such as a temperature that is clamped, does not count."""
        if self.replaced_parameter() is not None:
            return True
        with torch._C.DisableTorchFunction():
            originals = (*self._inputs, *(one for one in self._weights.values() if one.data.numel() > 1))
            return any(one.has_changed or one.was_undone or one.is_lost for one in originals)

    def has_lost_a_write(self) -> bool:
        """Whether a write to a weight was undone, and has not been made again."""
        with torch._C.DisableTorchFunction():
            return any(one.was_undone and not one.has_changed for one in self._weights.values())

    # Undoing it.

    def restore_weights(self, only_used: bool, may_be_once: bool) -> None:
        """Put the weights back, or only those that the step has applied before it wrote to them.

        If a write `may_be_once`, its result is kept for `repeat_lost_writes`.
        """
        for table, name, parameter in () if only_used else self._replaced_places():
            table[name] = parameter
        with torch._C.DisableTorchFunction():
            for one in list(self._used_and_written() if only_used else self._weights.values()):
                if (
                    may_be_once
                    and one.has_changed
                    and not one.was_undone
                    and host_budget.take(one.tensor.nbytes)
                ):
                    one.first_write = host_copy(one.tensor)
                one.restore()

    def repeat_lost_writes(self) -> bool:
        """Make the writes again that the step has not, since it notes them where no rollback reaches."""
        with torch._C.DisableTorchFunction():
            lost = [
                one for one in self._weights.values() if one.first_write is not None and not one.has_changed
            ]
            for one in lost:
                assert one.first_write is not None
                self._by_storage[id(one.storage)].remove(one)
                if (one.first_write.shape, one.first_write.dtype) == (one.data.shape, one.data.dtype):
                    overwrite(one.data, one.first_write)
                else:
                    one.tensor.data = one.first_write.to(one.data.device)
                self._weights[id(one.tensor)] = new = _Original(one.tensor)
                self._by_storage[id(new.storage)].append(new)
        return bool(lost)

    def restore_inputs(self) -> None:
        """Their versions go back too, so that only the writes that were not seen still show."""
        with torch._C.DisableTorchFunction():
            for original in self._inputs:
                if original.is_lost or (original.values is None and not original.is_replaced):
                    continue
                original.restore()
                if not original.tensor.is_inference():
                    torch._C._autograd._unsafe_set_version_counter((original.tensor,), (original.version,))

    def _used_and_written(self) -> Iterator[_Original]:
        for one in self._weights.values():
            if (one.was_used_first and one.is_written) or (id(one.storage) in self._used and one.is_replaced):
                yield one

    def _replaced_places(self) -> Iterator[tuple[Table, str, Tensor]]:
        places = self._places
        return ((table, name, one) for table, name, one in places if name in table and table[name] is not one)

    def _before_write(self, storage: int) -> None:
        for original in self._by_storage.get(storage, ()):
            self._written.add(storage)
            original.is_written = True
            original.was_used_first |= storage in self._used
            if original.values is None and not (original.is_lost or is_expanded(original.data)):
                self._host_has_room = self._host_has_room and host_budget.take(original.data.nbytes)
                with unobserved():
                    original.values = host_copy(original.data) if self._host_has_room else None

    def _follow_moved_weight(self) -> None:
        """`module.to(...)` needs no undoing, and is often meant to free the memory that `data` would hold."""
        source, self._last_cast = self._last_cast, None
        for original in () if source is None else self._by_storage.pop(source, ()):
            if original.values is None and self._casts.get(original.tensor.untyped_storage()) == source:
                original.take_as_it_is()
                del self._casts[original.storage]
            self._by_storage[id(original.storage)].append(original)


@cache
def _is_a_layers(operator: str) -> bool:
    return any(part in operator for part in _LAYER_OPERATORS)


def _storages_of(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    dense = (one for one in tensors if torch._C._has_storage(one) and not overrides_dispatch(one))
    return [one.untyped_storage() for one in dense]


def _has_memory(tensor: Tensor) -> bool:
    is_real = not (torch.nn.parameter.is_lazy(tensor) or overrides_dispatch(tensor) or tensor.is_meta)
    return is_real and is_dense(tensor) and not tensor.is_quantized and torch._C._has_storage(tensor)
