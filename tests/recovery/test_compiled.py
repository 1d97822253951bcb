"""The guard leaves `torch.compile` as it has found it: switched on, and with its share of recompilations."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo import config

from oomguard import Guard, compiling
from oomguard.compiling import compiled_within, uncompiled
from tests import runs
from tests.runs import (
    CallLogger,
    failing_once,
    network,
    padded_batches,
    room_for,
    token_loss,
    train,
)


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setattr(compiling, "_extra", 0)
    torch.compiler.reset()
    with config.patch(recompile_limit=2):
        yield
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def compiles():
    return torch.compile(lambda x: (x + 1, torch.compiler.is_compiling()), backend="eager")(torch.ones(1))[1]


def static(model, graphs):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    return torch.compile(model, backend=backend, dynamic=False, fullgraph=True)


def test_trial_sizes_leave_the_step_its_own_recompilations(device):
    plain, (batch,), graphs = network(), padded_batches(1, 64), runs.CallLogger()
    model = static(copy.deepcopy(plain), graphs)
    guard = Guard(model, wait=0)

    with room_for(14, plain, batch):
        for _ in range(8):
            guard.backward(lambda part: token_loss(model, part), batch)
    for _ in range(8):
        token_loss(plain, batch).backward()

    assert guard.stats.ooms and guard.stats.exact and len(graphs) > 2
    torch.testing.assert_close(*(list(runs.gradients(one).values()) for one in (model, plain)), **runs.EXACT)
    model(batch[0][:1])  # The user's second shape, of the two that they have allowed.
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        model(batch[0][:2])


def test_the_limit_is_left_alone_where_nothing_is_compiled():
    runs.train(network(), padded_batches(2, 7), guard={"micro_batch_size": 4})

    assert config.recompile_limit == 2


def test_a_step_that_recompiles_without_end_still_meets_the_limit(monkeypatch):
    monkeypatch.setattr(compiling, "MAX_EXTRA_COMPILATIONS", 3)
    guard = Guard(model := static(network(), []), micro_batch_size=2)

    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        for positions in range(2, 12):
            guard.backward(lambda part: token_loss(model, part), *padded_batches(1, 4, positions))

    assert config.recompile_limit == 5


@contextmanager
def on_another_thread(context):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(context.__enter__).result()
        pool.submit(context.__exit__, None, None, None).result()


def test_blocks_that_overlap_on_two_threads_are_eager_until_the_last_has_ended():
    assert compiles()
    first = uncompiled()
    first.__enter__()

    with on_another_thread(uncompiled()):
        first.__exit__(None, None, None)
        assert not compiles()

    assert compiles()


def test_a_block_stays_compiled_unless_an_outer_entry_or_another_thread_forbids_it():
    assert compiles()
    with uncompiled() as entry, uncompiled() as inner:
        with on_another_thread(compiled_within(entry)):
            assert compiles()
        with compiled_within(inner):
            assert not compiles()
        with on_another_thread(uncompiled()), compiled_within(entry):
            assert not compiles()
        assert not compiles()

    assert compiles()


def test_the_users_own_stance_comes_back():
    with torch.compiler.set_stance("force_eager"):
        with uncompiled() as entry, compiled_within(entry):
            assert not compiles()
        assert not compiles()


def test_threads_that_split_their_batches_leave_compiling_on():
    model, (batch,), together = network(), padded_batches(1, 8), threading.Barrier(2)
    assert compiles()

    def evaluate(_):
        guard = Guard(model, micro_batch_size=2)
        together.wait(60)
        return [guard.run(lambda part: model(part).mean(), batch[0]).item() for _ in range(30)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(evaluate, range(2)))

    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert compiles() and results == [[pytest.approx(model(batch[0]).mean().item())] * 30] * 2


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


def test_threads_leave_compiling_on():
    model, graphs = torch.nn.Linear(4, 1), []
    guard = Guard(model, micro_batch_size=4)

    def slow_mean(batch):
        time.sleep(0.002)
        return model(batch).mean()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    batches = torch.randn(40, 8, 4)
    with torch.compiler.set_stance("default"):  # On leaving, it mends the stance for later tests.
        with ThreadPoolExecutor(2) as pool:
            means = list(pool.map(lambda batch: guard.run(slow_mean, batch), batches))
        torch.compile(lambda x: x + 1, backend=backend)(batches)

    torch.testing.assert_close(torch.stack(means), model(batches).mean((1, 2)))
    assert graphs
