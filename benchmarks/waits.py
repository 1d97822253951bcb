"""What the guard adds to a steady step on CUDA: waits for the device, and kernel launches.

The emulator counts them. A split step is compared with hand-written accumulation in as many parts.
"""

from statistics import median_low

import torch

import oomguard
from benchmarks.device import DEVICE
from benchmarks.models import adamw, batch_norm_net, loss_of, transformer
from tests import emucuda

PARTS = 4


def measure(quick):
    # The network, the loss, the number of parts, where the batch is, and the most waits that may be added.
    cases = {
        "healthy, transformer": (transformer, loss_of, 1, "device", 0),
        "healthy, BatchNorm net": (batch_norm_net, loss_of, 1, "device", 0),
        "healthy, batch on the host": (transformer, loss_of, 1, "host", 0),
        "healthy, pinned batch": (transformer, loss_of, 1, "pinned", 1),
        f"{PARTS} micro-batches": (transformer, loss_of, PARTS, "device", PARTS),
        f"{PARTS} micro-batches, pinned batch": (transformer, loss_of, PARTS, "pinned", PARTS),
        f"{PARTS} micro-batches, counted first": (transformer, _two_terms, PARTS, "device", 2 * PARTS),
    }
    for name, (build, loss, parts, place, allowed) in list(cases.items())[:: 3 if quick else 1]:
        model, batch = build()
        if place != "device":
            batch = tuple(field.cpu().pin_memory() if place == "pinned" else field.cpu() for field in batch)
        plain, guarded = (_steady(step, quick) for step in _steps(model, batch, loss, parts))
        yield {
            "step": name,
            "waits added": guarded["syncs"] - plain["syncs"],
            "allowed": allowed,
            "launches without": plain["launches"],
            "launches added": guarded["launches"] - plain["launches"],
        }


def _two_terms(model, batch):
    """A mean over the tokens that are not of class 0, and one over all scores."""
    scores = model(batch[0])
    tokens = torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten(), ignore_index=0)
    return tokens + 0.1 * scores.square().mean()


def _steps(model, batch, loss, parts):
    optimizer = adamw(model)
    guard = oomguard.Guard(model, optimizer, micro_batch_size=len(batch[0]) // parts)

    def by_hand():
        for part in zip(*(field.tensor_split(parts) for field in batch), strict=True):
            value = loss(model, [field.to(DEVICE, non_blocking=True) for field in part])
            (value / parts if parts > 1 else value).backward()
        optimizer.step()
        optimizer.zero_grad()

    def guarded():
        guard.backward(lambda part: loss(model, part), batch)
        guard.step()
        optimizer.zero_grad()

    return by_hand, guarded


def _steady(step, quick):
    """The median over the steps, which leaves out what only the first ones do."""
    counts = []
    for _ in range(3 if quick else 11):
        with emucuda.counting() as added:
            step()
        counts.append(added)
    return {name: median_low(count[name] for count in counts) for name in ("syncs", "launches")}
