"""The guard's retry loop over a device that is only a formula, and the workloads that sizing is judged on.

`python -m tests.remedies.simulation` prints its table in benchmarks/README.md.
"""

import itertools
import random

from torch import nn

from oomguard.model_index import CPU, ModelIndex
from oomguard.options import Options
from oomguard.remedies import BatchSize, Plan, Planner, RemedyScope, Request, SplitLimits

ROWS = 32
STEPS = 300
SHAPES = {
    "linear": lambda length: length / 64,
    "quadratic": lambda length: (length / 64) ** 2,
    "both": lambda length: (length / 64 + (length / 64) ** 2) / 2,
    "with a fixed part": lambda length: (1 + 3 * length / 64) / 4,
}


def planner_for(model, training=True, mixed_precision=False, uses_hints=True, **options):
    scope = RemedyScope(ModelIndex(model), Options(**options), training, mixed_precision)
    return Planner(scope, reads_allocator=uses_hints)


def blocks_of(plan):
    return plan.levels.get("checkpointing", 0)


def whole(blocks=0, bf16=False):
    levels = {"checkpointing": blocks, "bf16": int(bf16)}
    return Plan((1,), {name: level for name, level in levels.items() if level})


class Run:
    """`fits(plan)` stands for the device. One failed attempt in ten gets as far as its second part."""

    def __init__(self, blocks=0, seed=0, **options):
        block = lambda: nn.Sequential(nn.Linear(1, 1), nn.ReLU())  # noqa: E731
        self.model = nn.ModuleList(block() for _ in range(blocks)) if blocks else nn.Linear(1, 1)
        self.planner = planner_for(self.model, **options)
        self.device, self.limits = CPU, SplitLimits()
        self.failures = []
        self.passes = 0
        self._random = random.Random(seed)

    def batch(self, fits, rows=ROWS, length=64):
        """The plan that fitted, or None."""
        request = Request(BatchSize(rows, (rows or 1) * (length + 1)), self.device, lambda: self.limits)
        while not fits(plan := self.planner.plan(request)):
            self.failures.append(plan)
            self.passes += 1 + (len(plan.sizes) > 1 and self._random.random() < 0.1)
            if not self.planner.failed(request, plan):
                self.planner.forget_failures(request.size)
                return None
        self.planner.succeeded(request, plan)
        self.passes += len(plan.sizes)
        return plan

    def batches(self, count, fits, **shape):
        return [self.batch(fits, **shape) for _ in range(count)]


def up_to(size):
    return lambda plan: plan.sizes[0] <= size


def passes_over_fewest(workload, shape, seed):
    """`workload` lists each batch's length, and the room for it in samples of length 64."""
    run, fewest = Run(seed=seed), 0
    for length, room in workload:
        size = min(int(room / SHAPES[shape](length)), ROWS)
        assert run.batch(up_to(size), length=length)
        fewest += -(-ROWS // size)
    return run.passes / fewest


def steady(seed):
    for room in (1, 2, 3, 5, 7, 8, 11, 15, 16, 31):
        yield [(64, room)] * STEPS, "linear"


def rare_long(seed):
    lengths = [512 if step % 50 == (seed * 7 + 3) % 50 else 64 for step in range(STEPS)]
    for shape, room in [
        *itertools.product(["linear"], (32, 48, 100, 200)),
        ("both", 100),
        ("quadratic", 400),
    ]:
        yield [(length, room) for length in lengths], shape


def neighbour(seed, stays, period):
    start = random.Random(seed).randrange(5, period - stays)
    length = stays + seed % 5
    for room in (4, 8, 11, 16):
        yield (
            [(64, room if start <= step % period < start + length else 40) for step in range(STEPS)],
            "linear",
        )


def mixed(seed, shape):
    draw = random.Random(seed)
    for room in (5, 11, 20, 32, 50):
        yield [(draw.randint(16, 128), room) for _ in range(STEPS)], shape


def mixed_with_neighbour(seed):
    for workload, shape in mixed(seed, "both"):
        yield (
            [
                (length, room * (1 if 100 <= step < 200 else 3))
                for step, (length, room) in enumerate(workload)
            ],
            shape,
        )


WORKLOADS = {
    "steady shortage": steady,
    "1 batch in 50 is 8 times longer": rare_long,
    "a neighbour for 11 steps": lambda seed: neighbour(seed, 11, 300),
    "a neighbour for 100 steps": lambda seed: neighbour(seed, 100, 300),
    "a neighbour for 50 steps, twice": lambda seed: neighbour(seed, 50, 150),
    "a neighbour for 50 steps in every 100": lambda seed: neighbour(seed, 50, 100),
    "a neighbour for 20 steps in every 60": lambda seed: neighbour(seed, 20, 60),
    **{f"mixed lengths, {shape}": lambda seed, shape=shape: mixed(seed, shape) for shape in SHAPES},
    "mixed lengths and a neighbour": mixed_with_neighbour,
}


def ratios(name, seeds):
    return [passes_over_fewest(*case, seed) for seed in range(seeds) for case in WORKLOADS[name](seed)]


if __name__ == "__main__":
    for name in WORKLOADS:
        found = ratios(name, seeds=10)
        print(f"| {name} | {sum(found) / len(found):.3f} | {max(found):.3f} |")
