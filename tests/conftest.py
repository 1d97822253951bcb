import gc
import os

import pytest
import torch

from tests import tinydevice
from tests.distributed.workers import Workers

pytest_plugins = ["tests.cuda.selection"]

os.environ["USE_HUB_KERNELS"] = "0"  # On CUDA, Transformers would download kernels for some layers.
torch.set_num_threads(1)  # The models are tiny, and the tests run side by side.


def pytest_collection_finish():
    # With the frameworks imported a full collection takes 300 ms, and the tests make hundreds.
    gc.freeze()


@pytest.fixture
def device():
    """The CPU as a small GPU, or else the emulated GPU, with every limit lifted afterwards."""
    if tinydevice.COMPILER is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs g++ or clang++, to build an allocator that really runs out of memory")
    allocator = tinydevice.install()
    if tinydevice.DEVICE == "cuda":
        allocator.td_install()  # Lightning frees cuBLAS's workspaces after each run.
    yield tinydevice
    tinydevice.reset()


@pytest.fixture(scope="session")
def _workers():
    workers = Workers(2)
    yield workers
    workers.close()


@pytest.fixture
def on_ranks(_workers, device, tmp_path):
    """`on_ranks(function, *args)` calls it on two gloo ranks, and returns the result of each."""
    return lambda function, *args, **kwargs: _workers.call(tmp_path, function, args, kwargs)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
