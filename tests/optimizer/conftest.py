import gc

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="package", autouse=True)
def _quick_collections():
    """The first step imports much of torch, and the sweeps collect garbage hundreds of times."""
    torch.optim.SGD([torch.zeros(1)]).step()
    gc.freeze()


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
