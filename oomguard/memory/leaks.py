"""Name what grows from step to step, and warn before it fills the device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from oomguard.log import logger
from oomguard.memory.device import in_use, room
from oomguard.memory.holders import holders
from oomguard.memory.trend import Trend, Trends
from oomguard.memory.weighing import Scale, Weight
from oomguard.units import format_bytes

_UNNAMED = "something outside the model and the loop's variables"
_SMALLEST_LEAK = 32 * 2**10
_LONGEST_GAP = 256  # Batches between samples. Longer where a sample has more objects than this to visit.
# A holder may yet be cleared, so it is reported once the room left is under so many times its growth.
_ROOM_FACTOR = 2
_ROOM_FACTOR_AFTER_OOM = 5
# One that grew through whole epochs will not be cleared: it is reported if it would ever matter.
_EPOCHS_UNCLEARED = 2
_LONGEST_RUN = 10_000_000
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class Leak:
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
            return (
                "Look for tensors kept by hooks, closures or caches (torch.cuda.memory._snapshot shows them)."
            )
        if self.name.endswith("metric)") or "metric) (" in self.name:
            return "Call its reset() after every epoch, or use a form with a fixed size (thresholds=...)."
        if self.graphs:
            return "It keeps autograd graphs alive: store .detach() or .item(), and clear it every epoch."
        return "Clear it every epoch, or keep less in it (.item(), or .cpu() on a GPU)."


class LeakWatch:
    """Samples the model and the loop around it: densely at first, then ever more rarely."""

    def __init__(self, model: nn.Module) -> None:
        self.batches = 0
        self._model = model
        self._device: torch.device | None = None
        self._trends = Trends()
        # Evaluation has its own count, since it may begin, and leak, long after training has settled.
        self._counts = {True: 0, False: 0}
        self._due = {True: 0, False: 0}
        self._new_epoch = self._new_oom = False
        self._warned: set[str] = set()

    def observe(self, device: torch.device, training: bool, step: int) -> None:
        """Call after every batch."""
        self.batches += 1
        self._counts[training] += 1
        if self._counts[training] < self._due[training] and not (self._new_epoch or self._new_oom):
            return
        self._device = device
        visits = self._sample(device)
        if self._new_epoch:  # Only now have the user's own end-of-epoch hooks had their turn to clear.
            for trend in self._trends.by_name.values():
                trend.epoch_began()
        self._warn(device, step)
        self._new_epoch = self._new_oom = False
        self._due[training] = self._counts[training] + self._gap(self._counts[training], visits)

    def epoch_ended(self) -> None:
        self._new_epoch = True

    def after_oom(self) -> None:
        """Look again after this batch, and with less patience."""
        self._new_oom = True

    def find(self) -> Leak | None:
        """What has grown the most without being cleared, however little. Allocates nothing."""
        if self._device is None:
            return None
        self._sample(self._device, failed_step=True)
        return next((_leak(name, trend) for name, trend in self._suspects()), None)

    def _sample(self, device: torch.device, failed_step: bool = False) -> int:
        scale = Scale(device)
        weights = _weigh(self._model, scale)
        if device.type != "cpu":  # Resident memory is too noisy to accuse anyone.
            weights[_UNNAMED] = Weight(in_use(device) - sum(weight.bytes for weight in weights.values()))
        if failed_step:  # It has dropped some things and added half of others, so what was steady stands.
            known = self._trends.by_name
            weights |= {name: trend.top for name, trend in known.items() if trend.steady(self.batches)}
        self._trends.add(weights, self.batches)
        return scale.visits + len(weights)

    def _gap(self, count: int, visits: int) -> int:
        """Double the gap while all is quiet; follow what rises at a quarter of its age."""
        rising = (
            t for t in self._trends.by_name.values() if t.unexplained and t.last_rise_at == self.batches
        )
        ages = [min(self.batches - t.since, count) // 4 for t in rising if t.grown >= _SMALLEST_LEAK / 8]
        return max(1, min(count - 1, max(_LONGEST_GAP, visits), *ages))

    def _suspects(self) -> list[tuple[str, Trend]]:
        """Largest first."""
        steady = self._trends.steady(self.batches).items()
        large = [(name, trend) for name, trend in steady if trend.grown >= _SMALLEST_LEAK]
        return sorted(large, key=lambda suspect: -suspect[1].grown)

    def _warn(self, device: torch.device, step: int) -> None:
        for name, trend in self._suspects():
            if name in self._warned or len(self._warned) >= _MAX_WARNINGS:
                continue
            safe = trend.grown * (_ROOM_FACTOR_AFTER_OOM if self._new_oom else _ROOM_FACTOR)
            if trend.epochs_grown >= _EPOCHS_UNCLEARED:
                safe = max(safe, int(trend.rate * _LONGEST_RUN))
            left = room(device, at_most=safe)
            if left < safe:
                self._warned.add(name)
                leak = _leak(name, trend)
                logger.warning(
                    f"oomguard: possible memory leak at step {step}: {leak}. At this rate the "
                    f"{format_bytes(left)} left will be gone in about {int(left / leak.rate):,} steps. "
                    f"{leak.advice}"
                )


class Growth:
    """Names what grows in host memory, Python's own objects included. The caller chooses when to sample."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._trends = Trends()
        self._step = 0

    def sample(self, step: int) -> None:
        self._step = step
        self._trends.add(_weigh(self._model, Scale(torch.device("cpu"), python_objects=True)), step)

    def fastest(self) -> tuple[str, float] | None:
        """The name of what grows fastest, and its bytes a step."""
        rates = [(name, trend.rate) for name, trend in self._trends.steady(self._step).items()]
        return max(rates, key=lambda named: named[1], default=None)


def _weigh(model: nn.Module, scale: Scale) -> dict[str, Weight]:
    return {name: scale.weigh(value) for name, value in holders(model)}


def _leak(name: str, trend: Trend) -> Leak:
    held = trend.grown if name == _UNNAMED else trend.top.bytes
    return Leak(name, held, trend.grown, trend.rate, trend.top.graphs)
