"""The kernel's files of named counters: /proc/meminfo, a process's status, a cgroup's memory.stat."""

from __future__ import annotations

from pathlib import Path


def read_counters(path: str | Path, *names: str) -> dict[str, int]:
    """Those of `names` that the file has, in bytes. A name includes the colon or space after it.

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
