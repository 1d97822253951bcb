"""Finds the limits on host memory that can end this process: the machine's, cgroups', Slurm's and Ray's."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil

from oomguard.log import logger
from oomguard.memory.host.cgroups import Cgroup, cgroups_around
from oomguard.memory.host.processes import PROC, UsageEstimator, read_counters
from oomguard.units import format_bytes

_FASTEST_GROWTH = 8 * 2**30  # Bytes a second: more than a process gets from the kernel in fresh pages.
_LONGEST_PAUSE = 1.0
_LARGEST_MARGIN = 16 * 2**30


@dataclass(frozen=True)
class Limit:
    """One limit on host memory, with the functions that read how much of it is used."""

    name: str
    size: int
    estimate: Callable[[], int]  # Returns the bytes in use, quickly.
    measure: Callable[[], int]  # Returns them exactly, which may be slow.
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
        return system + _unenforced_limits(system)
    smallest = min((limit for limit in system if limit.kills), key=lambda limit: limit.size, default=None)
    if smallest is not None and given > smallest.size:
        logger.warning(
            f"oomguard: the host memory limit of {format_bytes(given)} is above {smallest.name}, "
            f"{format_bytes(smallest.size)}, so the process may be killed first. Give a lower limit, "
            "or none to have it found."
        )
    usage = UsageEstimator(given)
    return [Limit("the limit given", given, usage.estimate, usage.measure)]


def host_room(given: int | None, with_margin: bool = False) -> int:
    """The bytes that this process can still take before it meets the given limit, or one of the system's.

    The margin leaves room for the loaders' batches and for writing a checkpoint.
    """
    uses = [(limit.size, limit.measure()) for limit in find_limits(None)]
    uses += [] if given is None else [(given, UsageEstimator(given).measure())]
    return min(size - used - with_margin * min(size // 10, _LARGEST_MARGIN) for size, used in uses)


def _system_limits() -> list[Limit]:
    # macOS and Windows page to disk when memory is full, so a run there gets slow but goes on.
    total = psutil.virtual_memory().total
    limits = [Limit("the machine's memory", total, _machine_used, _machine_used, kills=psutil.LINUX)]
    cgroups = cgroups_around(PROC / "self")
    can_swap = _can_swap(cgroups)
    for cgroup in cgroups:
        size = cgroup.limit(can_swap)
        if size is not None and size < total:  # Version 1 writes "no limit" as a huge number.
            limits.append(Limit(f"the limit of cgroup {cgroup.directory}", size, cgroup.used, cgroup.used))
    return limits + (list(_ray_limits(total, cgroups)) if _ray_kills() else [])


def _unenforced_limits(system: list[Limit]) -> list[Limit]:
    allocation = _slurm_allocation()
    return [_slurm_limit(allocation)] if 0 < allocation < min(limit.size for limit in system) else []


def _can_swap(cgroups: list[Cgroup]) -> bool:
    if all(cgroup.setting("swap.max") != 0 for cgroup in cgroups):
        with suppress(OSError):
            return any(read_counters(PROC / "meminfo", "SwapTotal:").values())
    return False


def _machine_used() -> int:
    return max(_unavailable() - _zfs_cache(), 0)


def _unavailable() -> int:
    memory = psutil.virtual_memory()
    return memory.total - memory.available


def _zfs_cache() -> int:
    """What ZFS would give back of its cache. The kernel does not count that as available."""
    with suppress(OSError, KeyError):
        lines = (PROC / "spl/kstat/zfs/arcstats").read_text().splitlines()
        values = {row[0]: row[-1] for row in map(str.split, lines) if row}
        return max(int(values["size"]) - int(values["c_min"]), 0)
    return 0


def _slurm_allocation() -> int:
    """The bytes that Slurm has given the job on this machine, or 0."""
    mebibytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return mebibytes * 2**20


def _slurm_limit(allocation: int) -> Limit:
    """No cgroup enforces it, and only the cluster's settings say whether Slurm kills, so it stops no run.

    Nothing counts the job's use either, so the other ranks on this machine are taken to hold as much.
    """
    ranks = max(_number("LOCAL_WORLD_SIZE"), _number("SLURM_NTASKS_PER_NODE"), 1)
    usage = UsageEstimator(allocation // ranks)
    estimate, measure = (lambda: ranks * usage.estimate()), (lambda: ranks * usage.measure())
    return Limit("Slurm's allocation", allocation, estimate, measure, kills=False)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _ray_limits(total: int, cgroups: list[Cgroup]) -> Iterator[Limit]:
    """Ray goes by its own reading, which frees less than the kernel would."""
    name, size = "Ray's kill threshold", total
    used: Callable[[], int] = _unavailable
    for cgroup in cgroups:
        # With resource isolation, Ray keeps the workers in a cgroup of its own, and kills at its mark.
        is_rays = cgroup.directory.name == "user" and cgroup.directory.parent.name.startswith("ray-node")
        if is_rays and (mark := cgroup.setting("high")):
            yield Limit(name, mark, cgroup.used_with_slab, cgroup.used_with_slab)
        if cgroup.outermost and (container := cgroup.limit(can_swap=True)) and container < total:
            size, used = container, cgroup.used_with_slab
    yield Limit(name, _ray_threshold(size), used, used)


def _ray_kills() -> bool:
    """Whether Ray's memory monitor applies: in a worker, or in a driver, whose tasks it would kill."""
    ray = sys.modules.get("ray")
    under_ray = "RAY_RAYLET_PID" in os.environ or (ray is not None and ray.is_initialized())
    return under_ray and psutil.LINUX and os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112


def _ray_threshold(node_size: int) -> int:
    """Ray kills once the node is past the fraction and, if that is set, also short of the free bytes."""
    fraction = float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112
    min_free = int(os.environ.get("RAY_min_memory_free_bytes", -1))  # noqa: SIM112
    return max(int(node_size * fraction), node_size - min_free if min_free >= 0 else 0)
