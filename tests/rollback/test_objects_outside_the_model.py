"""A retry restores the object that owns the step and the helper objects too, but not the machinery."""

import logging
import os
import signal
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import oomguard
from oomguard import Guard, OutOfRemedies
from oomguard.snapshot.walk import LIMITS
from tests.runs import (
    ONLY_SPLIT,
    failing_once,
    network,
    padded_batches,
    room_for,
    token_loss,
    train,
)

pytestmark = pytest.mark.any_device


@dataclass(slots=True)
class Meter:
    rows: int = 0
    labels: list = field(default_factory=list)
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(5))

    def update(self, batch):
        labels = batch[1][:, 0].tolist()
        self.rows += len(labels)
        self.labels += labels
        np.add.at(self.histogram, labels, 1)


class Learner:
    """Owns the step, as a subclass of a framework's trainer does."""

    def __init__(self, loss=token_loss, **options):
        self.model, self.loss, self.rows, self.meters = network(), loss, 0, {"train": Meter()}
        self.guard = Guard(self.model, wait=0, **options)

    def step(self, batch):
        self.rows += len(batch[0])
        self.meters["train"].update(batch)
        return self.loss(self.model, batch)

    def fit(self, batches):
        for batch in batches:
            self.guard.backward(lambda part: self.step(part), batch)


@pytest.mark.parametrize("remedies", [[], ["split"], ["checkpointing"]])
def test_the_owner_and_its_helpers_count_each_sample_once(device, remedies):
    learner, batches = Learner(failing_once(device, token_loss, 2), remedies=remedies), padded_batches(12, 8)
    learner.meters["train"].labels += [0] * 2 * LIMITS.length
    expected = Meter(labels=[0] * 2 * LIMITS.length)
    for batch in batches:
        expected.update(batch)

    learner.fit(batches)

    meter, stats = learner.meters["train"], learner.guard.stats
    assert (learner.rows, meter.rows, meter.labels) == (96, 96, expected.labels)
    assert (meter.histogram == expected.histogram).all() and stats.ooms == 1 and stats.caveats == ()


def test_a_teacher_that_the_guard_was_not_given(device):
    def loss(model, batch):
        return token_loss(model, (learner.teacher(batch[0]), batch[1]))

    learner, batches = Learner(failing_once(device, loss), remedies=[]), padded_batches(1, 4)
    learner.teacher, expected = (nn.Sequential(nn.BatchNorm1d(40)).double() for _ in range(2))
    expected(batches[0][0])

    learner.fit(batches)

    torch.testing.assert_close(learner.teacher.state_dict(), expected.state_dict())
    assert learner.guard.stats.ooms == 1


def test_a_generator_that_the_step_closes_over(device):
    def run(wrap, **options):
        generator = np.random.default_rng(0)
        return train(model, batches, wrap(lambda m, b: token_loss(m, b) * generator.uniform()), **options)

    model, batches = network(), padded_batches(4, 4)

    guarded = run(lambda loss: failing_once(device, loss, 3), guard={"remedies": []})

    guarded.assert_same_as(run(lambda loss: loss))
    assert guarded.guard.stats.ooms == 1


class RunLogger:
    def __init__(self):
        self.lines = []


def test_loggers_are_left_alone(device):
    def loss(model, batch):
        learner.logger.lines.append("called")
        learner.standard_logger.setLevel(logging.ERROR + len(learner.logger.lines))
        return token_loss(model, batch)

    learner = Learner(failing_once(device, loss), remedies=[])
    learner.logger, learner.standard_logger = RunLogger(), logging.Logger("own")

    learner.fit(padded_batches(1, 4))

    assert len(learner.logger.lines) == 2 and learner.standard_logger.level == logging.ERROR + 2
    assert learner.guard.stats.ooms == 1 and learner.guard.stats.exact


def test_a_batch_that_the_failed_attempt_has_drawn_stops_the_run(device):
    learner = Learner(failing_once(device, lambda m, b: token_loss(m, b) * next(learner.unlabelled)))
    learner.unlabelled = iter(DataLoader(range(9), generator=torch.Generator(torch.get_default_device())))

    with pytest.raises(OutOfRemedies, match=r"iterator `.*\.unlabelled`"):
        learner.fit(padded_batches(1, 4))


def from_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def from_a_signal_handler(action):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: action())
    os.kill(os.getpid(), signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("interrupt", [from_a_thread, from_a_signal_handler])
def test_a_flag_that_is_set_from_outside_the_step_is_kept(device, interrupt, phase):
    def ask_to_stop():
        learner.must_stop = learner.model.must_stop = True
        learner.status.signal = 15

    def loss(model, batch):
        is_first = next(first, False)
        if is_first:
            interrupt(ask_to_stop)
            device.fail_in(1 if phase == "forward" else None)
        value = token_loss(model, batch)
        device.fail_in(5 if is_first else None)
        return value

    learner, first = Learner(loss, **ONLY_SPLIT), iter([True])
    learner.must_stop, learner.status = False, SimpleNamespace(signal=None)

    learner.fit(padded_batches(1, 8))

    assert learner.must_stop and learner.model.must_stop and learner.status.signal == 15
    assert learner.guard.stats.ooms == 1 and learner.guard.stats.exact and learner.rows == 8


def test_a_flag_that_an_interrupted_step_had_switched_goes_back(device):
    def loss(model, batch):
        assert not learner.is_teaching
        learner.is_teaching = True
        device.fail_in(next(failures, None))
        target = model(batch[0]).detach()
        learner.is_teaching = False
        return (model(batch[0]) - target / 2).square().mean()

    learner, failures = Learner(loss), iter([1])
    learner.is_teaching = False

    learner.fit(padded_batches(2, 8))

    assert learner.guard.stats.ooms == 1 and not learner.is_teaching


def injecting(device, counter, failing_calls):
    def loss(model, batch):
        counter.calls += 1
        device.fail_in(0 if counter.calls in failing_calls else None)
        return token_loss(model, batch)

    return loss


@pytest.mark.cpu_only("On a GPU the pager gets past the fault.")
def test_a_counter_that_injects_faults_is_left_alone_once_every_retry_has_failed(device):
    learner, batches = Learner(), padded_batches(3, 8)
    learner.injector = SimpleNamespace(calls=0)
    learner.loss = injecting(device, learner.injector, {2})

    learner.fit(batches)

    stats = learner.guard.stats
    assert stats.ooms and stats.caveat_codes == ("injection_state_left",) and ".calls`" in stats.caveats[0]
    assert learner.rows == learner.meters["train"].rows == 24


def test_a_counter_that_provokes_an_impossible_allocation_is_found_at_once(device):
    def loss(model, batch):
        model.calls += 1
        torch.empty(2**40 * (model.calls == 2))
        return token_loss(model, batch)

    learner = Learner(loss)
    learner.model.calls = 0

    learner.fit(padded_batches(3, 8))

    stats = learner.guard.stats
    assert (stats.ooms, stats.caveat_codes, stats.remedies) == (1, ("injection_state_left",), ("split",))


def test_a_batch_that_never_fits_leaves_the_counters_as_they_were(full_host, device):
    learner, batches = Learner(), padded_batches(1, 2, positions=2000)

    with pytest.raises(OutOfRemedies), device.free(40_000):
        learner.fit(batches)

    assert learner.rows == 0 and learner.guard.stats.caveats == ()


def test_metrics_outside_the_model_count_each_sample_once(device):
    model, batches = network(), padded_batches(3, 16)
    metrics = {"rows": torchmetrics.SumMetric(), "labels": torchmetrics.CatMetric()}

    def loss(model, batch):
        metrics["rows"].update(len(batch[0]))
        metrics["labels"].update(batch[1][:, 0])
        return token_loss(model, batch)

    guard = train(model, batches, loss, guard={}, limit=room_for(7, model, batches[0])).guard

    assert guard.stats.ooms and metrics["rows"].compute() == 48
    assert metrics["labels"].compute().tolist() == torch.cat([labels[:, 0] for _, labels in batches]).tolist()


def test_a_lazy_registry_within_the_steps_reach_stays_unloaded():
    class Registry(dict):
        def values(self):
            raise AssertionError("This would import every model.")

    registry, model = Registry(scale=2.0), torch.nn.Linear(1, 1)

    oomguard.Guard(model).backward(lambda rows: model(rows).sum() * registry["scale"], torch.ones(1, 1))

    assert model.bias.grad == 2
