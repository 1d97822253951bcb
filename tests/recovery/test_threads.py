"""Guarded calls on several threads share the memory, and none waits for ever."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from oomguard import Guard
from oomguard.engine import concurrency
from tests import runs
from tests.runs import (
    network,
    padded_batches,
)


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
