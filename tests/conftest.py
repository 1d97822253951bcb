import gc
import os

import pytest
import torch
import torch.distributed as dist

from oomguard.diagnostics import host_limits
from oomguard.diagnostics.device import expandable_segments
from oomguard.paging.page_table import page_tables
from oomguard.paging.pool import HostPool
from oomguard.resume import loop
from tests import tinydevice
from tests.distributed.workers import Workers

pytest_plugins = ["tests.cuda.selection", "tests.effort"]

os.environ["USE_HUB_KERNELS"] = "0"  # On CUDA, Transformers would download kernels for some layers.
torch.set_num_threads(1)  # The models are tiny, and the tests run side by side.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes millions of objects, and hardly any garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Tests collect garbage thousands of times, which must not go through all that earlier ones imported."""
    if len(gc.get_objects()) > 20_000:
        gc.collect()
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


@pytest.fixture
def one_rank(monkeypatch):
    """This process as a job of one gloo rank. Gives its mesh."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _default_folder(tmp_path_factory, monkeypatch):
    """A stop with no `checkpoint_dir` must not write into the checkout."""
    monkeypatch.setattr(loop, "DEFAULT_FOLDER", str(tmp_path_factory.getbasetemp() / loop.DEFAULT_FOLDER))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _allocator_as_it_was():
    """The guard turns expandable segments on for good, and what is in the host pool stays there."""
    yield
    if page_tables and any(table.pool.counts.reserved for table in page_tables.values()):
        gc.collect()
        for table in page_tables.values():
            table.tidy_up()
    if torch.cuda.is_initialized() and expandable_segments() is not None:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch._C._accelerator_setAllocatorSettings("")  # Or they would count as turned off by the user.


@pytest.fixture
def full_host(monkeypatch):
    """For a test of a stop. On a GPU, paging would otherwise finish the run."""
    monkeypatch.setattr(HostPool, "_pin_new_segments", _refuse_to_grow)
    for table in page_tables.values():
        table.pool.trim()


def _refuse_to_grow(pool):
    pool.shortfall = host_limits.HOST_IS_FULL
    return False
