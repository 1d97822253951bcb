"""Guarded calls on several threads share the memory, and none waits for ever."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from oomguard import Guard
from oomguard.engine import threads
from tests import runs
from tests.runs import (
    network,
    padded_batches,
)


def test_a_step_may_wait_for_a_thread_whose_own_call_runs_out_of_memory(device, monkeypatch):
    monkeypatch.setattr(threads, "TURN_SECONDS", 0.1)
    model, ((inputs, _),) = network(), padded_batches(1, 16, positions=400)
    guard, expected = Guard(model), model(inputs).detach()

    with ThreadPoolExecutor(2) as pool, device.free(1_000_000):
        scores = [guard.run(lambda b: pool.submit(guard.run, model, b).result(), inputs) for _ in range(2)]

    torch.testing.assert_close(scores, [expected] * 2, **runs.EXACT)
    assert guard.stats.ooms


def test_a_call_that_only_looked_stalled_is_waited_for_after_all(device, monkeypatch):
    monkeypatch.setattr(threads, "TURN_SECONDS", 0.05)
    guard, batch, holds = Guard(nn.Identity()), torch.ones(1), threading.Event()
    failures = device.failures()

    def hungry(seconds):
        def step(part):
            held = torch.empty(2**20, dtype=torch.uint8)
            holds.set()
            while device.failures() == failures:
                time.sleep(0.01)
            time.sleep(seconds)
            return part * len(held)

        return guard.run(step, batch).item()

    with ThreadPoolExecutor(1) as pool, device.free(1.5 * 2**20):
        slow = pool.submit(hungry, 0.5)
        holds.wait()
        assert hungry(0) == slow.result() == 2**20

    assert guard.stats.ooms


def test_slow_calls_that_keep_meeting_each_other_still_come_to_a_remedy(device, monkeypatch):
    monkeypatch.setattr(threads, "TURN_SECONDS", 0.05)
    guard, batch = Guard(nn.Identity()), torch.ones(2)

    def fits_only_split(part):
        time.sleep(0.15)
        return part * len(torch.empty(len(part) * 2**20, dtype=torch.uint8))

    with ThreadPoolExecutor(3) as pool, device.free(1.5 * 2**20):
        results = list(pool.map(lambda _: guard.run(fits_only_split, batch).tolist(), range(3)))

    assert results == [[2**20] * 2] * 3 and guard.stats.ooms


def test_sixteen_threads_share_room_for_two(device):
    model, inputs = network(), [batch[0][:1] for batch in padded_batches(16, 1, positions=2000)]
    guard, results, crowded = Guard(model), {}, threading.Event()
    expected = {index: model(batch).sum().item() for index, batch in enumerate(inputs)}

    def predict(batch):
        try:
            held = torch.empty(2**20, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            crowded.set()
            raise
        crowded.wait(120)
        return model(batch).sum(dim=(1, 2)) + 0 * len(held)

    def serve(index):
        results[index] = guard.run(predict, inputs[index]).item()

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(16)]
    with device.free(2.9 * 2**20):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert results == pytest.approx(expected) and guard.stats.ooms


def test_a_call_gets_its_turn_among_threads_that_never_pause(device, monkeypatch):
    monkeypatch.setattr(threads, "_CALLS_IN_TURNS", 1)  # After that one, the others would run side by side.
    guard, batch, is_done = Guard(nn.Identity()), torch.ones(1), threading.Event()
    deadline, holds = time.monotonic() + 20, threading.Event()

    def holding(size, seconds):
        def step(part):
            held = torch.empty(size, dtype=torch.uint8)
            holds.set()
            time.sleep(seconds)
            return part * len(held)

        return step

    def serve(seconds):
        while not is_done.is_set() and time.monotonic() < deadline:
            guard.run(holding(2**17, seconds), batch)

    with ThreadPoolExecutor(6) as pool, device.free(1.1 * 2**20):
        for index in range(6):
            pool.submit(serve, 0.02 + 0.007 * index)
        holds.wait()
        results = [guard.run(holding(2**20, 0), batch).item() for _ in range(3)]
        is_done.set()

    assert results == [2**20] * 3 and guard.stats.ooms and time.monotonic() < deadline
