"""Plain data in attributes is saved once and reused. Whatever changes it later, a rollback is still right."""

import copy
import gc
import random
import weakref
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torchmetrics import CatMetric, SumMetric

from oomguard import Guard
from oomguard.snapshot.containers import Saver
from oomguard.snapshot.rng import python_generators
from tests.runs import CallLogger, assert_same_weights, network, padded_batches, token_loss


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
        trained, armed = copy.deepcopy(model), CallLogger([guarded])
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


def run_with_one_oom(device, model, make_step, between=lambda index: None):
    """Four batches, of which the third fails once in its backward pass."""
    guard, armed = Guard(model, remedies=[]), CallLogger()

    def loss_of(batch):
        loss = token_loss(model, batch)
        if armed:
            device.fail_in(armed.pop())
        return loss

    step = make_step(loss_of)
    for index, batch in enumerate(padded_batches(4, 4)):
        between(index)
        armed += [3] * (index == 2)
        guard.backward(step, batch)
    assert guard.stats.ooms == 1
    return guard.stats


def test_a_write_while_the_copies_are_made_is_not_rolled_back_later(device, monkeypatch):
    model = nn.Sequential(Holder(), network())
    options, fill, batches = model[0].config.options, Saver._fill, []

    def fill_and_write(saver, saved, *arguments):
        if saved.container() is options and batches == [0]:
            options["scale"] = 3.0  # As another thread might, just after the copy.
        return fill(saver, saved, *arguments)

    def step(loss_of, batch):
        options["history"] += [1.0] * (batches[-1] == 2)
        return loss_of(batch)

    monkeypatch.setattr(Saver, "_fill", fill_and_write)
    run_with_one_oom(device, model, lambda loss_of: partial(step, loss_of), batches.append)

    assert options == {"scale": 3.0, "history": [1.0]}


def replace_an_attribute(loser, holder):
    del loser.scale
    holder.seen = [0]


def with_a_new_list(device, change):
    model = nn.Sequential(Holder(), Holder(), network())
    model[1].seen = False

    def step(loss_of, batch):
        (getattr(model[0], "seen", None) or model[1].seen or []).append(1)
        return loss_of(batch)

    run_with_one_oom(device, model, lambda loss: partial(step, loss), lambda at: at == 2 and change(model))
    return model


def test_a_new_list_is_restored_though_another_module_has_lost_an_attribute(device):
    assert with_a_new_list(device, lambda model: replace_an_attribute(model[1], model[0]))[0].seen == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    "change",
    [lambda model: replace_an_attribute(model[0], model[0]), lambda model: setattr(model[1], "seen", [0])],
)
def test_a_list_that_takes_the_place_of_a_plain_value_is_restored(device, change):
    model = with_a_new_list(device, change)

    assert (model[1].seen or model[0].seen) == [0, 1, 1]


def test_the_owner_of_the_step_may_also_be_held_by_the_model(device):
    model = nn.Sequential(Holder(), network())

    class Loop:
        def __init__(self, loss_of):
            self.loss_of, self.calls, model[0].loop = loss_of, 0, self

        def __call__(self, batch):
            self.calls += 1
            setattr(self, f"call_{self.calls}", 1.0)
            return self.loss_of(batch)

    run_with_one_oom(device, model, Loop)

    assert model[0].loop.calls == 4


@pytest.mark.parametrize("kind", [SumMetric, CatMetric])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_metric_in_the_model_counts_each_batch_once(device, kind, is_replaced):
    model = nn.Sequential(Holder(), network())
    model[0].metric = kind()

    def between(index):
        if index == 2 and is_replaced:
            model[0].metric = kind()

    def step(loss_of, batch):
        next(model[0].children())(1.0)
        return loss_of(batch)

    stats = run_with_one_oom(device, model, lambda loss_of: partial(step, loss_of), between)

    assert stats.exact and model[0].metric.compute().sum() == (2 if is_replaced else 4)


def test_numpys_global_state_is_read_again_whenever_it_may_have_changed():
    handle, pair = python_generators()["numpy"], []
    changes = [
        lambda: numpy.random.seed(1),
        numpy.random.standard_normal,
        lambda: pair.append(numpy.random.get_state()),
        numpy.random.standard_normal,  # The second of a pair, which leaves the bit generator as it is.
        lambda: numpy.random.set_state(pair[0]),
        numpy.random.random,
        lambda: numpy.random.random(312),  # A whole key later, at the same position.
    ]
    for change in changes:
        change()
        numpy.testing.assert_equal(handle.get(), numpy.random.get_state(legacy=False))
    assert handle.get() is handle.get()


def test_pythons_global_state_is_read_and_set_again_whenever_it_may_have_changed():
    handle = python_generators()["python"]
    random.seed(0)
    changes = [
        lambda: random.seed(1),
        partial(random.gauss, 0, 1),
        partial(random.gauss, 0, 1),  # The second of a pair, which leaves the twister as it is.
        random.random,
        lambda: random.getrandbits(32 * 624),  # A whole key later, at the same position.
    ]
    for change in changes:
        before = handle.get()
        change()
        after = random.getstate()
        handle.set(before)
        assert random.getstate() == before != after
        random.setstate(after)
        assert handle.get() == after
    assert handle.get() is handle.get()
