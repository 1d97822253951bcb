"""The guard's own time and memory at ten times the parameters and steps. Target: linear, and flat."""

import gc
import tracemalloc
from pathlib import Path
from statistics import median

import oomguard
from benchmarks.models import adamw, guarded_step, linear_stack, plain_step
from benchmarks.timing import interleaved

ROUNDS = 150


def measure(quick):
    tensors, steps = (4, 2) if quick else (20, 200)
    for more_tensors, more_steps in ((1, 1), (10, 1), (1, 10)):
        yield _row(tensors * more_tensors, steps * more_steps, 1 if quick else ROUNDS)


def _row(tensors, steps, rounds):
    """The network is tiny, so that the guard's share of a step stands out from the noise."""
    model, batch = linear_stack(tensors // 2, width=4, rows=4)
    optimizer = adamw(model)
    tracemalloc.start()
    guarded = guarded_step(oomguard.Guard(model, optimizer), model, optimizer, batch)
    for _ in range(steps):
        guarded()
    held = _held_by_the_guard()
    tracemalloc.stop()
    pairs = interleaved(plain_step(model, optimizer, batch), guarded, rounds)
    return {
        "parameter tensors": tensors,
        "steps so far": steps,
        "added to a step, µs": f"{1e6 * median(second - first for first, second in pairs):.0f}",
        "Python objects held, KiB": f"{held / 1024:.0f}",
    }


def _held_by_the_guard():
    gc.collect()
    in_package = tracemalloc.Filter(True, str(Path(oomguard.__file__).parent / "*"))
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([in_package]).traces)
