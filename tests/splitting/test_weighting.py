"""`weighting="auto"` gives the whole batch's gradient and loss, whatever the loss divides by."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from tests import runs
from tests.cuda.selection import SLOW_ON_CUDA
from tests.runs import (
    CLASSES,
    EXACT,
    ONLY_SPLIT,
    network,
    padded_batches,
    token_loss,
    train,
)
from tests.tinydevice import DEVICE

pytestmark = pytest.mark.any_device

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 5.0, 0.5], dtype=torch.float64)


def per_token(model, batch):
    return token_loss(model, batch, reduction="none").view_as(batch[1])


def mask(batch):
    return (batch[1] != -100).double()


def penalty(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


def added_in_place(model, batch):
    loss = torch.zeros(1, dtype=torch.float64)
    loss += token_loss(model, batch)
    loss += 0.3 * model(batch[0]).square().mean()
    return loss


def early_return(model, batch):
    return token_loss(model, batch) if mask(batch).any() else 0 * model(batch[0]).sum()


def dice_per_sample(model, batch):
    scores, truth = model(batch[0]).sigmoid()[..., 0], mask(batch)
    return 1 - ((2 * (scores * truth).sum(1) + 1) / (scores.sum(1) + truth.sum(1) + 1)).mean()


def batch_dice(model, batch):
    scores, truth = model(batch[0]).sigmoid()[..., 0], (batch[1] == 1).to(batch[0].dtype)
    return 1 - 2 * (scores * truth).sum() / (scores.sum() + truth.sum())


def gradient_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


class OpaqueMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.shape = values.shape
        return values.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape.numel()


LOSSES = {
    "token mean": token_loss,
    "token sum": lambda m, b: token_loss(m, b, reduction="sum"),
    "other ignore_index": lambda m, b: token_loss(m, (b[0], b[1].clamp(min=0)), ignore_index=0),
    "class weights": lambda m, b: token_loss(m, b, weight=CLASS_WEIGHTS.to(b[0])),
    "label smoothing": lambda m, b: token_loss(m, b, label_smoothing=0.1),
    "smoothing and weights": lambda m, b: token_loss(
        m, b, label_smoothing=0.1, weight=CLASS_WEIGHTS.to(b[0])
    ),
    "segmentation": lambda m, b: F.cross_entropy(m(b[0]).mT.unflatten(2, (5, 8)), b[1].view(-1, 5, 8)),
    "soft labels": lambda m, b: F.cross_entropy(m(b[0])[:, 0], b[0][:, 0, :CLASSES].softmax(-1)),
    "mse": lambda m, b: F.mse_loss(m(b[0]), b[0][..., :CLASSES]),
    "bce": lambda m, b: F.binary_cross_entropy_with_logits(m(b[0])[..., 0], mask(b)),
    "kl batchmean": lambda m, b: F.kl_div(
        m(b[0]).log_softmax(-1), b[0][..., :5].softmax(-1), reduction="batchmean"
    ),
    "masked mean": lambda m, b: per_token(m, b).sum() / mask(b).sum(),
    "masked mean, clamped": lambda m, b: per_token(m, b).sum() / mask(b).sum().clamp(min=1),
    "masked mean, python max": lambda m, b: per_token(m, b).sum() / max(1, int(mask(b).sum())),
    "masked mean, epsilon": lambda m, b: per_token(m, b).sum() / (mask(b).sum() + 1e-5),
    "masked mean, reciprocal": lambda m, b: (1 / mask(b).sum()) * per_token(m, b).sum(),
    "masked mean, inside": lambda m, b: (per_token(m, b) / mask(b).sum()).sum(),
    "detector, clamped": lambda m, b: m(b[0]).square().sum() / mask(b).sum().clamp(min=1),
    "detector, python max": lambda m, b: m(b[0]).square().sum() / max(1, mask(b).sum().item()),
    "masked selection": lambda m, b: per_token(m, b)[b[1] != -100].mean(),
    "mean of sequence sums": lambda m, b: per_token(m, b).sum(1).mean(),
    "mean before sum": lambda m, b: per_token(m, b).mean(0).sum(),
    "sum over a constant": lambda m, b: per_token(m, b).sum() / 100,
    "mean times rows": lambda m, b: per_token(m, b).mean() * len(b[0]),
    "loop over samples": lambda m, b: sum(row.sum() for row in per_token(m, b)) / len(b[0]),
    "stack of samples": lambda m, b: torch.stack([row.sum() for row in per_token(m, b)]).mean(),
    "two denominators": lambda m, b: token_loss(m, b) - 0.5 * m(b[0]).square().mean(),
    "stack of terms": lambda m, b: torch.stack([token_loss(m, b), m(b[0]).abs().mean()]).mean(),
    "stack with weights": lambda m, b: (
        torch.stack([token_loss(m, b), m(b[0]).abs().mean()]) * CLASS_WEIGHTS[:2].to(b[0])
    ).sum(),
    "mean and penalty": lambda m, b: token_loss(m, b) + 1e-2 * penalty(m),
    "sum and penalty": lambda m, b: token_loss(m, b, reduction="sum") + penalty(m),
    "terms, penalty, constant": lambda m, b: token_loss(m, b) + dice_per_sample(m, b) + penalty(m).sqrt(),
    "learned term weight": lambda m, b: (-m[0].bias[0]).exp() * token_loss(m, b) + m[0].bias[0],
    "added in place": added_in_place,
    "early return": early_return,
    "dice per sample": dice_per_sample,
    "dice over the batch": batch_dice,
    "root of a mean": lambda m, b: m(b[0]).square().mean().sqrt(),
    "gradient penalty": gradient_penalty,
    "custom function": lambda m, b: OpaqueMean.apply(per_token(m, b)),
}


def uneven_batch(tokens):
    inputs, labels = runs.padded_batches(1, len(tokens))[0]
    labels = torch.randint(1, CLASSES, labels.shape)
    labels[torch.arange(labels.shape[1]) >= torch.tensor(tokens)[:, None]] = -100
    return inputs, labels


@pytest.mark.parametrize("name", LOSSES)
def test_a_split_loss_trains_like_the_whole(device, name, caplog):
    model, batches, loss = runs.network(), runs.padded_batches(3, 14), LOSSES[name]
    limit = runs.room_for(5, model, batches[0], loss)

    guarded = runs.train(model, batches, loss, guard=ONLY_SPLIT, limit=limit)

    guarded.assert_same_as(runs.train(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.micro_batch_size < 14
    assert guarded.guard.stats.exact and "Result: exact." in guarded.guard.report()
    assert all("Running it" in message for message in runs.warnings_in(caplog))


@pytest.mark.parametrize(
    "size", [2, *(pytest.param(size, marks=[SLOW_ON_CUDA, pytest.mark.slow]) for size in (1, 3))]
)
@pytest.mark.parametrize("tokens", [(1, 2, 30, 0), (0, 0, 0, 0, 0, 0, 1, 7)])
@pytest.mark.parametrize("name", LOSSES)
def test_parts_with_few_or_no_targets(name, tokens, size):
    model, batches, loss = runs.network(), [uneven_batch(tokens), uneven_batch(tokens[::-1])], LOSSES[name]

    guarded = runs.train(model, batches, loss, guard={"micro_batch_size": size})

    guarded.assert_same_as(runs.train(model, batches, loss))
    stats = guarded.guard.stats
    assert stats.micro_batch_size <= size
    # These hide a term on rows without targets, or cannot run with their activations dropped.
    may_be_unchecked = name in ("sum and penalty", "early return", "gradient penalty")
    assert stats.exact or (may_be_unchecked and stats.verdict == "unchecked")


def test_padding_that_appears_after_the_loss_was_learned():
    model, loss = runs.network(), LOSSES["two denominators"]
    batches = [uneven_batch([40] * 12), uneven_batch([40] * 12), uneven_batch(range(1, 13))]

    guarded = runs.train(model, batches, loss, guard={"micro_batch_size": 6})

    guarded.assert_same_as(runs.train(model, batches, loss))


def test_a_batch_with_no_targets_gives_what_it_gives_whole():
    model, batches = runs.network(), [uneven_batch([3, 9, 1, 4]), uneven_batch([0] * 4)]

    runs.train(model, batches, guard={"micro_batch_size": 2}).assert_same_as(runs.train(model, batches))


@pytest.mark.parametrize("name", ["token mean", "token sum", "label smoothing", "masked mean", "mse"])
def test_the_usual_loss_takes_no_extra_forward_pass(name):
    model, batches, rows = runs.network(), runs.padded_batches(4, 12), runs.CallLogger()

    def counted(model, batch):
        rows.append(len(batch[0]))
        return LOSSES[name](model, batch)

    runs.train(model, batches, counted, guard={"micro_batch_size": 6})

    values, gradients = [12, 6, 6], [6, 2, 1, 3]
    assert rows == [6, *values, *gradients] + [6] * 8


@pytest.mark.parametrize(
    ("name", "weighting"),
    [("mse", "samples"), ("token sum", "sum"), ("token mean", lambda batch: (batch[1] != -100).sum())],
)
def test_weighting_given_by_the_user(name, weighting):
    model, batches = runs.network(), [uneven_batch([1, 2, 30, 4, 9, 0, 0])]

    guarded = runs.train(model, batches, LOSSES[name], guard={"micro_batch_size": 3, "weighting": weighting})

    guarded.assert_same_as(runs.train(model, batches, LOSSES[name]))
    assert guarded.guard.stats.exact


def test_a_wrong_weighting_is_reported(caplog):
    options = {"micro_batch_size": 6, "weighting": "samples"}

    guarded = runs.train(runs.network(), runs.padded_batches(2, 12), guard=options)

    assert not guarded.guard.stats.exact
    assert "`weighting`" in runs.warnings_in(caplog)[0]


@pytest.mark.parametrize("tokens", [[40] * 64, [1] * 16 + [40] * 48])
def test_fp16_with_a_scaler_does_not_overflow(tokens):
    inputs, labels = uneven_batch(tokens)
    whole = runs.network().float()
    split = copy.deepcopy(whole)

    def loss(model, batch):
        with torch.autocast(DEVICE, torch.float16):
            return token_loss(model, batch)

    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**17)
    scaler.scale(loss(whole, (inputs.float(), labels))).backward()
    guard = oomguard.Guard(split, scaler=scaler, micro_batch_size=16)
    guard.backward(lambda part: loss(split, part), (inputs.float(), labels))

    assert all(gradient.isfinite().all() for gradient in runs.gradients(whole).values())
    torch.testing.assert_close(runs.gradients(split), runs.gradients(whole), rtol=0.02, atol=2.0**17 * 1e-4)
    assert guard.stats.exact


def test_targets_are_counted_again_in_pure_bf16():
    bias = nn.Linear(1, CLASSES).bfloat16()
    labels = torch.full((2, 400), -100)
    labels[0, :301], labels[1, :3] = 0, 1
    weights = runs.CallLogger()

    def loss(batch):
        value = F.cross_entropy(bias(torch.zeros(batch.numel(), 1).bfloat16()), batch.flatten()).float()
        value.register_hook(lambda weight: weights.append(weight.item()))
        return value

    oomguard.Guard(bias, micro_batch_size=1).backward(loss, labels)

    assert weights[-2] / weights[-1] == pytest.approx(301 / 3, rel=1e-5)


def test_a_mapping_is_returned_with_its_other_values_joined():
    model, (batch,) = runs.network(), runs.padded_batches(1, 7)

    def step(part):
        return {"logits": model(part[0]), "loss": token_loss(model, part)}

    output = oomguard.Guard(model, micro_batch_size=3).backward(step, batch)

    torch.testing.assert_close(output, step(batch), **EXACT)
    assert list(output) == ["logits", "loss"] and not output["logits"].requires_grad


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


def test_a_ratio_of_two_terms_is_not_taken_for_a_count_with_an_epsilon():
    def balanced(model, batch):
        first, second = 500 * model(batch[0]).abs().mean(), model(batch[0]).square().mean()
        return second + first * (second / first).detach()

    for _ in range(6):
        model, batches = network(), padded_batches(1, 16)
        guarded = train(model, batches, balanced, guard={"micro_batch_size": 8, "strict": "verified"})

        guarded.assert_same_as(train(model, batches, balanced))
