"""A GradScaler that several optimizers share."""

import copy

import pytest
import torch
from torch import nn

from oomguard import Guard
from tests import runs
from tests.runs import network, padded_batches, token_loss
from tests.tinydevice import DEVICE

pytestmark = pytest.mark.any_device


class Plain:
    def __init__(self, model, scaler):
        self.model, self.scaler = model, scaler

    def backward(self, fn, batch):
        self.scaler.scale(fn(batch)).backward()

    def finish(self, optimizers, clip):
        for optimizer in optimizers if clip else ():
            self.scaler.unscale_(optimizer)
        if clip == "all":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        for optimizer in optimizers:
            if clip in ("each first", "each in turn"):
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            self.scaler.step(optimizer)
        self.scaler.update()


class Guarded(Guard):
    def finish(self, optimizers, clip):
        if clip == "all":
            self.clip_grad_norm_(0.1)
        for optimizer in optimizers if clip == "each first" else ():
            self.clip_grad_norm_(0.1, optimizer=optimizer)
        for optimizer in optimizers:
            if clip == "each in turn":
                self.clip_grad_norm_(0.1, optimizer=optimizer)
            self.step(optimizer)


def train(model, batches, guarded, clip, overflowing):
    model, scaler, scales = copy.deepcopy(model), torch.amp.GradScaler(DEVICE, growth_interval=2), []
    optimizers = [torch.optim.SGD(model[index].parameters(), lr=0.1) for index in (0, 2, 4)]
    loop = Guarded(model, optimizers[0], scaler) if guarded else Plain(model, scaler)
    for step, batch in enumerate(batches):
        loop.backward(lambda part: token_loss(model, part), batch)
        if overflowing is not None and step in (0, 4):
            model[overflowing].bias.grad[0] = torch.inf
        loop.finish(optimizers, clip)
        model.zero_grad()
        scales.append(scaler.get_scale())
    return model, scales


@pytest.mark.parametrize("overflowing", [None, 0, 2, 4])
@pytest.mark.parametrize("clip", [None, "all", "each first", "each in turn"])
def test_three_optimizers_step_as_with_one_update_after_them(clip, overflowing):
    model, batches = network(), padded_batches(7, 4)

    (guarded, scales), (plain, expected) = (
        train(model, batches, g, clip, overflowing) for g in (True, False)
    )

    runs.assert_same_weights(guarded, plain)
    assert scales == expected and len(set(scales)) > 1


def test_an_optimizer_that_was_unscaled_and_never_stepped_does_not_hold_the_update_up():
    model, scaler = network(), torch.amp.GradScaler(DEVICE, growth_interval=1)
    first, second = (torch.optim.SGD(model[index].parameters()) for index in (0, 2))
    guard = Guard(model, first, scaler)

    for batch in padded_batches(3, 4):
        guard.backward(lambda part: token_loss(model, part), batch)
        guard.clip_grad_norm_(1.0, optimizer=second)
        guard.step()
        model.zero_grad()

    assert scaler.get_scale() == 2**18


def test_gradients_that_wait_for_a_second_backward_pass_follow_the_scale():
    def run(guarded):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(DEVICE, growth_interval=1)
        trunk, head = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (model[:4], model[4]))
        loop = Guarded(model, trunk, scaler) if guarded else Plain(model, scaler)
        for batch, optimizer in zip(batches, (head, trunk), strict=True):
            loop.backward(lambda part: token_loss(model, part), batch)
            (loop if guarded else scaler).step(optimizer)
        return model

    start, batches = network(), padded_batches(2, 4)

    runs.assert_same_weights(run(guarded=True), run(guarded=False))


def test_unscaling_by_hand_after_another_step_is_refused():
    model, scaler = network(), torch.amp.GradScaler(DEVICE)
    first, second = (torch.optim.SGD(model[index].parameters()) for index in (0, 2))
    guard = Guard(model, first, scaler)
    guard.backward(lambda part: token_loss(model, part), padded_batches(1, 4)[0])
    guard.step()
    scaler.unscale_(second)

    with pytest.raises(ValueError, match="Unscale it before that step"):
        guard.step(second)
