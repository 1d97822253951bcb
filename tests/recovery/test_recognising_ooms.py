import errno

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from oomguard import OutOfRemedies
from oomguard.diagnostics.figures import amounts
from oomguard.diagnostics.recognise import Kind, classify, is_oom
from tests.diagnosis.texts import REJECTED, async_oom, cuda_oom

OOMS = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "HIP out of memory. Tried to allocate 2.00 GiB",
    "XPU out of memory. Tried to allocate 2.00 GiB",
    "NPU out of memory. Tried to allocate 2.00 GiB",
    "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed: 9.07 GB)",
    "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    "HIP error: out of memory",
    "CUDA driver error: out of memory",
    "cuda runtime error (2) : out of memory",
    "Triton Error [CUDA]: out of memory",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":995',
    "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm",
    "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed",
    "DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.",
    "std::bad_alloc",
    "Caught RuntimeError in replica 0 on device 0.\nRuntimeError: CUDA out of memory.",
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true",
    "CUDA error: invalid configuration argument",
    "upsample_bilinear2d_nhwc only supports output tensors with less than INT_MAX elements",
    "Invalid buffer size: 19.45 GB",
    "cuda failed with error 2 out of memory",
    "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true, but got false.",
    "input_.numel() < std::numeric_limits<int32_t>::max() INTERNAL ASSERT FAILED at Pooling.cu",
]
AMBIGUOUS = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    "GET was unable to find an engine to execute this computation",
    "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
    "UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)",
    "run_func_( container_handle_, ...) API call failed at model_container_runner.cpp, line 145",
    "could not create a primitive",
]
LOOK_ALIKES = [
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: device-side assert triggered",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 327680",
    "NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'",
    "Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: CUDA error: out of memory",
    "DataLoader worker (pid 4161) is killed by signal: Killed.",
    "unable to mmap 4096 bytes from file </torch_1_2_3>: Cannot allocate memory (12)",
    "could not create a primitive descriptor for a convolution forward propagation primitive",
    "my replay buffer is out of memory",
]


class Unloadable(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise torch.OutOfMemoryError("CUDA out of memory.")


def raised(action):
    with pytest.raises(BaseException) as caught:
        action()
    return caught.value


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("text", "kind"),
    [(text, Kind.OOM) for text in OOMS]
    + [(text, Kind.AMBIGUOUS) for text in AMBIGUOUS]
    + [(text, None) for text in LOOK_ALIKES],
)
def test_texts(text, kind):
    assert classify(RuntimeError(text)) is kind
    assert is_oom(RuntimeError(text)) == (kind is not None)


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(2**58), lambda: np.empty(2**58), lambda: bytearray(2**60)],
    ids=["torch", "numpy", "python"],
)
def test_real_host_failures(allocate):
    assert classify(raised(allocate)) is Kind.OOM


def test_the_class_decides_where_the_text_is_silent():
    assert classify(torch.OutOfMemoryError("Allocation on device")) is Kind.OOM
    assert classify(OSError(errno.ENOMEM, "Nicht genügend Hauptspeicher")) is Kind.AMBIGUOUS


@pytest.mark.parametrize(
    "error",
    [
        ValueError("CUDA out of memory"),
        OSError(errno.ENOSPC, "No space left on device"),
        torch.distributed.DistBackendError("CUDA error: out of memory"),
        OutOfRemedies("CUDA out of memory"),
        caused_by(OutOfRemedies("stopped"), torch.OutOfMemoryError()),
        caused_by(RuntimeError("failed"), OutOfRemedies("stopped")),
        caused_by(KeyboardInterrupt(), torch.OutOfMemoryError()),
    ],
    ids=repr,
)
def test_classes_that_pass_through(error):
    assert not is_oom(error)


def test_an_oom_in_another_process_passes_through():
    pytest.importorskip("ray")
    from ray.exceptions import OutOfMemoryError, RayTaskError

    from_worker = raised(lambda: next(iter(DataLoader(Unloadable(), num_workers=1))))
    from_task = RayTaskError("task", "", torch.OutOfMemoryError("CUDA out of memory.")).as_instanceof_cause()
    assert isinstance(from_worker, torch.OutOfMemoryError) and isinstance(from_task, torch.OutOfMemoryError)
    assert not any(map(is_oom, [from_worker, from_task, OutOfMemoryError("the node is low on memory")]))


def test_an_oom_inside_the_compiler_is_unwrapped():
    from torch._dynamo.exc import BackendCompilerFailed

    assert is_oom(BackendCompilerFailed(print, torch.OutOfMemoryError("Allocation on device"), None))
    assert not is_oom(BackendCompilerFailed(print, KeyError("weight"), None))


def test_a_cause_counts_and_a_context_does_not():
    while_handling = KeyError("a bug in the handler")
    while_handling.__context__ = torch.OutOfMemoryError()
    assert not is_oom(while_handling)
    assert is_oom(caused_by(ValueError("layer 3 failed"), torch.OutOfMemoryError()))


def test_a_cycle_of_causes_ends():
    error = RuntimeError("again")
    assert not is_oom(caused_by(error, error))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (str(cuda_oom(asked=2, free=0.5)), "asked for 2.0 GiB, 512.0 MiB free"),
        (
            str(cuda_oom(asked=2, free=60, allocated=7, cached=0, allowed=8)),
            "asked for 2.0 GiB, 1.0 GiB free",
        ),
        ("Requested : 1.50 GiB\nFree (according to CUDA): 0 bytes", "asked for 1.5 GiB, 0 B free"),
        (str(async_oom(limit=11)), "asked for 2.0 GiB, 1.0 GiB free"),
        (str(async_oom(limit=2**34)), "asked for 2.0 GiB, 1.5 GiB free"),
        (REJECTED, "asked for 2.0 GiB"),
        ("can't allocate memory: you tried to allocate 4194304 bytes.", "asked for 4.0 MiB"),
        ("CUDA error: out of memory", ""),
    ],
)
def test_amounts(text, expected):
    assert amounts(RuntimeError(text)) == expected
