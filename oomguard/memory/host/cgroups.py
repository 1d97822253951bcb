"""Finds the memory cgroups around a process, in either version, and reads their limits and their use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from oomguard.memory.host.processes import read_counters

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
