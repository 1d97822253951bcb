"""Follows an Accelerate loop through its batches and epochs, and returns a resumed one to its place."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from oomguard.integrations.accelerate import internals, loaders
from oomguard.integrations.accelerate.loaders import RestOfEpoch
from oomguard.resume.cursor import Cursor, Listener
from oomguard.resume.points import Ending, Position
from oomguard.resume.randomness import storable
from oomguard.resume.record import Resumption

_NO_LOADER = (
    "the batches did not come from a loader that `accelerator.prepare` returned, so the guard does not know "
    "their place. The epoch starts again."
)
_DONE_TWICE = "the code at the epoch's end runs again, and has changed weights or a large buffer already."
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

    def __init__(self, accelerator: Any, listener: Listener) -> None:
        self._accelerator, self._listener = accelerator, weakref.ref(listener)
        # As of the last training batch: its loader and `iteration`, and `accelerator.step` after it.
        self.loader: Any = None
        self._iteration: int | None = None
        self._window: int | None = None
        self._batch = _Batch()
        self._epochs: dict[Cursor, _Epoch] = {}
        self._guard_steps = False  # A loop may step the optimizer by itself.
        self._others: Mapping[str, Any] = {}  # Such as the evaluation's loader.
        self._has_ended = False  # From `end_epoch` to the next training batch.
        loaders.follow_all(accelerator)

    def begin_batch(self) -> tuple[bool, bool]:
        """Call before a backward pass. Returns whether it is its batch's first, and its epoch's."""
        loader = self.loader = self._accelerator.gradient_state.active_dataloader
        self._iteration, self._has_ended = getattr(loader, "iteration", None), False
        is_new_epoch, batch = self._count_epoch(), self._current()
        return not batch.has_gradients or batch.place is None, is_new_epoch

    def after_backward(self) -> None:
        self._batch.has_gradients, self._window = True, self._accelerator.step

    def after_step(self) -> None:
        self._batch.has_stepped = self._guard_steps = True

    def find_others(self, variables: Mapping[str, object], opened: Collection[str] = ()) -> None:
        """Find the other loaders. Those that an earlier start had `opened` go on as if this one had."""
        self._others = weakref.WeakValueDictionary(loaders.others(self._accelerator, self.loader, variables))
        for name, loader in self._others.items():
            if name in opened:
                loaders.pass_first_opening(loader, self._accelerator.device)

    def end_epoch(self) -> int | None:
        """Call when a loader is closed. If the code at a training epoch's end begins, returns its number."""
        cursor = loaders.cursor_of(self.loader)
        if cursor is None or cursor not in self._epochs or cursor.is_open or self._has_ended:
            return None
        self._has_ended = self._epochs[cursor].opening == cursor.openings
        return self._epochs[cursor].number if self._has_ended else None

    def is_past_a_batch(self) -> bool:
        """Whether the loop is in the rest of its body, which a resumed run cannot enter halfway."""
        return self._batch.place is not None and self._batch.has_gradients

    def describe(self, batches_trained: int, steps: int, is_in_call: bool, ending: Ending) -> Position | None:
        """None in the middle of a batch. `ending` counts only if the epoch has ended."""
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
        data["opened"] = [name for name, one in self._others.items() if internals.keeps_an_iterator(one)]
        random = {"random": cursor.rng_state(), "on_arrival": loaders.random_on_arrival(loader)}
        bookmark = batch.place and cursor.bookmark_later(batch.place[1] * loaders.fetches_per_batch(loader))
        position = Position(
            tick, steps, lambda: data | storable(random) | {"bookmark": bookmark and bookmark()}
        )
        if self._has_ended:
            # A save after the loader was opened again is too late to be the start of the next epoch.
            position.ending = Ending.GOES_ON if cursor.is_open else ending
            data["begins_the_end"] = position.ending is Ending.BEGINS
            position.tick += (int(position.ending),)
            position.caveat = _DONE_TWICE if position.ending is Ending.GOES_ON else None
        return position

    def return_to(self, resumption: Resumption, loader: Any) -> RestOfEpoch:
        """Only the first rank is sure to know the batch's index."""
        first, own = resumption.first, resumption.own
        self.loader, self._batch, self._has_ended = loader, _Batch(), False
        self._accelerator.step = self._window = first["window"]
        cursor = loaders.follow(loader, self._accelerator.device)
        if first["place"] is None:
            return RestOfEpoch(loader, loader.iteration, 0, loader.__iter__)
        (iteration, index), epoch, done = first["place"], first["epoch"], first["done"]
        self._iteration = None if index is None else iteration
        loader.set_epoch(iteration + (index is None))
        self._follow(cursor, _Epoch(epoch, cursor.openings + (index is not None)))
        if index is not None:
            cursor.go_to(own["bookmark"], resumption)
            random = own["random"] if done else own["on_arrival"]
            return RestOfEpoch(
                loader, epoch, index + done, partial(loaders.from_bookmark, loader, cursor, done, random)
            )
        if own.get("begins_the_end"):
            cursor.go_past_epoch({})
            return RestOfEpoch((), epoch, 0, partial(self._end_again, cursor, own["random"]))
        return self._after_epoch(cursor, epoch, own["random"], resumption.is_from_a_stop)

    def _end_again(self, cursor: Cursor, random: Mapping[str, Any]) -> Iterator[Any]:
        cursor.generators.restore(random)
        if (listener := self._listener()) is not None:
            listener.loader_was_closed()
        return iter(())

    def _after_epoch(
        self, cursor: Cursor, epoch: int, random: Mapping[str, Any], is_from_a_stop: bool
    ) -> RestOfEpoch:
        """Go on from within the code at an epoch's end. A stop has cut it short, and a loop saves last."""
        if is_from_a_stop:
            cursor.go_past_epoch(dict(random))
            return RestOfEpoch((), epoch, 0, ().__iter__)
        cursor.go_past_epoch({})
        cursor.generators.restore(random)
        return RestOfEpoch(self.loader, epoch + 1, 0, self.loader.__iter__)

    def _follow(self, cursor: Cursor, epoch: _Epoch) -> None:
        self._epochs[cursor] = epoch
        cursor.listeners.update(filter(None, [self._listener()]))

    def _count_epoch(self) -> bool:
        if (cursor := loaders.cursor_of(self.loader)) is None:
            return False
        if cursor not in self._epochs:  # A loop that starts later says so with `set_epoch`.
            self._follow(cursor, _Epoch(max(self.loader.iteration - cursor.openings + 1, 0), cursor.openings))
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
        return self._iteration is not None and not (has_ended or self._has_ended) and cursor.is_open
