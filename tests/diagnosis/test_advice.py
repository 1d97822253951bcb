"""The diagnosis and the report say what is true, and their advice helps when it is followed."""

import re
import time

import pytest
import torch
from torch import nn

import oomguard
from tests import runs
from tests.integrations import trainers


def test_a_batch_that_cannot_be_cut_is_not_called_one_sample(device):
    model, (batch,) = runs.network(), runs.padded_batches(1, 32)
    batches, options = [(*batch, torch.ones(runs.CLASSES).double())], runs.ONLY_SPLIT | {"wait": 0}

    def loss(model, batch):
        return runs.token_loss(model, batch[:2], weight=batch[2])

    with pytest.raises(oomguard.OutOfRemedies, match="which could not be cut") as stop:
        runs.train(model, batches, loss, guard=options, limit=runs.room_for(8, model, batch))
    options["batch_dim"] = [0, 0, None]
    followed = runs.train(model, batches, loss, guard=options, limit=runs.room_for(8, model, batch))

    assert "one sample" not in str(stop.value) and "batch_dim" in str(stop.value)
    assert followed.guard.stats.ooms
    followed.assert_same_as(runs.train(model, batches, loss))


def test_a_variable_that_takes_the_room_is_named(device):
    model, batch = nn.Linear(2048, 2048, bias=False), torch.ones(1, 2048)  # 16 MiB.
    guard = oomguard.Guard(model, wait=0)

    with device.free(24 * 2**20):
        loaded = {"model": model.weight.detach().clone()}
        with pytest.raises(oomguard.OutOfRemedies, match=r"variable loaded \(in test_a_var") as stop:
            guard.backward(lambda rows: model(rows).sum(), batch)
        del loaded
        guard.backward(lambda rows: model(rows).sum(), batch)

    assert stop.value.diagnosis.cause == "variable" and model.weight.grad is not None


def test_the_advised_micro_batch_size_avoids_the_ooms(device, caplog):
    model, batches = runs.network(), runs.padded_batches(3, 32)
    first = runs.train(model, batches, guard={}, limit=runs.room_for(8, model, batches[0]))
    size = int(first.guard.report().partition("micro_batch_size=")[2].strip("."))
    caplog.clear()

    second = runs.train(
        model, batches, guard={"micro_batch_size": size}, limit=runs.room_for(8, model, batches[0])
    )

    # Only the check, which tries more rows first, still runs out of memory.
    assert first.guard.stats.ooms and not runs.warnings_in(caplog)
    assert second.guard.stats.exact and "To avoid" not in second.guard.report()


def test_one_long_batch_in_six_gets_no_size_that_would_split_the_other_five(device):
    model, batches = runs.network(), runs.padded_batches(6, 16, positions=4)
    batches[3] = runs.padded_batches(1, 16)[0]

    guard = runs.train(model, batches, guard={}, limit=runs.room_for(4, model, batches[3])).guard

    assert "1 of 6 batches split" in guard.report() and "micro_batch_size" not in guard.report()


def test_the_cost_includes_the_checks(device, monkeypatch):
    """On this clock, each call of the step takes a second."""

    def loss(model, batch):
        calls.append(None)
        return runs.token_loss(model, batch)

    model, (batch,), calls = runs.network(), runs.padded_batches(1, 32), runs.CallLogger()
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(calls)))

    guard = runs.train(model, [batch], loss, guard={}, limit=runs.room_for(8, model, batch)).guard

    needed = -(-32 // guard.stats.micro_batch_size)
    seconds = float(re.search(r"Cost: (\S+) s", guard.report())[1])
    assert seconds == len(calls) - needed > guard.stats.ooms


def test_a_crowded_image_among_four_is_named_and_capping_it_helps(device):
    def overlaps(batch):
        return sum(torch.cdist(*[model(one["boxes"])] * 2).mean() for one in batch[1]) / len(batch[1])

    def batch_with(*counts):
        return torch.randn(len(counts), 3, 8, 8), [{"boxes": torch.randn(count, 4)} for count in counts]

    model, crowded, capped = nn.Linear(4, 4), batch_with(9, 12, 2000, 7), batch_with(9, 12, 100, 7)
    guard = oomguard.Guard(model, wait=0)

    with device.free(2**22):
        with pytest.raises(oomguard.OutOfRemedies, match=r"sample 2 of the batch.*boxes.*2000 x 4") as stop:
            guard.backward(overlaps, crowded)
        guard.backward(overlaps, capped)

    assert "bf16" not in str(stop.value) and model.weight.grad is not None


def test_a_need_that_does_not_depend_on_the_batch_is_traced_to_its_line(device):
    def penalized(rows):
        return model(rows).mean() + (model.weight @ model.weight.T).square().mean()

    model = nn.Linear(4, 2048)
    line = f"test_advice.py:{penalized.__code__.co_firstlineno + 1}"

    with device.free(2**22), pytest.raises(oomguard.OutOfRemedies, match="whatever the size") as stop:
        oomguard.Guard(model, wait=0).backward(penalized, torch.randn(8, 4))

    assert f"asks for 16.0 MiB at {line}" in re.sub(r"\S*/", "", str(stop.value))
    assert "crop" not in str(stop.value)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_size_that_made_the_run_inexact_is_not_advised(device, caplog, momentum):
    model = nn.Sequential(nn.BatchNorm1d(runs.POSITIONS, momentum=momentum), runs.network()).double()
    batches = runs.padded_batches(2, 32)

    run = runs.train(model, batches, guard=runs.ANY_SPLIT, limit=runs.room_for(8, model, batches[0]))

    assert run.guard.stats.verdict == "inexact" and "micro_batch_size" not in run.guard.report()
    # Weight averaging sets the momentum to None for the pass that collects the statistics.
    assert ("eval mode" in " ".join(runs.warnings_in(caplog))) == (momentum is not None)


def test_a_smaller_batch_is_not_advised_for_an_evaluation_that_it_made_inexact(device):
    model = nn.Sequential(nn.BatchNorm1d(runs.POSITIONS, momentum=None), runs.network()).double()
    guard, ((inputs, _),) = oomguard.Guard(model, **runs.ANY_SPLIT), runs.padded_batches(1, 64)

    with device.free(inputs.nbytes * 4):
        guard.run(lambda rows: model(rows).mean((1, 2)), inputs)

    assert guard.stats.ooms and guard.stats.verdict == "inexact" and "To avoid" not in guard.report()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_on", [False, True])
def test_checkpointing_is_advised_only_if_it_is_off(device, is_on):
    model = trainers.llama(layers=2).train()
    if is_on:
        model.gradient_checkpointing_enable()
    loss, batches = runs.failing_once(device, trainers.own_loss), [trainers.text(model, 4)]

    run = runs.train(model, batches, loss, guard={"remedies": ["checkpointing"]})

    assert run.guard.stats.remedies == ("checkpointing",)
    assert ("own activation checkpointing" in run.guard.report()) != is_on


@pytest.mark.parametrize(
    ("kind", "options", "offered"),
    [
        (torch.optim.AdamW, {"foreach": True}, "fused=True or foreach=False,"),
        (torch.optim.AdamW, {"foreach": False}, "fused=True,"),
        (torch.optim.AdamW, {"fused": True}, None),
        (torch.optim.RMSprop, {"foreach": False}, None),
    ],
)
def test_an_optimizer_is_offered_only_settings_that_it_lacks(device, kind, options, offered):
    model = runs.network()
    guard = oomguard.Guard(model, kind(model.parameters(), **options))
    guard.backward(lambda batch: runs.token_loss(model, batch), runs.padded_batches(1, 4)[0])

    device.fail_in(1)
    guard.step()

    assert guard.stats.ooms == 1
    assert f"optimizer {offered}" in guard.report() if offered else "To avoid" not in guard.report()


def test_a_misspelt_field_in_batch_dim_is_named_and_nothing_is_cut(device, caplog):
    model, batch = nn.Linear(4, 4), {"x": torch.randn(8, 4), "prototypes": torch.randn(8, 4)}
    guard = oomguard.Guard(model, batch_dim={"prototype": None}, micro_batch_size=4)

    with pytest.raises(oomguard.OutOfRemedies, match="Did you mean 'prototypes'"):
        guard.run(lambda part: model(part["x"]) @ part["prototypes"].T, batch)


def test_a_state_that_lacks_a_key_is_refused_by_its_name():
    guard = oomguard.Guard(nn.Linear(1, 1))
    state = guard.state_dict()
    del state["stats"]["ooms"]

    with pytest.raises(ValueError, match=r"lacks `stats\.ooms`"):
        guard.load_state_dict(state)
