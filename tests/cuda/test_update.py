"""The optimizer step on a real GPU, with room for less than its temporaries."""

import pytest
import torch

from oomguard.step.update import Updates
from oomguard.testing import memory_limit

pytestmark = pytest.mark.cuda


def make(optimizer):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(1024, 3072, device="cuda")) for _ in range(8)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights, optimizer(weights)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adadelta])
def test_a_step_whose_temporaries_do_not_fit_happens_once(optimizer):
    expected, unguarded = make(optimizer)
    for _ in range(3):
        unguarded.step()
    weights, guarded = make(optimizer)
    guarded.step()
    torch.cuda.empty_cache()
    ooms = []
    with memory_limit("48MiB", "cuda"), Updates(lambda error: ooms.append(1)).protecting(guarded):
        guarded.step()
        guarded.step()
    assert ooms
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    torch.testing.assert_close(guarded.state_dict()["state"], unguarded.state_dict()["state"], rtol=0, atol=0)
