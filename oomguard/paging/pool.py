"""`HostPool` is a pool of torch's CUDA allocator whose memory is the host's.

A GPU reads and writes pinned memory across the bus, at the address that the host uses. So a tensor in this
pool is an ordinary CUDA tensor that takes nothing from the GPU. It is never empty: saving, copying and
printing it are right at any moment, and only slower. This is not managed memory, and nothing migrates.

Before its first use, the pool proves that a kernel computes right in it. If that fails, or with another
allocator than torch's caching one, only saved activations are offloaded, to pageable memory.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from oomguard.diagnostics.device import allocator_settings, memory_fraction, set_memory_fraction
from oomguard.diagnostics.figures import figures, pool_lock, pooled
from oomguard.diagnostics.host_limits import HOST_IS_FULL, host_budget, why_host_cannot_help
from oomguard.diagnostics.processes import OWN_CACHES
from oomguard.diagnostics.recognise import Kind, classify
from oomguard.log import logger

T = TypeVar("T")

lock = pool_lock  # Of all that is in this package. Autograd has a thread for each GPU.
# The storages in all pools, by their `id`, each with its size.
_storages: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}

_C: Any = torch._C
_start = attrgetter("start")
# The allocator keeps requests of up to 1 MiB in segments of 2 MiB, and rounds others up by less than 20.
_SMALL, _SMALL_SEGMENT, _MOST_ROUNDING = 2**20, 2**21, 20 * 2**20
_MAX_GROWTHS = 1024  # For the results and temporaries of one operator.
_IDLE_SECONDS = 1.0
_CANNOT_PIN = (
    "The system refused to pin more CPU memory for offloaded tensors, as WSL2 does beyond 1 or 2 GB."
)
_FRACTION_IS_SOFT = (
    "oomguard: torch counts paged tensors against the memory fraction, which cannot be raised above 1. So "
    "torch's limit is lifted while that many are paged, and only the pager keeps to your fraction."
)
_PORTABLE_AND_MAPPED = 3
_NEEDED = ("valloc", "cudaHostRegister", "cudaPointerGetAttributes")


class _PointerAttributes(ctypes.Structure):
    """`cudaPointerAttributes`, with room for the fields that later versions add."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("on_device", ctypes.c_void_p),
        ("on_host", ctypes.c_void_p),
        ("reserved", ctypes.c_char * 256),
    )


@cache
def _process() -> Any:
    """It has the functions of the C library, and of the CUDA runtime that torch has loaded."""
    return ctypes.CDLL(None)


def is_supported() -> bool:
    return sys.platform == "linux" and all(hasattr(_process(), name) for name in _NEEDED)


@cache
def allocator() -> Any:
    """An allocator for a `MemPool`. Its segments are not yet pinned, and are freed only by `free`.

    Both functions must be C's: one in Python would deadlock with a thread that reads memory statistics.
    They ignore the arguments that they do not know, and `getpid` stands for doing nothing.
    """
    functions = _process().valloc, _process().getpid
    bindings: Any = torch._C
    return bindings._cuda_customAllocator(*(ctypes.cast(one, ctypes.c_void_p).value for one in functions))


def pin(segment: range) -> bool:
    """False if the system refuses, or if the GPU would see this memory at another address."""
    address, size = segment.start, len(segment)
    _advise(address, size, mmap.MADV_HUGEPAGE)  # Such pages are pinned far sooner.
    _advise(address, size, mmap.MADV_DONTFORK)  # Linux would copy pinned pages for each DataLoader worker.
    with torch._C._DisableTorchDispatch():  # torch's threads get the pages sooner than the driver's one.
        memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        memory[:: mmap.PAGESIZE].zero_()
    pointer, seen = ctypes.c_void_p(address), _PointerAttributes()
    if not _succeeds("cudaHostRegister", pointer, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
        return False
    return _succeeds("cudaPointerGetAttributes", ctypes.byref(seen), pointer) and seen.on_device == address


def free(segment: range) -> None:
    """Call this once no kernel uses the segment any more, whether or not it was pinned."""
    address, size = segment.start, len(segment)
    _succeeds("cudaHostUnregister", ctypes.c_void_p(address))
    _advise(address, size, mmap.MADV_DOFORK)
    _advise(address, size, mmap.MADV_DONTNEED)  # malloc may keep the pages for itself.
    _process().free(ctypes.c_void_p(address))


def _advise(address: int, size: int, advice: int) -> None:
    _process().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def _succeeds(function: str, *arguments: Any) -> bool:
    if has_failed := bool(getattr(_process(), function)(*arguments)):
        _process().cudaGetLastError()  # Or torch would blame the next kernel.
    return not has_failed


def is_anything_offloaded() -> bool:
    return bool(_storages)


def is_in_pool(storage: UntypedStorage) -> bool:
    return id(storage) in _storages


class HostPool:
    """This is the pool of one GPU. It grows by segments, each of which is pinned before it is used.

    Attributes:
        shortfall: Why the last request that needed a new segment was refused, as sentences. Else None.
        borrowers: Whoever may soon need its free segments again, and will trim it in good time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.counts = device, pooled[device.index]
        self.shortfall: str | None = None
        self.borrowers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pool: Any = None
        # In order, those of earlier pools too. As numbers, an `ObjectScan` would take them for addresses.
        self._segments: list[range] = []
        self._why_unavailable = why_host_cannot_help(device)
        self._is_proved = self._has_warned = False
        self._peak = 0
        OWN_CACHES.append(self.trim)

    def why_unavailable(self, runs_test: bool = True) -> str | None:
        """Why it cannot be used, as the end of a sentence. The first call that `runs_test` finds out."""
        with lock:
            if runs_test and not self._is_proved and self._why_unavailable is None:
                self._why_unavailable = self._prove()
            return self._why_unavailable

    def is_ready(self) -> bool:
        """False also while the host or the GPU is too full to try it out."""
        return self.why_unavailable() is None and self._is_proved

    def allocate(self, size: int) -> UntypedStorage | None:
        """None if the host has no room."""
        with lock:
            if (storage := self._pinned_block(size) if self.is_ready() else None) is not None:
                self.note(storage)
            return storage

    def take(self, storage: UntypedStorage) -> bool:
        """Move a storage here, behind the current stream's work. Its views and versions stay as they are."""
        with lock:
            # The block is freed at once, and is then the best fit for a request of the same size.
            if not self.is_ready() or self._pinned_block(storage.nbytes()) is None:
                return False
            self.from_free_blocks(partial(move_to_new_block, storage))
            self.note(storage)
            return True

    def run(self, call: Callable[[], T], guess: int) -> T:
        """Make all allocations of `call` here. It is repeated after each OOM, while the pool can grow.

        `guess` is the growth for an error that does not say what was asked for.
        """
        with lock:
            if not self.is_ready():
                raise torch.OutOfMemoryError(self.shortfall or "The host pool could not be tried out.")
            self._pool = self._pool or self._new_pool()
            if not self._pin_new_segments():
                self.trim()
                self._pool = self._new_pool()
            for _ in range(_MAX_GROWTHS):
                try:
                    return self.from_free_blocks(call)
                except RuntimeError as error:
                    asked = figures(error).asked
                    if classify(error) is None or not (asked or guess) or not self._grow(asked or guess):
                        raise
                    guess *= asked is not None
            return self.from_free_blocks(call)

    def note(self, storage: UntypedStorage) -> bool:
        """Find out whether this storage lies here now."""
        key, address = id(storage), address_of(storage)
        self._forget(key)
        if is_here := self._is_pinned(address):
            _storages[key] = weakref.ref(storage, partial(self._has_died, key)), storage.nbytes()
            self.counts.in_use += storage.nbytes()
            self._peak = max(self._peak, self.counts.in_use)
        return is_here

    def trim(self) -> None:
        """Give the segments that hold no tensor back to the system. They go only with their `MemPool`."""
        with lock:
            if self._pool is None and not self._segments:
                return
            unpinned = self._new_segments()
            torch.cuda.synchronize(self.device)
            self._pool = None
            segments = _pooled_segments()
            # What is here beside tensors is a workspace of cuBLAS. A CUDA graph would still have its address.
            if segments.keys() <= set(self._segments) and sum(segments.values()) > self.counts.in_use:
                _C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            for segment in unpinned:
                free(segment)
            self._free_what_has_gone()
            self.counts.recount = self._free_what_has_gone if self._segments else None

    def trim_if_wasteful(self, by_recent_peak: bool = False) -> None:
        """`by_recent_peak` goes by the most that it has held since the last such call."""
        needed, self._peak = self._peak if by_recent_peak else self.counts.in_use, self.counts.in_use
        if self.counts.reserved > 2 * needed + _MOST_ROUNDING * bool(needed):
            self.trim()

    def allow_for_fraction(self, growth: int = 0) -> None:
        """torch counts the pool against a memory fraction, so that is raised by the pool's size."""
        is_enforced = set_memory_fraction(self.device, memory_fraction(self.device), growth)
        if not (is_enforced or growth or self._has_warned):
            self._has_warned = True
            logger.warning(_FRACTION_IS_SOFT)

    # Segments.

    def _new_pool(self) -> Any:
        with torch.cuda.device(self.device):
            return torch.cuda.MemPool(allocator())

    def _pinned_block(self, size: int) -> UntypedStorage | None:
        """The only place where the pool grows. Nothing touches a new segment until it is pinned."""
        for may_trim in (True, False):
            self._pool = self._pool or self._new_pool()
            with suppress(torch.OutOfMemoryError):
                try:
                    self.allow_for_fraction(growth=size + _MOST_ROUNDING)
                    block: UntypedStorage = self._inside(
                        partial(_C.StorageBase.__new__, UntypedStorage, size, device=self.device)
                    )
                finally:
                    self.allow_for_fraction()
                if self._is_pinned(address_of(block)) or self._pin_new_segments():
                    return block
                del block
            self.shortfall = self.shortfall or HOST_IS_FULL
            before = self.counts.reserved
            self.trim()  # That also drops the segment that was refused.
            if not may_trim or self.counts.reserved == before:
                break
        return None

    def _grow(self, asked: int) -> bool:
        """Add a segment. The free blocks do not count, since the operator needs those too."""
        size = _SMALL if asked == _SMALL_SEGMENT else asked + asked // 100  # The message has rounded it.
        before, blocks = set(self._segments), []
        while before.issuperset(self._segments):
            if (block := self._pinned_block(size)) is None:
                return False
            blocks.append(block)
        return True

    def _new_segments(self) -> set[range]:
        return set() if self._pool is None else _pooled_segments(self._pool.id).keys() - self._segments

    def _pin_new_segments(self) -> bool:
        for segment in self._new_segments():
            if not host_budget.take(len(segment)):
                self.shortfall = HOST_IS_FULL
                return False
            with torch.cuda.device(self.device):
                if not pin(segment):
                    self.shortfall = _CANNOT_PIN
                    return False
            self.shortfall = None
            self._keep([*self._segments, segment])
        return True

    def _free_what_has_gone(self) -> None:
        """The segments of a pool that was dropped go whenever they are empty and the cache is emptied."""
        with lock:
            gone = set(self._segments) - _pooled_segments().keys()
            self._keep(one for one in self._segments if one not in gone)
            if gone:
                torch.cuda.synchronize(self.device)
            for segment in gone:
                free(segment)

    def _keep(self, segments: Iterable[range]) -> None:
        self._segments = sorted(segments, key=_start)
        self.counts.reserved = sum(map(len, self._segments))
        self.allow_for_fraction()

    def _is_pinned(self, address: int) -> bool:
        index = bisect.bisect(self._segments, address, key=_start) - 1
        return index >= 0 and address in self._segments[index]

    def from_free_blocks(self, call: Callable[[], T]) -> T:
        """Make all allocations of `call` here, under the lock, and with no new segment.

        That would not be pinned, and a memory fraction of 0 is the one way to forbid any.
        """
        fraction = torch.cuda.get_per_process_memory_fraction(self.device)
        try:
            _C._cuda_setMemoryFraction(0.0, self.device.index)
            return self._inside(call)
        finally:
            _C._cuda_setMemoryFraction(fraction, self.device.index)

    def _inside(self, call: Callable[[], T]) -> T:
        """As under `use_mem_pool`, whose exit a Ctrl-C can skip."""
        index, pool = self.device.index, self._pool.id
        try:
            _C._cuda_beginAllocateCurrentThreadToPool(index, pool)
            return call()
        finally:
            try:
                _C._cuda_endAllocateToPool(index, pool)
            finally:
                _C._cuda_releasePool(index, pool)

    # Storages.

    def _forget(self, key: int) -> None:
        self.counts.in_use -= _storages.pop(key, (None, 0))[1]

    def _has_died(self, key: int, _: object) -> None:
        self._forget(key)
        if not self.counts.in_use and not self.borrowers:  # Its block is freed only after this call.
            timer = threading.Timer(_IDLE_SECONDS, self._trim_if_idle)
            timer.daemon = True
            with suppress(RuntimeError):  # The interpreter is exiting.
                timer.start()

    def _trim_if_idle(self) -> None:
        with lock:
            if not self.counts.in_use and not self.borrowers:
                self.trim()

    def _prove(self) -> str | None:
        """Try a copy and a product. This takes nothing from the GPU, which is full by now."""
        if not is_supported():
            return "paging needs Linux, and a build of torch that uses NVIDIA's CUDA runtime"
        if allocator_settings() is None:
            return "paging needs torch's own caching allocator"
        if (block := self._pinned_block(2**16)) is None:
            is_final = self.shortfall == _CANNOT_PIN
            return (
                "this system cannot pin CPU memory at an address that the GPU can use" if is_final else None
            )
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
            numbers, squares = as_tensor(block).view(torch.int32).chunk(2)
            expected = torch.arange(len(numbers), dtype=torch.int32, device="cpu")
            try:
                torch.mul(numbers.copy_(expected), numbers, out=squares)
                self._is_proved = torch.equal(squares.cpu(), expected * expected)
            except RuntimeError as error:
                if classify(error) is Kind.OOM:  # CUDA had no room to load the kernel.
                    torch.cuda.empty_cache()
                    return None
                return f"a kernel could not use pinned CPU memory ({str(error).splitlines()[0]})"
        return None if self._is_proved else "a kernel computed wrong values in pinned CPU memory"


def move_to_new_block(storage: UntypedStorage) -> None:
    """This allocates, copies and swaps the pointer, with no wait. After an OOM nothing has changed."""
    address_of(storage)  # Resizing would corrupt a storage that is still marked as copy-on-write.
    _C.StorageBase.resize_(storage, storage.nbytes())


def address_of(storage: UntypedStorage) -> int:
    return int(_C.StorageBase.data_ptr(storage))


def as_tensor(storage: UntypedStorage) -> Tensor:
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pooled_segments(pool_id: tuple[int, int] | None = None) -> dict[range, int]:
    """The bytes in use in each segment of this pool, or of any pool but the default one."""
    # `memory_snapshot` and `MemPool.snapshot` drop references that are not theirs, and so crash Python 3.11.
    segments = torch.cuda.memory._snapshot()["segments"]
    return {
        range(one["address"], one["address"] + one["total_size"]): one["requested_size"]
        for one in segments
        if any(one["segment_pool_id"]) and pool_id in (None, one["segment_pool_id"])
    }
