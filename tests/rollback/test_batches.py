"""A retry gets the batch as it was, whatever the failed attempt did to it."""

import copy
from types import SimpleNamespace

import pytest
from tensordict import TensorDict
from torch import nn
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.runs import (
    failing_once,
    network,
    padded_batches,
    token_loss,
    train,
)

pytestmark = pytest.mark.any_device


def halving_in_place(model, batch):
    batch[0].mul_(0.5)
    return token_loss(model, batch)


def test_a_step_that_changed_its_batch_in_place_is_retried_on_the_original(device):
    model, batches = network(), padded_batches(1, 8)

    guarded = train(model, copy.deepcopy(batches), failing_once(device, halving_in_place), guard={})

    guarded.assert_same_as(train(model, batches, halving_in_place))
    assert guarded.guard.stats.ooms == 1


def test_such_a_step_stops_the_run_if_it_has_never_done_that_before(device):
    model, (batch,) = network(), padded_batches(1, 8)
    guard, losses = Guard(model), [token_loss, failing_once(device, halving_in_place)]

    with pytest.raises(OutOfRemedies, match="in place"):
        for loss in losses:
            guard.backward(lambda part, loss=loss: loss(model, part), batch)


def test_the_way_out_for_such_a_step_works():
    model, batches = network(), padded_batches(3, 12)

    guarded = train(model, copy.deepcopy(batches), halving_in_place, guard={"micro_batch_size": 6})

    guarded.assert_same_as(train(model, batches, halving_in_place))


def test_a_step_may_take_its_batch_apart(device):
    model, batches = network(), padded_batches(2, 8)

    def popping(model, batch):
        return token_loss(model, (batch.pop("inputs"), batch.pop("labels")))

    named = [{"inputs": inputs, "labels": labels} for inputs, labels in batches]
    guarded = train(model, named, failing_once(device, popping), guard={})

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms == 1


@pytest.mark.parametrize("kind", ["dict", "nested", "namespace", "encoding", "tensordict", "graphs"])
def test_activations_that_a_failed_step_left_in_its_batch_are_freed(device, kind):
    def loss(model, batch):
        fields = batch[0]["inner"] if kind == "nested" else vars(batch) if kind == "namespace" else batch
        fields["hidden"] = fields["x"]
        for layer in model:
            fields["hidden"] = layer(fields["hidden"])
        return fields["hidden"].square().mean()

    model, inputs = nn.Sequential(network(), *(nn.Tanh() for _ in range(20))), padded_batches(1, 16)[0][0]
    build = {
        "dict": dict,
        "nested": lambda x: ({"inner": {"x": x}}, x),
        "namespace": SimpleNamespace,
        "encoding": lambda x: BatchEncoding({"x": x}),
        "tensordict": lambda x: TensorDict(x=x, batch_size=[16]),
        "graphs": lambda x: Batch.from_data_list([Data(x=nodes) for nodes in x]),
    }[kind]
    batch = build(x=inputs)
    needed = device.needed_by(lambda: train(model, [build(x=inputs)], loss))

    guarded = train(model, [batch], loss, guard=runs.ONLY_SPLIT, limit=device.free(0.75 * needed))

    guarded.assert_same_as(train(model, [build(x=inputs)], loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.micro_batch_size == 8
