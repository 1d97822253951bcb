"""Follows an Accelerate loop through its batches and epochs, and returns a resumed one to its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from oomguard.integrations.accelerate import loaders
from oomguard.integrations.accelerate.loaders import RestOfEpoch
from oomguard.resume.cursor import Cursor
from oomguard.resume.points import Position
from oomguard.resume.randomness import storable
from oomguard.resume.record import Resumption

_NO_LOADER = (
    "the batches did not come from a loader that `accelerator.prepare` returned, so the guard does not know "
    "their place. The epoch starts again."
)
_AFTER_A_BATCH, _AFTER_AN_EPOCH, _BEFORE_A_BATCH = range(3)


@dataclass
class _Batch:
    """This is the batch in use, and what the loop has done with it."""

    place: tuple[int, int] | None = None  # Its loader's `iteration`, and its index. None between epochs.
    arrivals: int = 0
    window: int = 0  # `accelerator.step` before it.
    has_gradients: bool = False
    has_stepped: bool = False


@dataclass
class _Epoch:
    """This is the loop's epoch. A loader's `iteration` skips epochs that end early, and counts evaluation."""

    number: int
    opening: int  # Which of the loader's openings it is.


class LoopPosition:
    """One guard's view of the loop."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        # As of the last training batch: its loader and `iteration`, and `accelerator.step` after it.
        self.loader: Any = None
        self._iteration: int | None = None
        self._window: int | None = None
        self._batch = _Batch()
        self._epochs: dict[Cursor, _Epoch] = {}
        self._guard_steps = False  # A loop may step the optimizer by itself.
        loaders.follow_all(accelerator)

    def begin_batch(self) -> tuple[bool, bool]:
        """Call before a backward pass. Returns whether it is its batch's first, and its epoch's."""
        loader = self.loader = self._accelerator.gradient_state.active_dataloader
        self._iteration = getattr(loader, "iteration", None)
        is_new_epoch, batch = self._count_epoch(), self._current()
        return not batch.has_gradients or batch.place is None, is_new_epoch

    def after_backward(self) -> None:
        self._batch.has_gradients, self._window = True, self._accelerator.step

    def after_step(self) -> None:
        self._batch.has_stepped = self._guard_steps = True

    def describe(self, batches_trained: int, steps: int, is_in_call: bool) -> Position | None:
        """None in the middle of a batch."""
        loader, cursor, batch = self.loader, loaders.cursor_of(self.loader), self._current()
        is_through = batch.has_stepped or (batch.has_gradients and not self._guard_steps)
        done = not is_in_call and (batch.place is None or is_through)
        if batch.has_gradients and batch.place is not None and not done:
            return None
        epoch = self._epochs[cursor].number if cursor in self._epochs else 0
        stage = _BEFORE_A_BATCH if not done else _AFTER_A_BATCH if batch.place else _AFTER_AN_EPOCH
        tick, window = (batches_trained, epoch, stage), self._accelerator.step if done else batch.window
        data = {"batches_trained": batches_trained, "epoch": epoch, "done": done, "window": window}
        if cursor is None:
            return Position(tick, steps, lambda: data | {"place": None}, caveat=_NO_LOADER)
        data["place"] = batch.place or (loader.iteration - 1, None)  # That is past the epoch's last batch.
        random = {"random": cursor.rng_state(), "on_arrival": loaders.random_on_arrival(loader)}
        bookmark = batch.place and cursor.bookmark_later(batch.place[1] * loaders.fetches_per_batch(loader))
        return Position(tick, steps, lambda: data | storable(random) | {"bookmark": bookmark and bookmark()})

    def return_to(self, resumption: Resumption, loader: Any) -> RestOfEpoch:
        """Only the first rank is sure to know the batch's index."""
        first, own = resumption.first, resumption.own
        self.loader, self._batch = loader, _Batch()
        self._accelerator.step = self._window = first["window"]
        cursor = loaders.follow(loader, self._accelerator.device)
        if first["place"] is None:
            return RestOfEpoch(loader, loader.iteration, 0, loader.__iter__)
        (iteration, index), epoch, done = first["place"], first["epoch"], first["done"]
        self._iteration = None if index is None else iteration
        loader.set_epoch(iteration + (index is None))
        self._epochs[cursor] = _Epoch(epoch, cursor.openings + (index is not None))
        if index is not None:
            cursor.go_to(own["bookmark"], resumption)
            random = own["random"] if done else own["on_arrival"]
            return RestOfEpoch(
                loader, epoch, index + done, partial(loaders.from_bookmark, loader, cursor, done, random)
            )
        return self._after_epoch(cursor, epoch, own["random"], resumption.is_from_a_stop)

    def _after_epoch(
        self, cursor: Cursor, epoch: int, random: Mapping[str, Any], is_from_a_stop: bool
    ) -> RestOfEpoch:
        """A stop has cut the code at the epoch's end short, so that runs again. A loop saves at its end."""
        if is_from_a_stop:
            cursor.go_past_epoch(dict(random))
            return RestOfEpoch((), epoch, 0, ().__iter__)
        cursor.go_past_epoch({})
        cursor.generators.restore(random)
        return RestOfEpoch(self.loader, epoch + 1, 0, self.loader.__iter__)

    def _count_epoch(self) -> bool:
        if (cursor := loaders.cursor_of(self.loader)) is None:
            return False
        if cursor not in self._epochs:  # A loop that starts later says so with `set_epoch`.
            self._epochs[cursor] = _Epoch(
                max(self.loader.iteration - cursor.openings + 1, 0), cursor.openings
            )
            return True
        epoch = self._epochs[cursor]
        if is_new := epoch.opening != cursor.openings:
            epoch.number, epoch.opening, self._batch = epoch.number + 1, cursor.openings, _Batch()
        return is_new

    def _current(self) -> _Batch:
        loader, cursor, place, arrivals = self.loader, loaders.cursor_of(self.loader), None, 0
        if cursor is not None and self._is_in_epoch(cursor):
            place, arrivals = (
                (loader.iteration, loaders.index_in_use(loader, cursor)),
                loaders.arrivals(loader),
            )
        if place is None or (place, arrivals) != (self._batch.place, self._batch.arrivals):
            window = max(self._accelerator.step - 1, 0) if self._window is None else self._window
            self._batch = _Batch(place, arrivals, window)
        return self._batch

    def _is_in_epoch(self, cursor: Cursor) -> bool:
        has_ended = self.loader.end_of_dataloader and self.loader.iteration != self._iteration
        return self._iteration is not None and not has_ended and cursor.is_open
