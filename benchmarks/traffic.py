"""The MiB that cross the bus in a steady step, beside the MiB that the card lacks, on real capacities."""

from contextlib import nullcontext
from statistics import median_low

import torch

import oomguard
from tests import emucuda
from tests.paging import jobs
from tests.paging.jobs import MIB, card, size_of

STEPS, COUNTED = 9, 3


def measure(quick):
    # Each with the bytes that its card has, from the step's need and the weights.
    cases = {
        "48 plain layers": (jobs.stack, lambda need, weights: need / 3),
        "a graph network, one graph": (jobs.graph, lambda need, weights: need / 3),
        "ResNet-50's shape, BatchNorm": (jobs.resnet, lambda need, weights: need / 10),
        "U-Net, one image": (jobs.unet, lambda need, weights: need / 10),
        "LoRA": (jobs.lora, lambda need, weights: weights / 3),
        "fused AdamW, no room for its state": (_fused, lambda need, weights: 2.6 * weights),
        "fused AdamW": (_fused, lambda need, weights: weights / 3),
    }
    for name, (make, room) in list(cases.items())[: 1 if quick else None]:
        job, steps = make(), 4 if quick else STEPS
        need, expected = job.need(), job.train(steps)[0]
        size = room(need, size_of(job.model))
        for method, guard in [("the guard", {}), ("`offload()`", None)][quick:]:
            with card(size), oomguard.offload() if guard is None else nullcontext():
                weights, remedies, out, into = _steady(job, guard, steps)
            into -= sum(tensor.nbytes for tensor in job.batch)
            yield {
                "workload": name,
                "method": method if guard is None else ", ".join(remedies),
                "need": round(need / MIB),
                "card": round(size / MIB),
                "missing": round((need - size) / MIB),
                "out": round(out / MIB),
                "in": round(into / MIB),
                "out / missing": f"{out / (need - size):.2f}",
                "in / missing": f"{into / (need - size):.2f}",
                "same weights": "yes" if _are_close(weights, expected) else "no",
            }


def _fused():
    return jobs.full_training(fused=True)


def _steady(job, guard, count):
    steps, crossings = job.steps(guard), []
    next(steps)
    for _ in range(count):
        with emucuda.counting() as added:
            model, guard = next(steps)
        out = added["bytes_to_host"] + added["bytes_written_in_place"]
        crossings.append((out, added["bytes_to_device"] + added["bytes_read_in_place"]))
    medians = map(median_low, zip(*crossings[-COUNTED:], strict=True))
    return jobs.on_host(model), guard and guard.stats.remedies, *medians


def _are_close(weights, expected):
    atol = {torch.float32: 1e-6}
    return all(
        torch.allclose(weights[key], one, rtol=0, atol=atol.get(one.dtype, 1e-9))
        for key, one in expected.items()
    )
