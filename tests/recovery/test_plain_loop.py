"""The main job, in a plain loop."""

import copy
import gc
import json
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from oomguard import Guard, OutOfRemedies
from oomguard.engine.retry import MAX_AMBIGUOUS, MAX_SKIPS_IN_A_ROW
from tests import runs
from tests.cuda.selection import NEEDS_A_HOST
from tests.runs import (
    EXACT,
    ONLY_SPLIT,
    CallLogger,
    network,
    padded_batches,
    room_for,
    token_loss,
    train,
    warnings_in,
)

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("rows", [30, 16, 7, 1])
def test_the_same_weights_whatever_fits(device, rows):
    model, batches = network(), [*padded_batches(3, 30), *padded_batches(1, 13)]

    guarded = train(model, batches, guard={}, limit=room_for(rows, model, batches[0]), clip=0.1)

    guarded.assert_same_as(train(model, batches, clip=0.1))
    assert (guarded.guard.stats.ooms > 0) == (rows < 30)
    # Where two samples never fit together, only paging lets their gradients be compared.
    assert guarded.guard.stats.verdict == ("exact" if rows > 1 or device.DEVICE == "cuda" else "unchecked")


def test_a_failure_halfway_through_backward_keeps_the_windows_earlier_gradients(device):
    model, batches, calls = network(), padded_batches(4, 8), []

    def failing_in_the_third(model, batch):
        calls.append(len(batch[0]))
        hidden = model[:2](batch[0])
        if len(calls) == 3:
            hidden.register_hook(lambda _: device.fail_in(0))  # The later layers have their gradients by now.
        return token_loss(model[2:], (hidden, batch[1]))

    guarded = train(model, batches, failing_in_the_third, guard={}, window=4)

    guarded.assert_same_as(train(model, batches, window=4))
    assert "1 in backward" in guarded.guard.report()


@NEEDS_A_HOST
def test_a_window_that_fits_without_the_guard_fits_with_it(device):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))).double()
    batches = [torch.randn(1, 64, dtype=torch.float64) for _ in range(6)]
    options = {"loss": lambda m, b: m(b).square().mean(), "window": 3, "optimizer": torch.optim.SGD}
    weights = sum(parameter.nbytes for parameter in model.parameters())

    plain = train(model, batches, limit=device.free(1.25 * weights), **options)
    guarded = train(model, batches, guard={}, limit=device.free(1.25 * weights), **options)

    guarded.assert_same_as(plain)
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_repeated_failures_leave_no_memory_behind(device, caplog):
    model, (batch,) = network(), padded_batches(1, 32)
    # A restart point would keep a few sampled weights.
    guard, limit = Guard(model, checkpoint_dir=False, **ONLY_SPLIT), room_for(4, model, batch)
    gc.disable()
    try:
        with limit:
            before = device.live()
            guard.backward(lambda part: token_loss(model, part), batch)
            model.zero_grad()
            assert device.live() == before
    finally:
        gc.enable()
    assert guard.stats.ooms >= 3 and len(warnings_in(caplog)) == 1


@pytest.mark.cpu_only("A byte-exact limit leaves a card free, which reads as fragmentation.")
def test_a_sample_that_does_not_fit_stops_the_run_with_the_way_out(device):
    model, (batch,), sizes = network(), padded_batches(1, 32, positions=400), []
    guard = Guard(model)

    def loss(part):
        sizes.append(len(part[0]))
        return token_loss(model, part)

    with pytest.raises(OutOfRemedies) as stop, device.free(40_000):
        guard.backward(loss, batch)

    assert (sizes[0], sizes[-1]) == (32, 1) and guard.stats.ooms <= 12
    assert type(stop.value.__cause__) is torch.OutOfMemoryError and not oomguard.is_oom(stop.value)
    assert stop.value.diagnosis.cause == "sample_too_large"
    assert all(words in str(stop.value) for words in ("step 0", "32 x 400 x 6", "Tried it", "weights"))
    assert all(parameter.grad is None for parameter in model.parameters())
    copied = pickle.loads(pickle.dumps(stop.value))
    assert (str(copied), copied.diagnosis) == (str(stop.value), stop.value.diagnosis)


def test_a_batch_that_cannot_be_cut_names_the_way_out(full_host, device):
    model, ((inputs, labels),) = network(), padded_batches(1, 32)

    with pytest.raises(OutOfRemedies, match="split="), room_for(4, model, (inputs, labels)):
        Guard(model).backward(lambda b: token_loss(model, b[:2]), (inputs, labels, torch.zeros(7)))


def test_skipping_is_counted_and_bounded(full_host, device, caplog):
    model, small, large = network(), padded_batches(1, 4)[0], padded_batches(1, 2, positions=4000)[0]
    guard = Guard(model, on_failure="skip")

    def backward(batch):
        return guard.backward(lambda part: token_loss(model, part), batch)

    with room_for(8, model, padded_batches(1, 8)[0]):
        assert backward(large) is None and backward(small) is not None
        assert guard.stats.micro_batch_size == 4 and guard.stats.remedies == ()
        assert all(backward(large) is None for _ in range(MAX_SKIPS_IN_A_ROW))
        with pytest.raises(OutOfRemedies, match="skipped already"):
            backward(large)

    assert guard.stats.skipped_batches == len(warnings_in(caplog)) == MAX_SKIPS_IN_A_ROW + 1
    assert not guard.stats.exact


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ValueError("a bug"), 1),
        (RuntimeError("CUDA error: device-side assert triggered"), 1),
        (RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed."), 1),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), MAX_AMBIGUOUS + 1),
    ],
)
def test_other_errors_pass_through_untouched(error, attempts):
    model, calls, text = network(), CallLogger(), str(error)

    def failing(part):
        calls.append(part)
        raise error

    with pytest.raises(type(error)) as raised:
        Guard(model).backward(failing, padded_batches(1, 64)[0])

    assert raised.value is error and str(error) == text and len(calls) == attempts


def test_an_error_in_backward_leaves_the_windows_gradients_in_place():
    model, (batch,) = network(), padded_batches(1, 4)
    guard = Guard(model)
    guard.backward(lambda part: token_loss(model, part), batch)
    before = copy.deepcopy(runs.gradients(model))

    with pytest.raises(RuntimeError, match="does not require grad"):
        guard.backward(lambda part: token_loss(model, part).detach(), batch)

    torch.testing.assert_close(runs.gradients(model), before, **EXACT)


def test_run_joins_its_outputs_and_keeps_a_size_of_its_own(device):
    model, (small,), (large,) = network(), padded_batches(1, 8), padded_batches(1, 101)
    guard, expected = Guard(model), model(large[0]).argmax(-1)

    with room_for(20, model, large):
        labels = guard.run(lambda inputs: {"labels": model(inputs).argmax(-1)}, large[0])["labels"]
        guard.backward(lambda part: token_loss(model, part), small)

    assert torch.equal(labels, expected)
    assert guard.stats.ooms and guard.stats.micro_batch_size == 8


def test_the_size_is_refined_and_grows_back_when_memory_returns(device):
    model, batches = network(), padded_batches(1, 32) * 60
    guard = Guard(model)

    def sizes():
        for batch in batches:
            guard.backward(lambda part: token_loss(model, part), batch)
            model.zero_grad()
            yield guard.stats.micro_batch_size

    with room_for(12, model, batches[0]):
        assert list(sizes())[-1] == 11
    state = json.loads(json.dumps(guard.state_dict()))
    guard = Guard(model)
    guard.load_state_dict(state)
    resumed = list(sizes())

    assert resumed[0] == 11 and resumed[-1] == 32


def test_a_long_batch_does_not_split_the_ordinary_ones(device):
    model, ordinary, long = network(), padded_batches(3, 16), padded_batches(1, 16, positions=320)
    batches = [ordinary[0], *long, *ordinary[1:]]

    guarded = train(model, batches, guard={}, limit=room_for(3, model, long[0]))

    guarded.assert_same_as(train(model, batches))
    assert "1 of 4 batches split" in guarded.guard.report()


def test_a_failed_attempt_draws_no_random_numbers(device):
    model, batches = nn.Sequential(nn.Dropout(0.3), *network()), padded_batches(2, 1)

    def run(**options):
        def loss(model, batch):
            scale = 1 + random.random() + np.random.rand()
            value = scale * token_loss(model, batch)
            if options and not device.failures() > failures:
                device.fail_in(2)
            return value

        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return train(model, batches, loss, **options)

    failures = device.failures()
    guarded = run(guard=ONLY_SPLIT)

    guarded.assert_same_as(run())
    assert guarded.guard.stats.ooms == 1


def test_a_compiled_model_recovers_and_is_not_compiled_again_and_again(device):
    model, batches, graphs = network(), padded_batches(8, 16), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.backends.debugging.aot_eager(graph, inputs)

    compiled = torch.compile(token_loss, backend=backend)
    guarded = train(model, batches, compiled, guard={}, limit=room_for(6, model, batches[0]))

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact and 0 < len(graphs) <= 3


@pytest.mark.cpu_only("A byte-exact limit leaves a card free, which reads as fragmentation.")
def test_bf16_is_a_last_resort_that_is_announced(device, caplog):
    model = network(64).float()
    inputs, labels = padded_batches(1, 1, positions=1500)[0]
    batch = (inputs.float(), labels)
    needed = device.needed_by(lambda: token_loss(copy.deepcopy(model), batch).backward())

    with pytest.raises(OutOfRemedies, match='Add "bf16"'):
        train(model, [batch], guard=ONLY_SPLIT, limit=device.free(0.85 * needed))
    limit = device.free(0.85 * needed)
    guarded = train(model, [batch], guard={"remedies": ["split", "bf16"]}, limit=limit)

    assert guarded.losses == pytest.approx(train(model, [batch]).losses, rel=0.02)
    assert guarded.guard.stats.remedies == ("bf16",) and not guarded.guard.stats.exact
    assert "changes the numbers" in warnings_in(caplog)[-1]
    assert all(parameter.dtype == torch.float32 for parameter in guarded.model.parameters())


def test_no_checkpoint_is_written_halfway_through_a_line_search(full_host, device, tmp_path):
    model, (batch,), calls = network(), padded_batches(1, 1, positions=2000), []
    guard = Guard(model, torch.optim.LBFGS(model.parameters(), max_iter=3), checkpoint_dir=tmp_path)

    def closure():
        calls.append(model.zero_grad())
        with device.free(10**9 if len(calls) == 1 else 50_000):
            return guard.backward(lambda part: token_loss(model, part), batch)

    with pytest.raises(OutOfRemedies, match="partly updated") as stop:
        guard.step(closure=closure)

    assert stop.value.checkpoint is None and not list(tmp_path.iterdir())


def test_a_branch_that_was_waiting_in_a_failed_backward_pass_is_let_go(device):
    model, (batch,), held = network(), padded_batches(1, 1, positions=2000), []

    def two_branches(part):
        held.append(device.live())
        first, second = model(part[0]).sum(), model(part[0])
        if len(held) == 1:
            second.register_hook(lambda _: device.fail_in(0))
        return first + second.sum()

    Guard(model, **ONLY_SPLIT).backward(two_branches, batch)

    # The branch is half a megabyte. The recovery may also free what earlier tests have left.
    assert len(held) == 2 and held[1] <= held[0]


def test_a_guarded_call_inside_a_step_belongs_to_the_outer_one(device):
    model, teacher, batch = network(), network(), padded_batches(1, 16)[0]
    guard, expected = Guard(model, **runs.ONLY_SPLIT), network()
    expected.load_state_dict(model.state_dict())
    F.mse_loss(expected(batch[0]), teacher(batch[0]).detach()).backward()

    with room_for(6, model, batch):
        guard.backward(lambda part: F.mse_loss(model(part[0]), guard.run(teacher, part[0])), batch)

    torch.testing.assert_close(runs.gradients(model), runs.gradients(expected), **EXACT)
    assert guard.stats.ooms
    with pytest.raises(RuntimeError, match="inside a guarded step"):
        guard.backward(lambda part: guard.backward(lambda inner: token_loss(model, inner), part), batch)


def test_an_evaluation_batch_that_cannot_fit_is_skipped(full_host, device, caplog):
    model, inputs = network(), padded_batches(1, 4, 400)[0][0]
    guard = Guard(model, on_failure="skip", wait=0)

    with device.free(6000):
        assert guard.run(model, inputs) is None

    assert guard.stats.skipped_batches == 1 and guard.stats.exact and "skipped" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (lambda m, b: [token_loss(m, b)], {}, TypeError, "returned a list with no loss"),
        (lambda m, b: m(b[0]).mean((1, 2)), {}, OutOfRemedies, "Reduce it to a single number"),
        (token_loss, {"weighting": lambda batch: -1}, OutOfRemedies, "a count of 0 or more"),
    ],
)
def test_a_step_that_returns_the_wrong_thing_is_told_so(loss, options, error, message):
    with pytest.raises(error, match=message):
        train(network(), padded_batches(1, 4), loss, guard={"micro_batch_size": 2, **options})


def test_a_step_needs_an_optimizer():
    with pytest.raises(ValueError, match="no optimizer to step"):
        Guard(network()).step()


def test_a_scaler_does_not_step_for_a_skipped_batch(full_host, device):
    model, batch = network(), padded_batches(1, 4, 400)[0]
    guard = Guard(model, runs.adamw(model.parameters()), torch.amp.GradScaler("cpu"), on_failure="skip")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with device.free(6000):
        guard.backward(lambda part: token_loss(model, part), batch)

    guard.step()

    torch.testing.assert_close(model.state_dict(), before, **EXACT)
    assert guard.stats.skipped_batches == 1
