"""Finds the limits on host memory that can end this process, and how much room they leave.

The limits are the machine's, those of the cgroups around the process, Slurm's and Ray's. Mapped files do not
count as used, and swap does not count as room.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

import psutil
import torch
import torch.distributed as dist

from oomguard.diagnostics.figures import pooled
from oomguard.diagnostics.processes import UsageEstimator, read_counters
from oomguard.log import logger
from oomguard.units import format_bytes

PROC = Path("/proc")
_FASTEST_GROWTH = 8 * 2**30  # Bytes a second: more than a process gets from the kernel in fresh pages.
_LONGEST_PAUSE = 1.0
_LARGEST_MARGIN = 16 * 2**30
_PORTION_BYTES, _PORTION_SECONDS = 256 * 2**20, 1.0  # One reading grants at most this much, for this long.
# By the cgroup's version. Not `file` or `cache`: those include shared memory, which the kernel cannot drop.
_PAGE_CACHE = {1: ("total_active_file ", "total_inactive_file "), 2: ("active_file ", "inactive_file ")}
_USAGE = {1: "memory.usage_in_bytes", 2: "memory.current"}


@dataclass(frozen=True)
class Cgroup:
    """This is a memory cgroup around the process. An ancestor can kill it just as its own can."""

    directory: Path
    version: int
    outermost: bool  # The top of the mount: in a container, the container's own cgroup.

    def limit(self, can_swap: bool) -> int | None:
        """Return the size at which the kernel kills, if there is one.

        Past `memory.high` it only slows a process, but for good if nothing can be swapped out.
        """
        if self.version == 2:
            sizes = self.setting("max"), None if can_swap else self.setting("high")
            return min((size for size in sizes if size is not None), default=None)
        own = int((self.directory / "memory.limit_in_bytes").read_text())
        if not self.outermost:
            return own
        # Version 1 also tells the limit of the ancestors that the mount hides, such as a pod.
        inherited = read_counters(self.directory / "memory.stat", "hierarchical_memory_limit ")
        return min([own, *inherited.values()])

    def used(self, with_slab: bool = False) -> int:
        """Return the bytes charged to it and its descendants, less what the kernel would drop first.

        The slab holds the kernel's caches of names and inodes, which small files fill.
        """
        charged = int((self.directory / _USAGE[self.version]).read_bytes())
        dropped = [*_PAGE_CACHE[self.version], *([] if with_slab else ["slab_reclaimable "])]
        return max(charged - sum(read_counters(self.directory / "memory.stat", *dropped).values()), 0)

    def setting(self, name: str) -> int | None:
        """Return one of version 2's sizes, or None if it is not set."""
        with suppress(OSError):
            text = (self.directory / f"memory.{name}").read_text().strip()
            return None if text == "max" else int(text)
        return None


def cgroups_around(process: Path) -> list[Cgroup]:
    """Find the cgroups that count the memory of `process`, which is its folder in /proc."""
    found = []
    for cgroup in _visible(process) if (process / "cgroup").exists() else ():
        with suppress(OSError):  # The root has no such files, nor has a cgroup without the memory controller.
            cgroup.used()
            found.append(cgroup)
    return found


def _visible(process: Path) -> Iterator[Cgroup]:
    paths = {}  # The process's place in each version's hierarchy. A machine may have both.
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths[1 if controllers else 2] = PurePosixPath(place)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = (half.split(" ") for half in line.partition(" - "))
        is_v1 = filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(",")
        version = 2 if filesystem[0] == "cgroup2" else 1 if is_v1 else 0
        if (path := paths.get(version)) is None or ".." in path.parts:
            continue
        root, mount_point = mount[3], Path(mount[4])  # The cgroup at the top of the mount, and where that is.
        if path.is_relative_to(root):
            inside = path.relative_to(root)
            for level in (inside, *inside.parents):
                yield Cgroup(mount_point / level, version, outermost=not level.parts)
        elif set(PurePosixPath(root).parts) == {"/", ".."}:
            # The mount's top is above the namespace's, as under enroot, so only that top can be read.
            yield Cgroup(mount_point, version, outermost=True)


@dataclass(frozen=True)
class Limit:
    """This is one limit on host memory, with the functions that read how much of it is used."""

    name: str
    size: int
    estimate: Callable[[], int]  # Returns the bytes in use, quickly.
    measure: Callable[[], int]  # Returns them exactly, which may be slow.
    kills: bool = True

    def describe(self, used: int) -> str:
        return f"{format_bytes(used)} of {format_bytes(self.size)} ({self.name})"

    def safe_pause(self, used: int) -> float:
        """Return the seconds in which even the fastest growth would not reach the limit."""
        return min((self.size - used) / _FASTEST_GROWTH, _LONGEST_PAUSE)


def find_limits(given: int | None) -> list[Limit]:
    """Return the given limit, or else all the system's: which is tightest depends on what others hold."""
    system = _system_limits()
    if given is None:
        return system + _slurm_limits(below=min(limit.size for limit in system))
    smallest = min((limit for limit in system if limit.kills), key=lambda limit: limit.size, default=None)
    if smallest is not None and given > smallest.size:
        logger.warning(
            f"oomguard: the host memory limit of {format_bytes(given)} is above {smallest.name}, "
            f"{format_bytes(smallest.size)}, so the process may be killed first. Give a lower limit, "
            'or "auto" to have it found.'
        )
    usage = UsageEstimator(given)
    return [Limit("the limit given", given, usage.estimate, usage.measure)]


def host_room(given: int | None, with_margin: bool = False) -> int:
    """Return the bytes that this process can still take under the given limit and the system's.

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
    return [*limits, *_ray_limits(total, cgroups)]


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
    """Return what ZFS would give back of its cache. The kernel does not count that as available."""
    with suppress(OSError, KeyError):
        lines = (PROC / "spl/kstat/zfs/arcstats").read_text().splitlines()
        values = {row[0]: row[-1] for row in map(str.split, lines) if row}
        return max(int(values["size"]) - int(values["c_min"]), 0)
    return 0


def _slurm_limits(below: int) -> list[Limit]:
    """Return Slurm's allocation, if no cgroup enforces it. Slurm may not kill for it, so it stops no run."""
    size = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    if not 0 < (size := size * 2**20) < below:
        return []
    # Nothing counts the job's use, so the other ranks on this machine are taken to hold as much.
    ranks = max(_number("LOCAL_WORLD_SIZE"), _number("SLURM_NTASKS_PER_NODE"), 1)
    usage = UsageEstimator(size // ranks)
    estimate, measure = (lambda: ranks * usage.estimate()), (lambda: ranks * usage.measure())
    return [Limit("Slurm's allocation", size, estimate, measure, kills=False)]


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _ray_limits(total: int, cgroups: list[Cgroup]) -> Iterator[Limit]:
    """Yield where Ray's memory monitor kills: in a worker, or in a driver, whose tasks it would kill.

    Ray goes by its own reading, which frees less than the kernel would. Its settings can be seen only in
    this process's environment.
    """
    ray, setting = sys.modules.get("ray"), os.environ.get
    is_under_ray = "RAY_RAYLET_PID" in os.environ or (ray is not None and ray.is_initialized())
    if not (is_under_ray and psutil.LINUX) or setting("RAY_memory_monitor_refresh_ms") == "0":
        return
    name, size = "Ray's kill threshold", total
    used: Callable[[], int] = _unavailable
    for cgroup in cgroups:
        in_cgroup = partial(cgroup.used, with_slab=True)
        # With resource isolation, Ray keeps the workers in a cgroup of its own, and kills at its mark.
        is_rays = cgroup.directory.name == "user" and cgroup.directory.parent.name.startswith("ray-node")
        if is_rays and (mark := cgroup.setting("high")):
            yield Limit(name, mark, in_cgroup, in_cgroup)
        if cgroup.outermost and (container := cgroup.limit(can_swap=True)) and container < total:
            size, used = container, in_cgroup
    # Ray kills once the node is past the fraction and, if that is set, also short of the free bytes.
    fraction = float(setting("RAY_memory_usage_threshold", 0.95))
    min_free = int(setting("RAY_min_memory_free_bytes", -1))
    yield Limit(name, max(int(size * fraction), size - min_free if min_free >= 0 else 0), used, used)


HOST_IS_FULL = (
    "The host's memory was the limit: it had no room for more offloaded tensors. Give the job more CPU "
    "memory, use fewer loader workers or ranks on this machine, or raise `host_limit` if it is set."
)


def why_host_cannot_help(device: torch.device) -> str | None:
    """Say why moving tensors from this device to the CPU would free nothing, as the end of a sentence."""
    is_cuda = device.type == "cuda"
    if device.type in ("cpu", "mps") or (is_cuda and torch.cuda.get_device_properties(device).is_integrated):
        return f"the device ({device}) and the host share one memory, so moving tensors frees nothing"
    return None if is_cuda else f"it needs a CUDA device, and this is {device}"


class HostBudget:
    """Decides whether the host has room for more offloaded tensors, since a full host kills the process.

    It grants small portions, so that ranks that ask at the same moment cannot overdraw it.
    """

    def __init__(self) -> None:
        self._limits: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._portion = self._most_room = 0
        self._expires = 0.0

    def limit(self, owner: object, host_limit: int | str | None) -> None:
        """Keep to this `host_limit` option for as long as `owner` lives, or until it gives another."""
        self._limits.pop(owner, None)
        if isinstance(host_limit, int):
            self._limits[owner] = host_limit
        self._portion = 0

    def take(self, size: int) -> bool:
        """Whether `size` more bytes may be filled now."""
        if size > self._portion or time.monotonic() > self._expires:
            self._read_limits(size)
        if size > self._portion:
            return False
        self._portion -= size
        return True

    def _read_limits(self, size: int) -> None:
        ranks, shared = ranks_on_this_machine(), host_room(None, with_margin=True)
        held = sum(share.reserved for share in pooled.values())
        self._most_room = max(self._most_room, shared + held)
        room = min(shared // ranks, self._most_room // ranks - held)
        if limits := list(self._limits.values()):  # Those are each rank's own.
            room = min(room, host_room(min(limits), with_margin=True))
        self._portion = min(room, max(size, min(room // 2, _PORTION_BYTES)))
        self._expires = time.monotonic() + _PORTION_SECONDS


host_budget = HostBudget()  # The one of this process.


def ranks_on_this_machine() -> int:
    """Not every launcher says, and then there is at most one rank for each GPU."""
    world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or min(world, max(torch.cuda.device_count(), 1)))
