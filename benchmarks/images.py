"""How much larger one image trains in the same memory with each remedy, and at what cost in time."""

from statistics import median

import torch
import torch.nn.functional as F

import oomguard
from benchmarks.device import DEVICE, free, needed_by
from benchmarks.models import adamw
from benchmarks.timing import seconds
from examples.large_images import denoiser

SIDE = 1024 if DEVICE.type == "cuda" else 96
MOST_PIXELS = 16


def measure(quick):
    model, side = denoiser().to(DEVICE), SIDE // 4 if quick else SIDE
    optimizer = adamw(model)
    unguarded = _step(model, optimizer, None, side, side)
    unguarded()
    room = needed_by(unguarded)
    for remedies in (["checkpointing"], ["bf16"], ["checkpointing", "bf16"]):
        width = _widest(model, optimizer, remedies, side, room, resolution=side * 2 if quick else side // 8)
        plain = _step(model, optimizer, None, side, width)
        guarded = _step(model, optimizer, oomguard.Guard(model, optimizer, remedies=remedies), side, width)
        ratios = [_time_ratio(plain, guarded, room) for _ in range(1 if quick else 5)]
        yield {
            "remedies": ", ".join(remedies),
            "largest image": f"{side} x {width}",
            "times the pixels": f"{width / side:.1f}",
            "time over the same image with no limit": f"{median(ratios):.1f}",
        }


def _widest(model, optimizer, remedies, side, room, resolution):
    """Bisect for the widest image that a new guard gets through a step."""
    fits, fails = side, MOST_PIXELS * side
    while fails - fits > resolution:
        width = (fits + fails) // 2
        guard = oomguard.Guard(model, optimizer, remedies=remedies, wait=0)
        step = _step(model, optimizer, guard, side, width)
        try:
            with free(room):
                step()
            fits = width
        except oomguard.OutOfRemedies:
            fails = width
    return fits


def _time_ratio(plain, guarded, room):
    with free(room):
        limited = seconds(guarded)
    return limited / seconds(plain)


def _step(model, optimizer, guard, height, width):
    image = torch.rand(1, 3, height, width, device=DEVICE)

    def loss_of(image):
        return F.mse_loss(model(image), image)

    def step():
        if guard is None:
            loss_of(image).backward()
        else:
            guard.backward(loss_of, image)
        (guard or optimizer).step()
        optimizer.zero_grad()

    return step
