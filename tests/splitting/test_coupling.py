"""What splitting or a retry would change is made exact, or said, or stops the run."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.runs import (
    ANY_SPLIT,
    EXACT,
    ONLY_SPLIT,
    failing_once,
    network,
    padded_batches,
    room_for,
    stepping_in_backward,
    token_loss,
    train,
    warnings_in,
)
from tests.tinydevice import DEVICE

pytestmark = pytest.mark.any_device


def contrastive(model, batch):
    left, right = F.normalize(model(batch[0]).mean(1)), F.normalize(model(batch[0].flip(2)).mean(1))
    return F.cross_entropy(left @ right.T / 0.1, torch.arange(len(left)))


COUPLED = {
    "contrastive": contrastive,
    "normalised by the batch": lambda m, b: token_loss(m, ((b[0] - b[0].mean(0)), b[1])),
    "hardest sample": lambda m, b: m(b[0]).square().mean((1, 2)).max(),
    "a small coupled term": lambda m, b: token_loss(m, b) + 0.01 * m(b[0]).mean(1).var(0).sum().sqrt(),
}


def converted(batches, dtype):
    return [(inputs.to(dtype), labels) for inputs, labels in batches]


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


def deep(normalise=nn.Identity):
    def block():
        return nn.Sequential(
            nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), normalise(runs.POSITIONS), nn.Tanh()
        )

    return nn.Sequential(
        nn.Linear(runs.FEATURES, 8), *(block() for _ in range(8)), nn.Linear(8, runs.CLASSES)
    ).double()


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


def test_batch_norm_on_five_samples(device, caplog):
    model, (batch,) = deep(nn.BatchNorm1d), padded_batches(1, 5)
    by_hand = copy.deepcopy(model)
    by_hand(batch[0][:3]), by_hand(batch[0][3:])

    guarded = train(model, [batch], guard=ANY_SPLIT, limit=room_for(3, model, batch))

    torch.testing.assert_close(dict(guarded.model.named_buffers()), dict(by_hand.named_buffers()), **EXACT)
    assert guarded.guard.stats.ooms and not guarded.guard.stats.exact
    assert sum("BatchNorm" in message for message in warnings_in(caplog)) == 1


def test_batch_norm_in_eval_mode_splits_exactly():
    model, batches = deep(nn.BatchNorm1d).eval(), padded_batches(2, 9)

    guarded = train(model, batches, guard={"micro_batch_size": 1, "strict": True})

    guarded.assert_same_as(train(model, batches))


def diffusion(model, batch):
    noise, time = torch.randn_like(batch[0]), torch.randint(1, 10, (len(batch[0]), 1, 1)).to(batch[0]) / 10
    return F.mse_loss(model(batch[0] * time + noise * (1 - time)), noise[..., :5])


def mixup(model, batch):
    share, order = np.random.beta(2, 2), torch.randperm(len(batch[0]))
    inputs, labels = share * batch[0] + (1 - share) * batch[0][order], batch[1].clamp(min=0)
    return share * token_loss(model, (inputs, labels)) + (1 - share) * token_loss(
        model, (inputs, labels[order])
    )


def attention(model, batch):
    heads = model(batch[0])[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2).square().mean()


RANDOM = {
    "dropout": lambda m, b: token_loss(m, (F.dropout(b[0], 0.3), b[1])),
    "diffusion": diffusion,
    "attention dropout": attention,
    "random masking": lambda m, b: token_loss(
        m, (b[0], b[1].masked_fill(torch.rand(b[1].shape) > 0.15, -100))
    ),
    "gumbel": lambda m, b: F.gumbel_softmax(m(b[0]))[..., 0].mean(),
    "python noise": lambda m, b: token_loss(m, (b[0] * random.random(), b[1])),
    "numpy noise": lambda m, b: token_loss(
        m, (b[0] + torch.tensor(np.random.rand(*b[0].shape)).to(b[0]), b[1])
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", RANDOM)
def test_randomness_raises_no_false_alarm(caplog, name, dtype):
    model, batches = network().to(dtype), converted(padded_batches(3, 12), dtype)

    guard = train(model, batches, RANDOM[name], guard={"micro_batch_size": 6, "strict": True}).guard

    # A step whose noise is not torch's cannot be compared with itself.
    assert guard.stats.verdict == ("unchecked" if name == "numpy noise" else "exact")
    assert len(warnings_in(caplog)) == (name == "numpy noise")


class Averaging(nn.Module):
    """Keeps a moving average in a buffer, as a vector quantiser does."""

    def __init__(self, size):
        super().__init__()
        self.network = network()
        self.register_buffer("average", torch.zeros(size, dtype=torch.float64))

    def forward(self, inputs):
        self.average.data.mul_(0.9).add_(inputs.mean())
        return self.network(inputs)


def test_a_buffer_that_each_part_updates_gets_the_whole_batchs_value():
    model, batches = Averaging(4), padded_batches(3, 12)

    guarded = train(model, batches, guard={"micro_batch_size": 5, "strict": "verified"})

    guarded.assert_same_as(train(model, batches))


@pytest.mark.parametrize("call", [1, 3])
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_failed_attempt_leaves_no_trace_in_buffers(device, size, call):
    model, batches = Averaging(size), padded_batches(3, 1)

    guarded = train(model, batches, failing_once(device, token_loss, call), guard=ONLY_SPLIT)

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms == 1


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


@pytest.mark.parametrize("window", [1, 2])
def test_a_nonlinear_gradient_hook_sees_the_whole_gradient(device, window):
    def clamping(parameters):
        parameters = list(parameters)
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return torch.optim.SGD(parameters, lr=1.0)

    model, batches, options = network(), padded_batches(4, 8), {"optimizer": clamping, "window": window}

    guarded = train(model, batches, failing_once(device, token_loss, 2), guard={}, **options)

    guarded.assert_same_as(train(model, batches, **options))
    assert guarded.guard.stats.ooms == 1 and guarded.guard.stats.exact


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


def moving_average(model, batch):
    model[0].weight.data.mul_(0.99)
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


def test_a_step_that_changes_weights_is_undone_and_stays_whole(device):
    model, batches = network(), padded_batches(3, 8)

    guarded = train(model, batches, failing_once(device, moving_average), guard={})

    guarded.assert_same_as(train(model, batches, moving_average))
    assert guarded.guard.stats.ooms == 1 and guarded.guard.stats.micro_batch_size == 8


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


@pytest.mark.parametrize("rare_rows", [[11], [0, 10, 11], [2, 3, 7]])
def test_a_term_that_only_some_parts_have_is_right_or_reported(rare_rows):
    def loss(model, batch):
        rare = batch[0][batch[1][:, 0] == 4]
        return token_loss(model, batch) + (model(rare).square().mean() if len(rare) else 0)

    model, batches = network(), padded_batches(2, 12)
    for _, labels in batches:
        labels[:, 0] = 4 * torch.isin(torch.arange(12), torch.tensor(rare_rows))

    guarded = train(model, batches, loss, guard={"micro_batch_size": 6})

    if guarded.guard.stats.caveat_codes != ("split_differs",):
        guarded.assert_same_as(train(model, batches, loss))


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


def test_a_counter_that_the_loss_depends_on_advances_once_a_batch():
    model = network()
    model.calls = 0

    def annealed(model, batch):
        model.calls += 1
        return token_loss(model, batch) + 0.01 * model.calls * model(batch[0]).square().mean()

    batches = padded_batches(3, 12)
    guarded = train(model, batches, annealed, guard={"micro_batch_size": 6, "strict": "verified"})

    guarded.assert_same_as(train(model, batches, annealed))
    assert guarded.model.calls == 3


def test_a_number_on_the_model_does_not_see_a_failed_attempt(device):
    model = network()
    model.rows, model.labels = 0, []

    def counting(model, batch):
        model.rows += len(batch[0])
        model.labels.extend(batch[1][:, 0].tolist())
        return token_loss(model, batch)

    trained = train(model, padded_batches(1, 1), failing_once(device, counting), guard={})

    assert trained.guard.stats.ooms and (trained.model.rows, len(trained.model.labels)) == (1, 1)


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


def test_time_major_inference_is_refused_without_batch_dim():
    model, inputs = nn.GRU(3, 4).double(), torch.randn(9, 6, 3, dtype=torch.float64)

    def along(dim):
        return lambda part: model(part.transpose(0, dim))[0].transpose(0, dim)

    with pytest.raises(OutOfRemedies, match="batch_dim=1"):
        Guard(model, micro_batch_size=4).run(along(0), inputs)

    torch.testing.assert_close(
        Guard(model, micro_batch_size=4, batch_dim=1).run(along(0), inputs), along(0)(inputs)
    )
    torch.testing.assert_close(Guard(model, micro_batch_size=4).run(along(1), inputs), along(1)(inputs))


@pytest.mark.parametrize("size", [1, 4])
def test_mixup_in_micro_batches_is_named(caplog, size):
    guard = train(network(), padded_batches(1, 8), mixup, guard={"micro_batch_size": size}).guard

    assert not guard.stats.exact and "mixup" in warnings_in(caplog)[0]


def test_a_ratio_of_two_terms_is_not_taken_for_a_count_with_an_epsilon():
    def balanced(model, batch):
        first, second = 500 * model(batch[0]).abs().mean(), model(batch[0]).square().mean()
        return second + first * (second / first).detach()

    for _ in range(6):
        model, batches = network(), padded_batches(1, 16)
        guarded = train(model, batches, balanced, guard={"micro_batch_size": 8, "strict": "verified"})

        guarded.assert_same_as(train(model, batches, balanced))
