"""The memory cgroups that this process is in. Any of them can kill it, an ancestor as well as its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from oomguard.memory.host.processes import read_counters

# Not `file` or `cache`: those include shared memory, which the kernel cannot drop.
_RECLAIMABLE = {
    1: ("total_active_file ", "total_inactive_file "),
    2: ("active_file ", "inactive_file ", "slab_reclaimable "),
}
_USAGE = {1: "memory.usage_in_bytes", 2: "memory.current"}


@dataclass(frozen=True)
class Cgroup:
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
        return min(
            [own, *read_counters(self.directory / "memory.stat", "hierarchical_memory_limit ").values()]
        )

    def used(self) -> int:
        """What is charged to it and its descendants, less what the kernel would drop before it killed."""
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
