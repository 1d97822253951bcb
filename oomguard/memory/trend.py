"""Tells a variable's steady growth from noise, and from being filled and cleared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from oomguard.memory.sizes import HeldSize

_RISES_WITH_NEW_ITEMS = 3
_RISES_OF_SIZE_ALONE = 6  # One tensor also grows when a longer batch comes by.
_SUDDEN_ITEMS = 8
_BEYOND_HIGH_WATER = 1.5


@dataclass
class Trend:
    """The growth of one variable since it was last cleared. Times are in steps."""

    base: HeldSize
    since: int
    high_water: int = 0  # The most bytes it held before being cleared.

    def __post_init__(self) -> None:
        self.top = self.first_rise = self.base
        self.first_rise_at = self.last_rise_at = self.since
        self.rises = self.largest_rise = 0
        self.epochs_grown = 0
        self._rises_at_epoch: int | None = None

    @property
    def grown(self) -> int:
        return self.top.bytes - self.base.bytes

    @property
    def rate(self) -> float:
        """Bytes a step. The first rise is left out if it can be: when it began is not known."""
        if self.last_rise_at > self.first_rise_at and self.top.bytes > self.first_rise.bytes:
            return (self.top.bytes - self.first_rise.bytes) / (self.last_rise_at - self.first_rise_at)
        return self.grown / max(self.last_rise_at - self.since, 1)

    @property
    def unexplained(self) -> bool:
        """Whether it has grown well past the largest size at which it was ever cleared."""
        return self.grown > 0 and self.top.bytes > _BEYOND_HIGH_WATER * self.high_water

    def steady(self, now: int) -> bool:
        age, new_items = self.last_rise_at - self.since, self.top.items - self.base.items
        stalled = now - self.last_rise_at > 4 * age and not self.epochs_grown
        if stalled or not self.unexplained:
            return False
        if new_items >= _RISES_WITH_NEW_ITEMS:
            # With few measurements, about one new item for each step is evidence too.
            return self.rises >= _RISES_WITH_NEW_ITEMS or _RISES_WITH_NEW_ITEMS <= age <= 2 * new_items
        return self.rises >= _RISES_OF_SIZE_ALONE and self.largest_rise <= self.grown / 2

    @property
    def sudden(self) -> bool:
        """Whether it gained many items at once, as a leak that began since the last measurement does."""
        new_items, age = self.top.items - self.base.items, self.last_rise_at - self.since
        return self.unexplained and min(new_items, age) >= _SUDDEN_ITEMS

    def after(self, size: HeldSize, now: int) -> Trend:
        """This trend with one more measurement, or a new one if the variable was cleared."""
        if self._gave_back(size):
            return Trend(size, now, max(self.high_water, self.top.bytes))
        if size.bytes > self.top.bytes or (size.items > self.top.items and size.bytes):
            self._rise(size, now)
        elif not self.rises:
            self.since = self.last_rise_at = now
        return self

    def epoch_began(self) -> None:
        if self._rises_at_epoch is not None:
            self.epochs_grown = self.epochs_grown + 1 if self.rises > self._rises_at_epoch else 0
        self._rises_at_epoch = self.rises

    def _gave_back(self, size: HeldSize) -> bool:
        if size.items == self.top.items:
            return size.bytes < self.base.bytes + self.grown / 2
        return size.items < self.top.items

    def _rise(self, size: HeldSize, now: int) -> None:
        if not self.rises:
            self.first_rise, self.first_rise_at = size, now
        self.largest_rise = max(self.largest_rise, size.bytes - self.top.bytes)
        self.top, self.last_rise_at = size, now
        self.rises += 1


class Trends:
    """The trends of all the variables in the latest measurement."""

    def __init__(self) -> None:
        self.by_name: dict[str, Trend] = {}

    def add(self, sizes: Mapping[str, HeldSize], now: int) -> None:
        known = self.by_name
        self.by_name = {
            name: known[name].after(size, now) if name in known else Trend(size, now)
            for name, size in sizes.items()
        }

    def steady(self, now: int) -> dict[str, Trend]:
        return {name: trend for name, trend in self.by_name.items() if trend.steady(now)}

    def fastest(self, now: int) -> tuple[str, float] | None:
        """The name of the variable that grows fastest, and its bytes a step."""
        rates = [(name, trend.rate) for name, trend in self.steady(now).items()]
        return max(rates, key=lambda named: named[1], default=None)
