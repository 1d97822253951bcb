"""Small architectures of many kinds. Under each remedy, the verdict matches what happens to the weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.effort import slow_except
from tests.runs import CLASSES, FEATURES, padded_batches, survive_one_oom, token_loss, train

WIDTH, POSITIONS = 8, 12


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class OverTime(nn.Sequential):
    """Runs layers that take their channels first."""

    def forward(self, x):
        return super().forward(x.mT).mT


class AsImage(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT.unflatten(2, (3, 4))).flatten(2).mT


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(WIDTH, WIDTH, batch_first=True, **options)

    def forward(self, x):
        return self.layer(x)[0][..., -WIDTH:]


class Layer(nn.Module):
    """A projection and a weight, and a formula that uses them. `extra` is a further term of the loss."""

    def __init__(self, formula, outputs=WIDTH):
        super().__init__()
        self.project, self.formula = nn.Linear(WIDTH, outputs), formula
        self.weight = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 3)

    def forward(self, x):
        return self.formula(self, x, self.project(x))


def rotary_attention(layer, x, projected):
    if len(getattr(layer, "angles", ())) < x.shape[1]:  # A table that grows on demand.
        layer.angles = torch.outer(torch.arange(x.shape[1]).double(), torch.linspace(0.1, 1, WIDTH).double())
    query, key, value = (one * layer.angles.cos() for one in projected.chunk(3, -1))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def selective_scan(layer, x, projected):
    state, outputs = torch.zeros_like(x[:, 0]), []
    for inputs, gate in zip(x.unbind(1), projected.sigmoid().unbind(1), strict=True):
        outputs.append(state := gate * state + (1 - gate) * inputs)
    return torch.stack(outputs, 1)


def experts(layer, x, projected):
    shares, chosen = projected.softmax(-1).max(-1)
    output = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        output[chosen == expert] = x[chosen == expert] @ layer.weight[expert]
    return output * shares[..., None]


def balanced_experts(layer, x, projected):
    load = F.one_hot(projected.argmax(-1), 4).double().mean((0, 1))
    layer.extra = 1e-3 * (load * projected.softmax(-1).mean((0, 1))).sum()
    return experts(layer, x, projected)


def experts_with_a_capacity(layer, x, projected):
    queue = F.one_hot(projected.argmax(-1), 4).flatten(0, 1)
    has_room = (queue.cumsum(0) * queue).sum(-1) <= len(queue) // 5
    return experts(layer, x, projected) * has_room.view(*x.shape[:2], 1)


def quantised(layer, x, projected):
    codes = layer.weight.flatten(0, 1)
    nearest = codes[torch.cdist(projected, codes[None]).argmin(-1)]
    layer.extra = F.mse_loss(nearest, projected)
    return projected + (nearest - projected).detach()


def variational(layer, x, projected):
    mean, log_variance = projected.chunk(2, -1)
    layer.extra = 1e-2 * (mean.square() + log_variance.exp() - log_variance).sum() / len(x)
    return mean


def decorrelated(layer, x, projected):
    centred = projected.mean(1) - projected.mean((0, 1))
    layer.extra = (centred.T @ centred / len(x)).square().mean()
    return projected


SEPARABLE = {
    "gated perceptron": lambda: Residual(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True),
    "rotary attention": lambda: Residual(nn.LayerNorm(WIDTH), Layer(rotary_attention, 3 * WIDTH)),
    "mixer": lambda: Residual(OverTime(nn.Linear(POSITIONS, POSITIONS), nn.GELU())),
    "fourier": lambda: Layer(lambda layer, x, projected: torch.fft.fft2(projected).real / 4),
    "bidirectional LSTM": lambda: Recurrent(nn.LSTM, bidirectional=True),
    "GRU": lambda: Recurrent(nn.GRU, num_layers=2),
    "selective scan": lambda: Residual(Layer(selective_scan)),
    "dilated convolution": lambda: OverTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=2, dilation=2), nn.ReLU()),
    "group norm": lambda: AsImage(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(2, WIDTH), nn.ReLU()),
    "encoder and decoder": lambda: Residual(
        OverTime(nn.MaxPool1d(2), nn.ConvTranspose1d(WIDTH, WIDTH, 2, 2))
    ),
    "weight norm": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), nn.SiLU()
    ),
    "experts": lambda: Residual(Layer(experts, 4)),
    "vector quantiser": lambda: Layer(quantised),
    "variational": lambda: Layer(variational, 2 * WIDTH),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.Tanh()),
    "balanced experts": lambda: Residual(Layer(balanced_experts, 4)),
}
COUPLED = {
    "batch norm": lambda: AsImage(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH), nn.ReLU()),
    "experts with a capacity": lambda: Residual(Layer(experts_with_a_capacity, 4)),
    "minibatch deviation": lambda: Layer(lambda layer, x, projected: projected + x.var(0, correction=0)),
    "decorrelation": lambda: Layer(decorrelated),
    "attention across rows": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0),
}


def loss(model, batch):
    value = token_loss(model, batch)
    return value + sum(vars(module).pop("extra", 0) for module in model.modules())


def build(name):
    block = (SEPARABLE | COUPLED)[name]
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), block(), block(), nn.Linear(WIDTH, CLASSES)).double()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.parametrize("size", slow_except([3], [1, 3]))
@pytest.mark.parametrize("name", SEPARABLE)
def test_a_separable_one_splits_exactly(name, size):
    model, batches = build(name), padded_batches(3, 8, POSITIONS)

    guarded = train(model, batches, loss, guard={"micro_batch_size": size}, optimizer=sgd)

    guarded.assert_same_as(train(model, batches, loss, optimizer=sgd))
    assert guarded.guard.stats.exact


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", COUPLED)
def test_a_coupled_one_is_called_inexact_under_autocast_too(name, size):
    def in_bf16(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, (batch[0].float(), batch[1]))

    batches = padded_batches(1, 8, POSITIONS)

    guard = train(build(name).float(), batches, in_bf16, guard={"micro_batch_size": size}).guard

    assert guard.stats.verdict == "inexact"


@pytest.mark.parametrize("name", SEPARABLE | COUPLED)
def test_each_ends_exact_after_one_oom(device, name):
    model, batches = build(name), padded_batches(3, 8, POSITIONS)

    guard = survive_one_oom(model, batches, loss, call=2, guard={"strict": "verified"}, optimizer=sgd)

    assert guard.stats.remedies == ("split" if name in SEPARABLE else "checkpointing",)


def test_layers_that_write_to_one_cache_in_turn_can_be_checkpointed(device):
    """As those of Mamba2 and Jamba do. Each changes tensors that the others get, and never read."""

    class Caching(nn.Sequential):
        def forward(self, x, cache, index):
            output = super().forward(x)
            cache[index].copy_(output[:, -1].detach())
            return output

    def layer():
        return Caching(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, FEATURES))

    def cached(model, batch):
        hidden, cache = batch[0], [torch.zeros_like(batch[0][:, 0]) for _ in model]
        for index, block in enumerate(model):
            hidden = block(hidden, cache, index)
        return hidden.square().mean()

    model, batches = nn.ModuleList(layer() for _ in range(3)).double(), padded_batches(2, 4)

    guard = survive_one_oom(model, batches, cached, guard={"remedies": ["checkpointing"]})

    assert guard.stats.remedies == ("checkpointing",)
