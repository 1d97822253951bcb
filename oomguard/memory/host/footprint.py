"""What this process and its children hold, cheap enough to ask for at every step."""

from __future__ import annotations

import os
import time

import psutil

from oomguard.memory.host.processes import measure_holders, read_counters, resident_bytes

_TIME_SHARE = 0.001  # Of the run's time, for routine measurements.
_SHORTEST_ROUTINE_PAUSE = 1.0


class Footprint:
    """Measures now and then, and in between follows this process's resident size.

    That size would not do for children: it stays the same while a forked worker copies its parent's
    pages. The machine's use does rise then, so a rise there brings the next measurement forward.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._measured = self._resident = 0
        self._measured_at = self._due = 0.0
        self._elsewhere = 0  # The machine's lowest use outside this process since the last measurement.
        self._false_alarms = 0

    def estimate(self) -> int:
        if time.monotonic() >= self._due:
            self._false_alarms = max(self._false_alarms - 1, 0)
            return self.measure()
        resident = resident_bytes()
        estimate = self._measured + resident - self._resident
        # Each rise that proves to be a neighbour's doubles the next one that is worth a measurement.
        alarming = self._tolerance(estimate) * 2**self._false_alarms
        if not _may_have_children() or self._rise_elsewhere(resident) < alarming:
            return estimate
        ours = self.measure() - estimate >= self._tolerance(estimate) / 2
        self._false_alarms = 0 if ours else self._false_alarms + 1
        return self._measured

    def measure(self) -> int:
        started, resident = time.thread_time(), resident_bytes()
        self._elsewhere = _machine_bytes() - resident
        holders = measure_holders()
        now = time.monotonic()
        pause = max((time.thread_time() - started) / _TIME_SHARE, _SHORTEST_ROUTINE_PAUSE)
        unseen = (holders.total - resident) - (self._measured - self._resident)
        if self._measured and holders.child_count and unseen > self._tolerance(holders.total) / 2:
            # The children are growing. A neighbour that shrinks could hide that, so look again in time.
            pause = min(pause, (now - self._measured_at) * self._tolerance(holders.total) / unseen)
        self._measured, self._resident = holders.total, resident
        self._measured_at, self._due = now, now + pause
        return self._measured

    def _rise_elsewhere(self, resident: int) -> int:
        elsewhere = _machine_bytes() - resident
        self._elsewhere = min(self._elsewhere, elsewhere)
        return elsewhere - self._elsewhere

    def _tolerance(self, used: int) -> float:
        """How far the estimate may fall behind: an eighth of the room."""
        return max(self._limit - used, self._limit / 50) / 8


def _may_have_children() -> bool:
    """One system call, where psutil would read all of /proc. It neither waits for a child nor reaps one."""
    if psutil.LINUX:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _machine_bytes() -> int:
    if psutil.LINUX:
        return sum(read_counters("/proc/meminfo", "AnonPages:", "Shmem:").values())
    return -psutil.virtual_memory().available  # Only its changes matter.
