"""Finds the limits on host memory that can end this process: the machine's, the cgroups' and Ray's."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import psutil

from oomguard.log import logger
from oomguard.memory.host.processes import UsageEstimator, read_counters
from oomguard.units import format_bytes

PROCESS = Path("/proc/self")

_FASTEST_GROWTH = 8 * 2**30  # Bytes a second: more than a process gets from the kernel in fresh pages.
_LONGEST_PAUSE = 1.0
_LARGEST_MARGIN = 16 * 2**30
# Not `file` or `cache`: those include shared memory, which the kernel cannot drop.
_RECLAIMABLE = {
    1: ("total_active_file ", "total_inactive_file "),
    2: ("active_file ", "inactive_file ", "slab_reclaimable "),
}
_USAGE = {1: "memory.usage_in_bytes", 2: "memory.current"}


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
        return system
    smallest = min(system, key=lambda limit: limit.size)
    if given > smallest.size and smallest.kills:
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
    uses = [(limit.size, limit.measure()) for limit in _system_limits()]
    uses += [] if given is None else [(given, UsageEstimator(given).measure())]
    return min(size - used - with_margin * min(size // 10, _LARGEST_MARGIN) for size, used in uses)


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
    """Whether Ray's memory monitor applies: in a worker, or in a driver, whose tasks it would kill."""
    ray = sys.modules.get("ray")
    under_ray = "RAY_RAYLET_PID" in os.environ or (ray is not None and ray.is_initialized())
    return under_ray and psutil.LINUX and os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112


def _ray_threshold(node_size: int) -> int:
    """Ray kills once the node is past the fraction and, if that is set, also short of the free bytes."""
    fraction = float(os.environ.get("RAY_memory_usage_threshold", 0.95))  # noqa: SIM112
    min_free = int(os.environ.get("RAY_min_memory_free_bytes", -1))  # noqa: SIM112
    return max(int(node_size * fraction), node_size - min_free if min_free >= 0 else 0)


@dataclass(frozen=True)
class Cgroup:
    """A memory cgroup around this process. An ancestor can kill it just as its own cgroup can."""

    directory: Path
    version: int
    outermost: bool  # The top of the mount: in a container, the container's own cgroup.

    def limit(self) -> int | None:
        """The size at which the kernel kills, if there is one."""
        if self.version == 2:
            text = (self.directory / "memory.max").read_text().strip()
            return None if text == "max" else int(text)
        own = int((self.directory / "memory.limit_in_bytes").read_text())
        if not self.outermost:
            return own
        # Version 1 also tells the limit of the ancestors that the mount hides, such as a pod.
        inherited = read_counters(self.directory / "memory.stat", "hierarchical_memory_limit ")
        return min([own, *inherited.values()])

    def used(self) -> int:
        """The bytes charged to it and its descendants, less what the kernel would drop before it killed."""
        charged = int((self.directory / _USAGE[self.version]).read_bytes())
        reclaimable = read_counters(self.directory / "memory.stat", *_RECLAIMABLE[self.version])
        return max(charged - sum(reclaimable.values()), 0)


def limited_cgroups(process: Path) -> list[tuple[Cgroup, int]]:
    """Each cgroup around `process` (its folder in /proc) that has a limit, with that limit."""
    if not (process / "cgroup").exists():
        return []
    found = []
    for cgroup in _cgroups(process):
        try:
            limit = cgroup.limit()
            cgroup.used()
        except OSError:  # The root has no such files, nor has a cgroup without the memory controller.
            continue
        if limit is not None:
            found.append((cgroup, limit))
    return found


def _cgroups(process: Path) -> Iterator[Cgroup]:
    paths = _memberships(process)
    for version, root, mount_point in _mounts(process):
        path = paths.get(version)
        if path is not None and path.is_relative_to(root) and ".." not in path.parts:
            inside = path.relative_to(root)
            for level in (inside, *inside.parents):
                yield Cgroup(mount_point / level, version, outermost=not level.parts)


def _memberships(process: Path) -> dict[int, PurePosixPath]:
    """The process's place in each version's hierarchy. A machine may have both."""
    paths = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[1 if controllers else 2] = PurePosixPath(path)
    return paths


def _mounts(process: Path) -> Iterator[tuple[int, str, Path]]:
    """For each mounted hierarchy: its version, the cgroup at the top of the mount, and where that is."""
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = (half.split(" ") for half in line.partition(" - "))
        if filesystem[0] == "cgroup2":
            yield 2, mount[3], Path(mount[4])
        elif filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(","):
            yield 1, mount[3], Path(mount[4])
