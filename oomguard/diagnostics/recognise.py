"""Tells an out-of-memory error (OOM) from errors that look like one."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

import torch

from oomguard.errors import CannotRecover, OutOfRemedies

_MAX_WRAPPERS = 16
_WINDOWS_PAGING_FILE_TOO_SMALL = 1455
# The memory that ran out was another process's, or other ranks wait inside the same collective.
_FOREIGN_CLASSES = {"ray.exceptions.RayError", "torch.distributed.DistError"}
_CONFIRMED = "oomguard_is_oom"  # Noted on an error.
_ooms_seen: dict[torch.device, int] = {}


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
    layers = list(layers_of(error))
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


def layers_of(error: BaseException) -> Iterator[BaseException]:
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
