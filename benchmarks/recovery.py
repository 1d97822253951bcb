"""Time lost to a recovery beyond the failed attempt, in healthy steps. Target: typically under one."""

from statistics import median

import torch

import oomguard
from benchmarks.device import free, needed_by
from benchmarks.models import accumulated_step, adamw, guarded_step, plain_step, transformer
from benchmarks.timing import seconds


def measure(quick):
    model, batch = transformer(rows=16)
    optimizer = adamw(model)
    whole, halves = plain_step(model, optimizer, batch), accumulated_step(model, optimizer, batch, 2)
    whole()
    room = (needed_by(whole) + needed_by(halves)) // 2
    first, later = [], []
    for _ in range(1 if quick else 7):
        guard = oomguard.Guard(model, optimizer)
        guarded = guarded_step(guard, model, optimizer, batch)
        guarded()
        healthy = median(seconds(whole) for _ in range(3))
        with free(room):
            for losses in (first, later):
                recovering = _next_recovery(guard, guarded)
                unavoidable = median(seconds(lambda: _fail(whole, model)) + seconds(halves) for _ in range(3))
                losses.append((recovering - unavoidable) / healthy)
    for name, losses in {"the first, which also checks the loss": first, "a later one": later}.items():
        yield {"recovery": name, "median": f"{median(losses):.2f}", "worst": f"{max(losses):.2f}"}


def _next_recovery(guard, step):
    """The time of the next step that has an OOM. After the first, that is a failed try at growing back."""
    ooms = guard.stats.ooms
    for _ in range(200):
        took = seconds(step)
        if guard.stats.ooms > ooms:
            return took
    raise RuntimeError("The limit provoked no OOM.")


def _fail(step, model):
    try:
        step()
    except torch.OutOfMemoryError:
        model.zero_grad()
    else:
        raise RuntimeError("The limit provoked no OOM.")
