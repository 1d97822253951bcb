"""The limits on host memory that can end this process, each with its own way to count what is used."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from oomguard.log import logger
from oomguard.memory.host.cgroups import limited_cgroups
from oomguard.memory.host.footprint import Footprint
from oomguard.units import format_bytes

PROCESS = Path("/proc/self")

_FASTEST_GROWTH = 8 * 2**30  # Bytes a second: more than a process gets from the kernel in fresh pages.
_LONGEST_PAUSE = 1.0


@dataclass(frozen=True)
class Limit:
    name: str
    size: int
    estimate: Callable[[], int]  # The bytes in use, quickly.
    measure: Callable[[], int]  # The same, however long it takes.
    kills: bool = True

    def describe(self, used: int) -> str:
        return f"{format_bytes(used)} of {format_bytes(self.size)} ({self.name})"

    def safe_pause(self, used: int) -> float:
        """Seconds in which even the fastest growth would not reach the limit."""
        return min((self.size - used) / _FASTEST_GROWTH, _LONGEST_PAUSE)


def find_limits(given: int | None) -> list[Limit]:
    """The given limit, or else all of the system's: which is tightest depends on what others hold."""
    system = _system_limits()
    if given is None:
        return system
    smallest = min(system, key=lambda limit: limit.size)
    if given > smallest.size and smallest.kills:
        logger.warning(
            f"oomguard: the host memory limit of {format_bytes(given)} is above {smallest.name}, "
            f"{format_bytes(smallest.size)}, so the process may be killed first. Give a lower limit, "
            "or none to have it found."
        )
    footprint = Footprint(given)
    return [Limit("the limit given", given, footprint.estimate, footprint.measure)]


def host_room(given: int | None) -> int:
    """The bytes that this process can still take before it meets the given limit, or one of the system's."""
    rooms = [limit.size - limit.measure() for limit in _system_limits()]
    return min(rooms if given is None else [*rooms, given - Footprint(given).measure()])


def _system_limits() -> list[Limit]:
    # macOS and Windows page to disk when memory is full, so a run there gets slow but goes on.
    total = psutil.virtual_memory().total
    node = Limit("the machine's memory", total, _machine_used, _machine_used, kills=psutil.LINUX)
    limits = [node]
    for cgroup, size in limited_cgroups(PROCESS):
        if size < total:  # Version 1 writes "no limit" as a huge number.
            limits.append(Limit(f"the limit of cgroup {cgroup.directory}", size, cgroup.used, cgroup.used))
            if cgroup.outermost:
                node = limits[-1]
    if _ray_kills():
        limits.append(replace(node, name="Ray's kill threshold", size=_ray_threshold(node.size)))
    return limits


def _machine_used() -> int:
    memory = psutil.virtual_memory()
    return memory.total - memory.available


def _ray_kills() -> bool:
    """In a Ray worker, or in a driver, whose data tasks would be the ones killed."""
    ray = sys.modules.get("ray")
    under_ray = "RAY_RAYLET_PID" in os.environ or (ray is not None and ray.is_initialized())
    return under_ray and psutil.LINUX and os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112


def _ray_threshold(node_size: int) -> int:
    """Ray kills once the node is past the fraction and, if that is set, also short of the free bytes."""
    fraction = float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112
    min_free = int(os.environ.get("RAY_min_memory_free_bytes", -1))  # noqa: SIM112
    return max(int(node_size * fraction), node_size - min_free if min_free >= 0 else 0)
