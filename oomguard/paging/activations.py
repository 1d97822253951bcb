"""These hooks move the earliest of the tensors that autograd saves to the host, on a second stream.

Two rules keep the copies free of races, and the host never waits. A copy begins after all the work that the
main stream has been given so far. And both its ends are held until the main stream has been told to wait for
the copy, so that the allocator cannot hand their memory on too early.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch._compile import _disable_dynamo

from oomguard.diagnostics.host_limits import HOST_IS_FULL, host_budget
from oomguard.paging.page_table import SMALLEST, page_table_of
from oomguard.paging.pool import as_tensor, lock
from oomguard.tensors import is_plain, users_of, without_subclass
from oomguard.writes import version_counter

_COPIES_IN_FLIGHT = 2
# Each new saved tensor looks at this many of the storages that Python held, at either end of their queue.
_LOOKED_AT_AGAIN = 8


class _Streams:
    """These are the two streams of one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.table = page_table_of(device)
        self.main, self.side = torch.cuda.current_stream(device), torch.cuda.Stream(device)


@dataclass(eq=False)
class Transfer:
    """A copy that has been queued, and the storages that it reads and writes."""

    streams: _Streams
    done: Any  # A CUDA event.
    ends: tuple[UntypedStorage, ...]


class Transfers:
    """Moves storages to the host and back.

    Attributes:
        overlaps: Whether copies run beside the computation, which takes memory for those in flight.
        shortfall: Why a storage has stayed on the device in this attempt, if one has.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, _Streams] = {}
        self._in_flight: list[Transfer] = []
        self.overlaps = False
        self.shortfall: str | None = None

    def begin(self, overlaps: bool) -> None:
        self.overlaps, self.shortfall = overlaps, None
        for device, streams in self._streams.items():
            streams.main = torch.cuda.current_stream(device)

    def finish(self) -> None:
        while self._in_flight:
            self.wait_for(self._in_flight[0])

    def is_on_main_stream(self, device: torch.device) -> bool:
        """False for code that has switched to a stream of its own, whose tensors must stay where they are."""
        streams = self._streams.get(device) or self._streams.setdefault(device, _Streams(device))
        return bool(torch.cuda.current_stream(device) == streams.main)

    def to_host(self, storage: UntypedStorage) -> UntypedStorage | None:
        """None if the host has no room."""
        streams, size = self._streams[storage.device], storage.nbytes()
        if self.shortfall is not None:
            return None
        pool = streams.table.pool
        with torch.cuda.stream(streams.main):
            target = pool.allocate(size)
        if target is None and pool.shortfall != HOST_IS_FULL and host_budget.take(size):
            target = UntypedStorage(size, device="cpu")  # Its copies cannot overlap the computation.
        if target is None:
            self.shortfall = HOST_IS_FULL
            return None
        as_tensor(storage).record_stream(streams.main)  # Its block may belong to another stream.
        streams.table.bytes_moved += size
        self._queue(streams, target, storage)
        return target

    def to_device(self, source: UntypedStorage, device: torch.device) -> tuple[UntypedStorage, Transfer]:
        """Call `wait_for` with the transfer before using the storage."""
        self.finish()  # Whatever is still on its way to the host gives up its memory first.
        streams = self._streams[device]
        with torch.cuda.stream(streams.main):
            storage = UntypedStorage(source.nbytes(), device=device)
        streams.table.bytes_moved += source.nbytes()
        return storage, self._queue(streams, storage, source)

    def wait_for(self, transfer: Transfer) -> None:
        """Make the main stream wait for the copy. The host goes on."""
        if transfer.ends:
            with transfer.streams.table.stalling():
                transfer.streams.main.wait_event(transfer.done)
            transfer.ends = ()
            self._in_flight.remove(transfer)

    def hand_over(self, storage: UntypedStorage) -> None:
        """A checkpoint's inputs may be unpacked on another stream than the main one."""
        main, current = self._streams[storage.device].main, torch.cuda.current_stream(storage.device)
        if current != main:
            current.wait_stream(main)
            as_tensor(storage).record_stream(current)

    def _queue(self, streams: _Streams, target: UntypedStorage, source: UntypedStorage) -> Transfer:
        streams.side.wait_stream(streams.main)
        with torch.cuda.stream(streams.side):
            as_tensor(target).copy_(as_tensor(source))
        self._in_flight.append(transfer := Transfer(streams, streams.side.record_event(), (target, source)))
        while len(self._in_flight) > _COPIES_IN_FLIGHT * self.overlaps:
            self.wait_for(self._in_flight[0])
        return transfer


class _SavedStorage:
    """One storage, however many saved tensors view it. It is on the device, on the host, or on its way."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage: UntypedStorage | None = storage
        self.device, self.size = storage.device, storage.nbytes()
        self.on_host: UntypedStorage | None = None
        self.arrival: Transfer | None = None
        self.may_move, self.has_travelled = True, False
        self.offloaded_before: weakref.ref[_SavedStorage] | None = None  # Backward will need that one next.

    def prefetch(self, transfers: Transfers) -> None:
        if self.on_host is not None:
            self.storage, self.arrival = transfers.to_device(self.on_host, self.device)
            self.on_host, self.has_travelled = None, True

    def on_device(self, transfers: Transfers) -> UntypedStorage:
        self.prefetch(transfers)
        if self.arrival is not None:
            transfers.wait_for(self.arrival)
            self.arrival = None
            if transfers.overlaps and (following := self._next_on_host()) is not None:
                following.prefetch(transfers)
        assert self.storage is not None
        if self.has_travelled:
            transfers.hand_over(self.storage)
        return self.storage

    def _next_on_host(self) -> _SavedStorage | None:
        following = self.offloaded_before and self.offloaded_before()
        return following if following and following.on_host is not None else None


class _SavedTensor(NamedTuple):
    """What autograd keeps in place of a tensor. Without `saved`, `tensor` is the tensor itself."""

    tensor: Tensor  # It shares the original's version, which autograd does not check when there are hooks.
    version: int
    saved: _SavedStorage | None = None
    layout: tuple[Any, ...] = ()


class SavedActivations:
    """Keeps the earliest `share` of the bytes that one forward pass saves on the host.

    A storage moves only once nothing but autograd holds it. Before that its copy would free no memory, and
    it could still be written to. That leaves the parameters, the batch and whatever Python keeps in place.
    """

    def __init__(self, transfers: Transfers, share: float) -> None:
        self._transfers, self._share = transfers, share
        # These hold weakly, so that a branch of the graph that is dropped frees its tensors.
        self._by_storage: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._waiting: deque[weakref.ref[_SavedStorage]] = deque()
        self._in_use: deque[weakref.ref[_SavedStorage]] = deque()  # Their turn came while Python held them.
        self._last_offloaded: weakref.ref[_SavedStorage] | None = None
        self._saved_bytes = self._offloaded_bytes = 0

    @_disable_dynamo
    def pack(self, tensor: Tensor) -> _SavedTensor:
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            plain = without_subclass(tensor)
            if not _is_worth_moving(plain):
                return _SavedTensor(tensor.detach(), tensor._version)
            layout = plain.storage_offset(), plain.shape, plain.stride()
            packed = _SavedTensor(version_counter(plain), plain._version, self._saved_for(plain), layout)
            self._offload_what_is_due(_LOOKED_AT_AGAIN)
            return packed

    @_disable_dynamo
    def unpack(self, packed: _SavedTensor) -> Tensor:
        if packed.tensor._version != packed.version:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {packed.tensor._version}; expected version {packed.version}."
            )
        if packed.saved is None:
            return packed.tensor
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return packed.tensor.new_empty(0).set_(packed.saved.on_device(self._transfers), *packed.layout)

    def offload_the_rest(self) -> None:
        with lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self._offload_what_is_due(len(self._in_use))

    def _offload_what_is_due(self, looks: int) -> None:
        """Most storages are let go of at once. Looking at all others each time would take quadratic time."""
        earliest = [self._in_use.popleft() for _ in range(min(looks, len(self._in_use)))]
        latest = [self._in_use.pop() for _ in range(min(looks, len(self._in_use)))]
        self._in_use.extendleft(reversed([one for one in earliest if self._stays_for_now(one)]))
        self._in_use.extend(one for one in reversed(latest) if self._stays_for_now(one))
        while self._waiting and self._is_due():
            if self._stays_for_now(first := self._waiting.popleft()):
                self._in_use.append(first)

    def _is_due(self) -> bool:
        return self._offloaded_bytes < self._share * self._saved_bytes

    def _stays_for_now(self, reference: weakref.ref[_SavedStorage]) -> bool:
        if (saved := reference()) is None or saved.storage is None or not saved.may_move:
            return False
        if users_of(saved.storage) or not self._is_due():
            return True
        self._offload(saved, saved.storage)
        return False

    def close(self) -> None:
        self._waiting.clear()
        self._in_use.clear()
        self._by_storage.clear()

    def _saved_for(self, tensor: Tensor) -> _SavedStorage:
        storage = tensor.untyped_storage()
        if (saved := self._by_storage.get(id(storage))) is None:
            saved = self._by_storage[id(storage)] = _SavedStorage(storage)
            self._waiting.append(weakref.ref(saved))
            self._saved_bytes += saved.size
        saved.may_move &= self._transfers.is_on_main_stream(saved.device)
        return saved

    def _offload(self, saved: _SavedStorage, storage: UntypedStorage) -> None:
        if (on_host := self._transfers.to_host(storage)) is None:
            return
        del self._by_storage[id(storage)]
        saved.storage, saved.on_host, saved.offloaded_before = None, on_host, self._last_offloaded
        self._last_offloaded = weakref.ref(saved)
        self._offloaded_bytes += saved.size


def _is_worth_moving(tensor: Tensor) -> bool:
    """Whether it is a large CUDA tensor that its storage, dtype, shape and strides describe in full."""
    if not (tensor.is_cuda and is_plain(tensor)):
        return False
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    is_parameter = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    return not is_parameter and tensor.untyped_storage().nbytes() >= SMALLEST
