"""Refuse each allocation of a short run through `Guard`, and compare with the run that has no guard."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn, optim

import oomguard
from oomguard.paging import activations
from oomguard.remedies import remedy_class
from tests.cuda.loops import Loop
from tests.remedies import workloads
from tests.runs import CallLogger
from tests.sweeps import sweep

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]

SGD = partial(optim.SGD, lr=0.1, momentum=0.9)
# In 16 bits a split batch rounds otherwise. A step that was lost or made twice would be 100 times as far.
LOOPS = {
    "default AdamW": (Loop(), 1e-9),
    "a window of batches from the host": (Loop(window=2, on_host=True), 1e-9),
    "a split batch": (Loop(steps=1, options={"micro_batch_size": 4}), 1e-9),
    "checkpointing": (Loop(options={"remedies": ["checkpointing"]}), 0),
    "chunking": (Loop(options={"remedies": ["chunking"]}), 1e-9),
    "offload": (Loop(options={"remedies": ["offload"]}), 0),
    "fp16 with a scaler": (Loop(SGD, torch.float16), 2e-4),
    "fp16 with a fused optimizer": (Loop(partial(SGD, fused=True), torch.float16), 2e-4),
    "bf16": (Loop(SGD, torch.bfloat16), 1e-3),
}


@pytest.mark.parametrize("name", LOOPS)
def test_any_allocation_may_fail(name):
    assert sweep(*LOOPS[name]) > 50


def small_gpt():
    return workloads.llama(hidden=8, layers=1, tokens=16)


def few_rows():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).double().cuda()
    batch = torch.randn(2, 2, dtype=torch.float64, device="cuda")
    return workloads.Workload(model, batch, lambda model, batch: model(batch).var(0).sum())


@pytest.mark.parametrize(
    ("build", "remedy", "atol"),
    [(small_gpt, "chunking", 1e-6), (few_rows, "chunking", 1e-9), (small_gpt, "offload", 0)],
    ids=["a chunked head", "chunked encoders", "offloaded activations"],
)
def test_any_allocation_may_fail_while_a_remedy_is_on(monkeypatch, build, remedy, atol):
    monkeypatch.setattr(activations, "SMALLEST", 1)
    workload = build()
    loss = workload.loss

    def run(guarded, limit=None):
        calls = CallLogger()

        def failing_first(model, batch):
            calls.append(None)
            if guarded and len(calls) == 1:
                torch.empty(2**50, device="cuda")
            return loss(model, batch)

        workload.loss = failing_first
        trained = workload.train(1, guard={"remedies": [remedy], "wait": 0} if guarded else None, limit=limit)
        assert not guarded or remedy_class(remedy).participle in trained.guard.report()
        return trained.model.state_dict(), trained.guard

    assert sweep(run, atol, counts=(1, 2)) > 50


def test_any_allocation_may_fail_while_the_optimizers_state_is_on_the_host():
    workload = workloads.adamw(width=4, layers=2)

    def run(guarded, limit=None):
        model = copy.deepcopy(workload.model)
        optimizer = optim.AdamW(model.parameters())
        guard, loss = oomguard.Guard(model, optimizer, wait=0), partial(workload.loss, model)
        state = guard.state_dict()
        state["remedies"]["training"]["optimizer_on_host"] = 8
        guard.load_state_dict(state)
        with limit or nullcontext():
            for _ in range(3):
                guard.backward(loss, workload.batch) if guarded else loss(workload.batch).backward()
                (guard if guarded else optimizer).step()
                optimizer.zero_grad()
        assert not guarded or "offloaded" in guard.report()
        return [model.state_dict(), [one["exp_avg"].cpu() for one in optimizer.state.values()]], guard

    assert sweep(run, 1e-12, counts=(0, 1)) > 50  # A probe that cannot bring state back is not counted.
