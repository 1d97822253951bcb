"""One verdict: `stats`, the recovery line, the report and `strict` all follow from the same caveats."""

import json
import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.project.scripts import ROOT
from tests.runs import (
    ANY_SPLIT,
    ONLY_SPLIT,
    failing_once,
    network,
    padded_batches,
    survive_one_oom,
    token_loss,
    train,
)
from tests.splitting.models import Averaging, contrastive, deep

SPLIT = {"micro_batch_size": 6}


def noisy(model, batch):
    """Its noise is NumPy's, so no two runs of it can be compared."""
    return token_loss(model, (batch[0] + torch.tensor(np.random.rand(*batch[0].shape)), batch[1]))


LOSSES = {"exact": token_loss, "unchecked": noisy, "inexact": contrastive}


@pytest.mark.parametrize("verdict", LOSSES)
def test_all_tell_the_same_and_it_survives_a_resume(device, caplog, verdict):
    loss = failing_once(device, LOSSES[verdict])
    guard, resumed = train(network(), padded_batches(2, 12), loss, guard=ANY_SPLIT).guard, Guard(network())

    resumed.load_state_dict(json.loads(json.dumps(guard.state_dict())))

    stats, is_exact = guard.stats, verdict == "exact"
    assert (stats.ooms, stats.verdict, stats.exact, len(stats.caveats)) == (
        1,
        verdict,
        is_exact,
        not is_exact,
    )
    assert ("unchanged" in caplog.text) == ("Result: exact." in guard.report()) == is_exact
    assert all(caveat in caplog.text and caveat in guard.report() for caveat in stats.caveats)
    assert resumed.stats == stats


@pytest.mark.parametrize(
    ("strict", "stops_for"), [(False, ()), (True, ("inexact",)), ("verified", ("unchecked", "inexact"))]
)
@pytest.mark.parametrize("verdict", LOSSES)
def test_what_strict_stops_for(verdict, strict, stops_for):
    model, (batch,) = network(), padded_batches(1, 12)
    guard = Guard(model, strict=strict, **SPLIT)

    try:
        guard.backward(lambda part: LOSSES[verdict](model, part), batch)
    except OutOfRemedies as stop:
        assert verdict in stops_for and f"strict={strict!r}" in str(stop)
        assert guard.stats.exact and model[0].weight.grad is None  # Nothing was trained on.
    else:
        assert verdict not in stops_for


def test_an_unchecked_split_comes_after_checkpointing(device):
    model, batches = deep(), padded_batches(2, 16)
    limit = runs.room_for(10, model, batches[0])
    np.random.seed(0)
    guarded = train(model, batches, noisy, guard={"strict": "verified"}, limit=limit)

    np.random.seed(0)
    guarded.assert_same_as(train(model, batches, noisy))
    assert guarded.guard.stats.remedies == ("checkpointing",) and guarded.guard.stats.exact


def test_a_measured_difference_is_given():
    (caveat,) = train(network(), padded_batches(1, 12), contrastive, guard=SPLIT).guard.stats.caveats

    assert re.search(r"the loss differs by [\d.]+%, and the gradients by [\d.]+%", caveat)


@pytest.mark.parametrize("strict", [False, True])
def test_what_a_later_check_finds_marks_the_batches_before(strict):
    model, (batch,) = network(), padded_batches(1, 12)
    guard = Guard(model, strict=strict, **SPLIT)

    def loss(part):
        inputs = part[0] - (index >= 2) * sum(part[0]) / len(part[0])  # No branch or operator shows this.
        return token_loss(model, (inputs, part[1]))

    try:
        for index in range(20):  # noqa: B007
            guard.backward(loss, batch)
    except OutOfRemedies as stop:
        assert strict and "may be off already" in str(stop)

    assert guard.stats.verdict == "inexact"


def test_a_loss_that_has_all_but_converged_stays_exact():
    model, inputs = nn.Linear(16, 1), torch.randn(16, 16)
    targets = inputs @ torch.randn(16, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")
    guard = Guard(model, strict=True, **SPLIT)

    def loss(part):
        return nn.functional.mse_loss(model(part[0]), part[1])

    def closure():
        model.zero_grad()
        whole = loss((inputs, targets))
        whole.backward()
        return whole

    guard.backward(loss, (inputs, targets))
    optimizer.step(closure)
    losses = [guard.backward(loss, (inputs, targets)) for _ in range(40)]

    assert max(losses) < 1e-5 and guard.stats.verdict == "exact"


def test_a_run_that_stopped_is_not_reported_as_a_success_until_it_goes_on(device):
    model, (batch,) = network(), padded_batches(1, 1, positions=2000)
    guard = Guard(model)

    with pytest.raises(OutOfRemedies), device.free(40_000):
        guard.backward(lambda part: token_loss(model, part), batch)
    assert "Result: the run did not finish (OutOfRemedies)" in guard.report()

    guard.backward(lambda part: token_loss(model, part), batch)
    assert "Result: exact." in guard.report()


def test_nor_is_a_process_that_dies_outside_the_guard():
    script = (
        "import torch, oomguard; model = torch.nn.Linear(1, 1); guard = oomguard.Guard(model);"
        "guard.run(lambda x: torch.empty(2**60 * (len(x) - 1)), torch.ones(2, 1)); raise KeyError"
    )

    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT).stderr

    assert "OOMs caught" in log and "did not finish (KeyError)" in log


def test_validation_before_training_does_not_hide_a_large_buffer_that_training_updates(device):
    class OnlyInTraining(Averaging):
        def forward(self, inputs):
            return super().forward(inputs) if self.training else self.network(inputs)

    model, batches = OnlyInTraining(100_000), padded_batches(3, 1)
    plain, guard = (
        train(model, batches, optimizer=lambda p: torch.optim.SGD(p, lr=0)),
        Guard(model, **ONLY_SPLIT),
    )
    for batch in batches:
        guard.run(model.eval(), batch[0])
    loss = failing_once(device, token_loss, 3)

    for batch in batches:
        guard.backward(lambda part: loss(model.train(), part), batch)

    runs.assert_same_weights(model, plain.model)
    assert guard.stats.ooms == 1


def test_pythons_generator_is_restored_for_a_step_that_begins_to_use_it(device):
    def run(loss, **options):
        random.seed(0)
        return train(model, [(*batch, index) for index, batch in enumerate(batches)], loss, **options)

    def loss(model, batch):
        return token_loss(model, batch[:2]) * (random.uniform(0.5, 1.5) if batch[2] >= 3 else 1)

    model, batches = network(), padded_batches(5, 1)

    guarded = run(failing_once(device, loss, 4), guard={"remedies": []})

    guarded.assert_same_as(run(loss))
    assert guarded.guard.stats.ooms == 1


def test_a_retry_does_not_repeat_another_threads_random_numbers(device):
    guard, drawn, started, has_drawn = Guard(nn.Identity()), [], threading.Event(), threading.Event()

    def failing_at_first(batch):
        if not started.is_set():
            started.set()
            has_drawn.wait(120)
            device.fail_in(0)
        drawn.append(torch.randn(8).tolist())

    thread = threading.Thread(target=guard.run, args=(failing_at_first, torch.zeros(1)))
    thread.start()
    started.wait()
    guard.run(lambda batch: drawn.append(torch.randn(8).tolist()) or has_drawn.set(), torch.zeros(1))
    thread.join()

    assert guard.stats.ooms == 1 and len(drawn) == 2 and drawn[0] != drawn[1]


def test_a_split_step_that_returns_none_leaves_the_windows_gradients_alone():
    model, (batch,) = network(), padded_batches(1, 12)
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    guard = Guard(model, **SPLIT)
    guard.backward(lambda part: token_loss(model, part), batch)
    before = model[0].weight.grad.clone()

    guard.backward(lambda part: None, batch)

    assert torch.equal(model[0].weight.grad, before)


def test_blocks_are_found_again_after_the_model_has_changed(device):
    model, (batch,) = nn.Sequential(nn.Linear(runs.FEATURES, runs.FEATURES)).double(), padded_batches(1, 1)
    guard = Guard(model)

    for layers in ([], deep()):
        model.extend(layers)
        device.fail_in(0)
        guard.backward(lambda part: token_loss(model, part), batch)

    assert guard.stats.ooms == 2 and guard.stats.remedies == ("checkpointing",)


def test_checkpointing_does_not_write_into_a_table_that_has_not_changed(device):
    class Instantiating(dict):
        """As Transformers' table of activations."""

        def __getitem__(self, name):
            return super().__getitem__(name)()

        def __iter__(self):
            return super().__iter__()

    class Block(nn.Sequential):
        activations = Instantiating(tanh=nn.Tanh)

        def forward(self, x):
            return self.activations["tanh"](super().forward(x))

    model, batches = nn.Sequential(Block(*network()[:3]), network()[4]), padded_batches(2, 1)

    guard = survive_one_oom(model, batches, guard={"blocks": ["Block"]})

    assert guard.stats.remedies == ("checkpointing",) and [*Block.activations.values()] == [nn.Tanh]


def test_evaluations_check_keeps_the_smallest_micro_batch(device):
    attention, inputs = nn.MultiheadAttention(4, 1).double().eval(), torch.randn(8, 5, 4).double()
    sizes = runs.CallLogger()

    def predict(part):
        sizes.append(len(part))
        torch.empty(len(part) * 2**20, dtype=torch.uint8)
        return attention(*[part.transpose(0, 1)] * 3)[0].mean(0)

    guard = Guard(attention, min_micro_batch_size=2)
    with device.free(2.5 * 2**20):
        output = guard.run(predict, inputs)

    assert min(sizes) == 2 and "could not check" in guard.stats.caveats[0]
    torch.testing.assert_close(output, predict(inputs), **runs.EXACT)
