"""What watching the host adds to a 20 ms step: `python -m tests.host.overhead`. Not a test."""

import time

import torch
from torch.utils.data import DataLoader

from oomguard.diagnostics.host_watch import HostWatch
from oomguard.diagnostics.processes import measure_holders

STEPS, STEP_SECONDS = 1500, 0.02


def overhead(workers, room):
    batches = iter(DataLoader(range(10**6), num_workers=workers))
    next(batches)
    watch = HostWatch(room and measure_holders().total + room * 2**20, torch.nn.Linear(8, 8))
    spent = 0
    for step in range(STEPS):
        next(batches)
        time.sleep(STEP_SECONDS)
        started = time.thread_time()
        watch.check(step, int)
        spent += time.thread_time() - started
    return spent / (STEPS * STEP_SECONDS)


if __name__ == "__main__":
    ballast = torch.ones(2**27)
    for room in (None, 8192, 1024, 100):
        shares = ", ".join(f"{overhead(workers, room):.2%} with {workers} workers" for workers in (0, 2))
        print(f"{room} MiB of room" if room else "the system's limits", shares, flush=True)
