"""Operators, wrappers and threads that GPU users bring, as far as a CPU can show them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from oomguard import Guard, OOMGuard
from oomguard.engine import concurrency
from oomguard.operators import watching
from oomguard.split.repeatable import Repeatable
from tests import runs
from tests.integrations.modules import Tagger, loader, trainer_with
from tests.runs import (
    CallLogger,
    failing_once,
    network,
    padded_batches,
    room_for,
    token_loss,
    train,
    warnings_in,
)


def attended(batch):
    """FlexAttention has no backward pass on a CPU, so it comes before the weights."""
    heads = batch[0][:, None]
    return flex_attention(heads, heads, heads)[:, 0], batch[1]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_step_with_flex_attention_is_counted_and_checked():
    def two_terms(model, batch):
        return token_loss(model, attended(batch)) + model(batch[0]).square().mean()

    def contrastive(model, batch):
        features = model(attended(batch)[0]).mean(1)
        return F.cross_entropy(20 * features @ features.T, torch.arange(len(features)))

    model, batches, options = network(), padded_batches(2, 12), {"micro_batch_size": 6}

    guarded = train(model, batches, two_terms, guard=options)

    guarded.assert_same_as(train(model, batches, two_terms))
    assert "Result: exact." in guarded.guard.report()
    assert not train(model, batches, contrastive, guard=options).guard.stats.exact


def test_what_a_block_compiles_by_itself_stays_compiled_under_checkpointing(device):
    compiled_calls = CallLogger()

    def backend(graph, inputs):
        return lambda *tensors: compiled_calls.append(None) or graph(*tensors)

    class Block(nn.Module):
        activation = staticmethod(torch.compile(lambda x: x.tanh(), backend=backend))

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(runs.FEATURES, 8), nn.Linear(8, runs.FEATURES)

        def forward(self, x):
            return self.second(self.activation(self.first(x)))

    model, batches = nn.Sequential(Block(), Block(), network()).double(), padded_batches(1, 1)
    plain = train(model, batches)
    compiled_calls.clear()

    guarded = train(model, batches, failing_once(device, token_loss), guard={})

    guarded.assert_same_as(plain)
    assert guarded.guard.stats.remedies == ("checkpointing",)
    assert len(compiled_calls) >= 2 * 3  # The failed attempt, the retry and its recomputation.


def test_the_check_leaves_cudnns_dropout_state_alone_and_zeroes_its_layers_dropout():
    seen = []

    def init_dropout_state(dropout, train, seed, **options):
        seen.append(dropout)
        return torch.empty(1, dtype=torch.uint8)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        watching(draws := Repeatable(0.5, torch.device("cpu"))),
    ):
        library.impl("_cudnn_init_dropout_state", init_dropout_state, "CPU")
        torch.ops.aten._cudnn_init_dropout_state(0.2, True, 1, dtype=torch.uint8, device="cpu")

    assert seen == [0.2] and not draws.still_random


def test_a_check_that_the_step_rejects_is_a_warning_that_quotes_the_error(caplog):
    def only_six(model, batch):
        assert len(batch[0]) == 6, "six rows, please"
        return token_loss(model, batch)

    train(network(), padded_batches(2, 12), only_six, guard={"micro_batch_size": 6})

    (warning,) = warnings_in(caplog)
    assert "could not check" in warning and "AssertionError: six rows, please" in warning


def test_a_batch_is_never_moved_to_where_offloaded_weights_rest():
    model, (batch,) = accelerate.cpu_offload(network(), execution_device="cpu"), padded_batches(1, 6)

    torch.testing.assert_close(Guard(model, micro_batch_size=2).run(model, batch[0]), model(batch[0]))


def compiled_in_place(model):
    model.compile(mode="reduce-overhead")
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, options={"triton.cudagraphs": True})
    return model


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (compiled_in_place, "CUDA graphs"),
        (with_compiled_forward, "CUDA graphs"),
        (lambda model: torch.compile(model, backend="cudagraphs"), "CUDA graphs"),
        (nn.DataParallel, "DataParallel"),
        (torch.compile, None),
    ],
)
def test_a_set_up_with_limits_gets_one_warning_and_still_recovers_on_a_cpu(device, caplog, wrap, name):
    model, (batch,) = network(), padded_batches(1, 16)
    limit, expected = room_for(5, model, batch), token_loss(model, batch)
    guard = Guard(model := wrap(model))

    with torch.compiler.set_stance("force_eager"), limit:
        loss = guard.backward(lambda part: token_loss(model, part), batch)

    torch.testing.assert_close(loss, expected, **runs.EXACT)
    *warnings, recovery = warnings_in(caplog)
    assert "Running it" in recovery and [name in line for line in warnings] == [True] * bool(name)


@pytest.mark.parametrize("compiles", ["the module", "the step"])
def test_cuda_graphs_are_also_found_where_no_wrapper_shows_them(caplog, compiles):
    module, batches = Tagger(), padded_batches(2, 4)
    step = torch.compile(lambda part: token_loss(module.network, part), mode="reduce-overhead")
    module = torch.compile(module, mode="reduce-overhead") if compiles == "the module" else module

    with torch.compiler.set_stance("force_eager"):
        if compiles == "the module":
            trainer_with(OOMGuard()).fit(module, loader(batches))
        else:
            Guard(module).backward(step, batches[0])

    assert ["CUDA graphs" in line for line in warnings_in(caplog)] == [True]


@pytest.mark.timeout(30)
def test_a_step_may_wait_for_a_thread_whose_own_call_runs_out_of_memory(device, monkeypatch):
    monkeypatch.setattr(concurrency, "_IDLE_SECONDS", 0.1)
    model, ((inputs, _),) = network(), padded_batches(1, 16, positions=400)
    guard, expected = Guard(model), model(inputs).detach()

    with ThreadPoolExecutor(2) as pool, device.free(1_000_000):
        scores = [guard.run(lambda b: pool.submit(guard.run, model, b).result(), inputs) for _ in range(2)]

    torch.testing.assert_close(scores, [expected] * 2, **runs.EXACT)
    assert guard.stats.ooms


@pytest.mark.timeout(30)
def test_a_call_that_only_looked_stalled_is_waited_for_after_all(device, monkeypatch):
    monkeypatch.setattr(concurrency, "_IDLE_SECONDS", 0.05)
    guard, batch, holds = Guard(nn.Identity()), torch.ones(1), threading.Event()

    def hungry(seconds):
        def step(part):
            held = torch.empty(2**20, dtype=torch.uint8)
            holds.set()
            time.sleep(seconds)
            return part * len(held)

        return guard.run(step, batch).item()

    with ThreadPoolExecutor(1) as pool, device.free(1.5 * 2**20):
        slow = pool.submit(hungry, 1.0)
        holds.wait()
        assert hungry(0) == slow.result() == 2**20

    assert guard.stats.ooms


@pytest.mark.timeout(30)
def test_slow_calls_that_keep_meeting_each_other_still_come_to_a_remedy(device, monkeypatch):
    monkeypatch.setattr(concurrency, "_IDLE_SECONDS", 0.05)
    guard, batch = Guard(nn.Identity()), torch.ones(2)

    def fits_only_split(part):
        time.sleep(0.15)
        return part * len(torch.empty(len(part) * 2**20, dtype=torch.uint8))

    with ThreadPoolExecutor(3) as pool, device.free(1.5 * 2**20):
        results = list(pool.map(lambda _: guard.run(fits_only_split, batch).tolist(), range(3)))

    assert results == [[2**20] * 2] * 3 and guard.stats.ooms
