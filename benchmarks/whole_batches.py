"""Workloads that splitting cannot save: the guard with default options, beside the cures chosen by hand.

Memory is a share of what the unguarded step needs beyond the weights. Extra forward passes are the added
operations of matrix products and convolutions, over those of one forward pass. Both they and the bytes that
go to the host are medians over steady steps.
"""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from statistics import median_low

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from torch import nn

import oomguard
from tests import emucuda, tinydevice
from tests.remedies import workloads


def measure(quick):
    cases = {
        "ResNet-50's shape": (workloads.resnet, {"`save_on_cpu`": _saving_on_cpu}),
        "Llama-3.2-1B's proportions": (
            workloads.llama,
            {"`save_on_cpu`": _saving_on_cpu, "gradient checkpointing": _checkpointed},
        ),
        "two towers": (
            workloads.two_towers,
            {"`save_on_cpu`": _saving_on_cpu, "cached loss, 16 at a time": _with_cached_loss},
        ),
        "AdamW": (workloads.adamw, {}),
        "U-Net": (workloads.unet, {"`save_on_cpu`": _saving_on_cpu}),
    }
    for name, (build, cures) in list(cases.items())[3 if quick else 0 :]:
        workload = build()
        row = partial(_row, name, workload, needed := workload.needed(), steps=3 if quick else 24)
        for cure, applied in cures.items():
            cured = applied(workload)
            yield row(cure, cured, cured.needed(), guarded=False)
        least = _least_memory(workload, needed, halvings=2 if quick else 6)
        yield row("oomguard, the least that trains", workload, least, guarded=True)
        yield row("oomguard", workload, int(0.75 * needed), guarded=True)


def _saving_on_cpu(workload):
    def loss(model, batch):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return workload.loss(model, batch)

    return replace(workload, loss=loss)


def _checkpointed(workload):
    model = copy.deepcopy(workload.model)
    model.gradient_checkpointing_enable()
    return replace(workload, model=model)


class _EitherTower(nn.Module):
    def __init__(self, towers):
        super().__init__()
        self.towers = towers

    def forward(self, features):
        tower = self.towers.queries if "queries" in features else self.towers.documents
        return {"sentence_embedding": tower(features["input_ids"])}


def _with_cached_loss(workload):
    def loss(model, batch):
        features = [{"input_ids": batch[0], "queries": batch[0]}, {"input_ids": batch[1]}]
        return CachedMultipleNegativesRankingLoss(model, mini_batch_size=16)(features, None)

    model = SentenceTransformer(modules=[_EitherTower(workload.model)], device=tinydevice.DEVICE)
    return replace(workload, model=model, loss=loss)


def _least_memory(workload, needed, halvings):
    """Bisects the logarithm of the room, from a hundredth up. `strict` stops a run that is not exact."""
    too_little, enough = needed // 100, needed
    for _ in range(halvings):
        room = int((too_little * enough) ** 0.5)
        try:
            workload.train(2, guard={"strict": True, "wait": 0}, limit=tinydevice.free(room))
            enough = room
        except oomguard.OutOfRemedies:
            too_little = room
    return enough


def _row(name, plain, needed, method, workload, room, guarded, steps):
    with torch.no_grad():
        forward = _cost(lambda: plain.loss(plain.model, plain.batch))[0]
    unguarded = _steady_cost(plain, None, 1)[0]
    operations, moved = _steady_cost(workload, room if guarded else None, steps if guarded else 3)
    return {
        "workload": name,
        "method": method,
        "memory": f"{room / needed:.3f}",
        "extra forward passes": f"{(operations - unguarded) / forward:.2f}",
        "KiB to the host": f"{moved / 1024:,.0f}",
    }


def _steady_cost(workload, room, steps):
    """With `room`, a guard trains in that many bytes."""
    model = copy.deepcopy(workload.model)
    optimizer, loss = workload.optimizer(model.parameters()), partial(workload.loss, model)
    guard = room and oomguard.Guard(model, optimizer, strict=True, wait=0)

    def step():
        guard.backward(loss, workload.batch) if guard else loss(workload.batch).backward()
        (guard or optimizer).step()
        optimizer.zero_grad()

    with tinydevice.free(room) if room else nullcontext():
        for _ in range(steps - 3):
            step()
        costs = [_cost(step) for _ in range(min(steps, 3))]
    return [median_low(column) for column in zip(*costs, strict=True)]


def _cost(action):
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True)
    with profiler, emucuda.counting() as counts:
        action()
    products = (event for event in profiler.events() if event.name.endswith(("mm", "conv2d")))
    return sum(event.flops for event in products), counts["bytes_to_host"]
