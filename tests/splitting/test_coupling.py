"""A loss that couples the samples of a batch is kept whole, or reported, or stops the run."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests.runs import (
    ANY_SPLIT,
    EXACT,
    ONLY_SPLIT,
    gradients,
    network,
    on_device,
    padded_batches,
    room_for,
    token_loss,
    train,
    warnings_in,
)
from tests.splitting.models import contrastive, converted, deep
from tests.tinydevice import DEVICE

pytestmark = pytest.mark.any_device


COUPLED = {
    "contrastive": contrastive,
    "normalised by the batch": lambda m, b: token_loss(m, ((b[0] - b[0].mean(0)), b[1])),
    "hardest sample": lambda m, b: m(b[0]).square().mean((1, 2)).max(),
    "a small coupled term": lambda m, b: token_loss(m, b) + 0.01 * m(b[0]).mean(1).var(0).sum().sqrt(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_samples_is_named_once(device, caplog, name, dtype):
    model, batches = network().to(dtype), converted(padded_batches(3, 32), dtype)
    limit = room_for(10, model, batches[0], COUPLED[name])

    guard = train(model, batches, COUPLED[name], guard=ANY_SPLIT, limit=limit).guard

    assert guard.stats.ooms and not guard.stats.exact and "not exact" in guard.report()
    assert sum("contrastive" in message for message in warnings_in(caplog)) == 1
    assert not any("unchanged" in message for message in warnings_in(caplog))


def test_coupling_is_seen_where_only_one_sample_fits(device):
    model, batches = nn.Sequential(*network(5), *network(5)[2:] * 12), padded_batches(1, 8, positions=300)

    guard = train(
        model, batches, contrastive, guard=ANY_SPLIT, limit=room_for(1, model, batches[0], contrastive)
    ).guard

    assert guard.stats.micro_batch_size == 1 and not guard.stats.exact


@pytest.mark.parametrize(("normalise", "loss"), [(nn.BatchNorm1d, token_loss), (nn.Identity, contrastive)])
def test_checkpointing_comes_first_where_splitting_would_change_the_result(device, normalise, loss):
    model, batches = deep(normalise), padded_batches(3, 16)

    guarded = train(model, batches, loss, guard={"strict": True}, limit=room_for(10, model, batches[0], loss))

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.remedies == ("checkpointing",) and guarded.guard.stats.exact


@pytest.mark.parametrize(
    ("normalise", "loss", "cause"),
    [(nn.BatchNorm1d, token_loss, "BatchNorm"), (nn.Identity, contrastive, "contrastive")],
)
def test_strict_stops_instead_of_warning(device, normalise, loss, cause):
    model, batches = deep(normalise), padded_batches(1, 16)

    with pytest.raises(OutOfRemedies, match=f"strict=True.*{cause}"):
        train(
            model,
            batches,
            loss,
            guard=ONLY_SPLIT | {"strict": True},
            limit=room_for(9, model, batches[0], loss),
        )


def pairs_of_one_class(model, batch):
    """Zero on a few rows, which hardly ever hold such a pair."""
    points, classes = model(batch[0]).mean(1), batch[1][:, 1]
    together = (classes[:, None] == classes).triu(1)
    spread = (points[:, None] - points).square().sum(-1)
    return points.square().mean() + (spread * together).sum() / together.sum().clamp(min=1)


def test_coupling_that_only_many_rows_show():
    inputs, labels = padded_batches(1, 48)[0]
    labels[:, 1] = torch.arange(48) % 7

    guard = train(network(), [(inputs, labels)], pairs_of_one_class, guard={"micro_batch_size": 24}).guard

    assert not guard.stats.exact


def test_a_small_coupled_term_is_seen_in_half_precision():
    def loss(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return token_loss(model, batch) + 0.01 * contrastive(model, batch)

    batches = converted(padded_batches(1, 12), torch.float32)

    assert not train(network().float(), batches, loss, guard={"micro_batch_size": 6}).guard.stats.exact


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, b: (m(b[0]).mean((1, 2)) * b[0][:, 0, 0] / b[0][:, 0, 0].std()).mean(),
        lambda m, b: F.mse_loss(*m(b[0]).unflatten(0, (2, -1))),
    ],
)
def test_coupling_in_a_step_that_cannot_take_just_any_number_of_rows(loss):
    assert not train(network(), padded_batches(1, 8), loss, guard={"micro_batch_size": 4}).guard.stats.exact


def row_losses(model, batch):
    return F.cross_entropy(model(batch[0]).mean(1), batch[1][:, 0], reduction="none")


def reweighted(normalise):
    def loss(model, batch, ramp):
        weights = torch.linspace(1, 1 + 3 * ramp, 5, dtype=torch.float64, device=DEVICE)[batch[1][:, 0]]
        return (row_losses(model, batch) * normalise(weights)).mean()

    return loss


def co_teaching(model, batch, ramp):
    with torch.no_grad():
        kept = row_losses(model, batch).argsort()[: int(len(batch[0]) * (1 - ramp))]
    return row_losses(model, [field[kept] for field in batch]).mean()


def sorted_by_numpy(model, batch, ramp):
    losses = row_losses(model, batch)
    return losses[np.argsort(losses.data.cpu().numpy())[: int(len(losses) * (1 - ramp))]].mean()


def balanced_in_python(model, batch, ramp):
    main, other = row_losses(model, batch).mean(), model(batch[0]).square().mean()
    return main + (main.item() / other.item()) ** ramp * other


def hardest_tokens(model, batch, ramp):
    losses = token_loss(model, batch, reduction="none")[batch[1].flatten() >= 0]
    return losses.topk(int(len(losses) * (1 - ramp))).values.mean()


def pulled_to_the_centre(model, batch, ramp):
    points = model(batch[0]).mean(1)
    return F.cross_entropy(points - ramp * points.mean(0), batch[1][:, 0])


def softly_mined(model, batch, ramp):
    losses = row_losses(model, batch)
    return (losses * (losses.detach() * losses.new_tensor(ramp)).softmax(0)).sum()


def centred_by_pythons_sum(model, batch, ramp):
    points = model(batch[0]).mean(1)
    return F.cross_entropy(points - ramp * sum(points) / len(points), batch[1][:, 0])


def free_bits(model, batch, ramp):
    """A bound on a mean for each of 400 features."""
    bits = (model(batch[0]).repeat(1, 1, 2) + batch[0][..., :1]).square().mean(0)
    return token_loss(model, batch) + bits.clamp(min=4 * ramp).mean()


BEGIN_TO_COUPLE = {
    "class weights over their mean": reweighted(lambda weights: weights / weights.mean()),
    "class weights over their sum": reweighted(lambda weights: weights / weights.sum() * len(weights)),
    "class weights over a number": reweighted(lambda weights: weights / weights.mean().item()),
    "class weights over Python's sum": reweighted(lambda weights: weights * len(weights) / sum(weights)),
    "a centre by Python's sum": centred_by_pythons_sum,
    "a ranking under Python's sum": lambda m, b, ramp: sum(row_losses(m, b).topk(len(b[0]) - (ramp > 0))[0]),
    "a bound on a wide mean": free_bits,
    "co-teaching": co_teaching,
    "co-teaching through NumPy": sorted_by_numpy,
    "a factor that Python computes": balanced_in_python,
    "hardest tokens": hardest_tokens,
    "a factor from Python": pulled_to_the_centre,
    "a factor in a tensor": softly_mined,
}


def train_with_ramp(model, batches, loss, **options):
    """The loss gets 0 for the first eight batches, by which time checks have become rare."""
    numbered = [(*batch, torch.full((len(batch[0]),), index)) for index, batch in enumerate(batches)]
    return train(model, numbered, lambda m, b: loss(m, b[:2], 0.25 * (int(b[2][0]) >= 8)), **options)


@pytest.mark.parametrize("name", BEGIN_TO_COUPLE)
def test_a_loss_that_begins_to_couple_samples_with_no_new_branch_is_never_split(device, name):
    model, batches, loss = deep(nn.Identity), padded_batches(10, 16), BEGIN_TO_COUPLE[name]
    limit = room_for(10, model, batches[0], lambda m, b: loss(m, b, 0.0))

    guarded = train_with_ramp(model, batches, loss, guard={}, limit=limit)

    guarded.assert_same_as(train_with_ramp(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_each_batch_is_checked_where_such_a_loss_must_be_split(device):
    model, batches = network(), padded_batches(10, 16)
    limit = room_for(6, model, batches[0], lambda m, b: co_teaching(m, b, 0.0))

    with pytest.raises(OutOfRemedies, match="couples the samples") as stop:
        train_with_ramp(model, batches, co_teaching, guard=ONLY_SPLIT, limit=limit)

    saved, expected = torch.load(stop.value.checkpoint), train_with_ramp(model, batches[:8], co_teaching)
    torch.testing.assert_close(saved["model"], expected.model.state_dict(), check_device=False, **EXACT)


def test_class_weights_from_the_batch_keep_it_whole_though_few_rows_share_no_class(device):
    def loss(model, batch):
        counts = torch.bincount(batch[1], minlength=1000).clamp(min=1)
        return F.cross_entropy(model[1](model[0](batch[0]).mean(1)), batch[1], weight=1 / counts.double())

    model = nn.Sequential(deep(nn.Identity), nn.Linear(5, 1000)).double()
    batches = [(inputs, torch.arange(32) % 31) for inputs, _ in padded_batches(2, 32, positions=100)]

    guarded = train(model, batches, loss, guard={}, limit=room_for(12, model, batches[0], loss))

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_an_evaluation_that_ranks_its_samples_is_not_taken_on_trust():
    model, (batch,) = network(), on_device(padded_batches(1, 12))
    guard = Guard(model.to(DEVICE), micro_batch_size=4)

    guard.run(lambda part: hardest_tokens(model, part, 0.0), batch)

    assert guard.stats.verdict == "unchecked"


def sorted_by_length(model, batch, ramp):
    order = (batch[1] >= 0).double().sum(1).argsort()
    return token_loss(model, [field[order] for field in batch])


def with_a_gradient_penalty(model, batch, ramp):
    inputs = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def weighted_by_a_mask(model, batch, ramp):
    mask = (batch[0][:, :, 0] > 100 * ramp - 25.5).double()
    return (model(batch[0]).square().sum(-1) * (mask / mask.sum())).sum()


def with_noise(model, batch, ramp):
    return token_loss(model, (batch[0] + ramp * batch[0].sin(), batch[1]))


def with_a_term_for_each_sample(model, batch, ramp):
    return sum(row_losses(model, batch), token_loss(model, batch, reduction="sum"))


def with_a_wide_mean(model, batch, ramp):
    return model(batch[0]).repeat(1, 1, 2).square().mean(0).mul(2).t().sum()


RESEMBLE_THOSE = [sorted_by_length, with_a_gradient_penalty, weighted_by_a_mask, with_noise]
RESEMBLE_THOSE += [with_a_term_for_each_sample, with_a_wide_mean]


@pytest.mark.parametrize("loss", RESEMBLE_THOSE)
def test_a_step_that_only_resembles_those_stays_split(loss):
    model, batches = network(), padded_batches(10, 12)

    guarded = train_with_ramp(model, batches, loss, guard={"micro_batch_size": 4})

    guarded.assert_same_as(train_with_ramp(model, batches, loss))
    assert guarded.guard.stats.exact


INSTALLED_STEP = """
import torch.nn.functional as F

def step(model, epoch, batch):
    inputs, labels = batch
    if epoch >= 8:
        inputs = inputs - inputs.mean(0)
    return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
"""


def installed(source):
    package = {"__name__": "project.training"}
    exec(compile(source, "/venv/site-packages/project/training.py", "exec"), package)
    return package


@pytest.mark.parametrize("bind", [partial, lambda step, *first: lambda batch: step(*first, batch)])
def test_a_new_branch_is_seen_in_code_that_pip_has_installed(device, bind):
    """It is the step itself, or another package that the step calls."""
    package = installed(INSTALLED_STEP)
    model, (batch,) = deep(nn.Identity), padded_batches(1, 16)
    plain, guard, limit = copy.deepcopy(model), Guard(model), room_for(10, model, batch)

    for epoch in range(10):
        package["step"](plain, epoch, batch).backward()
    with limit:
        for epoch in range(10):
            guard.backward(bind(package["step"], model, epoch), batch)

    torch.testing.assert_close(gradients(model), gradients(plain), **EXACT)
    assert guard.stats.ooms and guard.stats.exact


INSTALLED_CACHE = """
tables = {}

def table(size):
    if size not in tables:
        tables[size] = 1 / size
    return tables[size]
"""


def test_a_cache_in_an_installed_package_is_no_alarm():
    table, model = installed(INSTALLED_CACHE)["table"], network()
    batches = [padded_batches(1, 12, positions)[0] for positions in range(3, 9)]

    def loss(model, batch):
        return token_loss(model, (batch[0] * table(batch[0].shape[1]), batch[1]))

    guarded = train(model, batches, loss, guard={"micro_batch_size": 4, "strict": "verified"})

    guarded.assert_same_as(train(model, batches, loss))


def test_a_sum_of_two_settings_is_not_taken_for_one_over_two_rows(device):
    """Alone, a row has the shape of such a setting. Some activation functions add to one."""

    def loss(model, batch):
        slope = batch[0].new_ones(()) + model[0].bias[:1]
        return token_loss(model, (batch[0] * slope, batch[1]))

    model, batches = network(), padded_batches(2, 8)

    guarded = train(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(2, model, batches[0]))

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact
