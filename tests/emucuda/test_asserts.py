"""An index that is out of range in a kernel spoils the context, as on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from tests import emucuda

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

ASSERTED = "CUDA error: device-side assert triggered"
KERNELS = {
    "index": lambda x, at: x[at],
    "index_select": lambda x, at: x.index_select(0, at),
    "index_select of a vector": lambda x, at: x[0].index_select(0, at),
    "index_select of columns": lambda x, at: x.index_select(1, at),
    "index_add": lambda x, at: x.index_add(0, at, x),
    "index_copy": lambda x, at: x.index_copy(0, at, x),
    "index_fill": lambda x, at: x.index_fill(0, at, 1),
    "index_put": lambda x, at: x.index_put((at,), x),
    "index_put that accumulates": lambda x, at: x.index_put((at,), x, accumulate=True),
    "gather": lambda x, at: x.gather(0, at[None]),
    "scatter": lambda x, at: x.scatter(0, at[None], 1),
    "scatter_add": lambda x, at: x.scatter_add(0, at[:, None].expand_as(x), x),
    "scatter_reduce": lambda x, at: x.scatter_reduce(0, at[None], x, "amax"),
    "take": lambda x, at: x.take(at),
    "put": lambda x, at: x.put(at, x[0]),
    "embedding": lambda x, at: F.embedding(at, x),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x),
    "embedding_bag's sum": lambda x, at: F.embedding_bag(at[None], x, mode="sum"),
    "one_hot": lambda x, at: F.one_hot(at, 3),
    "nll_loss": lambda x, at: F.nll_loss(x, at),
    "nll_loss of images": lambda x, at: F.nll_loss(x[None, :, None], at[None, None]),
    "cross_entropy": lambda x, at: F.cross_entropy(x, at, reduction="none"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_bad_index_is_a_device_side_assert(device_asserts, name):
    x, (good, bad) = torch.ones(3, 3).cuda(), torch.tensor([[0, 1, 2], [0, 1, 99]]).cuda()

    with emucuda.counting() as added:
        KERNELS[name](x, good)
        with pytest.raises(torch.AcceleratorError, match=ASSERTED):
            KERNELS[name](x, bad)

    assert added["asserts"] == 1


def test_everything_fails_on_every_thread_until_it_is_cleared(device_asserts):
    x = torch.ones(3, 3).cuda()
    calls = [
        lambda: x + 1,
        lambda: x @ x,
        x.cpu,
        x.nonzero,
        x[0, 0].item,
        torch.ones(3).cuda,
        lambda: torch.empty(2**29, device="cuda"),
        torch.cuda.synchronize,
        torch.cuda.mem_get_info,
    ]
    with pytest.raises(RuntimeError, match=ASSERTED):
        x[torch.tensor([3]).cuda()]

    with ThreadPoolExecutor(1) as pool:
        for call in calls:
            assert ASSERTED in str(pool.submit(call).exception())
            with pytest.raises(RuntimeError, match=ASSERTED):
                call()
    emucuda.clear_assert()

    assert (x @ x).sum().item() == 27


def test_what_torch_checks_on_the_host_spoils_nothing():
    x = torch.ones(3, 3).cuda()

    for call in (lambda: x[99], lambda: x.sum(99), lambda: x.topk(99), lambda: x[torch.ones(9).bool()]):
        with pytest.raises((IndexError, RuntimeError), match=r"out of|shape"):
            call()

    assert x.sum().item() == 9
