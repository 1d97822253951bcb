"""A failed attempt leaves no trace in weights and buffers, or the run stops and says why."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from oomguard.snapshot.tensors import SMALL_BYTES
from tests import runs, sweeps
from tests.runs import (
    EXACT,
    ONLY_SPLIT,
    CallLogger,
    failing_once,
    network,
    padded_batches,
    survive_one_oom,
    token_loss,
    train,
)
from tests.splitting.models import Averaging

pytestmark = pytest.mark.any_device


def with_large_buffer():
    model = network()
    model.register_buffer("queue", torch.zeros(SMALL_BYTES))
    return model


def enqueueing_from(first_call):
    calls = CallLogger()

    def loss(model, batch):
        calls.append(None)
        if len(calls) >= first_call:
            model.queue.add_(1)
        return token_loss(model, batch)

    return loss


@pytest.mark.parametrize(("changes_from", "fails_at"), [(1, 1), (1, 4), (3, 5)])
def test_a_large_buffer_that_is_known_to_change_is_restored(device, changes_from, fails_at):
    model, batches = with_large_buffer(), padded_batches(6, 1)

    guarded = train(
        model, batches, failing_once(device, enqueueing_from(changes_from), fails_at), guard={"remedies": []}
    )

    guarded.assert_same_as(train(model, batches, enqueueing_from(changes_from)))
    assert guarded.guard.stats.ooms == 1


def test_a_large_buffer_that_first_changes_in_a_failed_attempt_stops_the_run(device):
    loss = failing_once(device, enqueueing_from(4), 4)

    with pytest.raises(OutOfRemedies, match="`queue`, which is large") as stop:
        train(with_large_buffer(), padded_batches(6, 1), loss, guard={})

    assert isinstance(stop.value.__cause__, torch.OutOfMemoryError)


def test_a_large_buffer_that_begins_to_change_through_data(device):
    def loss(model, batch):
        if batch[2] >= 3:
            model.queue.data[7:9] += 1
        return token_loss(model, batch[:2]) * model.queue[8].exp()

    model, batches = with_large_buffer(), [(*batch, i) for i, batch in enumerate(padded_batches(10, 1))]

    with pytest.raises(OutOfRemedies, match="`queue`, which is large"):
        train(model, batches, failing_once(device, loss, 4), guard={"remedies": []})
    survive_one_oom(model, batches, loss, call=9, guard={"remedies": []})


@pytest.mark.parametrize("options", [{"remedies": []}, {"remedies": ["split"]}])
@pytest.mark.parametrize("highest", [10.0, 1.0])
def test_a_weight_that_the_step_clamps(device, highest, options):
    def loss(model, batch):
        with torch.no_grad():
            model.scale.clamp_(0, highest)
        return token_loss(model, batch) / model.scale

    model, batches = network(), padded_batches(8, 8)
    model.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    guard = survive_one_oom(model, batches, loss, call=2, guard=options)

    assert guard.stats.exact


def test_a_weight_that_the_step_sets_from_its_rows_keeps_the_batch_whole():
    def loss(model, batch):
        if next(writes, False):
            with torch.no_grad():
                model[0].bias.fill_(batch[0].mean())
        return token_loss(model, batch)

    model, batches, writes = network(), padded_batches(1, 8), iter([True] * 100)

    train(model, batches, loss, guard={"micro_batch_size": 4}).assert_same_as(train(model, batches, loss))

    writes = iter([True])
    with pytest.raises(OutOfRemedies, match=r"changes the weights of `0\.bias`, and did not do so again"):
        train(model, batches, loss, guard={"micro_batch_size": 4})


def test_a_layer_that_is_added_later_is_guarded_too(device):
    model, (first, second) = network(), padded_batches(2, 4)
    guard = Guard(model, remedies=[])
    guard.backward(lambda batch: token_loss(model, batch), first)
    model.insert(0, nn.BatchNorm1d(runs.POSITIONS).double())
    loss, unguarded = failing_once(device, token_loss), copy.deepcopy(model)
    token_loss(unguarded, second).backward()

    guard.backward(lambda batch: loss(model, batch), second)

    runs.assert_same_weights(model, unguarded)
    assert guard.stats.ooms == 1 and model[0].num_batches_tracked == 1


@pytest.mark.parametrize("call", [1, 2])
def test_a_buffer_that_is_resized_in_place(device, call):
    def loss(model, batch):
        model.seen.resize_(len(model.seen) + 1)[-1] = batch[0].mean()
        return token_loss(model, batch) * model.seen.sum()

    model, batches = network(), padded_batches(3, 1)
    model.register_buffer("seen", torch.empty(0, dtype=torch.float64))

    survive_one_oom(model, batches, loss, call=call)


def test_a_buffer_that_each_part_updates_gets_the_whole_batchs_value():
    model, batches = Averaging(4), padded_batches(3, 12)

    guarded = train(model, batches, guard={"micro_batch_size": 5, "strict": "verified"})

    guarded.assert_same_as(train(model, batches))


@pytest.mark.parametrize("call", [1, 3])
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_failed_attempt_leaves_no_trace_in_buffers(device, size, call):
    model, batches = Averaging(size), padded_batches(3, 1)

    survive_one_oom(model, batches, call=call, guard=ONLY_SPLIT)


def moving_average(model, batch):
    model[0].weight.data.mul_(0.99)
    return token_loss(model, batch)


def test_a_step_that_changes_weights_is_undone_and_stays_whole(device):
    model, batches = network(), padded_batches(3, 8)

    guard = survive_one_oom(model, batches, moving_average)

    assert guard.stats.micro_batch_size == 8


@pytest.mark.parametrize("remedies", [[], ["checkpointing"]])
def test_lazy_layers_and_the_dropout_between_them_draw_what_they_would_have(device, remedies):
    batch = torch.randn(8, 4, dtype=torch.float64)

    def run(guarded, limit=None):
        torch.manual_seed(1)
        blocks = (nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Dropout()) for _ in range(3))
        model = nn.Sequential(*blocks).double()
        guard = Guard(model, enabled=guarded, remedies=remedies, checkpoint_dir=False)
        with limit or nullcontext():
            guard.backward(lambda part: model(part).square().mean(), batch)
        assert not any(one._forward_pre_hooks for one in model.modules())
        return (model.state_dict(), runs.gradients(model), torch.rand(())), guard

    assert sweeps.sweep(run, atol=1e-9) > 20


def test_lazy_layers_get_the_weights_that_they_would_have(device):
    def run(guarded):
        torch.manual_seed(1)
        model = nn.Sequential(nn.LazyLinear(64), nn.Tanh(), nn.LazyLinear(runs.CLASSES)).double()
        guard = Guard(model)
        with device.free(200_000 if guarded else 10**9):
            guard.backward(lambda part: token_loss(model, part), batch)
        return model.state_dict(), runs.gradients(model), guard.stats.ooms

    (batch,) = padded_batches(1, 16)
    (*guarded, ooms), (*plain, _) = run(True), run(False)

    torch.testing.assert_close(guarded, plain, **EXACT)
    assert ooms


@pytest.mark.parametrize("owner", ["model", "other model", "variable"])
def test_a_moving_average_that_begins_in_a_split_run_with_no_branch_stops_it_at_once(owner):
    """Each micro-batch would move the teacher again, and a write through `.data` moves no version."""
    model, teacher, batch = network(), network().requires_grad_(False), padded_batches(1, 16)[0]
    both = nn.ModuleList([model, teacher] if owner == "model" else [model])
    guard, reached = Guard(both), teacher if owner != "variable" else list(teacher.parameters())

    def step(part):
        for weight in reached if owner == "variable" else reached.parameters():
            weight.data = [weight.data, weight.data * 0.9][index >= 7]
        return token_loss(model, part)

    with runs.room_for(6, model, batch), pytest.raises(OutOfRemedies, match="changes the weights of"):
        for index in range(12):  # noqa: B007
            guard.backward(step, batch)

    assert guard.stats.ooms and guard.stats.micro_batch_size < 16 and index == 7
