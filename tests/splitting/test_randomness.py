"""Noise in a step is not mistaken for a loss that couples the samples."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.runs import (
    network,
    padded_batches,
    token_loss,
    train,
    warnings_in,
)
from tests.splitting.models import converted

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
