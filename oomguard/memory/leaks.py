"""Finds the variable whose memory grows from step to step, and warns before it fills the device."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch
from torch import nn

from oomguard.log import logger
from oomguard.memory.device import in_pool, in_use, room
from oomguard.memory.sizes import HeldSize, SizeEstimator, measure_variables, names_a_metric, trainer_of
from oomguard.memory.trend import Trend, Trends
from oomguard.units import format_bytes

_UNNAMED = "something outside the model and the loop's variables"
_SMALLEST_LEAK = 32 * 2**10
_WORTH_FOLLOWING = 4 * 2**10
_LONGEST_GAP = 256  # Batches between measurements. Longer if one visits more objects than this.
# A variable may yet be cleared, so it is reported only once the room left is under this times its growth.
_ROOM_FACTOR = 2
_ROOM_FACTOR_AFTER_OOM = 5
_BATCHES_AFTER_OOM = 8
_EPOCH_MARGIN = 1.5  # It is not reported while the room, with this margin, lasts until the epoch ends.
# A variable that grew through whole epochs will not be cleared, so it is reported if it would ever matter.
_EPOCHS_UNCLEARED = 2
_LONGEST_RUN = 10_000_000
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class Leak:
    """A variable that keeps growing, with its size and growth in bytes."""

    name: str
    held: int
    grown: int
    rate: float  # Bytes a step, where a step is a batch of training or of evaluation.
    graphs: bool

    def __str__(self) -> str:
        return f"{self.name} grows by {format_bytes(self.rate)} a step and holds {format_bytes(self.held)}"

    @property
    def advice(self) -> str:
        if self.name == _UNNAMED:
            return "Look for tensors kept by hooks, closures or caches (see torch.cuda.memory._snapshot)."
        if names_a_metric(self.name):
            return "Call its reset() after every epoch, or use a form with a fixed size (thresholds=...)."
        if self.graphs:
            return "It keeps autograd graphs alive: store .detach() or .item(), and clear it every epoch."
        return "Clear it every epoch, or keep less in it (.item(), or .cpu() on a GPU)."


class LeakWatch:
    """Measures the variables of the model and the loop: often at first, then more and more rarely."""

    def __init__(self, model: nn.Module) -> None:
        self.batches = 0
        self._model = model
        self._device: torch.device | None = None
        self._trends = Trends()
        # Evaluation has its own count, since it may begin, and leak, long after training has settled.
        self._counts = {True: 0, False: 0}
        self._due = {True: 0, False: 0}
        self._new_epoch = self._new_oom = False
        self._wary_until = 0
        self._began: dict[str, tuple[bool, int]] = {}  # Each variable's first rise: (training, batch count).
        self._warned: set[str] = set()

    def observe(self, device: torch.device, training: bool, step: int) -> None:
        """Call after every batch."""
        self.batches += 1
        self._counts[training] += 1
        if self._counts[training] < self._due[training] and not (self._new_epoch or self._new_oom):
            return
        self._device = device
        visits = self._sample(device)
        if self._new_epoch:  # By now the user's end-of-epoch hooks have cleared what they clear.
            for trend in self._trends.by_name.values():
                trend.epoch_began()
        self._note_phases(training)
        self._warn(device, step)
        self._new_epoch = self._new_oom = False
        self._due[training] = self._counts[training] + self._gap(self._counts[training], visits)

    def epoch_ended(self) -> None:
        self._new_epoch = True

    def after_oom(self) -> None:
        """Measure again after this batch, and warn earlier than usual for the next few."""
        self._new_oom = True
        self._wary_until = self.batches + _BATCHES_AFTER_OOM

    def find(self) -> Leak | None:
        """The variable that has grown most without being cleared, even if it is small. Allocates nothing."""
        if self._device is None:
            return None
        # These are read before measuring again, since a failed step may have freed some of their memory.
        suspects = {name: _leak(name, trend) for name, trend in self._suspects()}
        self._sample(self._device)
        for name, trend in self._trends.by_name.items():
            fresh = trend.sudden and trend.last_rise_at == self.batches
            if (fresh or trend.steady(self.batches)) and trend.grown >= _SMALLEST_LEAK:
                suspects[name] = _leak(name, trend)
        return max(suspects.values(), key=lambda leak: leak.grown, default=None)

    def _sample(self, device: torch.device) -> int:
        estimator = SizeEstimator(device)
        sizes = measure_variables(self._model, estimator)
        if device.type != "cpu":  # Resident memory is too noisy to show a leak.
            sizes[_UNNAMED] = HeldSize(
                in_use(device) + in_pool(device) - sum(size.bytes for size in sizes.values())
            )
        self._trends.add(sizes, self.batches)
        return estimator.visits + len(sizes)

    def _gap(self, count: int, visits: int) -> int:
        """The batches until the next measurement. It doubles, or is a quarter of the age of any growth."""
        ages = [
            min(self.batches - trend.first_rise_at, count)
            for trend in self._trends.by_name.values()
            if trend.unexplained and trend.last_rise_at == self.batches and trend.grown >= _WORTH_FOLLOWING
        ]
        return max(1, min(count - 1, max(_LONGEST_GAP, visits), *(age // 4 for age in ages)))

    def _suspects(self) -> list[tuple[str, Trend]]:
        steady = self._trends.steady(self.batches).items()
        return [(name, trend) for name, trend in steady if trend.grown >= _SMALLEST_LEAK]

    def _note_phases(self, training: bool) -> None:
        began = {}
        for name, trend in self._trends.by_name.items():
            if trend.rises:
                fresh = (training, self._counts[training])
                began[name] = fresh if trend.first_rise_at == self.batches else self._began.get(name, fresh)
        self._began = began

    def _warn(self, device: torch.device, step: int) -> None:
        for name, trend in self._suspects():
            if name in self._warned or len(self._warned) >= _MAX_WARNINGS:
                continue
            safe = self._safe_room(name, trend)
            if (left := room(device, at_most=safe)) < safe:
                self._warned.add(name)
                leak = _leak(name, trend)
                logger.warning(
                    f"oomguard: possible memory leak at step {step}: {leak}. At this rate the "
                    f"{format_bytes(left)} left will be gone in about {int(left / leak.rate):,} steps. "
                    f"{leak.advice}"
                )

    def _safe_room(self, name: str, trend: Trend) -> int:
        """The free memory below which this variable is worth a warning."""
        safe = trend.grown * (_ROOM_FACTOR_AFTER_OOM if self.batches <= self._wary_until else _ROOM_FACTOR)
        if trend.epochs_grown >= _EPOCHS_UNCLEARED:
            # A metric that is never reset gives wrong values too, however small it is.
            return sys.maxsize if names_a_metric(name) else max(safe, int(trend.rate * _LONGEST_RUN))
        training, first = self._began[name]
        to_come = _loop_length(self._model, training) - (self._counts[training] - first + 1)
        return int(min(safe, _EPOCH_MARGIN * trend.rate * to_come)) if to_come >= 0 else safe


def _loop_length(model: nn.Module, training: bool) -> float:
    """The batches in an epoch of training or evaluation under Lightning, or 0 if that is unknown."""
    trainer = trainer_of(model)
    loops = ("training",) if training else ("val", "test", "predict")
    lengths = (getattr(trainer, f"num_{loop}_batches", 0) for loop in loops)
    return max(sum(length) if isinstance(length, list) else length for length in lengths)


def _leak(name: str, trend: Trend) -> Leak:
    held = trend.grown if name == _UNNAMED else trend.top.bytes
    return Leak(name, held, trend.grown, trend.rate, trend.top.graphs)
