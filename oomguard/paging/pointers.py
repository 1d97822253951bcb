"""A storage may move only if nothing goes on using its address. This module looks for what does.

A storage stays in place if Python holds its address: as a number, in `ctypes`, in a small integer tensor on
the GPU, or through DLPack. Once a CUDA graph exists, all that is older than the pager stays. With CuPy, Numba
or TensorRT imported, only the weights and the training state among those move.

Two addresses are not seen: one that only native code has kept from before the pager began, and one that was
taken between two paged blocks, from a tensor that the first has handled.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import psutil
import torch
from torch import Tensor, UntypedStorage, nn

from oomguard.objects import locals_of
from oomguard.paging.pool import address_of, as_tensor
from oomguard.tensors import is_dense, overrides_dispatch

# Their arrays may view a tensor's memory, with an address that Python cannot see.
_KEEP_ADDRESSES = ("cupy", "numba.cuda.cudadrv.devicearray", "pycuda", "tensorrt", "warp", "exllamav2")
_LOWEST_ADDRESS = 2**32
_ARRAY_KIND = type(ctypes.Array)
_MOST_NESTING = 4  # Of containers that hold only numbers, which the garbage collector does not list.
_LARGEST_TABLE = 2**15  # Bytes of a tensor that may list addresses for a kernel.
_LONGEST_WAIT, _PAUSE = 1.0, 1e-4  # Seconds.
# A thread whose innermost frame is in one of these modules is waiting, unless `run` is calling its target.
_WAITING_IN = (
    "threading",
    "queue",
    "selectors",
    "socket",
    "multiprocessing.connection",
    "concurrent.futures.thread",
)
_SLEEPS_IN_ONE_CALL = 32  # After more, a thread at the same place is taken to be in a later call.


def cuda_storages(tensors: Iterable[Any]) -> list[UntypedStorage]:
    """The CUDA storages of these tensors, each once. A sparse tensor has two, and a wrapper none."""
    found: dict[int, UntypedStorage] = {}
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.is_cuda and not overrides_dispatch(tensor):
                with suppress(RuntimeError):  # Compressed and vmapped tensors show no storage.
                    for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                        storage = part.untyped_storage()
                        found[id(storage)] = storage
    return list(found.values())


class ObjectScan:
    """This looks at all of Python's objects. That takes tenths of a second, so it waits for a shortage.

    Attributes:
        storages: Those of all tensors, in the order in which they should leave: the weights come last.
    """

    def __init__(self) -> None:
        objects = gc.get_objects()
        kinds = set(map(type, objects))
        tensor_kinds = {kind for kind in kinds if issubclass(kind, Tensor)}
        tensors = [one for one in objects if type(one) in tensor_kinds]
        with torch._C.DisableTorchFunction():
            weights = [one for one in tensors if issubclass(type(one), nn.Parameter)]
            gradients = [one.grad for one in weights if one.is_leaf]
        last = cuda_storages([*gradients, *weights])
        known = set(map(id, last))
        self.storages = [one for one in cuda_storages(tensors) if id(one) not in known] + last
        self._has_graphs = any(issubclass(kind, torch.cuda.CUDAGraph) for kind in kinds)
        self._has_views = not sys.modules.keys().isdisjoint(_KEEP_ADDRESSES)
        self._weights, self._addresses = known, set(_addresses_in(objects))
        self._offsets: defaultdict[int, set[int]] = defaultdict(lambda: {0})  # Of each storage's tensors.
        with torch._C.DisableTorchFunction():
            for tensor in (one for one in tensors if is_dense(one)):
                for storage in cuda_storages([tensor]):
                    self._offsets[id(storage)].add(int(tensor.storage_offset()) * tensor.itemsize)
            self._addresses.update(_addresses_in_tables(tensors))
        # DLPack gives a second storage on the same memory, which does not own it.
        self._borrowed = [_start_of(one) for one in self.storages if not one.resizable()]

    def may_move(self, storage: UntypedStorage, is_training_state: bool = False) -> bool:
        """False if a kernel may still be given its present address."""
        if self._has_graphs or (self._has_views and not (is_training_state or id(storage) in self._weights)):
            return False
        start = _start_of(storage)
        if not start or any(start <= address < start + storage.nbytes() for address in self._borrowed):
            return False
        return self._addresses.isdisjoint(start + offset for offset in self._offsets[id(storage)])


def _start_of(storage: UntypedStorage) -> int:
    try:
        return address_of(storage)
    except RuntimeError:  # A functional or fake tensor's.
        return 0


def _addresses_in_tables(tensors: list[Tensor]) -> Iterator[int]:
    """Kernels that work on many tensors at once are given a tensor of their addresses."""
    for storage in cuda_storages(one for one in tensors if one.dtype in (torch.int64, torch.uint64)):
        if 0 < storage.nbytes() <= _LARGEST_TABLE and storage.nbytes() % 8 == 0 and _start_of(storage):
            with torch._C._DisableTorchDispatch():
                numbers = as_tensor(storage).cpu().view(torch.int64)
                found = numbers[numbers > _LOWEST_ADDRESS].tolist()
            yield from found


def _addresses_in(objects: list[Any]) -> Iterator[int]:
    """Every number that may be an address, as a conservative garbage collector sees it."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    variables = [
        locals_of(frame)
        for frame in frames
        if not frame.f_globals.get("__name__", "").startswith("oomguard.")
    ]
    level = [*objects, *variables]
    for _ in range(_MOST_NESTING):
        held = gc.get_referents(*level)
        yield from (one for one in held if type(one) is int and one > _LOWEST_ADDRESS)
        yield from (one.value or 0 for one in held if type(one) is ctypes.c_void_p)
        arrays = (one for one in held if type(type(one)) is _ARRAY_KIND and one._type_ is ctypes.c_void_p)
        yield from (address or 0 for array in arrays for address in array)
        level = [one for one in filterfalse(gc.is_tracked, held) if type(one) in (dict, tuple)]


def wait_for_other_threads() -> None:
    """Call this after storages have moved, and before their old memory is used again.

    Another thread may have read an old address, and not yet launched its kernel. It has, once it has gone on
    to other Python code, or stays asleep while the interpreter's lock is free. An operator may take that
    lock several times.
    """
    own, deadline = threading.current_thread(), time.monotonic() + _LONGEST_WAIT
    places = {one: place for one in threading.enumerate() if one is not own and (place := _place_of(one))}
    first = last = {thread: _activity_of(thread) for thread in places}
    while last and time.monotonic() < deadline:
        time.sleep(_PAUSE)
        now = {thread: _activity_of(thread) for thread in last if _place_of(thread) == places[thread]}
        last = {
            thread: (is_running, sleeps)
            for thread, (is_running, sleeps) in now.items()
            if (is_running or sleeps != last[thread][1]) and sleeps - first[thread][1] < _SLEEPS_IN_ONE_CALL
        }


def _place_of(thread: threading.Thread) -> tuple[int, int] | None:
    """The frame and the instruction at which it may be inside an operator. None if it cannot be."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or (frame.f_globals.get("__name__") in _WAITING_IN and frame.f_code.co_name != "run"):
        return None
    return id(frame), frame.f_lasti


def _activity_of(thread: threading.Thread) -> tuple[bool, int]:
    """Whether it is running, and how often it has gone to sleep."""
    try:
        process = psutil.Process(thread.native_id)
        is_running = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return is_running, process.num_ctx_switches().voluntary
    except psutil.Error:
        return False, 0
