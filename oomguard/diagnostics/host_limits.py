"""Finds the limits on host memory that can end this process: the machine's, cgroups', Slurm's and Ray's."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

import psutil
import torch
import torch.distributed as dist

from oomguard.diagnostics.recognise import pooled
from oomguard.log import logger
from oomguard.units import format_bytes

# Measures and frees this process's and its children's memory. Mapped files do not count.

PROC, SHARED_MEMORY = Path("/proc"), Path("/dev/shm")
_TIME_SHARE = 0.001  # Of the run's time, for routine measurements.
_SHORTEST_ROUTINE_PAUSE = 1.0


@dataclass(frozen=True)
class ProcessMemory:
    """The bytes that the main process, its children and shared memory hold. Each page counts once."""

    main: int
    children: int
    shared: int
    child_count: int

    @property
    def total(self) -> int:
        return self.main + self.children + self.shared


def measure_holders() -> ProcessMemory:
    """Measure this process and its children. It is slow, since the kernel walks all their pages."""
    this = psutil.Process()
    main, mapped = _share_of(this)
    children = []
    for child in this.children(recursive=True):
        with suppress(OSError, psutil.Error):  # It has just ended, or is not ours to read.
            private, shared = _share_of(child)
            children.append((child.pid, private))
            mapped += shared
    tensors = _shared_tensor_bytes([this.pid, *(pid for pid, _ in children)])
    in_children = sum(size for _, size in children)
    if (ceiling := _anonymous_ceiling()) is not None:
        main = min(main, ceiling)
        in_children = min(in_children, ceiling - main)
    # The two overlap: a shared tensor that is in use is both open and mapped.
    return ProcessMemory(main, in_children, max(mapped, tensors), len(children))


def resident_bytes() -> int:
    """A quick measure of this process alone, which counts shared pages in full."""
    if psutil.LINUX and (counters := read_counters("/proc/self/status", "RssAnon:", "RssShmem:")):
        return sum(counters.values())
    return psutil.Process().memory_info().rss


def _share_of(process: psutil.Process) -> tuple[int, int]:
    """A process's proportional share of anonymous memory, and of mapped shared memory."""
    if not psutil.LINUX:  # Workers are spawned there, not forked, so they share little.
        return process.memory_info().rss, 0
    with suppress(FileNotFoundError, KeyError):
        counters = read_counters(PROC / str(process.pid) / "smaps_rollup", "Pss_Anon:", "Pss_Shmem:")
        return counters["Pss_Anon:"], counters["Pss_Shmem:"]
    # Older kernels give one figure for all kinds of page. Take the part of it that is not mapped files.
    info = process.memory_full_info()
    return info.pss * (info.rss - info.shared) // max(info.rss, 1), 0


def _anonymous_ceiling() -> int | None:
    """gVisor has no `smaps_rollup`, and counts a page in full for each process. Its total is right."""
    if not psutil.LINUX or (PROC / str(os.getpid()) / "smaps_rollup").exists():
        return None
    return read_counters(PROC / "meminfo", "AnonPages:").get("AnonPages:") or None


def _shared_tensor_bytes(pids: list[int]) -> int:
    """The size of torch's shared memory files. No process maps a prefetched batch, so PSS misses it."""
    if not psutil.LINUX:
        return 0
    sizes = {}
    for pid in pids:
        for path in _tensor_files(pid):
            with suppress(OSError):
                status = os.stat(path)
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _tensor_files(pid: int) -> Iterator[str | Path]:
    """The files of torch's two sharing strategies: named files, and descriptors of deleted ones."""
    yield from SHARED_MEMORY.glob(f"torch_{pid}_*")
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor).startswith(f"{SHARED_MEMORY}/torch_"):
                    yield descriptor.path


def read_counters(path: str | Path, *names: str) -> dict[str, int]:
    """Read counters from a file like /proc/meminfo, in bytes. A name includes its colon or space.

    This may run at every step, so it looks the names up instead of parsing every line.
    """
    text = b"\n" + Path(path).read_bytes()
    counters = {}
    for name in names:
        start = text.find(b"\n" + name.encode())
        if start >= 0:
            _, value, *unit = text[start + 1 : text.find(b"\n", start + 1)].split()
            counters[name] = int(value) * (1024 if unit else 1)
    return counters


OWN_CACHES: list[Callable[[], None]] = []  # Each of these frees host memory that the guard keeps for reuse.


def give_back(room: int) -> None:
    """Return unused memory to the system. Collecting garbage can take memory, so it needs `room`."""
    # A collection writes to every container, which copies the pages still shared with forked workers.
    holders = measure_holders()
    if holders.child_count == 0 or 2 * (resident_bytes() - holders.shared - holders.main) < room:
        gc.collect()
    if torch.cuda.is_initialized():
        torch._C._host_emptyCache()  # Pinned buffers that wait to be used again.
    for empty_cache in OWN_CACHES:
        empty_cache()
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # Only glibc has it.
        trim(0)


class UsageEstimator:
    """Estimates the memory of this process and its children cheaply enough for every step.

    Between measurements it follows this process's resident size. That misses a forked worker that copies
    its parent's pages, but the machine's use rises then, which brings the next measurement forward.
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
        # Each rise that proves to be another job's doubles the rise that prompts a measurement.
        alarming = self._tolerance(estimate) * 2**self._false_alarms
        if not _may_have_children():
            return estimate
        elsewhere = _machine_bytes() - resident
        self._elsewhere = min(self._elsewhere, elsewhere)
        if elsewhere - self._elsewhere < alarming:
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
            # The children are growing. Another job that shrinks could hide that, so look again in time.
            pause = min(pause, (now - self._measured_at) * self._tolerance(holders.total) / unseen)
        self._measured, self._resident = holders.total, resident
        self._measured_at, self._due = now, now + pause
        return self._measured

    def _tolerance(self, used: int) -> float:
        """How far the estimate may fall behind: an eighth of the room."""
        return max(self._limit - used, self._limit / 50) / 8


def _may_have_children() -> bool:
    """Ask with one system call, where psutil would read all of /proc. It neither waits nor reaps."""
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


# Finds the memory cgroups around a process, in either version, and reads their limits and their use.

# Not `file` or `cache`: those include shared memory, which the kernel cannot drop.
_PAGE_CACHE = {1: ("total_active_file ", "total_inactive_file "), 2: ("active_file ", "inactive_file ")}
_USAGE = {1: "memory.usage_in_bytes", 2: "memory.current"}


@dataclass(frozen=True)
class Cgroup:
    """A memory cgroup around this process. An ancestor can kill it just as its own cgroup can."""

    directory: Path
    version: int
    outermost: bool  # The top of the mount: in a container, the container's own cgroup.

    def limit(self, can_swap: bool) -> int | None:
        """The size at which the kernel kills, if there is one.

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

    def used(self) -> int:
        """The bytes charged to it and its descendants, less what the kernel would drop before it killed."""
        return self._charged_less(*_PAGE_CACHE[self.version], "slab_reclaimable ")

    def used_with_slab(self) -> int:
        """The same, but including the kernel's caches of names and inodes, which small files fill."""
        return self._charged_less(*_PAGE_CACHE[self.version])

    def setting(self, name: str) -> int | None:
        """One of version 2's sizes, or None if it is not set."""
        with suppress(OSError):
            text = (self.directory / f"memory.{name}").read_text().strip()
            return None if text == "max" else int(text)
        return None

    def _charged_less(self, *counters: str) -> int:
        charged = int((self.directory / _USAGE[self.version]).read_bytes())
        return max(charged - sum(read_counters(self.directory / "memory.stat", *counters).values()), 0)


def cgroups_around(process: Path) -> list[Cgroup]:
    """The cgroups that count the memory of `process`, which is its folder in /proc."""
    found = []
    for cgroup in _visible(process) if (process / "cgroup").exists() else ():
        with suppress(OSError):  # The root has no such files, nor has a cgroup without the memory controller.
            cgroup.used()
            found.append(cgroup)
    return found


def _visible(process: Path) -> Iterator[Cgroup]:
    paths = _memberships(process)
    for version, root, mount_point in _mounts(process):
        path = paths.get(version)
        if path is None or ".." in path.parts:
            continue
        if path.is_relative_to(root):
            inside = path.relative_to(root)
            for level in (inside, *inside.parents):
                yield Cgroup(mount_point / level, version, outermost=not level.parts)
        elif set(PurePosixPath(root).parts) == {"/", ".."}:
            # The mount's top is above the namespace's, as under enroot. The names between them are hidden.
            yield Cgroup(mount_point, version, outermost=True)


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


# Decides whether the host has room for more offloaded tensors. A host that runs out kills the process.

# One reading of the limits grants at most this much, for at most this long.
_PORTION_BYTES = 256 * 2**20
_PORTION_SECONDS = 1.0

HOST_IS_FULL = (
    "The host's memory was the limit: it had no room for more offloaded tensors. Give the job more CPU "
    "memory, use fewer loader workers or ranks on this machine, or raise `host_limit` if it is set."
)


def why_host_cannot_help(device: torch.device) -> str | None:
    """Why moving tensors from this device to the host would free nothing, as the end of a sentence."""
    is_cuda = device.type == "cuda"
    if device.type in ("cpu", "mps") or (is_cuda and torch.cuda.get_device_properties(device).is_integrated):
        return f"the device ({device}) and the host share one memory, so moving tensors frees nothing"
    return None if is_cuda else f"it needs a CUDA device, and this is {device}"


class HostBudget:
    """Grants host memory in small portions, so that ranks that ask at the same moment cannot overdraw it."""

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
