"""The last checkpoint of an Accelerate loop, and the way back to its batch.

Every use of Accelerate's private API is here. `tests/resuming/test_accelerate.py` pins it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oomguard.core import Core
from oomguard.patching import patched
from oomguard.resuming.cursor import Cursor
from oomguard.resuming.files import save
from oomguard.resuming.gradients import UnmadeStep
from oomguard.resuming.loop import LoopStops
from oomguard.resuming.randomness import Generators, plain
from oomguard.resuming.record import HALF_DONE, Resumption, make_record

RECORD_FILE = "oomguard.pt"
_NO_LOADER = (
    "the batches did not come from a loader that `accelerator.prepare` returned, so the guard does not know "
    "their place. The epoch starts again."
)


@dataclasses.dataclass
class _Progress:
    """What has been done with the batch in use."""

    place: tuple[int, int] | None = None  # Its epoch, and its index in it.
    window: int = 0  # `accelerator.step` before it.
    backwards: int = 0
    steps: int = 0


class AccelerateStops(LoopStops):
    ending = ""

    def __init__(self, core: Core, model: nn.Module, accelerator: Any) -> None:
        super().__init__(core, model)
        self._accelerator = accelerator
        self._loader: Any = None
        self._progress = _Progress()
        self._window: int | None = None
        self._before_backward: Callable[[], None] | None = None
        self._unmade_step: UnmadeStep | None = None
        if self.directory is not None:
            _follow_loaders(accelerator)

    @contextmanager
    def training(self, batch: Any, at_boundary: bool = True) -> Iterator[None]:
        self._loader = self._accelerator.gradient_state.active_dataloader
        progress = self._catch_up()
        # Ranks to which the first dispatches their batches cannot tell one batch from the next.
        at_boundary = not progress.backwards or progress.place is None or _fetches_per_batch(self._loader) > 1
        if self._before_backward is not None:
            self._before_backward()
            self._before_backward = None
        with super().training(batch, at_boundary):
            yield
        progress.backwards += 1
        self._window = self._accelerator.step

    def stepped(self) -> None:
        self._progress.steps += 1
        if self._unmade_step is not None:
            self._unmade_step.close()
            self._unmade_step = None

    def write(self, path: Path) -> None:
        progress, inventory = self._catch_up(), self.core.inventory
        is_running = progress.place is not None
        done = not is_running or (progress.steps > 0 and not self.is_busy)
        unstepped = None if done or progress.steps else self.core.unstepped
        half_done = not done and progress.backwards > 0 and unstepped is None
        self.caveat = _NO_LOADER if _cursor(self._loader) is None else HALF_DONE if half_done else None
        record = make_record(
            inventory.model,
            inventory.optimizers,
            self.alarm,
            partial(self._own_place, progress),
            with_gradients=not half_done,
            unstepped=unstepped,
            caveat=self.caveat,
        )
        record |= {
            "guard": self.guard_state(),
            "batches_trained": self.core.batches_trained,
            "place": progress.place or (self._loader and (self._loader.iteration - 1, None)),
            "done": done,
            "window": self._accelerator.step if done and not self.is_busy else progress.window,
        }
        with self._only_this_folder():
            self.alarm.together(lambda: self._accelerator.save_state(os.fspath(path)))
        if self.alarm.rank == 0:
            save(record, path / RECORD_FILE)

    def resume(self, path: Path, loader: Any, load_guard: Callable[[Any], None]) -> Rest:
        accelerator, core = self._accelerator, self.core
        record = _read_record(path)
        if not any(loader is prepared for prepared in accelerator._dataloaders):
            raise ValueError("This loader is not prepared. Pass what `accelerator.prepare(loader)` returned.")
        resumption = Resumption(record, accelerator.process_index, accelerator.num_processes, core.journal)
        with self._only_this_folder():
            accelerator.load_state(os.fspath(path))
        load_guard(record["guard"])
        core.batches_trained, accelerator.step = record["batches_trained"], record["window"]
        self._loader, self._progress, self._window = loader, _Progress(), record["window"]
        self._unmade_step = resumption.restore(core.inventory.model, core.inventory.optimizers)
        return self._rest(loader, record["place"], record["done"], resumption)

    def _rest(self, loader: Any, place: Any, done: bool, resumption: Resumption) -> Rest:
        cursor, own = _follow(loader, self._accelerator), resumption.own
        if place is None:
            return Rest(loader, loader.iteration, 0)
        epoch, index = place
        loader.set_epoch(epoch + (index is None))
        if index is None:
            cursor.go_past_epoch(own["random"])
            return Rest((), epoch, 0)
        cursor.go_to(own["bookmark"], resumption.doubt)

        def restore_randomness() -> None:
            cursor.generators.restore(own["random"])

        if not done and not own["bookmark"]["fetches"]:
            self._before_backward = restore_randomness
        return Rest(loader, epoch, index + done, restore_randomness if done else None)

    def _catch_up(self) -> _Progress:
        loader, accelerator = self._loader, self._accelerator
        cursor, place = _cursor(loader), None
        if cursor is not None and any(
            loader is one for one in accelerator.gradient_state.dataloader_references
        ):
            place = (loader.iteration, _index_in_use(loader, cursor))
        if place is None or place != self._progress.place:
            window = max(accelerator.step - 1, 0) if self._window is None else self._window
            self._progress = _Progress(place, window)
        return self._progress

    def _own_place(self, progress: _Progress) -> dict[str, Any]:
        cursor = _cursor(self._loader)
        generators = Generators(self._accelerator.device) if cursor is None else cursor.generators
        bookmark = None
        if cursor is not None and progress.place is not None:
            bookmark = cursor.bookmark(progress.place[1] * _fetches_per_batch(self._loader))
        return {"random": plain(generators.capture()), "bookmark": bookmark}

    @contextmanager
    def _only_this_folder(self) -> Iterator[None]:
        """Automatic naming would delete earlier checkpoints, and the loaders' states are a batch ahead."""
        accelerator = self._accelerator
        unnamed = dataclasses.replace(accelerator.project_configuration, automatic_checkpoint_naming=False)
        with patched(accelerator, "project_configuration", unnamed), patched(accelerator, "_dataloaders", []):
            yield


class Rest:
    """The batches that are left of the epoch in which a run stopped. Iterate over it once.

    Attributes:
        epoch: That epoch's number, from 0.
        batches_done: How many of its batches came before these.
    """

    def __init__(
        self, loader: Any, epoch: int, batches_done: int, after_first: Callable[[], None] | None = None
    ) -> None:
        self._loader, self._after_first = loader, after_first
        self.epoch, self.batches_done = epoch, batches_done

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        if self._after_first is not None:
            next(batches)  # It was trained on before the stop.
            self._after_first()
        return batches  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._loader) - self.batches_done


def _read_record(path: Path) -> Any:
    if not (path / RECORD_FILE).is_file():
        raise ValueError(
            f"{path} has no {RECORD_FILE}, so no guard wrote it when it stopped. Pass `error.checkpoint`, or "
            "load other checkpoints with `accelerator.load_state`."
        )
    return torch.load(path / RECORD_FILE, map_location="cpu", weights_only=True)


def _follow_loaders(accelerator: Any) -> None:
    """Those that are prepared already, and those to come."""
    for loader in accelerator._dataloaders:
        _follow(loader, accelerator)
    if "prepare_data_loader" not in vars(accelerator):
        accelerator.prepare_data_loader = partial(_prepare_and_follow, accelerator)


def _prepare_and_follow(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loader = type(accelerator).prepare_data_loader(accelerator, *args, **kwargs)
    _follow(loader, accelerator)
    return loader


def _follow(loader: Any, accelerator: Any) -> Cursor:
    """A prepared loader calls `base_dataloader.__iter__()` by name, and fetches one batch ahead from it."""
    base = loader.base_dataloader
    if _cursor(loader) is None:
        kept = 2 * _fetches_per_batch(loader)
        cursor = Cursor([base], partial(type(base).__iter__, base), accelerator.device, kept)
        vars(base)["__iter__"] = cursor.open
    return vars(base)["__iter__"].__self__  # type: ignore[no-any-return]


def _cursor(loader: Any) -> Cursor | None:
    opener = None if loader is None else vars(loader.base_dataloader).get("__iter__")
    return None if opener is None else opener.__self__


def _fetches_per_batch(loader: Any) -> int:
    dispatches = type(loader).__name__ == "DataLoaderDispatcher" and not loader.split_batches
    return int(loader.state.num_processes) if dispatches else 1


def _index_in_use(loader: Any, cursor: Cursor) -> int:
    whole, partly = divmod(cursor.fetched, _fetches_per_batch(loader))
    batches = whole + (partly > 0 and not loader._drop_last)
    return max(batches - (1 if loader.end_of_dataloader else 2), 0)
