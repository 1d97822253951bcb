"""Tells an out-of-memory error (OOM) from errors that look like one, reads its amounts, and records it."""

from __future__ import annotations

import errno
import os
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain
from types import CodeType

import torch

from oomguard.errors import CannotRecover, OutOfRemedies
from oomguard.objects import OWN_FOLDER
from oomguard.units import format_bytes

_AMOUNT = r"(\d+(?:\.\d+)?) ?(bytes|[KMGTPE]i?B|[KMGT]\b|B\b)"
_MAX_WRAPPERS = 16
_WINDOWS_PAGING_FILE_TOO_SMALL = 1455
# The memory that ran out was another process's, or other ranks wait inside the same collective.
_FOREIGN_CLASSES = {"ray.exceptions.RayError", "torch.distributed.DistError"}
_CONFIRMED, _POOLED = "oomguard_is_oom", "oomguard_pooled"  # What is noted on an error.
_FRAGMENTED_SHARE = 0.1  # Of reserved memory. Some is lost between blocks in every run.
_ooms_seen: dict[torch.device, int] = {}


@dataclass
class Pooled:
    """Counts one GPU's pool of pinned CPU memory, which torch's allocator takes for the GPU's own."""

    reserved: int = 0
    in_use: int = 0  # The bytes that hold tensors.
    # The memory fraction that the user has asked for, and the one that was set to leave room for the pool.
    fraction: float = 1.0
    raised_fraction: float = 1.0
    # While the allocator may free some of its segments by itself: the function that finds out which.
    recount: Callable[[], None] | None = None
    frees_seen: int = 0


pooled: defaultdict[int, Pooled] = defaultdict(Pooled)  # By the GPU's index.


@dataclass(frozen=True)
class Figures:
    """Holds the amounts that an OOM's message gives, in bytes. Each is `None` if it is not given."""

    asked: int | None = None
    free: int | None = None
    capacity: int | None = None
    allowed: int | None = None  # This process's share, under a memory fraction.
    allocated: int | None = None
    cached: int | None = None  # Reserved by torch, and holding no tensor.
    own: int | None = None  # All that this process holds, the driver's context included.
    processes: dict[int, int] = field(default_factory=dict)  # In a container, this process is among them.
    gpu: int | None = None  # The index of the GPU that ran out.
    names_fraction: bool = False  # The message says that the memory fraction refused the request.

    @classmethod
    def read(cls, text: str) -> Figures:
        allocated = _find(text, "# is allocated by PyTorch", "(?:MPS|Currently) allocated *: #")
        processes = re.findall(rf"Process (\d+) has {_AMOUNT} memory in use", text)
        # An allocator with a plain capacity: "100 bytes in use of 128".
        if bounded := re.search(r"(\d+) bytes in use of (\d+)", text):
            allocated = int(bounded[1])
        gpu = re.search(r"GPU (\d+) has a total", text)
        capacity = _find(text, "total capacity of #", "Device limit *: #")
        allowed = _find(text, "# allowed", "max allowed: #", r"user-supplied memory fraction\)\s*: #")
        if allowed is not None and capacity is not None and allowed > capacity:
            allowed = None  # cudaMallocAsync writes "no limit" as a huge number.
        return cls(
            asked=_find(
                text, "to (?:allocate|reserve) #", "Requested(?: size)? *: #", "Invalid buffer size: #"
            ),
            free=_find(text, "# is free", r"Free \(according to CUDA\): #"),
            capacity=capacity,
            allowed=int(bounded[2]) if bounded else allowed,
            allocated=allocated,
            cached=_find(text, "# is reserved by PyTorch but unallocated"),
            own=_find(text, "this process has #"),
            processes={int(pid): _bytes(number, unit) for pid, number, unit in processes},
            gpu=int(gpu[1]) if gpu else None,
            names_fraction="exceed per_process_memory_fraction" in text,
        )

    @property
    def is_over_fraction(self) -> bool:
        """Whether this process's own memory fraction refused the request, whatever the GPU had free."""
        wanted = (self.allocated or 0) + (self.cached or 0) + (self.asked or 0)
        return self.names_fraction or (self.allowed is not None and wanted > self.allowed)

    @property
    def show_a_shortage(self) -> bool:
        """False if the request should have fitted, or if the message does not say."""
        wanted = 2 * (self.asked or 0) + 2**25  # The allocator takes whole segments from the driver.
        return self.is_over_fraction or (self.free is not None and self.free < wanted)

    @property
    def show_much_cached(self) -> bool:
        reserved = (self.allocated or 0) + (self.cached or 0)
        return self.allocated is not None and (self.cached or 0) >= _FRAGMENTED_SHARE * reserved > 0

    @property
    def show_fragmentation(self) -> bool:
        """Whether the request would have fitted, had the cached blocks been one."""
        return self.show_much_cached and (self.cached or 0) + (self.room or 0) >= (self.asked or 0)

    @property
    def room(self) -> int | None:
        """The bytes that the allocator could still take. A memory fraction makes that less than `free`."""
        if self.free is None or self.allowed is None or self.allocated is None:
            return self.free
        return max(0, min(self.free, self.allowed - self.allocated - (self.cached or 0)))


def _find(text: str, *phrases: str) -> int | None:
    """Return the amount at the `#` of the first phrase that the text holds."""
    matches = (re.search(phrase.replace("#", _AMOUNT), text) for phrase in phrases)
    return next((_bytes(*match.groups()) for match in matches if match), None)


def _bytes(number: str, unit: str) -> int:
    # Allocators count in powers of 1024 even where they write "GB" or "G".
    return int(float(number) * 1024 ** "BKMGTPE".index(unit[0].upper()))


class Kind(Enum):
    """This says how sure it is that an error is an OOM."""

    OOM = auto()  # Memory ran out, or a tensor is too large for a kernel. A smaller attempt can succeed.
    AMBIGUOUS = auto()  # It may be a bug instead. Retry a few times, and only if the device still works.


# The first row that matches decides. `None` means no OOM, whatever the error's class.
_TEXTS: tuple[tuple[Kind | None, str], ...] = (
    # Raised while fetching a batch, at times from a signal handler in the middle of the step.
    (None, r"DataLoader worker|in pin memory thread|Pin memory thread exited"),
    (None, r"shared memory\(shm\)|shared file mapping|(from|to) file </torch_"),
    # Inside a collective, which one rank cannot repeat alone.
    (None, r"\b[NRHX]CCL (error|communicator)|nccl\w+Error|Cuda failure"),
    # The device is gone, or its context is corrupted for good.
    (None, r"illegal (memory access|instruction)|device-side assert triggered|misaligned address"),
    (None, r"unspecified launch failure|uncorrectable ECC|DEVICE_LOST|previous error during capture"),
    # A Triton kernel's on-chip memory, which does not depend on the batch.
    (None, r"out of resource:"),
    (Kind.OOM, r"ran out of memory outside PyTorch's allocator"),  # cuDNN's attention
    # Libraries that report a failed workspace and a bad index in the same words.
    (Kind.AMBIGUOUS, r"(CU|HIP)BLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)"),
    (Kind.AMBIGUOUS, r"CUDNN_STATUS_(NOT_SUPPORTED|NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR\b)"),
    (Kind.AMBIGUOUS, r"Unable to find a valid cuDNN algorithm|unable to find an engine to execute"),
    (Kind.AMBIGUOUS, r"mha_graph(\.|->)execute\(.*is_good\(\)"),
    (Kind.AMBIGUOUS, r"(CU|HIP)(FFT|SOLVER_STATUS)_INTERNAL_ERROR|insufficient resources when calling"),
    (Kind.AMBIGUOUS, r"handles_\.at\(i\) INTERNAL ASSERT FAILED|CUDA driver error: device not ready"),
    (Kind.AMBIGUOUS, r"_ERROR_OUT_OF_RESOURCES|memory space vmem"),
    (Kind.AMBIGUOUS, r"could not (create|execute) a (primitive|memory)$"),  # oneDNN, on a CPU
    # Inductor's C++ wrappers, which leave the OOM's own text in the log.
    (Kind.AMBIGUOUS, r"(aoti_torch_empty_strided|cached_torch_device_type_).*API call failed"),
    (Kind.AMBIGUOUS, r"run_func_\([\s\S]*model_container_runner"),
    # Allocators.
    (Kind.OOM, r"\b([A-Z]{2,3}U|CUDA|HIP|MUSA|MTIA|MPS backend) out of memory|would exceed allowed memory"),
    (Kind.OOM, r"out of memory\. Tried to allocate"),  # Any of torch's, once TorchScript has lost its class.
    (Kind.OOM, r"(?i:\b(cuda|hip|musa|triton) (\w+ )?error[^:\n]{0,12}: out of memory)"),
    (Kind.OOM, r"(?i:\b(cuda|hip) failed with error (2 )?out of memory)"),
    (Kind.OOM, r"(cuda|hip)Error(MemoryAllocation|OutOfMemory)|ERROR_OUT_OF_(DEVICE_|HOST_)?MEMORY"),
    (Kind.OOM, r"_ALLOC(ATION)?_FAILED|miopenStatusAllocFailed|PT_DEVMEM Allocation failed"),
    (Kind.OOM, r"NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CachingAllocator"),  # MIG and Jetson
    (Kind.OOM, r"(?i:resource.exhausted:.*(out of memory|attempting to (allocate|reserve)))"),
    (Kind.OOM, r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|^bad allocation"),
    # Tensors too large for a kernel, whatever memory is free.
    (Kind.OOM, r"canUse32BitIndexMath|32-bit index math|too large to be indexed with int32"),
    (Kind.OOM, r"(less|more) than INT_MAX elements|(CUDA|HIP) error: invalid configuration argument"),
    (Kind.OOM, r"numel\(\) <=? (std::numeric_limits<u?int(32_t)?>::max\(\)|U?INT(32)?_MAX)"),
    (Kind.OOM, r"Invalid buffer size: \d|larger than currently supported by the MPS backend"),
)


def is_oom(error: BaseException) -> bool:
    """Whether running less at once can cure this error. False for `OutOfRemedies`."""
    return classify(error) is not None


def classify(error: BaseException) -> Kind | None:
    """Return the kind of OOM that this is, or `None` for an error that must pass through untouched."""
    layers = list(_unwrapped(error))
    if any(map(_must_pass_through, layers)):
        return None
    kinds = set(map(_own_kind, layers))
    return next((kind for kind in Kind if kind in kinds), None)


def confirm(error: BaseException | None, device: torch.device) -> None:
    """Count an ambiguous error as an OOM, if the allocator has failed since the last call of this.

    A convolution swallows the OOM of each of cuDNN's plans, and then only says that it has found none.
    """
    if device.type == "cuda" and torch.cuda.is_initialized():
        with suppress(RuntimeError):  # A pluggable allocator keeps no statistics.
            before, now = _ooms_seen.get(device), torch.cuda.memory_stats_as_nested_dict(device)["num_ooms"]
            _ooms_seen[device] = now
            if error is not None:
                vars(error)[_CONFIRMED] = now != (before or 0)


def figures(error: BaseException) -> Figures:
    """Read the amounts in this error, or in one that it wraps. The pool of pinned memory is left out."""
    found = Figures.read("\n".join(str(layer) for layer in _unwrapped(error)))
    share = vars(error).setdefault(_POOLED, copy(pooled.get(-1 if found.gpu is None else found.gpu)))
    if share is None or not share.reserved or found.allocated is None or found.cached is None:
        return found
    return replace(
        found,
        allocated=max(found.allocated - share.in_use, 0),
        cached=max(found.cached - (share.reserved - share.in_use), 0),
        allowed=found.allowed and found.allowed - share.reserved,
    )


def amounts(error: BaseException) -> str:
    """Describe the OOM as "asked for 1.9 GiB, 0.7 GiB free", or as much of that as the error says."""
    found = figures(error)
    phrases = (("asked for {}", found.asked), ("{} free", found.room))
    return ", ".join(phrase.format(format_bytes(size)) for phrase, size in phrases if size is not None)


def _unwrapped(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and those that it wraps. `__context__` is only what was being handled at the time."""
    for _ in range(_MAX_WRAPPERS):
        yield error
        inner = getattr(error, "inner_exception", None) or error.__cause__  # torch.compile sets no cause.
        if not isinstance(inner, BaseException):
            return
        error = inner


def _must_pass_through(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, OutOfRemedies | CannotRecover):
        return True
    if any(f"{base.__module__}.{base.__name__}" in _FOREIGN_CLASSES for base in type(error).__mro__):
        return True
    text = str(error)
    return any(re.search(pattern, text) for kind, pattern in _TEXTS if kind is None)


def _own_kind(error: BaseException) -> Kind | None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or vars(error).get(_CONFIRMED):
        return Kind.OOM
    if isinstance(error, OSError):
        # By code, since the text is localised. It may be a limit on mappings rather than on memory.
        on_windows = getattr(error, "winerror", None) == _WINDOWS_PAGING_FILE_TOO_SMALL
        return Kind.AMBIGUOUS if on_windows or error.errno == errno.ENOMEM else None
    if not isinstance(error, RuntimeError):
        return None  # A ValueError or a failed assertion that mentions memory is no allocator's.
    text = str(error)
    return next((kind for kind, pattern in _TEXTS if re.search(pattern, text)), None)


# Recording an OOM and where it happened, without keeping the failed attempt's tensors alive.

TORCH_AND_GUARD = (os.path.dirname(torch.__file__) + os.sep, OWN_FOLDER)
# Lightning calls these in the middle of a step or an update, whose own needs are then not the cause.
HOOKS_WITHIN = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


@dataclass(frozen=True)
class Failure:
    """This is one OOM, with the step and the phase in which it happened."""

    error: BaseException
    step: int
    phase: str
    training: bool
    batch: str
    origin: str  # The file and line, outside torch and the guard, that asked for the memory.
    hook: str | None = None  # The hook within a step or an update that asked for it.

    @classmethod
    def of(cls, error: BaseException, step: int, phase: str, training: bool, batch: str = "") -> Failure:
        """This removes the traceback from `error`, since its frames hold the failed attempt's tensors."""
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        outside = [f"{file}:{line}" for file, line in lines if not file.startswith(TORCH_AND_GUARD)]
        # An update's operators are retried where they fail, so their callers are not in the traceback yet.
        frames = chain(traceback.walk_tb(error.__traceback__), traceback.walk_stack(None))
        codes = (frame.f_code for frame, _ in frames)
        hook = next((name_of_code(code) for code in codes if code.co_name in HOOKS_WITHIN), None)
        drop_tracebacks(error)
        return cls(error, step, phase, training, batch, outside[-1] if outside else "", hook)

    def device(self, otherwise: torch.device) -> torch.device:
        """Return the GPU that the error names. With a model on several, that need not be the first."""
        index = figures(self.error).gpu
        return otherwise if index is None or not torch.cuda.is_initialized() else torch.device("cuda", index)

    def describe(self) -> str:
        phase = self.hook or (self.phase if self.training else "evaluation")
        details = "; ".join(filter(None, (self.batch and f"batch of {self.batch}", amounts(self.error))))
        elsewhere = f" on rank {self.error.rank}" if hasattr(self.error, "rank") else ""
        headline = f"out of memory{elsewhere} in {phase} at step {self.step}"
        return f"{headline} ({details})" if details else headline


def clear_frames(error: BaseException) -> None:
    """Free the variables of the finished calls in this error's traceback, which stays readable."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(RuntimeError):  # It is still running.
            frame.clear()
            frame.f_locals  # noqa: B018  A tracer has left a copy of them here, which reading it empties.


def drop_tracebacks(error: BaseException) -> None:
    """Remove the traceback from this error and from all that are chained to it."""
    for link in chained(error):
        link.__traceback__ = None


def chained(error: BaseException) -> list[BaseException]:
    """List this error, those that it wraps, and those that were being handled. The earliest come last."""
    links = [error]
    for link in links:
        for earlier in (link.__cause__, link.__context__, getattr(link, "inner_exception", None)):
            if isinstance(earlier, BaseException) and not any(earlier is known for known in links):
                links.append(earlier)
    return links


def name_of_code(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 knows no class name here.
    return f"`{name.rpartition('<locals>.')[2]}`"
