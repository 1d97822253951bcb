"""Plain data in attributes is saved once and reused. Whatever changes it later, a rollback is still right."""

import copy
import gc
import weakref
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from oomguard import Guard
from tests.runs import assert_same_weights, network, padded_batches, token_loss


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(options={"scale": 1.0, "history": []}, names=OrderedDict(a=1.0, b=2.0))
        self.scale = 1.0

    def forward(self, x):
        return x


def total(value):
    """A number that depends on everything in the holder, and on the order of its keys."""
    if isinstance(value, SimpleNamespace):
        return total(vars(value))
    if isinstance(value, dict):
        return total([len(key) + total(item) for key, item in value.items()])
    if isinstance(value, list):
        return sum(total(item) / position for position, item in enumerate(value, 1))
    return float(value)


def advance(value):
    """Change every number, in place where it is in a tensor."""
    items = vars(value) if isinstance(value, SimpleNamespace) else value
    for key in list(items) if isinstance(items, dict) else range(len(items)):
        if isinstance(items[key], float | torch.Tensor):
            items[key] += 0.25
        else:
            advance(items[key])


BETWEEN_BATCHES = {
    "nothing": lambda holder: None,
    "a value": lambda holder: holder.config.options.update(scale=3.0),
    "an equal tensor": lambda holder: holder.config.options.update(scale=torch.tensor(1.0)),
    "a new list": lambda holder: holder.config.options.update(history=[1.0]),
    "an item": lambda holder: holder.config.options["history"].append([2.0]),
    "a key": lambda holder: holder.config.names.update(longer=holder.config.names.pop("b")),
    "the order": lambda holder: holder.config.names.move_to_end("a"),
    "the object": lambda holder: setattr(holder, "config", SimpleNamespace(other=[1.0])),
    "its dictionary": lambda holder: (vars(holder.config).clear(), vars(holder.config).update(x=[1.0])),
    "a number to a list": lambda holder: setattr(holder, "scale", [1.0]),
    "a new attribute": lambda holder: setattr(holder, "extra", [1.0]),
}


@pytest.mark.parametrize("change", BETWEEN_BATCHES.values(), ids=BETWEEN_BATCHES)
def test_a_change_between_batches_is_what_a_rollback_returns_to(device, change):
    model, batches = nn.Sequential(Holder(), network()), padded_batches(4, 4)

    def run(guarded):
        trained, armed = copy.deepcopy(model), [guarded]
        holder, optimizer = trained[0], torch.optim.SGD(trained.parameters(), lr=0.1)
        guard = Guard(trained, optimizer, remedies=[])

        def step(batch):
            held = [holder.config, *([x] for x in (holder.scale, getattr(holder, "extra", 0.0)))]
            if index >= 2:
                advance(held)
            loss = token_loss(trained, batch) * total(held)
            if index == 2 and armed.pop():
                armed.append(False)
                device.fail_in(3)
            return loss

        for index, batch in enumerate(batches):
            if index == 2:
                change(holder)
            guard.backward(step, batch) if guarded else step(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return trained, guard.stats

    (guarded, stats), (unguarded, _) = run(True), run(False)

    assert stats.ooms == 1 and stats.exact
    assert_same_weights(guarded, unguarded)


def test_a_list_that_the_model_has_dropped_is_not_kept_alive():
    model, (batch,) = nn.Sequential(Holder(), network()), padded_batches(1, 4)
    guard, model[0].outputs = Guard(model), []

    for _ in range(3):
        guard.backward(lambda data: token_loss(model, data), batch)
        model[0].outputs.append(torch.zeros(100_000))
        kept, model[0].outputs = weakref.ref(model[0].outputs[0]), []

    gc.collect()
    assert kept() is None
