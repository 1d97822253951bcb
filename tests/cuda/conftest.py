import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _empty_cache():
    """What earlier tests have left in the allocator's segments would be room that a limit does not count."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=[False, True], ids=["fixed segments", "expandable segments"])
def segments(request):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{request.param}")
    yield "expandable" if request.param else "fixed"
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
