"""Noise in a step is not mistaken for a loss that couples the samples, and stays as a whole batch has it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from oomguard import Guard, OutOfRemedies
from oomguard.split import stand_ins
from tests.runs import (
    EXACT,
    ONLY_SPLIT,
    POSITIONS,
    CallLogger,
    gradients,
    network,
    on_device,
    padded_batches,
    room_for,
    token_loss,
    train,
    warnings_in,
)
from tests.splitting.models import converted, deep
from tests.tinydevice import DEVICE

pytestmark = pytest.mark.any_device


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
    np.random.seed(0)  # Two of NumPy's noises may give the same loss by chance, which hides that it varies.

    guard = train(model, batches, RANDOM[name], guard={"micro_batch_size": 6, "strict": True}).guard

    # A step whose noise is not torch's cannot be compared with itself.
    assert guard.stats.verdict == ("unchecked" if name == "numpy noise" else "exact")
    assert len(warnings_in(caplog)) == (name == "numpy noise")


@pytest.mark.parametrize("size", [1, 4])
def test_mixup_in_micro_batches_is_named(caplog, size):
    guard = train(network(), padded_batches(1, 8), mixup, guard={"micro_batch_size": size}).guard

    assert not guard.stats.exact and "mixup" in warnings_in(caplog)[0]


NOISES = {
    "randint": lambda x: x * torch.randint(1, 3, x.shape),
    "randperm": lambda x: x[:, :, torch.randperm(x.shape[-1])],
    "multinomial": lambda x: x + torch.multinomial(x[:, 0].softmax(-1), 1)[:, None],
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "gumbel": lambda x: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_for_each_sample_is_checked_and_not_taken_for_coupling(name):
    def loss(model, batch):
        return token_loss(model, (NOISES[name](batch[0]), batch[1]))

    guard = train(network(), padded_batches(1, 12), loss, guard={"micro_batch_size": 6}).guard

    assert "Result: exact." in guard.report()


def layer_drop(chance, noise=lambda x: x):
    def loss(model, batch):
        hidden = model[0](noise(batch[0]))
        for layer in model[1:-1]:
            if not torch.rand([], device="cpu") < chance:
                hidden = layer(hidden)
        return token_loss(model[-1], (hidden, batch[1]))

    return loss


def cropped(model, batch):
    start = int(torch.randint(5, ()))
    return token_loss(model, (batch[0].roll(-start, 1), batch[1]))


def blended(model, batch):
    share = torch.distributions.Beta(2.0, 2.0).sample()
    return token_loss(model, (share * batch[0] + (1 - share) * batch[0].flip(1), batch[1]))


def with_two_terms(model, batch):
    """It needs two passes."""
    return cropped(model, batch) * model(batch[0] * torch.rand(6)).square().mean()


FOR_THE_BATCH = {
    "LayerDrop": layer_drop(0.3),
    "an offset": cropped,
    "a share": blended,
    "two passes": with_two_terms,
    "dropout of weights": lambda m, b: F.linear(m[:-1](b[0]), F.dropout(m[-1].weight)).square().mean(),
    "the second of two chances": lambda m, b: token_loss(m, b) * (2 if (r := torch.rand([])) < 0 else 1 + r),
}


def seeded(*args, **options):
    torch.manual_seed(1)
    return train(*args, **options)


@pytest.mark.parametrize("name", FOR_THE_BATCH)
def test_every_micro_batch_gets_what_is_drawn_for_the_batch(device, name):
    model, batches, loss = deep(), padded_batches(4, 12), FOR_THE_BATCH[name]

    guarded = seeded(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(4, model, batches[0]))

    guarded.assert_same_as(seeded(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_an_evaluation_shares_the_draws_of_its_own_generator(device):
    model, (batch,) = network().to(DEVICE), on_device(padded_batches(1, 12))
    generator, guard = torch.Generator(DEVICE), Guard(model, **ONLY_SPLIT)

    def noisy(part):
        return model(part[0] + torch.randn(6, generator=generator, device=DEVICE))

    with torch.no_grad():
        generator.manual_seed(1)
        expected = noisy(batch)
        generator.manual_seed(1)
        device.fail_in(3)
        found = guard.run(noisy, batch)

    torch.testing.assert_close(found, expected, **EXACT)
    assert guard.stats.ooms and guard.stats.exact and guard.stats.remedies == ("split",)


def with_rare_noise(model, batch):
    """No constant that a check has for `rand` takes this branch."""
    is_noisy = torch.rand([]) > 0.6
    return token_loss(model, (batch[0] + torch.randn_like(batch[0]) if is_noisy else batch[0], batch[1]))


BOTH_WAYS = {
    "an offset and dropout": lambda m, b: cropped(m, (F.dropout(b[0]), b[1])),
    "noise for some batches": with_rare_noise,
    "one operator in a loop": lambda m, b: token_loss(
        m, (torch.stack([row * torch.rand([]) for row in b[0]]) * torch.rand([]), b[1])
    ),
    "a part of a draw for each sample": lambda m, b: token_loss(
        m, (b[0] + torch.randn(64, 1, 1)[: len(b[0])], b[1])
    ),
}


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_a_generator_that_draws_for_the_batch_and_for_each_sample_keeps_the_batch_whole(device, name):
    model, batches, loss = deep(), padded_batches(6, 16), BOTH_WAYS[name]

    guarded = seeded(model, batches, loss, guard={}, limit=room_for(10, model, batches[0], loss))

    guarded.assert_same_as(seeded(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_such_a_step_stops_if_only_a_split_fits(device):
    model, batches, loss = network(), padded_batches(1, 16), BOTH_WAYS["an offset and dropout"]

    with pytest.raises(OutOfRemedies, match="draws both for the whole batch"):
        train(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(6, model, batches[0], loss))


@pytest.mark.parametrize("chance", [0.0, 0.3])
def test_dropout_stays_independent_beside_a_layer_drop_that_is_off_or_on_another_device(device, chance):
    model, batches, masks = deep(), padded_batches(2, 12), CallLogger()
    loss = layer_drop(chance, lambda x: masks.append(F.dropout(torch.ones_like(x))) or x * masks[-1])

    guard = train(model, batches, loss, guard={"micro_batch_size": 6}).guard

    assert guard.stats.exact == (not chance or DEVICE != "cpu")
    assert not torch.equal(*masks[-2:])


def test_a_seed_is_not_taken_for_a_draw_of_the_batch():
    def loss(model, batch):
        torch.empty((), dtype=torch.int64).random_().item()  # As a cuDNN RNN does after a rollback.
        return RANDOM["dropout"](model, batch)

    assert train(network(), padded_batches(1, 12), loss, guard={"micro_batch_size": 6}).guard.stats.exact


def masked(draw):
    """Masked language modelling, with the figures that such a step often returns."""

    def loss(model, batch):
        is_masked = draw(batch[1].shape).to(batch[0].device)
        if not is_masked.any():
            return model(batch[0]).sum() * 0
        scores, labels = model(batch[0] * ~is_masked[..., None]), batch[1].clamp(min=0)
        losses = F.cross_entropy(scores.transpose(1, 2), labels, reduction="none")
        mean = (losses * is_masked).sum() / max(is_masked.sum().item(), 1)
        is_right = (scores.argmax(-1) == labels)[is_masked]
        return {"loss": mean, "perplexity": mean.exp(), "accuracy": is_right.double().mean()}

    return loss


# On a CPU, these give the same numbers in one call as in several.
MASKS = {
    "few": lambda shape: torch.rand(shape, device="cpu") < 0.15,
    "most": lambda shape: torch.rand(shape, device="cpu") > 0.25,
    "bernoulli": lambda shape: torch.bernoulli(torch.full(shape, 0.15, device="cpu")).bool(),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_the_step_draws_is_split_with_its_figures(device, name):
    model, batches, loss = network().to(DEVICE), on_device(padded_batches(6, 16)), masked(MASKS[name])
    limit, guard = room_for(6, model, batches[0]), Guard(model, **ONLY_SPLIT)

    def results(backward):
        torch.manual_seed(1)
        model.zero_grad()
        return [backward(batch) for batch in batches], gradients(model)

    def unguarded(batch):
        output = loss(model, batch)
        output["loss"].backward()
        return {key: value.detach() for key, value in output.items()}

    expected = results(unguarded)
    with limit:
        found = results(lambda batch: guard.backward(lambda part: loss(model, part), batch))

    torch.testing.assert_close(found, expected, **EXACT)
    assert guard.stats.ooms and guard.stats.exact and guard.stats.remedies == ("split",)


def losses_at(model, batch, times):
    return (model(batch[0] * times[:, None, None]) - batch[0][..., :5]).square().mean((1, 2))


def with_nearest_noise(model, batch):
    """Flow matching may pair the samples with the noise, outside torch."""
    noise = torch.rand_like(batch[0])
    distances = torch.cdist(batch[0].flatten(1), noise.flatten(1)).tolist()
    noise = noise[[row.index(min(row)) for row in distances]]
    return F.mse_loss(model(batch[0] + noise), noise[..., :5])


def with_normalised_weights(model, batch):
    times = torch.rand(len(batch[0]), dtype=torch.float64)
    return (losses_at(model, batch, times) * times / times.mean()).mean()


def with_blocks_dropped(model, batch):
    is_kept = torch.rand(batch[1].shape)[..., None] > 0.3
    return token_loss(model, (batch[0] * is_kept * (is_kept.numel() / is_kept.sum()), batch[1]))


def with_rare_swaps(model, batch):
    is_swapped = torch.rand(len(batch[0]), 1, 1) > 0.9
    return token_loss(model, (torch.where(is_swapped, batch[0].roll(1, 0), batch[0]), batch[1]))


def with_own_seed(model, batch):
    generator = torch.Generator(DEVICE).manual_seed(0)
    return losses_at(model, batch, torch.rand(len(batch[0]), generator=generator)).mean()


def with_global_seed(model, batch):
    torch.manual_seed(0)
    return token_loss(model, (F.dropout(batch[0]), batch[1]))


COUPLED_BY_NOISE = [with_nearest_noise, with_normalised_weights, with_blocks_dropped, with_rare_swaps]


@pytest.mark.parametrize("loss", [*COUPLED_BY_NOISE, with_own_seed, with_global_seed])
def test_noise_that_depends_on_the_other_samples_keeps_the_batch_whole(device, loss):
    model, batches = deep(), padded_batches(3, 16)

    guarded = seeded(model, batches, loss, guard={}, limit=room_for(10, model, batches[0], loss))

    guarded.assert_same_as(seeded(model, batches, loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


@pytest.mark.parametrize("loss", [*COUPLED_BY_NOISE, with_own_seed, with_global_seed])
def test_such_noise_stops_the_run_if_only_a_split_fits(device, loss):
    model, batches = network(), padded_batches(1, 16)
    cause = "couples the samples" if loss in COUPLED_BY_NOISE else "seeds a generator"

    with pytest.raises(OutOfRemedies, match=cause):
        train(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(6, model, batches[0], loss))


def test_a_table_that_samples_share_only_if_they_draw_alike_makes_a_split_inexact():
    model = network()
    model.register_buffer("latest", torch.zeros(1000, dtype=torch.float64))

    def loss(model, batch):
        steps = torch.randint(1000, (len(batch[0]),))
        losses = losses_at(model, batch, steps / 1000)
        for step, one in zip(steps.tolist(), losses.detach(), strict=True):
            model.latest[step] = 0.9 * model.latest[step] + 0.1 * one
        return losses.mean()

    assert (
        train(model, padded_batches(1, 12), loss, guard={"micro_batch_size": 6}).guard.stats.verdict
        == "inexact"
    )


def sorted_by_length(model, batch):
    order = (batch[1] >= 0).sum(1).sort(descending=True).indices
    return token_loss(model, (batch[0][order] + torch.randn_like(batch[0]), batch[1][order]))


def grouped_by_label(model, batch):
    is_first = batch[1][:, 0] < 2
    inputs, labels = (torch.cat([field[is_first], field[~is_first]]) for field in batch)
    return token_loss(model, (inputs + torch.randn_like(inputs), labels))


def truncated(x):
    noise = torch.randn_like(x)
    while (is_far := noise.abs() > 1.5).any():
        noise = torch.where(is_far, torch.randn_like(x), noise)
    return x + noise


def seeded_by_each_sample(model, batch):
    generators = (torch.Generator(DEVICE).manual_seed(int(row.clamp(min=0).sum())) for row in batch[1])
    return losses_at(model, batch, torch.stack([torch.rand((), generator=one) for one in generators])).mean()


def with_noise(add):
    return lambda model, batch: token_loss(model, (add(batch[0]), batch[1]))


LAID_OUT_OTHERWISE = {
    "time-major": with_noise(lambda x: x + torch.randn(x.size(1), len(x), 1).transpose(0, 1)),
    "flat": with_noise(lambda x: x + torch.randn(x.numel()).view_as(x)),
    "two views": with_noise(lambda x: x + torch.randn(2 * len(x), 1, 1).unflatten(0, (2, -1)).prod(0)),
    "some tokens": with_noise(lambda x: x.masked_scatter(x > 0, torch.rand_like(x[x > 0]))),
    "sorted by length": sorted_by_length,
    "grouped by label": grouped_by_label,
    "drawn until it is small": with_noise(truncated),
    "seeded by each sample": seeded_by_each_sample,
}


@pytest.mark.parametrize("name", LAID_OUT_OTHERWISE)
def test_independent_noise_is_split_wherever_its_rows_lie(device, name):
    model, batches, loss = network(), padded_batches(2, 16), LAID_OUT_OTHERWISE[name]

    guard = train(model, batches, loss, guard=ONLY_SPLIT, limit=room_for(6, model, batches[0], loss)).guard

    assert guard.stats.ooms and guard.stats.exact and guard.stats.remedies == ("split",)


def test_a_loop_that_no_stand_in_can_end_gets_real_numbers(monkeypatch):
    def with_two_places(x):
        first = second = torch.randint(POSITIONS, (len(x),))
        while (are_same := first == second).any():
            second = torch.where(are_same, torch.randint(POSITIONS, (len(x),)), second)
        return x + (first - second)[:, None, None] / POSITIONS

    monkeypatch.setattr(stand_ins, "_MOST_REPEATS", (16, 32))

    trained = train(
        network(), padded_batches(1, 12), with_noise(with_two_places), guard={"micro_batch_size": 6}
    )

    assert trained.guard.stats.verdict == "unchecked"


@pytest.mark.parametrize("seed", range(5))
def test_a_few_rows_that_keep_their_own_noise_by_chance_do_not_pass(device, seed):
    torch.manual_seed(seed)
    model, batches = network(), padded_batches(1, 16)

    with pytest.raises(OutOfRemedies, match="couples the samples"):
        train(model, batches, with_nearest_noise, guard=ONLY_SPLIT, limit=room_for(2, model, batches[0]))
