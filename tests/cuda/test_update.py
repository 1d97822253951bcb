"""The optimizer step on a real GPU, with room for less than its temporaries."""

import random

import pytest
import torch

from oomguard.testing import memory_limit
from tests.optimizer.harness import guarded_updates

pytestmark = pytest.mark.cuda


def make(optimizer):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(1024, 3072, device="cuda")) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights, optimizer(weights)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adadelta])
def test_a_step_whose_temporaries_do_not_fit_happens_once(segments, optimizer):
    expected, unguarded = make(optimizer)
    for _ in range(2):
        unguarded.step()
    weights, guarded = make(optimizer)
    guarded.step()
    torch.cuda.empty_cache()
    ooms = []
    with memory_limit("26MiB", "cuda"), guarded_updates(lambda error: ooms.append(1)).protecting(guarded):
        guarded.step()
    assert ooms
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    torch.testing.assert_close(guarded.state_dict()["state"], unguarded.state_dict()["state"], rtol=0, atol=0)


def uneven_weights(seed):
    """Sizes on both sides of each of the allocator's limits, which share segments in many ways."""
    sizes = random.Random(seed).choices([0.25, 0.75, 1.5, 2.25, 3, 4, 6.75, 9, 12], k=6)
    weights = [torch.nn.Parameter(torch.ones(int(size * 2**18), device="cuda")) for size in sizes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW(weights)
    optimizer.step()
    return weights, optimizer


@pytest.fixture
def own_segments():
    """The allocator keeps each stream's segments apart, so what other tests left cannot change the layout."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@pytest.mark.parametrize("seed", [0, 1, 2, 6])
def test_a_step_that_began_with_all_in_place_ends_so_on_a_full_card(segments, own_segments, seed):
    expected, unguarded = uneven_weights(seed)
    unguarded.step(), unguarded.step()
    weights, guarded = uneven_weights(seed)
    ooms = []
    with memory_limit(0, "cuda"), guarded_updates(lambda error: ooms.append(1)).protecting(guarded):
        guarded.step(), guarded.step()
    assert ooms
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
