import mmap

import torch
from torch import nn

MIB = 2**20


def fresh_pages(size):
    """Memory that comes straight from the kernel and goes straight back, whatever malloc has spare."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.uint8).fill_(1)


class Hoarder(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.outputs = []

    def keep(self, size):
        self.outputs.append(fresh_pages(size))


def first_stop(watch, steps, batch_bytes=0):
    """Check after each of `steps`, and return the first diagnosis."""
    for step, _ in enumerate(steps):
        if diagnosis := watch.check(step, lambda: batch_bytes):
            return diagnosis
    return None


class CgroupTree:
    """The files that the kernel shows for a process and its cgroups. Sizes are in MiB."""

    def __init__(self, folder):
        self.process, self.mount = folder / "self", folder / "cgroup"
        self.process.mkdir()
        self.version = 2

    def join(self, path, version=2, mounted="/"):
        self.version = version
        membership = f"0::{path}\n" if version == 2 else f"5:cpu:/other\n4:memory:{path}\n0::/\n"
        filesystem = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        (self.process / "cgroup").write_text(membership)
        (self.process / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"40 36 0:36 {mounted} {self.mount} rw,relatime shared:9 - {filesystem}\n"
        )

    def set(self, path, limit=None, anon=0, cache=0, shmem=0, slab=0, hidden_limit=None, **sizes):
        folder = self.mount / path
        folder.mkdir(parents=True, exist_ok=True)
        usage, half = (anon + cache + shmem + slab) * MIB, cache * MIB // 2
        if self.version == 2:
            files = {"max": limit * MIB if limit else "max", "current": usage}
            files |= {name.replace("_", "."): size * MIB for name, size in sizes.items()}
            stat = {
                "anon": anon * MIB,
                "file": (cache + shmem) * MIB,
                "slab_reclaimable": slab * MIB,
                "inactive_file": half,
                "active_file": half,
            }
        else:
            files = {"limit_in_bytes": limit * MIB if limit else 2**63 - 4096, "usage_in_bytes": usage}
            inherited = hidden_limit * MIB if hidden_limit else files["limit_in_bytes"]
            stat = {"inactive_file": 0, "active_file": 0, "hierarchical_memory_limit": inherited}
            stat |= {"total_inactive_file": half, "total_active_file": half}
        files["stat"] = "\n".join(f"{name} {value}" for name, value in stat.items())
        for name, text in files.items():
            (folder / f"memory.{name}").write_text(f"{text}\n")
