"""`Originals` copies the weights and inputs that a step overwrites, so that this can be undone.

The inputs, and the weights that the step is known to overwrite, are copied ahead. As a dispatch mode it finds
any others, and copies each just before its first write. That is too slow for every batch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from oomguard.diagnostics.host_limits import host_budget
from oomguard.host_copies import has_same_values, host_copy
from oomguard.operators import Call, OperatorMode, tensors_in, traits_of, unobserved
from oomguard.snapshot.tensors import overwrite
from oomguard.snapshot.values import FlatCopy
from oomguard.tensors import is_dense, is_expanded, is_freed, overrides_dispatch
from oomguard.writes import version

Table = dict[str, Any]  # A module's parameters.
# Parts of the names of the operators by which a layer applies its weight to something. A constraint such as
# `w.copy_(w.clamp(-1, 1))` reads the weight too, but with none of these.
_LAYER_OPERATORS = ("mm", "matmul", "linear", "conv", "embedding", "_norm", "rnn")


class _Original:
    """One tensor as it was. `data` keeps its memory and shape, which the step may replace."""

    def __init__(self, tensor: Tensor, is_late: bool = False) -> None:
        self.tensor, self.is_late = tensor, is_late  # If so, an earlier call may have written to it unseen.
        self.has_copy = False
        self.values: Tensor | None = None  # Of a copy that was made ahead, only once it has been read.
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
        return not self.has_copy and version(self.tensor) != self.version

    @property
    def has_first_values(self) -> bool:
        first = self.data if self.values is None else self.values
        return not self.is_lost and has_same_values(self.tensor, first)

    @property
    def has_changed(self) -> bool:
        return self.is_written or self.is_replaced

    def restore(self) -> None:
        self.was_undone, self.is_written = self.was_undone or self.has_changed, False
        # An input that the step has left alone may lie in read-only memory.
        if self.values is not None and not (self.data.is_cpu and has_same_values(self.data, self.values)):
            overwrite(self.data, self.values)
        if self.is_replaced:
            self.tensor.data = self.data
        # Or it would still pass for changed, and a stop would write no checkpoint.
        if self.values is not None and not self.tensor.is_inference():
            torch._C._autograd._unsafe_set_version_counter((self.tensor,), (self.version,))


class Originals(OperatorMode):
    """Surrounds the calls of the step on one batch. Call `begin_call` before each.

    Compiled code stays compiled, so what that overwrites can be restored only if it was copied ahead.
    """

    _host_has_room = True
    _has_missed_a_call = False

    def __init__(self, weights: Iterable[Tensor], tables: Iterable[Table], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        with torch._C.DisableTorchFunction():
            self._inputs = [_Original(one) for one in inputs if _has_memory(one) and not one.requires_grad]
        self._places = [(table, name, one) for table in tables for name, one in table.items()]
        self._weights: dict[int, _Original] = {}
        self._by_storage: defaultdict[int, list[_Original]] = defaultdict(list)
        for original in self._inputs:
            self._by_storage[id(original.storage)].append(original)
        self._add(weights)
        self._unread: list[tuple[list[_Original], FlatCopy]] = []  # What was copied ahead.
        # For each result of `.to()` on a weight, as under autocast, the id of that weight's storage.
        self._casts: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._last_cast: int | None = None
        self.begin_call()

    def copy_ahead(self, known: Container[int], on_host: bool) -> None:
        """Copy the inputs, and the weights with these ids. A GPU takes a kernel for each dtype, and no wait.

        Inputs have no samples, so only a copy covers a first write to them through `.data`.
        """
        groups: defaultdict[object, list[_Original]] = defaultdict(list)
        with torch._C.DisableTorchFunction():
            for one in self._ahead(known):
                groups[one.data.device, one.data.dtype].append(one)
            for group in groups.values():
                tensors = [one.data for one in group]
                if tensors[0].is_cuda and not on_host:
                    copy = FlatCopy(tensors)
                elif self._takes_host_memory(sum(one.nbytes for one in tensors)):
                    copy = FlatCopy(tensors, on_host=not tensors[0].is_cuda, on_oom=lambda error: None)
                    copy.send_to_host()
                else:
                    continue
                self._unread.append((group, copy))
                for one in group:
                    one.has_copy = True

    def bytes_ahead(self, known: Container[int], device: torch.device) -> int:
        """What `copy_ahead` would take on this device."""
        with torch._C.DisableTorchFunction():
            return sum(one.data.nbytes for one in self._ahead(known) if one.data.device == device)

    def catch_up(self, weights: Iterable[Tensor]) -> None:
        """After a call without this mode, watch all the weights. It is too late to copy any more."""
        self._has_missed_a_call = True
        self._add(weights)

    def begin_call(self) -> None:
        # The ids of the storages that this call has written to, and that its layers have applied.
        self._written: set[int] = set()
        self._used: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        with torch._C.DisableTorchFunction():
            if self._last_cast is not None:
                self._follow_moved_weight()
            operands = tensors_in(args)
            for weight in filter(None, map(self._weights.get, map(id, operands))):
                # It may have another `.data` only for a while, as when an average is swapped in.
                weight.is_written |= weight.tensor.untyped_storage() is not weight.storage
            if traits.written:
                for storage in _storages_of(Call(op, args, kwargs).targets()):
                    self._before_write(id(storage))
            elif len(operands) > 1 and _is_a_layers(traits.name):
                self._used.update(self._casts.get(one, id(one)) for one in _storages_of(operands))
        result = op._op(*args, **kwargs)
        if traits.name == "to_copy":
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
            is_lost = any(one.is_lost for one in self._weights.values())
        return self._host_has_room and not is_lost and self.written_late() is None

    def written_late(self) -> Tensor | None:
        """A weight that the step writes to, and may have written to before there was a copy."""
        with torch._C.DisableTorchFunction():
            late = (one for one in self._weights.values() if one.is_late)
            return next((one.tensor for one in late if one.has_changed or one.is_lost), None)

    def find_unseen_writes(self) -> None:
        """Compare the copies, for a call that ran without this mode, or compiled. That waits for a GPU."""
        self._read_copies()
        with torch._C.DisableTorchFunction(), unobserved():
            for one in self._weights.values():
                if one.values is not None and not one.is_written:
                    is_counted = version(one.tensor) != one.version
                    one.is_written = is_counted or not has_same_values(one.data, one.values)

    def written(self) -> set[int]:
        """The ids of the weights that any call has changed."""
        with torch._C.DisableTorchFunction():
            return {key for key, one in self._weights.items() if one.has_changed or one.was_undone}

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
            if written := list(self._used_and_written()):
                self._read_copies()
            changed = (one for one in written if not (are_first and one.has_first_values))
            return next((one.tensor for one in changed), None)

    def replaced_parameter(self) -> Tensor | None:
        """One in whose place the step has put a new `nn.Parameter`."""
        return next((one for _, _, one in self._replaced_places()), None)

    def shows_writes(self) -> bool:
        """A single trained number, such as a temperature that is clamped, does not count."""
        if self.replaced_parameter() is not None:
            return True
        with torch._C.DisableTorchFunction():
            originals = (*self._inputs, *(one for one in self._weights.values() if counts(one.tensor)))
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
        self._read_copies()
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
        self._read_copies()
        with torch._C.DisableTorchFunction():
            for original in self._inputs:
                if not original.is_lost:
                    original.restore()

    def _add(self, weights: Iterable[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for weight in weights:
                if id(weight) not in self._weights and _has_memory(weight):
                    self._weights[id(weight)] = original = _Original(weight, self._has_missed_a_call)
                    self._by_storage[id(original.storage)].append(original)

    def _ahead(self, known: Container[int]) -> Iterator[_Original]:
        originals = (*(one for key, one in self._weights.items() if key in known), *self._inputs)
        return (one for one in originals if not (is_expanded(one.data) or is_freed(one.data)))

    def _read_copies(self) -> None:
        """They leave a GPU, whose memory the next attempt needs."""
        while self._unread:
            group, copy = self._unread[-1]
            with unobserved():
                if group[0].data.is_cuda and host_budget.take(sum(one.data.nbytes for one in group)):
                    copy.move_to_host()
                for original, values in zip(group, copy.views(), strict=True):
                    original.values = values
            self._unread.pop()

    def _takes_host_memory(self, size: int) -> bool:
        self._host_has_room = self._host_has_room and host_budget.take(size)
        return self._host_has_room

    def _used_and_written(self) -> Iterator[_Original]:
        for one in self._weights.values():
            if (one.was_used_first and one.is_written) or (id(one.storage) in self._used and one.is_replaced):
                yield one

    def _replaced_places(self) -> Iterator[tuple[Table, str, Tensor]]:
        for table, name, one in self._places:
            if name in table and table[name] is not one and one is not None and _has_memory(one):
                yield table, name, one

    def _before_write(self, storage: int) -> None:
        for original in self._by_storage.get(storage, ()):
            self._written.add(storage)
            original.is_written = True
            original.was_used_first |= storage in self._used
            original.is_late |= self._has_missed_a_call and not original.has_copy
            needs_copy = not (original.has_copy or original.is_lost or is_expanded(original.data))
            if needs_copy and self._takes_host_memory(original.data.nbytes):
                with unobserved():
                    original.values, original.has_copy = host_copy(original.data), True

    def _follow_moved_weight(self) -> None:
        """`module.to(...)` needs no undoing, and is often meant to free the memory that `data` would hold."""
        source, self._last_cast = self._last_cast, None
        for original in () if source is None else self._by_storage.pop(source, ()):
            if not original.has_copy and self._casts.get(original.tensor.untyped_storage()) == source:
                original.take_as_it_is()
                del self._casts[original.storage]
            self._by_storage[id(original.storage)].append(original)


def counts(weight: Tensor) -> bool:
    """Whether a write to it makes a step one that overwrites."""
    return weight.numel() > 1 or not weight.requires_grad


@cache
def _is_a_layers(operator: str) -> bool:
    return any(part in operator for part in _LAYER_OPERATORS)


def _storages_of(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    dense = (one for one in tensors if torch._C._has_storage(one) and not overrides_dispatch(one))
    return [one.untyped_storage() for one in dense]


def _has_memory(tensor: Tensor) -> bool:
    is_real = not (torch.nn.parameter.is_lazy(tensor) or overrides_dispatch(tensor) or tensor.is_meta)
    return is_real and is_dense(tensor) and not tensor.is_quantized and torch._C._has_storage(tensor)
