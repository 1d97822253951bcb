"""Gradients and their hooks see no failed attempt, or the run stops and says why."""

import copy

import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.runs import (
    EXACT,
    CallLogger,
    failing_once,
    network,
    padded_batches,
    room_for,
    stepping_in_backward,
    survive_one_oom,
    token_loss,
    train,
)

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("window", [1, 2])
def test_a_nonlinear_gradient_hook_sees_the_whole_gradient(device, window):
    def clamping(parameters):
        parameters = list(parameters)
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return torch.optim.SGD(parameters, lr=1.0)

    model, batches, options = network(), padded_batches(4, 8), {"optimizer": clamping, "window": window}

    guard = survive_one_oom(model, batches, call=2, **options)

    assert guard.stats.exact


def test_an_optimizer_that_steps_in_backward_stops_a_retry(device):
    loss = failing_once(device, token_loss)

    with pytest.raises(OutOfRemedies, match="gradient hook"):
        train(network(), padded_batches(1, 8), loss, guard={}, optimizer=stepping_in_backward)


def test_an_optimizer_that_steps_in_backward_waits_for_all_parts():
    model, batches = network(), padded_batches(2, 12)

    guarded = train(model, batches, guard={"micro_batch_size": 6}, optimizer=stepping_in_backward)

    guarded.assert_same_as(train(model, batches, optimizer=stepping_in_backward))


def test_a_hook_that_moves_gradients_away_stops_a_retry(device):
    model, moved = network(), []
    nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in model.parameters()]
    for node in nodes:

        def move(*_, parameter=node.variable):
            moved.append(parameter.grad)
            parameter.grad = None

        node.register_hook(move)
    loss = failing_once(device, token_loss)

    with pytest.raises(OutOfRemedies, match="gradient hook"):
        Guard(model).backward(lambda part: loss(model, part), padded_batches(1, 8)[0])


OUTSIDE = torch.ones((), dtype=torch.float64, requires_grad=True)


def backward_inside(model, batch):
    token_loss(model, batch).backward()
    return token_loss(model, batch)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (backward_inside, r"calling `backward\(\)`"),
        (lambda m, b: OUTSIDE * token_loss(m, b), "neither the model nor the optimizer"),
    ],
)
def test_what_cannot_be_taken_back_stops_the_run(device, loss, reason):
    with pytest.raises(OutOfRemedies, match=reason):
        train(network(), padded_batches(1, 8), failing_once(device, loss), guard={})


def test_a_tensor_that_only_the_optimizer_knows_is_handled(device):
    def run(**options):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)

        def loss(model, batch):
            return token_loss(lambda inputs: scale * model(inputs), batch)

        loss = failing_once(device, loss) if options else loss
        return train(model, batches, loss, optimizer=lambda p: runs.adamw([*p, scale]), **options), scale

    model, batches = network(), padded_batches(2, 8)

    (guarded, scale), (plain, expected) = run(guard={}), run()

    guarded.assert_same_as(plain)
    torch.testing.assert_close(scale, expected, **EXACT)
    assert guarded.guard.stats.ooms == 1


def test_inputs_that_need_a_gradient(device):
    def slope(model, batch):
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    model, (batch,) = network(), padded_batches(1, 8)
    first, second = ((batch[0].clone().requires_grad_(), batch[1]) for _ in range(2))

    penalised = train(model, [copy.deepcopy(batch)], failing_once(device, slope), guard={})
    attacked = train(model, [first], failing_once(device, token_loss), guard={})

    penalised.assert_same_as(train(model, [batch], slope))
    attacked.assert_same_as(train(model, [second]))
    torch.testing.assert_close(first[0].grad, second[0].grad, **EXACT)
    assert penalised.guard.stats.ooms == attacked.guard.stats.ooms == 1


def test_a_failed_try_at_growing_back_does_not_stop_a_run_with_gradient_hooks(device):
    model, batches, calls = network(), padded_batches(40, 8), CallLogger()

    def loss(model, batch):
        calls.append(None)
        if len(calls) == 1:
            device.fail_in(0)
        value = token_loss(model, batch)
        if len(batch[0]) == 8:
            device.fail_in(9)  # Once the last layer has its gradients.
        return value

    guarded = train(model, batches, loss, guard=runs.ONLY_SPLIT, optimizer=runs.stepping_in_backward)

    guarded.assert_same_as(train(model, batches, optimizer=runs.stepping_in_backward))
    assert "in backward" in guarded.guard.report() and guarded.guard.stats.exact


def test_an_interrupted_batch_leaves_the_earlier_gradients_of_its_window():
    def interrupt(gradient):
        raise KeyboardInterrupt

    def interrupted(batch):
        hidden = model[0](batch[0])
        hidden.register_hook(interrupt)
        return token_loss(model[1:], (hidden, batch[1]))

    model, (first, second) = network(), padded_batches(2, 4)
    guard = Guard(model)
    guard.backward(lambda batch: token_loss(model, batch), first)
    before = {name: gradient.clone() for name, gradient in runs.gradients(model).items()}

    with pytest.raises(KeyboardInterrupt):
        guard.backward(interrupted, second)

    torch.testing.assert_close(runs.gradients(model), before, **EXACT)


def test_sparse_gradients_in_a_window(device):
    def loss(model, batch):
        return token_loss(model, (batch[1].clamp(min=0), batch[1]))

    model = nn.Sequential(nn.Embedding(runs.CLASSES, runs.FEATURES, sparse=True), network()).double()
    batches, options = padded_batches(4, 16), {"window": 2, "optimizer": torch.optim.SGD}

    guarded = train(model, batches, loss, guard={}, limit=room_for(6, model, batches[0], loss), **options)

    guarded.assert_same_as(train(model, batches, loss, **options))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact
