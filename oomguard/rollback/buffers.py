"""Restore the buffers that a failed attempt changed: BatchNorm's statistics, a codebook, a queue."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer

from oomguard.backoff import Backoff
from oomguard.errors import CannotRecover
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.tensors import is_dense, is_expanded, sampled, versions_of
from oomguard.memory.host_tensors import has_same_values, host_copy

# Tensors up to the first size are copied before every batch, and larger ones up to the second in all. The
# rest mostly never change (masks, position tables, quantised weights), and are copied once they do.
SMALL_BYTES = 64 * 1024
LARGE_BYTES_IN_ALL = 2**20
_SUMMED_AT_ONCE = 2**20  # Elements. A sum of integers may need a wider copy of them.
_shape, _values = attrgetter("shape"), methodcaller("values")


class Buffers:
    """Holds the buffers' values from before the current batch. Only one thread at a time may use it."""

    def __init__(self, model_index: ModelIndex) -> None:
        self.unrestored: set[str] = set()  # Buffers that `restore` found changed, and had no copy of.
        self._model_index = model_index
        self._tables: list[tuple[Any, dict[str, Any]]] = []
        self._identities: list[int] | None = None
        self._copied: list[Tensor] = []
        # Those buffers and their copies, by device and dtype: a GPU copies such a group with one kernel.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._shapes: list[torch.Size] = []
        self._constant: list[tuple[Tensor, int]] = []
        # Large buffers on their first batch, which shows whether they change.
        self._undecided: list[tuple[Tensor, Tensor]] = []
        self._changes: dict[tuple[int, str], bool] = {}
        # A write through `.data` leaves the version as it is, so constant buffers are summed now and then.
        self._checksums: dict[int, bytes] = {}
        self._checksum_schedule = Backoff()
        self._written: set[int] = set()
        self._versions: list[int] = []

    def save(self) -> None:
        tables = list(filter(None, self._model_index.buffer_tables))
        identities = list(map(id, chain.from_iterable(map(_values, tables))))
        is_the_same = identities == self._identities and list(map(_shape, self._copied)) == self._shapes
        if self._constant and self._checksum_schedule.due():
            self._compare_checksums()
        is_written = self._written or (self._constant and self._changed_constant() is not None)
        if not is_the_same or self._undecided or is_written:
            self._identities, self._tables = None, [(table, dict(table.items())) for table in tables]
            self._classify()
            self._identities = identities
        with torch.no_grad():
            for buffers, copies in self._groups:
                torch._foreach_copy_(copies, buffers)
        self._versions, self.unrestored = versions_of(self._copied), set()

    @torch.no_grad()
    def restore(self) -> None:
        if (changed := self._changed_constant()) is not None:
            raise CannotRecover(
                f"The step changed the large buffer {self._model_index.name_of(changed)} for the first time, "
                "so there is no copy to restore. Set `micro_batch_size` so that no attempt fails."
            )
        self._compare_checksums()
        self.unrestored |= self._names(lambda old, _: id(old) in self._written)
        for table, saved in self._tables:
            for name, buffer in saved.items():
                table[name] = buffer
        for buffer, copy in self._pairs():
            if buffer.shape != copy.shape:  # As an observer for quantisation does on its first batch.
                buffer.resize_(copy.shape)
            buffer.data.copy_(copy)  # Not a change that autograd should count.
        self._versions = versions_of(self._copied)

    def changed(self) -> set[str]:
        """The names of the buffers that were replaced or written to since `save`.

        A write through `.data` shows only in the values, so it is missed on a GPU, where reading them waits.
        """
        counted = zip(self._copied, versions_of(self._copied), self._versions, strict=True)
        written = {id(buffer) for buffer, now, before in counted if now != before}
        written |= {id(buffer) for buffer, before in self._constant if buffer._version != before}
        readable = (pair for pair in self._pairs() if pair[0].is_cpu)
        written |= {id(buffer) for buffer, copy in readable if not has_same_values(buffer, copy)}
        return self._names(lambda old, new: new is not old or id(old) in written)

    def changed_in(self, modules: Iterable[nn.Module]) -> list[tuple[Tensor | None, Tensor | None]]:
        """Each buffer of these modules that was replaced or written to since `save`, as it was and is."""
        wanted = {id(module._buffers) for module in modules}
        copies = {id(buffer): copy for buffer, copy in self._pairs()}
        return [
            (old, table.get(name))
            for table, saved in self._tables
            for name, old in (saved.items() if id(table) in wanted else ())
            if table.get(name) is not old or (id(old) in copies and not has_same_values(old, copies[id(old)]))
        ]

    def current(self) -> list[Tensor]:
        """The buffers that may have changed since `save`."""
        constant = {id(buffer) for buffer, _ in self._constant}
        buffers = (table[name] for table, saved in self._tables for name in saved)
        return [buffer for buffer in buffers if _is_restorable(buffer) and id(buffer) not in constant]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [*chain.from_iterable(zip(b, c, strict=True) for b, c in self._groups), *self._undecided]

    @torch.no_grad()
    def _classify(self) -> None:
        """Decide which buffers are copied before each batch, and which are taken to be constant."""
        changed = {id(buffer) for buffer, version in self._constant if buffer._version != version}
        changed, room = changed | self._written, LARGE_BYTES_IN_ALL
        has_changed = {id(buffer): not has_same_values(buffer, copy) for buffer, copy in self._undecided}
        copied, constant, undecided = [], [], []
        for table, saved in self._tables:
            for name, buffer in saved.items():
                if not _is_restorable(buffer):
                    continue
                slot = (id(table), name)
                if id(buffer) in changed or id(buffer) in has_changed:
                    self._changes[slot] = has_changed.get(id(buffer), True)
                is_always_copied = buffer.nbytes <= SMALL_BYTES or self._changes.get(slot)
                if is_always_copied or buffer.nbytes <= room:
                    room -= 0 if is_always_copied else buffer.nbytes
                    copied.append(buffer)
                elif slot in self._changes:
                    constant.append((buffer, buffer._version))
                else:
                    self._changes[slot] = False
                    undecided.append((buffer, host_copy(buffer)))
        self._constant, self._undecided, self._written = constant, undecided, set()
        known = self._checksums
        self._checksums = {id(buffer): known.get(id(buffer)) or _checksum(buffer) for buffer, _ in constant}
        self._allocate_copies(copied)

    def _allocate_copies(self, buffers: list[Tensor]) -> None:
        self._groups = []  # Free the old copies first.
        kinds: defaultdict[object, list[Tensor]] = defaultdict(list)
        for buffer in buffers:
            kinds[buffer.device, buffer.dtype].append(buffer)
        with torch.inference_mode(False):
            self._groups = [(group, list(map(torch.empty_like, group))) for group in kinds.values()]
        self._copied, self._shapes = buffers, list(map(_shape, buffers))

    def _compare_checksums(self) -> None:
        self._written |= {id(one) for one, _ in self._constant if _checksum(one) != self._checksums[id(one)]}

    def _names(self, is_wanted: Callable[[Any, Any], bool]) -> set[str]:
        """The names of the buffers for which `is_wanted(the saved tensor, the present one)` is true."""
        places = ((table, name, old) for table, saved in self._tables for name, old in saved.items())
        if not (found := [(table, name) for table, name, old in places if is_wanted(old, table.get(name))]):
            return set()
        paths = {id(one._buffers): self._model_index.path_of(one) for one in self._model_index.modules}
        return {f"{paths.get(id(table), '')}.{name}".removeprefix(".") for table, name in found}

    def _changed_constant(self) -> Tensor | None:
        return next((buffer for buffer, version in self._constant if buffer._version != version), None)


def _is_restorable(buffer: Tensor | None) -> bool:
    """False for a buffer made in inference mode, which is a cache, and for an offloaded (meta) one."""
    if buffer is None or isinstance(buffer, UninitializedBuffer) or not is_dense(buffer) or buffer.is_meta:
        return False
    return not buffer.is_inference() and not is_expanded(buffer)


def _checksum(buffer: Tensor) -> bytes:
    with torch.no_grad(), torch._C._DisableTorchDispatch():
        values = sampled(buffer, buffer.numel())
        values = values.view(torch.uint8) if values.element_size() == 1 else values  # Such as float8.
        return pickle.dumps(torch.stack([chunk.sum() for chunk in values.split(_SUMMED_AT_ONCE)]).tolist())
