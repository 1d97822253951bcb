"""A sweep refuses each allocation of a run in turn, and compares the result with the unguarded one."""

import itertools
from contextlib import contextmanager

import torch

from tests import effort, tinydevice

# On a GPU, a loss or a norm takes the device's memory too.
SMALLEST = 1 if tinydevice.DEVICE == "cuda" else tinydevice.HOST_SIZED_BYTES


def allocations():
    """The numbers of the allocations to refuse, without end."""
    return itertools.count(0, effort.stride())


@contextmanager
def refusing(n, smallest=SMALLEST):
    """Refuse the n-th allocation inside that has at least `smallest` bytes."""
    tinydevice.set_smallest(smallest)
    tinydevice.fail_in(n)
    try:
        yield
    finally:
        tinydevice.reset()


def sweep(run, atol, is_beyond_the_guard=lambda error: False, counts=(1,), smallest=SMALLEST):
    """Sweep `run(guarded, limit)`, which returns its result and its guard.

    `counts` are the numbers of OOMs that the guard may report. Returns how many allocations it recovered
    from, where each one of a quick run stands for those that were passed over.
    """
    expected, _ = run(guarded=False)
    recovered = 0
    for n in allocations():
        before = tinydevice.failures()
        try:
            result, guard = run(guarded=True, limit=refusing(n, smallest))
        except torch.OutOfMemoryError as error:
            assert is_beyond_the_guard(error), f"allocation {n}"
            continue
        if tinydevice.failures() == before:
            return recovered
        torch.testing.assert_close(result, expected, rtol=0, atol=atol, msg=f"allocation {n}")
        assert guard.stats.ooms in counts and guard.stats.exact, f"allocation {n}"
        recovered += effort.stride()
