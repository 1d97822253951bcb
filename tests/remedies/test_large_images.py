"""One image that does not fit, on an allocator that really refuses."""

import copy

import pytest
import torch
from torch import nn

from oomguard.model_index import CPU
from oomguard.remedies import BatchSize, Request
from tests.remedies.models import flat_net, residual_net, separable_net
from tests.remedies.simulation import blocks_of, planner_for, whole

ALL = ("split", "checkpointing", "bf16")


def attempt(model, image, remedies=None, plan=whole()):  # noqa: B008
    remedies = remedies or planner_for(model)
    model.zero_grad()
    with remedies.around_attempt(plan.levels):
        with remedies.around_forward(plan.levels, CPU):
            loss = model(image).float().square().mean()
        loss.backward()


def step(model, image, remedies):
    """The guard's loop. Returns the plan that fitted."""
    request = Request(BatchSize(1, image.numel()))
    while True:
        plan = remedies.plan(request)
        try:
            attempt(model, image, remedies, plan)
        except torch.OutOfMemoryError:
            if not remedies.failed(request, plan):
                raise
        else:
            remedies.succeeded(request, plan)
            return plan


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("build", [flat_net, residual_net, separable_net])
def test_three_times_the_pixels_with_the_same_gradients(device, build):
    model, small, large = build(12, 8), torch.randn(1, 3, 48, 64), torch.randn(1, 3, 144, 64)
    reference = copy.deepcopy(model)
    room = device.needed_by(lambda: attempt(reference, small))
    attempt(reference, large)
    failures = device.failures()
    with device.free(room):
        plan = step(model, large, planner_for(model))
    assert device.failures() > failures
    assert plan.remedies == ("checkpointing",)
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=0, atol=0)


def test_eight_times_the_pixels_with_bf16(device):
    model, small, large = separable_net(12, 16), torch.randn(1, 3, 32, 32), torch.randn(1, 3, 64, 128)
    reference = copy.deepcopy(model)
    room = device.needed_by(lambda: attempt(reference, small))
    attempt(reference, large, plan=whole(bf16=True))
    with device.free(room):
        plan = step(model, large, planner_for(model, remedies=ALL))
    assert plan.remedies == ("checkpointing", "bf16")
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=0, atol=0)


def test_settles_on_the_fewest_blocks_that_fit(device):
    model, image = residual_net(8, 4), torch.randn(1, 3, 32, 32)
    remedies = planner_for(model)
    room = device.needed_by(lambda: attempt(model, image, plan=whole(blocks=4)))
    model.zero_grad()
    with device.free(room + 1000):
        plans = [step(model, image, remedies) for _ in range(6)]
    assert blocks_of(plans[0]) > blocks_of(plans[-1]) == 4


def test_an_error_under_bf16_says_that_the_guard_turned_it_on():
    model, plan = nn.Linear(2, 2), whole(bf16=True)
    remedies = planner_for(model, remedies=ALL)
    refused = pytest.raises(TypeError, match=r"BFloat16\n.*the guard turned bf16 autocast on")
    with refused, remedies.around_attempt(plan.levels), remedies.around_forward(plan.levels, CPU):
        model(torch.ones(2)).detach().numpy()


def test_bf16_is_offered_when_it_is_not_listed():
    *_, sentence = planner_for(flat_net(2, 2)).untried(Request(BatchSize(None, 2)))
    assert 'Add "bf16"' in sentence


@pytest.mark.parametrize("reason", ["already on", "torch.float64", "does not support"])
def test_bf16_is_not_used_where_it_cannot_help(reason):
    model = nn.Linear(2, 2, dtype=torch.float64 if reason == "torch.float64" else None)
    remedies = planner_for(model, training=False, mixed_precision=reason == "already on", remedies=ALL)
    request = Request(BatchSize(None, 2), torch.device("meta" if reason == "does not support" else "cpu"))
    assert not remedies.failed(request, remedies.plan(request))
    (sentence,) = remedies.untried(request)
    assert reason in sentence
