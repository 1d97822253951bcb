"""This module parses and formats amounts of memory, such as "12GiB"."""

from __future__ import annotations

import math
import re

_UNITS = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}i{b}": 1024**power for power, prefix in enumerate("kmgt", 1) for b in ("b", "")},
}
_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e\+?\d+)?|\.\d+)\s*([a-z]*)")


def parse_bytes(size: int | float | str, name: str) -> int:
    """Read a number of bytes, or a size such as "12GiB". `name` is the option, for the error."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None or match[2] not in _UNITS or math.isinf(float(match[1])):
        # A bare "G" is refused: it is 2**30 to Slurm and Docker, and 10**9 to Kubernetes.
        raise ValueError(
            f"{name}={size!r} is not an amount of memory. Give a number of bytes, or a number with one "
            'of B, KB, MB, GB, TB, KiB, MiB, GiB or TiB, such as "12GiB".'
        )
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(size: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(size) >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size:.0f} B"
