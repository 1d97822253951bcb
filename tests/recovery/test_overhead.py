"""The guard's work grows in step with the model. It is counted in calls, and not timed."""

import cProfile
import pstats
import tracemalloc
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import oomguard
from oomguard import Guard
from oomguard.remedies.checkpointing import find_blocks
from tests.remedies.simulation import planner_for

PACKAGE = oomguard.__path__[0]


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.sizes, self.width = config, {"in": 2, "out": [2]}, 2
        self.linear, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)

    def forward(self, x):
        return x + self.norm(self.linear(x))


def stack(blocks):
    config = SimpleNamespace(calls=0)
    return nn.Sequential(*(Block(config) for _ in range(blocks)))


def own_calls(action):
    with cProfile.Profile() as profile:
        action()
    return sum(
        counts[1] for (file, *_), counts in pstats.Stats(profile).stats.items() if file.startswith(PACKAGE)
    )


def healthy_step(blocks, changes_config):
    model, batch = stack(blocks), torch.randn(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    guard = Guard(model, optimizer)

    def step():
        model[0].config.calls += changes_config
        guard.backward(lambda x: model(x).mean(), batch)
        guard.step()
        optimizer.zero_grad()

    return min(own_calls(step) for _ in range(6))


def test_a_healthy_step_makes_no_call_for_each_layer():
    assert healthy_step(40, changes_config=False) <= healthy_step(4, changes_config=False) + 5


def test_a_config_that_all_layers_share_and_that_changes_costs_each_a_few_calls():
    assert healthy_step(44, changes_config=True) - healthy_step(4, changes_config=True) <= 40 * 8


def test_a_large_buffer_that_never_changes_costs_a_few_calls_and_no_copy():
    def steady_step(masks):
        model = stack(20)
        for block in model[:masks]:
            block.register_buffer("mask", torch.ones(256, 256))
        train = partial(Guard(model).backward, lambda x: model(x).mean(), torch.randn(4, 2))
        calls = [own_calls(train) for _ in range(26)]
        model.zero_grad()
        tracemalloc.start()  # It sees the bytes into which a restart point copies.
        train()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return min(calls), peak

    (few, _), (many, copied) = steady_step(1), steady_step(20)

    assert many - few <= 19 * 5 and copied < 20 * 256 * 256


def checkpointed_pass(blocks):
    model = stack(blocks)
    with planner_for(model).around_attempt({"checkpointing": len(find_blocks(model))}):
        model(torch.randn(4, 2))


def split_batches(blocks):
    model = stack(blocks)
    guard = Guard(model, micro_batch_size=2)
    for _ in range(2):
        guard.backward(lambda x: model(x).mean(), torch.randn(4, 2))


@pytest.mark.parametrize("work", [checkpointed_pass, pytest.param(split_batches, marks=pytest.mark.slow)])
def test_eight_times_the_layers_cost_about_eight_times_the_calls(work):
    """Nested groups of checkpointed blocks add a logarithm."""
    assert own_calls(lambda: work(256)) < 12 * own_calls(lambda: work(32))
