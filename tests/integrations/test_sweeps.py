"""Refuse every allocation in turn, and lower the capacity step by step, through each way in."""

import gc
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from oomguard import OOMGuard, OutOfRemedies
from tests import runs
from tests.effort import slow_except
from tests.integrations.loops import accelerated
from tests.integrations.modules import Tagger, fit
from tests.sweeps import sweep


def foreach_adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, foreach=True)


class Small(Tagger):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def configure_optimizers(self):
        return foreach_adamw(self.parameters())


def through_guard(model, batches, window, guarded, limit=None):
    options = {"guard": {} if guarded else None, "limit": limit}
    trained = runs.train(model, batches, window=window, clip=0.05, **options)
    return trained.model.state_dict(), trained.guard


def through_accelerate(model, batches, window, guarded, limit=None):
    options = {"guard": {} if guarded else None, "limit": limit, "optimizer": foreach_adamw}
    trained = accelerated(model, batches, gradient_accumulation_steps=window, **options)
    return trained.model.state_dict(), trained.guard


def through_lightning(model, batches, window, guarded, limit=None):
    guard = OOMGuard()
    with ExitStack() as stack:
        # Lightning's own start-up makes a tensor of the random state, which on a GPU is on the host.
        squeeze = LambdaCallback(on_train_start=lambda *_: stack.enter_context(limit))
        callbacks = [guard, squeeze] if guarded else []
        trainer = fit(
            Small(model), batches, *callbacks, accumulate_grad_batches=window, gradient_clip_val=0.05
        )
    return trainer.lightning_module.state_dict(), guard


WAYS_IN = [through_guard, through_accelerate, through_lightning]


def work(window, rows):
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 5, bias=False))
    return model.double(), runs.padded_batches(2 * window, rows), window


@pytest.mark.parametrize("window", slow_except([2], [1, 2]))
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_any_allocation_may_fail(device, way_in, window):
    assert sweep(partial(way_in, *work(window, rows=4)), 1e-9) > 30


def test_scalars_may_fail_too(device):
    """On a GPU, losses and norms are device allocations."""
    assert sweep(partial(through_guard, *work(2, rows=4)), 1e-9, smallest=1) > 100


def test_any_allocation_of_a_split_batch_may_fail(device):
    model, batches, window = work(2, rows=12)

    def run(guarded, limit=None):
        options = {"micro_batch_size": 6} if guarded else None
        trained = runs.train(model, batches[:2], window=window, guard=options, limit=limit)
        return trained.model.state_dict(), trained.guard

    assert sweep(run, 1e-9) > 100


@pytest.mark.parametrize("window", slow_except([2], [1, 2]))
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_any_capacity_is_exact_or_stops(device, way_in, window):
    run = partial(way_in, *work(window, rows=12))
    expected, _ = run(guarded=False)
    outcomes = []
    for free in (int(150_000 * 0.78**step) for step in range(15)):
        try:
            weights, guard = run(guarded=True, limit=device.free(free))
        except OutOfRemedies:
            outcomes.append("stopped")
        else:
            torch.testing.assert_close(weights, expected, **runs.EXACT)
            outcomes.append("recovered" if guard.stats.ooms else "fitted")

    assert outcomes == sorted(outcomes) and outcomes.count("recovered") > 5 and "stopped" in outcomes


@pytest.mark.parametrize("free", [10**9, 90_000])
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_batch_is_not_left_to_the_garbage_collector(device, way_in, free):
    class Fresh(Sequence):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            alive.append(sum(batch() is not None for batch in made))
            inputs = (batches[:1] * len(self))[index][0].clone()
            made.append(weakref.ref(inputs))
            return inputs, batches[0][1]

    (model, batches, window), made, alive = work(1, rows=12), [], []
    gc.disable()
    try:
        _, guard = way_in(model, Fresh(), window, guarded=True, limit=device.free(free))
    finally:
        gc.enable()

    assert len(made) == 8 and max(alive) <= 2  # The frameworks fetch one ahead.
    assert bool(guard.stats.ooms) == (free < 10**9)
