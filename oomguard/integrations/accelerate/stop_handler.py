"""An Accelerate loop writes its last checkpoint here, and resumes at the batch where it stopped."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oomguard.core import Core
from oomguard.integrations.accelerate import internals, loaders
from oomguard.integrations.accelerate.loaders import RestOfEpoch
from oomguard.patching import patched
from oomguard.resuming.checkpoint import HALF_DONE, Resumption, make_record, save
from oomguard.resuming.cursor import Cursor
from oomguard.resuming.finding import RECORD_FILE
from oomguard.resuming.gradients import PendingStep
from oomguard.resuming.labels import Label
from oomguard.resuming.loop import LoopStopHandler
from oomguard.resuming.randomness import storable
from oomguard.resuming.windows import STEP_WAS_PENDING, ResumePlace, WindowStart

_NO_LOADER = (
    "the batches did not come from a loader that `accelerator.prepare` returned, so the guard does not know "
    "their place. The epoch starts again."
)


@dataclasses.dataclass
class _Progress:
    """This counts the backward passes and optimizer steps that the batch in use has had."""

    position: tuple[int, int] | None = None  # Its epoch, and its index in it.
    window: int = 0  # `accelerator.step` before it.
    backwards: int = 0
    steps: int = 0


@dataclasses.dataclass
class _Epoch:
    """This is the loop's epoch. A loader's `iteration` skips epochs that end early, and counts evaluation."""

    number: int
    opening: int  # Which of the loader's openings it is.


class AccelerateStopHandler(LoopStopHandler):
    """This stop handler writes a `save_state` folder, and follows the loaders to resume in mid-epoch."""

    _ending = ""

    def __init__(self, core: Core, model: nn.Module, accelerator: Any) -> None:
        super().__init__(core, model)
        self._accelerator = accelerator
        # As of the last training batch: its loader and epoch, and `accelerator.step` after it.
        self._loader: Any = None
        self._epoch: int | None = None
        self._window: int | None = None
        self._progress = _Progress()
        self._loop_epochs: dict[Cursor, _Epoch] = {}
        self._pending_step: PendingStep | None = None
        if self._directory is not None:
            loaders.follow_all(accelerator)

    def before_training(self, batch: Any) -> None:
        at_boundary = True
        if self._directory is not None:
            loader = self._loader = self._accelerator.gradient_state.active_dataloader
            self._epoch = None if loader is None else loader.iteration
            self._count_epoch(loader)
            progress = self._current_progress()
            # A rank that fetches nothing cannot tell one batch from the next, and all must check alike.
            at_boundary = not progress.backwards or progress.position is None or loaders.dispatches(loader)
        if at_boundary:
            super().before_training(batch)

    def after_backward(self) -> None:
        self._progress.backwards += 1
        self._window = self._accelerator.step

    def after_step(self) -> None:
        self._progress.steps += 1
        if self._pending_step is not None:
            self._pending_step.close()
            self._pending_step = None

    def window_has_closed(self) -> None:
        if self._accelerator.sync_gradients:
            super().window_has_closed()

    def _write(self, label: Label, path: Path) -> str | None:
        start = self._start_to_repeat()
        record = self._record() if start is None else self._record_at(start)
        record |= {"guard": self._guard_state(start), **label.entry()}
        caveat: str | None = record["caveat"]
        with (
            self._only_this_folder(),
            internals.as_main_process(self._accelerator) if start else nullcontext(),
        ):
            # Unlike safetensors, `torch.save` copies nothing, and fails with an error when memory is short.
            self.control_group.together(lambda: self._accelerator.save_state(path, safe_serialization=False))
        if self.control_group.rank == 0:
            save(record, path / RECORD_FILE)
        return caveat

    def resume(self, path: Path, loader: Any, load_guard: Callable[[Any], None]) -> RestOfEpoch:
        accelerator, core = self._accelerator, self._core
        record = _read_record(path)
        if not loaders.is_prepared(accelerator, loader):
            raise ValueError("This loader is not prepared. Pass what `accelerator.prepare(loader)` returned.")
        resumption = Resumption(record, accelerator.process_index, accelerator.num_processes, core.journal)
        with self._only_this_folder():
            accelerator.load_state(os.fspath(path))
        core.batches_trained, accelerator.step = record["batches_trained"], record["window"]
        self._earlier_batches = 0
        load_guard(record["guard"])
        self._loader, self._progress, self._window = loader, _Progress(), record["window"]
        self._pending_step = resumption.restore(core.model_index.model, core.model_index.optimizers)
        return self._rest(record["place"], record["epoch"], record["done"], resumption)

    def _record(self) -> dict[str, Any]:
        model_index, progress = self._core.model_index, self._current_progress()
        followed, done = loaders.cursor_of(self._loader) is not None, self._is_done(progress)
        unstepped = None if done or progress.steps else self._core.unstepped
        if self._pending_step is not None:
            unstepped = self._pending_step.take_over() or unstepped
        half_done = not done and progress.backwards > 0 and unstepped is None
        record = make_record(
            model_index.model,
            model_index.optimizers,
            self.control_group,
            lambda: self._own_position(progress)(),
            with_gradients=not half_done,
            unstepped=unstepped,
            caveat=(HALF_DONE if half_done else None) if followed else _NO_LOADER,
        )
        return record | self._shared_position(progress)

    def _is_done(self, progress: _Progress) -> bool:
        return not self.in_call.depth and (progress.position is None or progress.steps > 0)

    def _stage_between_windows(self, latest: WindowStart | None) -> str | None:
        progress = self._current_progress()
        done = self._is_done(progress)
        # A rank that fetches nothing cannot tell one batch from the next, and all must note the same points.
        is_in_batch = progress.backwards and not done and not loaders.dispatches(self._loader)
        if is_in_batch or super()._stage_between_windows(latest) is None:
            return None
        return "after a batch" if done else "before a batch"

    def _place(self) -> ResumePlace:
        progress, followed = self._current_progress(), loaders.cursor_of(self._loader) is not None
        caveat = _NO_LOADER if not followed else STEP_WAS_PENDING if self._pending_step else None
        follows_a_step = self._stepped_after == self._core.batches_trained
        own, shared = self._own_position(progress), self._shared_position(progress)
        if progress.backwards and not shared["done"]:
            shared["caveat"] = HALF_DONE
        return ResumePlace(lambda: own() | {"shared": shared}, {}, follows_a_step, caveat)

    def _record_at(self, start: WindowStart) -> dict[str, Any]:
        """Only the first rank is sure to know the batch's index, since it may fetch for all."""
        record = super()._record_at(start)
        shared: list[dict[str, Any]] = [own.pop("shared") for own in record["ranks"]]
        return record | shared[0]

    def _shared_position(self, progress: _Progress) -> dict[str, Any]:
        cursor = loaders.cursor_of(self._loader)
        followed, done = cursor is not None, self._is_done(progress)
        return {
            "batches_trained": self._core.batches_trained,
            # An index of None is past the epoch's last batch.
            "place": (progress.position or (self._loader.iteration - 1, None)) if followed else None,
            "epoch": self._loop_epochs[cursor].number if cursor in self._loop_epochs else 0,
            "done": done,
            "window": self._accelerator.step if done else progress.window,
        }

    def _rest(self, position: Any, number: int, done: bool, resumption: Resumption) -> RestOfEpoch:
        loader, own = self._loader, resumption.own
        cursor = loaders.follow(loader, self._accelerator.device)
        if position is None:
            return RestOfEpoch(loader, loader.iteration, 0, loader.__iter__)
        epoch, index = position
        self._epoch = None if index is None else epoch
        loader.set_epoch(epoch + (index is None))
        self._loop_epochs[cursor] = _Epoch(number, cursor.openings + (index is not None))
        if index is None:
            cursor.go_past_epoch(own["random"])
            return RestOfEpoch((), number, 0, ().__iter__)
        cursor.go_to(own["bookmark"], resumption.warn_inexact)
        random = own["random"] if done else own["on_arrival"]
        return RestOfEpoch(
            loader, number, index + done, partial(loaders.from_bookmark, loader, cursor, done, random)
        )

    def _count_epoch(self, loader: Any) -> None:
        if (cursor := loaders.cursor_of(loader)) is None:
            return
        if cursor not in self._loop_epochs:  # A loop that starts later says so with `set_epoch`.
            self._loop_epochs[cursor] = _Epoch(
                max(loader.iteration - cursor.openings + 1, 0), cursor.openings
            )
        epoch = self._loop_epochs[cursor]
        if epoch.opening != cursor.openings:
            epoch.number, epoch.opening = epoch.number + 1, cursor.openings

    def _current_progress(self) -> _Progress:
        loader, cursor, position = self._loader, loaders.cursor_of(self._loader), None
        if cursor is not None and self._is_in_epoch():
            position = (loader.iteration, loaders.index_in_use(loader, cursor))
        if position is None or position != self._progress.position:
            window = max(self._accelerator.step - 1, 0) if self._window is None else self._window
            self._progress = _Progress(position, window)
        return self._progress

    def _is_in_epoch(self) -> bool:
        has_ended = self._loader.end_of_dataloader and self._loader.iteration != self._epoch
        return self._epoch is not None and not has_ended

    def _own_position(self, progress: _Progress) -> Callable[[], dict[str, Any]]:
        """The function gives this rank's position as it is now, whenever it is called."""
        loader, cursor = self._loader, loaders.cursor_of(self._loader)
        if cursor is None:
            return dict
        random, on_arrival = cursor.rng_state(), loaders.random_on_arrival(loader)
        if progress.position is None:
            return lambda: {"random": storable(random)}
        bookmark = cursor.bookmark_later(progress.position[1] * loaders.fetches_per_batch(loader))
        return lambda: {
            "random": storable(random),
            "bookmark": bookmark(),
            "on_arrival": storable(on_arrival),
        }

    @contextmanager
    def _only_this_folder(self) -> Iterator[None]:
        """Automatic naming would delete earlier checkpoints, and the loaders' states are a batch ahead."""
        accelerator = self._accelerator
        unnamed = dataclasses.replace(accelerator.project_configuration, automatic_checkpoint_naming=False)
        with patched(accelerator, "project_configuration", unnamed), internals.without_loaders(accelerator):
            yield


def _read_record(path: Path) -> Any:
    if not (path / RECORD_FILE).is_file():
        raise ValueError(
            f"{path} has no {RECORD_FILE}, so no guard wrote it when it stopped. Pass `error.checkpoint`, or "
            "load other checkpoints with `accelerator.load_state`."
        )
    return torch.load(path / RECORD_FILE, map_location="cpu", weights_only=True)
