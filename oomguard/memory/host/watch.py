"""Watches host memory from a training loop, to stop at a batch boundary before the process is killed."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from oomguard.errors import Cause, Diagnosis
from oomguard.introspection.devices import CPU
from oomguard.log import logger
from oomguard.memory.host.budget import ranks_on_this_machine
from oomguard.memory.host.limits import Limit, find_limits
from oomguard.memory.host.loaders import COPIED_BY_WORKERS, FEWER_IN_FLIGHT, describe_prefetch
from oomguard.memory.host.peaks import Peaks, Verdict
from oomguard.memory.host.processes import ProcessMemory, give_back, measure_holders
from oomguard.memory.sizes import SizeEstimator, measure_variables
from oomguard.memory.trend import Trends
from oomguard.units import format_bytes

_FIRST_READINGS = 4  # Taken at every step, since no rate is known yet.
# However near the limit, a use that is not rising is read no more often than one of these allows.
_QUIET_CHECKS, _QUIET_SECONDS = 4, 0.1
_BREAKDOWNS = 4
_NEAR = 0.5  # Of a limit. Below it, a cautious watch does not look for who holds the memory.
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
# Ranks that leak alike each see the rest as other processes, so a small share of the growth is enough.
_OWN_SHARE = 0.1


class HostWatch:
    """Warns once as a limit on host memory nears, and says when the run must stop.

    Args:
        limit: In bytes, for this process and its children. `None` watches the system's limits.
        last_reserve: The bytes that writing a checkpoint takes. If given, the watch is cautious: it stops
            only a run that is itself still growing, when little more than that is left.
    """

    def __init__(self, limit: int | None, model: nn.Module, last_reserve: int | None = None) -> None:
        self._limit, self._model = limit, model
        self._reserve, self._is_cautious = last_reserve, last_reserve is not None
        self._readers: list[_LimitReader] = []
        self._trends = Trends()
        self._checks = 0  # Rates count these, since the caller's step stands still during validation.
        self._warned, self._ahead = False, 0

    def check(
        self,
        step: int,
        batch_bytes: Callable[[], int],
        loaders: Callable[[], Sequence[Any]] = tuple,
        ahead: int = 0,
    ) -> Diagnosis | None:
        """Call before each batch. A diagnosis means: write a checkpoint and stop within `ahead` batches."""
        self._ahead = ahead
        if not self._readers:  # Not in `__init__`, which may run in another process.
            reserve = _checkpoint_bytes(self._model) if self._reserve is None else self._reserve
            self._readers = [
                _LimitReader(one, reserve, self._is_cautious) for one in find_limits(self._limit)
            ]
        self._checks += 1
        for reader in self._readers:
            if not reader.has_new_peak(self._checks):
                continue
            verdict = self._judge(reader, step)
            if verdict is Verdict.FINE:
                continue
            attribute = self._attribute(reader)
            diagnosis = reader.diagnose(step, attribute, describe_prefetch(loaders(), batch_bytes()))
            if not self._warned:  # Also just before a stop: the process may be killed while it saves.
                self._warned = True
                logger.warning(f"oomguard: {diagnosis.text}")
            if verdict is Verdict.STOP:
                return diagnosis
        return None

    def _judge(self, reader: _LimitReader, step: int) -> Verdict:
        """Decide what a new peak calls for, after freeing all the memory that can be freed."""
        is_near = not self._is_cautious or reader.used > reader.limit.size * _NEAR
        if is_near and reader.take_breakdown_if_due(step):
            self._measure_variables()
        if self._called_for(reader) is Verdict.FINE:
            return Verdict.FINE
        give_back(room=reader.limit.size - reader.used)
        reader.measure()
        verdict = self._called_for(reader)
        if verdict is Verdict.STOP and self._is_cautious and not reader.is_own_growth():
            return Verdict.FINE if self._warned else Verdict.WARN
        return verdict

    def _called_for(self, reader: _LimitReader) -> Verdict:
        used = reader.used + int(self._ahead * reader.peaks.rate)
        verdict = min(reader.peaks.verdict(used), Verdict.STOP if reader.limit.kills else Verdict.WARN)
        return Verdict.FINE if verdict is Verdict.WARN and self._warned else verdict

    def _attribute(self, reader: _LimitReader) -> tuple[str, float] | None:
        """The variable that grows fastest, unless it is too slow to be the cause, as a list of losses is."""
        self._measure_variables()
        fastest = self._trends.fastest(self._checks)
        return fastest if fastest and fastest[1] >= reader.peaks.rate / 10 else None

    def _measure_variables(self) -> None:
        sizes = measure_variables(self._model, SizeEstimator(CPU, python_objects=True))
        self._trends.add(sizes, self._checks)


class _LimitReader:
    """Reads the use of one limit, more often the nearer the limit is and the faster the use grows."""

    def __init__(self, limit: Limit, checkpoint_bytes: int, is_cautious: bool) -> None:
        self.limit = limit
        self.peaks = Peaks(limit.size, checkpoint_bytes, is_cautious)
        self.used = 0
        self._read_at = 0
        self._read_time = self._due_check = self._due_time = 0.0
        self._breakdown_used: int | None = None
        self._breakdowns: deque[Breakdown] = deque(maxlen=_BREAKDOWNS)

    def has_new_peak(self, check: int) -> bool:
        now = time.monotonic()
        rested = check - self._read_at >= _QUIET_CHECKS or now - self._read_time >= _QUIET_SECONDS
        if check < self._due_check and not (rested and now >= self._due_time):
            return False
        used = self.limit.estimate()
        rate = max((used - self.used) / (check - self._read_at), 1)
        self._due_check = check + (self.peaks.spare(used) / 8 / rate if check >= _FIRST_READINGS else 0)
        self._due_time = now + self.limit.safe_pause(used)
        self.used, self._read_at, self._read_time = used, check, now
        return self.peaks.add(check, used)

    def measure(self) -> None:
        self.used = self.limit.measure()
        self.peaks.restart_from(self.used)

    def take_breakdown_if_due(self, step: int) -> bool:
        """A breakdown is slow, so each waits until a sixth of the room has gone since the last."""
        room = max(self.limit.size - self.used, self.limit.size / 20)
        if self._breakdown_used is None and room > self.used:  # Far from the limit, even the first waits.
            self._breakdown_used = self.used
        if self._breakdown_used is not None and self.used - self._breakdown_used < room / 6:
            return False
        self._breakdown_used = self.used
        self._breakdowns.append(Breakdown(step, self.used, measure_holders()))
        return True

    def is_own_growth(self) -> bool:
        """Whether this job has caused at least half of the latest growth. Its ranks may leak alike."""
        lower = (one for one in reversed(self._breakdowns) if self.used - one.used > self.limit.size / 200)
        if (before := next(lower, None)) is None:
            return False
        own = measure_holders().total - before.holders.total
        return 2 * own * ranks_on_this_machine() >= self.used - before.used

    def diagnose(self, step: int, attribute: tuple[str, float] | None, prefetch: Sequence[str]) -> Diagnosis:
        headline = f"host memory is at {self.limit.describe(self.used)} at step {step}"
        before = None
        if rate := self.peaks.rate:
            before = next(iter(self._breakdowns), None)
            left = self.peaks.steps_left(self.used)
            headline += f" and grows by {format_bytes(rate)} a step: about {left} steps left"
        found = blame(before, Breakdown(step, self.used, measure_holders()), attribute, prefetch)
        return Diagnosis(found.cause, f"{headline}.\n{found.text}")


def _checkpoint_bytes(model: nn.Module) -> int:
    """The size of the parameters and Adam's moments. Lightning builds a whole checkpoint in memory."""
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    return sum(p.numel() * p.element_size() * (3 if p.requires_grad else 1) for p in parameters)


@dataclass(frozen=True)
class Breakdown:
    """Records which processes held the host's memory at one step."""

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
    """Name the processes that have grown since `before`, or the largest if nothing has grown."""
    shares = now.shares()
    held = [f"{name} {format_bytes(size)}" for name, size in shares.items() if size >= now.used / 200]
    lines = [" ".join([f"Held by: {', '.join(held)}.", *prefetch])]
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
    if growth[_OTHERS] > 0 and sum(growth[name] for name in own) < _OWN_SHARE * sum(growth.values()):
        return _OTHERS
    return max(own, key=growth.__getitem__)
