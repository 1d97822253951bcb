"""Who holds the host's memory, whose share is growing, and what to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from oomguard.errors import Cause, Diagnosis
from oomguard.memory.host.loaders import COPIED_BY_WORKERS, FEWER_IN_FLIGHT
from oomguard.memory.host.processes import ProcessMemory
from oomguard.units import format_bytes

_MAIN = "the main process"
_CHILDREN = "loader workers and other child processes"
_SHARED = "shared memory"
_OTHERS = "other processes"

_ADVICE = {
    _MAIN: (
        "Look for a list, cache or metric that keeps something from every step, and for a dataset or "
        "shuffle buffer that is read into memory."
    ),
    _CHILDREN: f"{COPIED_BY_WORKERS} {FEWER_IN_FLIGHT}",
    _SHARED: f"{FEWER_IN_FLIGHT} A batch that is kept stays in shared memory: keep a clone of what you need.",
    _OTHERS: "They are outside this process tree: other jobs or ranks, or Ray's workers and object store.",
}
# Ranks that leak alike each see the rest as other processes, so a small part of the growth is enough.
_OWN_PART = 0.1


@dataclass(frozen=True)
class Breakdown:
    step: int
    used: int  # As the limit counts it, which may include other processes.
    holders: ProcessMemory

    def shares(self) -> dict[str, int]:
        own = self.holders
        others = max(self.used - own.total, 0)
        return {_MAIN: own.main, _CHILDREN: own.children, _SHARED: own.shared, _OTHERS: others}


def blame(
    before: Breakdown | None, now: Breakdown, attribute: tuple[str, float] | None, prefetch: Sequence[str]
) -> Diagnosis:
    """Lay the growth since `before` to one holder. With no growth to explain, name the largest."""
    shares = now.shares()
    held = ", ".join(
        f"{name} {format_bytes(size)}" for name, size in shares.items() if size >= now.used / 200
    )
    lines = [" ".join([f"Held by: {held}.", *prefetch])]
    cause: Cause = "unknown"
    if before is None or now.used <= before.used:
        holder = max(shares, key=shares.__getitem__)
    else:
        growth = {name: size - before.shares()[name] for name, size in shares.items()}
        holder, cause = _grower(growth), "leak"
        lines.append(f"The growth is in {holder}: {format_bytes(growth[holder])} since step {before.step}.")
        if attribute is not None and holder in (_MAIN, _SHARED):
            lines[-1] += f" `{attribute[0]}` grows by {format_bytes(attribute[1])} a step."
    lines.append(_ADVICE[holder])
    return Diagnosis("other_process" if holder == _OTHERS else cause, "\n".join(lines))


def _grower(growth: dict[str, int]) -> str:
    own = (_MAIN, _CHILDREN, _SHARED)
    if growth[_OTHERS] > 0 and sum(growth[name] for name in own) < _OWN_PART * sum(growth.values()):
        return _OTHERS
    return max(own, key=growth.__getitem__)
