"""Compare two steps by running them in turns, so that whatever slows the machine slows both."""

import time
from statistics import median

from benchmarks.device import synchronize

WARM_UP = 3


def seconds(action):
    synchronize()
    started = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - started


def interleaved(first, second, rounds):
    """The times of each round's two steps. Which goes first alternates."""
    pairs = []
    for index in range(WARM_UP + rounds):
        if index % 2:
            pairs.append((seconds(first), seconds(second)))
        else:
            pairs.append((seconds(second), seconds(first))[::-1])
    return pairs[WARM_UP:]


def comparison(pairs):
    """A median ignores what the guard does only now and then, so the ratio of the totals is given too."""
    baseline, other = zip(*pairs, strict=True)
    return {
        "step, ms": f"{1000 * median(baseline):.1f}",
        "median ratio": f"{median(second / first for first, second in pairs):.3f}",
        "ratio of totals": f"{sum(other) / sum(baseline):.3f}",
    }
