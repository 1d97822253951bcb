"""State that modules keep in plain attributes is taken back with the attempt that changed it."""

from collections import deque
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from oomguard import Guard, OutOfRemedies
from oomguard.snapshot.tensors import SMALL_BYTES
from tests.runs import (
    EXACT,
    FEATURES,
    CallLogger,
    failing_once,
    network,
    padded_batches,
    survive_one_oom,
    token_loss,
    train,
    warnings_in,
)

pytestmark = pytest.mark.any_device


def positions(length):
    return torch.arange(length, dtype=torch.float64)[:, None].div(length).cos()


class TableInABuffer(nn.Module):
    """Like a rotary embedding, which rebuilds its table for the longest sequence so far."""

    def __init__(self):
        super().__init__()
        self.longest = 8
        self.register_buffer("table", positions(8), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.longest = x.shape[1]
            self.register_buffer("table", positions(self.longest), persistent=False)
        return x * self.table[: x.shape[1]]


class RescaledFrequencies(nn.Module):
    """Like dynamic RoPE, whose buffer keeps its shape."""

    def __init__(self):
        super().__init__()
        self.longest = 8
        self.register_buffer("frequencies", torch.ones(FEATURES))

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.longest, self.frequencies = x.shape[1], torch.full_like(self.frequencies, 8 / x.shape[1])
        return x * self.frequencies


class TableInAnAttribute(nn.Module):
    longest = 0

    def forward(self, x):
        if x.shape[1] > self.longest:
            self.longest, self.table = x.shape[1], positions(x.shape[1])
        return x * self.table[: x.shape[1]]


class InitialisedFromData(nn.Module):
    def __init__(self):
        super().__init__()
        self.ready = False
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        if not self.ready and x.shape[1] > 8:
            self.ready = True
            self.scale.copy_(x.std())
        return x / self.scale


class RunningMean(nn.Module):
    mean = 0

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean((0, 1))
        return x - self.mean


class Memories(nn.Module):
    def __init__(self):
        super().__init__()
        self.memories = []

    def forward(self, x):
        self.memories = [*self.memories[-1:], x.detach().mean()]
        return x + sum(self.memories)


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(1)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)


class KeyedByShape(nn.Module):
    shape = None

    def forward(self, x):
        if self.shape != x.shape[1:]:
            self.shape, self.table = x.shape[1:], torch.full((), x.shape[1] / 8)
        return x * self.table


class TableInADictionary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = {"length": 0}

    def forward(self, x):
        if x.shape[1] > self.cache["length"]:
            self.cache.update(length=x.shape[1], table=positions(x.shape[1]))
        return x * self.cache["table"][: x.shape[1]]


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = deque(maxlen=2)

    def forward(self, x):
        self.queue.append(x.detach().mean())
        return x + sum(self.queue)


class MeanInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros((), dtype=torch.float64)

    def forward(self, x):
        return x - self.mean.lerp_(x.detach().mean(), 0.5)


class MeansInContainers(nn.Module):
    def __init__(self):
        super().__init__()
        self.statistics = {"means": [(torch.zeros((), dtype=torch.float64),)]}

    def forward(self, x):
        return x - self.statistics["means"][0][0].lerp_(x.detach().mean(), 0.5)


class NumberThatBecomesATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        self.scale += x.detach().abs().mean()
        return x / self.scale.clone()


class HooksItself(nn.Module):
    hooked = False

    def __init__(self):
        super().__init__()
        self.inner = nn.Identity()

    def forward(self, x):
        if not self.hooked and x.shape[1] > 8:
            self.hooked = True
            self.inner.register_forward_hook(lambda _, inputs, output: output / 2)
        self.last = x.detach()
        return self.inner(x)


class SetUpByItsParent(nn.Module):
    ready = False

    def __init__(self):
        super().__init__()
        self.inner = TableInAnAttribute()
        self.inner.longest, self.inner.table = 100, torch.ones(100, 1)

    def forward(self, x):
        if not self.ready and x.shape[1] > 8:
            self.ready, self.inner.table = True, positions(100)
        return self.inner(x)


class GainsABuffer(nn.Module):
    factor = 1

    def forward(self, x):
        if not hasattr(self, "table") and x.shape[1] > 8:
            self.register_buffer("table", positions(100))
            self.factor = torch.tensor(2.0)
        return x * self.factor


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * min(1, self.calls / 10)


ANYWHERE = [TableInABuffer, TableInAnAttribute, TableInADictionary, KeyedByShape]
ANYWHERE += [RunningMean, MeanInPlace, Memories, Queue, OwnNoise, SetUpByItsParent, GainsABuffer]
ANYWHERE += [MeansInContainers, NumberThatBecomesATensor, InitialisedFromData, HooksItself]


def growing_batches():
    return [padded_batches(1, 4, length)[0] for length in (8, 8, 8, 30, 20, 31)]


def as_the_model(layer):
    class Model(layer):
        def forward(self, x):
            return self.network(super().forward(x))

    model = Model()
    model.network = network()
    return model


@pytest.mark.parametrize("layer", [*ANYWHERE, RescaledFrequencies, WarmingUp])
def test_a_layer_goes_back_whole(device, layer):
    survive_one_oom(
        nn.Sequential(layer(), network()).double(), growing_batches(), call=4, guard={"remedies": []}
    )


@pytest.mark.parametrize("layer", ANYWHERE)
def test_the_model_itself_goes_back(device, layer):
    survive_one_oom(as_the_model(layer), growing_batches(), call=4, guard={"remedies": []})


@pytest.mark.parametrize("layer", [*ANYWHERE[:4], RescaledFrequencies, HooksItself])
def test_a_cache_that_grows_in_a_split_batch(layer):
    model, batches = nn.Sequential(layer(), network()).double(), growing_batches()[3:]

    guarded = train(model, batches, guard={"micro_batch_size": 2})

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.exact and guarded.guard.stats.micro_batch_size == 2


def test_terms_that_a_failed_forward_pass_left_in_a_layer_are_dropped(device):
    class Penalised(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            self.penalties.append(x.square().mean())
            return x

    def loss(model, batch, fail=()):
        value = token_loss(model, batch)
        if fail and fail.pop():
            device.fail_in(0)
            torch.ones(100)
        penalty = sum(model[0].penalties)
        model[0].penalties.clear()
        return value + penalty

    model, batches, fail = (
        nn.Sequential(Penalised(FEATURES, FEATURES), network()),
        growing_batches(),
        CallLogger([1, 0, 0]),
    )
    model.double()[0].penalties = []

    guarded = train(model, batches, lambda m, b: loss(m, b, fail), guard={"remedies": []})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1


def test_a_running_mean_in_a_layer_makes_a_split_inexact():
    model = nn.Sequential(RunningMean(), network())

    assert not train(model, padded_batches(2, 12), guard={"micro_batch_size": 6}).guard.stats.exact


def test_a_hook_that_an_interrupted_step_could_not_remove(device):
    def loss(model, batch, fail=()):
        handle = model[0].register_forward_hook(lambda _, inputs, output: output + 1)
        if fail and fail.pop():
            device.fail_in(1)
        value = token_loss(model, batch)
        handle.remove()
        return value

    model, batches, fail = network(), growing_batches(), CallLogger([1, 0])

    guarded = train(model, batches, lambda m, b: loss(m, b, fail), guard={})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1


class Recurrent(nn.Module):
    """Truncated backpropagation through time, which starts afresh for a batch of another size."""

    hidden = None

    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(FEATURES, FEATURES, batch_first=True)

    def forward(self, x):
        fits = self.hidden is not None and self.hidden.shape[1] == len(x)
        x, hidden = self.cell(x, self.hidden if fits else None)
        self.hidden = hidden.detach()
        return x


def test_a_hidden_state_that_parts_would_swap_calls_for_checkpointing_first(device):
    model, batches = nn.Sequential(Recurrent(), network()).double(), padded_batches(4, 12, 5)

    guard = survive_one_oom(model, batches, call=2)

    assert guard.stats.remedies == ("checkpointing",)


class LargeState(nn.Module):
    _state = None

    def forward(self, x):
        x = x if self._state is None else x + self._state[0]
        self._state = x.detach().mean().repeat(SMALL_BYTES)
        return x


class LargeOutput(nn.Module):
    def forward(self, x):
        self.kept = x.detach().mean().repeat(SMALL_BYTES)
        return x


@pytest.mark.parametrize("remedies", [[], ["checkpointing"]])
@pytest.mark.parametrize("fails_at", [2, 4])
@pytest.mark.parametrize("layer", [LargeState, LargeOutput])
def test_a_large_tensor_that_a_layer_replaces(device, layer, fails_at, remedies):
    model, batches = nn.Sequential(layer(), network()), padded_batches(4, 4)

    guard = survive_one_oom(model, batches, call=fails_at, guard={"remedies": remedies})

    assert guard.stats.exact


@pytest.mark.parametrize("size", [1, SMALL_BYTES])
def test_a_tensor_that_was_written_is_restored(device, size):
    class Adding(nn.Module):
        def forward(self, x):
            self.total += x.detach().mean()
            return x + self.total[0]

    model, batches = nn.Sequential(Adding(), network()), padded_batches(2, 4)
    model[0].total = torch.zeros(size)

    guard = survive_one_oom(model, batches, call=2, guard={"remedies": []})

    assert guard.stats.exact


def test_a_replaced_state_that_was_too_large_to_keep_stops_the_run(device, monkeypatch):
    monkeypatch.setattr("oomguard.snapshot.walk.REPLACED_BYTES", 0)
    model, loss = nn.Sequential(LargeState(), network()), failing_once(device, token_loss, 4)

    with pytest.raises(OutOfRemedies, match=r"`0\._state`, which was too large"):
        train(model, padded_batches(4, 4), loss, guard={})


def test_a_hidden_state_in_a_list_makes_a_split_inexact(caplog):
    class Layered(nn.Module):
        def forward(self, x):
            if self.states[0] is not None and len(self.states[0]) == len(x):
                x = x + self.states[0]
            self.states[0] = x.detach()
            return x

    model = nn.Sequential(Layered(), network())
    model[0].states = [None]

    guard = train(model, padded_batches(2, 12), guard={"micro_batch_size": 6}).guard

    assert not guard.stats.exact and "`0.states`" in warnings_in(caplog)[0]


@pytest.mark.parametrize(("layer", "exact"), [(Recurrent, False), (HooksItself, True)])
def test_a_hidden_state_is_named_in_evaluation_and_a_kept_output_is_not(caplog, layer, exact):
    model = nn.Sequential(layer(), network()).double()
    guard = Guard(model, micro_batch_size=6)

    guard.run(model, padded_batches(1, 12)[0][0])

    assert guard.stats.exact is exact and ("`0.hidden`" in caplog.text) is not exact


def test_features_that_a_hook_collects_have_each_row_once(device):
    model, inputs, features = network(), padded_batches(1, 12)[0][0], []
    expected = model[:2](inputs)
    model[1].register_forward_hook(lambda module, inputs, output: features.append(output.cpu()))
    guard = Guard(model)

    def step(part):
        outputs = model(part)
        torch.empty(2**50 * (len(part) > 4))
        return outputs

    with torch.no_grad():
        guard.run(step, inputs)

    torch.testing.assert_close(features, [expected.cpu()], **EXACT)
    assert guard.stats.ooms and guard.stats.exact


def halve(module, inputs, output):
    return output / 2


def test_the_hooks_of_a_model_from_another_process_stay(device):
    model, batches, fail = network(), growing_batches(), CallLogger([1])
    model[0]._forward_hooks[RemovableHandle.next_id + 1] = halve

    def loss(model, batch):
        for _ in range(100):
            torch.ones(1, requires_grad=True).register_hook(print)
        if fail and fail.pop():
            device.fail_in(1)
        return token_loss(model, batch)

    guarded = train(model, batches, loss, guard={})

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms == 1


def test_outputs_that_layers_keep_cost_a_healthy_step_no_memory(device):
    class Keeping(nn.Module):
        def forward(self, x):
            self.scores = (x @ x.mT).softmax(-1)
            return self.scores @ x

    model = nn.Sequential(nn.Linear(FEATURES, FEATURES), *(Keeping() for _ in range(6)), network()).double()
    batches = padded_batches(3, 16)

    guarded, plain = (device.needed_by(partial(train, model, batches, guard=guard)) for guard in ({}, None))

    assert guarded <= plain + 1536  # A few sampled weights stay on a GPU.


def test_a_number_on_the_model_does_not_see_a_failed_attempt(device):
    model = network()
    model.rows, model.labels = 0, []

    def counting(model, batch):
        model.rows += len(batch[0])
        model.labels.extend(batch[1][:, 0].tolist())
        return token_loss(model, batch)

    trained = train(model, padded_batches(1, 1), failing_once(device, counting), guard={})

    assert trained.guard.stats.ooms and (trained.model.rows, len(trained.model.labels)) == (1, 1)


def test_train_and_eval_modes_go_back(device):
    def loss(model, batch):
        assert model.training
        model.eval()
        return failing(model, batch)

    model, batches, failing = network(), padded_batches(1, 1), failing_once(device, token_loss)

    guarded = train(model, batches, loss, guard={})

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms == 1
