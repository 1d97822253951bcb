"""This module adds the guard's record to each `save_state` folder, writes one at a stop, and resumes either.

A loop's body cannot be entered halfway. So a stop between two epochs resumes from where the loop left its
training loader, with the schedulers and the optimizers' settings set back, and the code at the epoch's end
counts once. A stop in an evaluation inside the epoch resumes with the next batch, and is not exact.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from oomguard.distributed.control_group import ControlGroup
from oomguard.engine.core import Core
from oomguard.guard import BaseGuard
from oomguard.integrations.accelerate import internals, loaders
from oomguard.integrations.accelerate.loaders import RestOfEpoch
from oomguard.log import logger
from oomguard.patching import patched
from oomguard.resume.counters import reloader, settings_of
from oomguard.resume.cursor import Cursor, Listener, States, open_once, storable, was_opened
from oomguard.resume.files import RECORD_FILE, Label, Published, checkpoints_in, file_name, publish, save
from oomguard.resume.formats import Resumption
from oomguard.resume.loop import LoopAdapter
from oomguard.resume.metrics import users_variables
from oomguard.resume.points import EpochEnd, Position, Weights
from oomguard.resume.weights import weights_restorer

_NO_LOADER = (
    "the batches did not come from a loader that `accelerator.prepare` returned, so the guard does not know "
    "their place. The epoch starts again."
)
_DONE_TWICE = "the code at the epoch's end runs again, and has changed weights or a large buffer already."
_NUMBERED = re.compile(r"checkpoint_(\d+)")
_BODY_CUT_SHORT = "an evaluation inside the epoch was cut short, and the run goes on with the next batch."
_PLAIN = frozenset({int, float, bool, str, type(None), Counter})  # `MultiStepLR` has a `Counter`.
_SCHEDULERS = (LRScheduler, AcceleratedScheduler)
_AFTER_A_BATCH, _AFTER_AN_EPOCH, _BEFORE_A_BATCH = range(3)


@dataclass
class _BatchInUse:
    """This is the batch in use, and what the loop has done with it."""

    place: tuple[int, int] | None = None  # Its loader's `iteration`, and its index. None between epochs.
    arrivals: int = 0  # This and `random` are for a rank to which another sends the batches.
    random: States | None = None
    window: int = 0  # `accelerator.step` before it.
    has_gradients: bool = False
    has_stepped: bool = False


@dataclass
class _LoopEpoch:
    """This is the loop's epoch. A loader's `iteration` skips epochs that end early, and counts evaluation."""

    number: int
    opening: int  # Which of the loader's openings it is.


class LoopPosition:
    """This follows an Accelerate loop through its batches and epochs, and returns it to its place."""

    def __init__(self, accelerator: Any, listener: Listener) -> None:
        self._accelerator, self._listener = accelerator, weakref.ref(listener)
        # As of the last training batch: its loader and `iteration`, and `accelerator.step` after it.
        self.loader: Any = None
        self._cursor: Cursor | None = None
        self._iteration: int | None = None
        self._window: int | None = None
        self._batch = _BatchInUse()
        self._epochs: dict[Cursor, _LoopEpoch] = {}
        self._guard_steps = False  # A loop may step the optimizer by itself.
        self._others: Mapping[str, Any] = {}  # Such as the evaluation's loader.
        self._has_ended = False  # From `end_epoch` to the next training batch.
        loaders.follow_all(accelerator)

    def begin_batch(self) -> tuple[bool, bool]:
        """Call before a backward pass. Returns whether it is its batch's first, and its epoch's."""
        loader = self.loader = self._accelerator.gradient_state.active_dataloader
        self._cursor, self._has_ended = loaders.cursor_of(loader), False
        self._iteration = getattr(loader, "iteration", None)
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
                open_once(loader, self._accelerator.device)

    def end_epoch(self) -> int | None:
        """Call when a loader is closed. If the code at a training epoch's end begins, returns its number."""
        cursor = self._cursor
        if cursor is None or cursor not in self._epochs or cursor.is_open or self._has_ended:
            return None
        self._has_ended = self._epochs[cursor].opening == cursor.openings
        return self._epochs[cursor].number if self._has_ended else None

    def is_past_a_batch(self) -> bool:
        """Whether the loop is in the rest of its body, which a resumed run cannot enter halfway."""
        return self._batch.place is not None and self._batch.has_gradients

    def describe(
        self, batches_trained: int, steps: int, is_in_call: bool, ending: EpochEnd
    ) -> Position | None:
        """Return None in the middle of a batch. `ending` counts only if the epoch has ended."""
        loader, cursor, batch = self.loader, self._cursor, self._current()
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
        data["opened"] = [name for name, one in self._others.items() if was_opened(one)]
        # Before a batch, the bookmark has the RNG state.
        random = {"random": cursor.rng_state() if done or not batch.place else {}, "on_arrival": batch.random}
        bookmark = batch.place and cursor.bookmark(batch.place[1] * loaders.fetches_per_batch(loader))
        position = Position(
            tick, steps, lambda: data | storable(random) | {"bookmark": bookmark and bookmark()}
        )
        if self._has_ended:
            # A save after the loader was opened again is too late to be the start of the next epoch.
            position.epoch_end = EpochEnd.GOES_ON if cursor.is_open else ending
            data["begins_the_end"] = position.epoch_end is EpochEnd.BEGINS
            position.tick += (int(position.epoch_end),)
            position.caveat = _DONE_TWICE if position.epoch_end is EpochEnd.GOES_ON else None
        return position

    def return_to(self, resumption: Resumption, loader: Any) -> RestOfEpoch:
        """Only the first rank is sure to know the batch's index."""
        first, own = resumption.first, resumption.own
        self.loader, self._batch, self._has_ended = loader, _BatchInUse(), False
        self._accelerator.step = self._window = first["window"]
        cursor = self._cursor = loaders.follow(loader, self._accelerator.device)
        if first["place"] is None:
            return RestOfEpoch(loader, loader.iteration, 0, loader.__iter__)
        (iteration, index), epoch, done = first["place"], first["epoch"], first["done"]
        self._iteration = None if index is None else iteration
        loader.set_epoch(iteration + (index is None))
        self._follow(cursor, _LoopEpoch(epoch, cursor.openings + (index is not None)))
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

    def _follow(self, cursor: Cursor, epoch: _LoopEpoch) -> None:
        self._epochs[cursor] = epoch
        cursor.listeners.update(filter(None, [self._listener()]))

    def _count_epoch(self) -> bool:
        if (cursor := self._cursor) is None:
            return False
        if cursor not in self._epochs:  # A loop that starts later says so with `set_epoch`.
            self._follow(
                cursor, _LoopEpoch(max(self.loader.iteration - cursor.openings + 1, 0), cursor.openings)
            )
            return True
        epoch = self._epochs[cursor]
        if is_new := epoch.opening != cursor.openings:
            epoch.number, epoch.opening, self._batch = epoch.number + 1, cursor.openings, _BatchInUse()
        return is_new

    def _current(self) -> _BatchInUse:
        loader, cursor, place, arrivals, random = self.loader, self._cursor, None, 0, None
        if cursor is not None and self._is_in_epoch(cursor):
            place = loader.iteration, loaders.index_in_use(loader, cursor)
            arrivals, random = loaders.arrival(loader)
        if place is None or (place, arrivals) != (self._batch.place, self._batch.arrivals):
            window = max(self._accelerator.step - 1, 0) if self._window is None else self._window
            self._batch = _BatchInUse(place, arrivals, random, window)
        return self._batch

    def _is_in_epoch(self, cursor: Cursor) -> bool:
        has_ended = self.loader.end_of_dataloader and self.loader.iteration != self._iteration
        return self._iteration is not None and not (has_ended or self._has_ended) and cursor.is_open


class AccelerateAdapter(LoopAdapter):
    """A checkpoint is a `save_state` folder with one more file, which is written last and marks it whole.

    The guard does not register itself for checkpointing, because Accelerate names such files by their order.
    """

    def __init__(self, core: Core, model: nn.Module, accelerator: Any) -> None:
        super().__init__(core, model)
        self._accelerator, self._loop = accelerator, LoopPosition(accelerator, self)
        self._saved_in: str | None = None  # The directory that holds the loop's latest checkpoint.
        # The schedulers' states and the optimizers' settings at the last epoch's end, under its number.
        self._schedules: dict[int, Any] = {}
        self._undo_repeat = ExitStack()

    def after_backward(self) -> None:
        self._loop.after_backward()

    def has_stepped(self, optimizer: Optimizer) -> None:
        self._loop.after_step()
        self.step_was_made()
        if self._accelerator.sync_gradients:
            super().has_stepped(optimizer)

    def loader_was_closed(self) -> None:
        """Note the last place from which all the code at an epoch's end is still to come."""
        if (epoch := self._loop.end_epoch()) is None:
            return
        self.trains = True
        with suppress(Exception):  # An error may be leaving the loop, after which the device is unusable.
            if epoch in self._schedules:
                self._set_back(self._schedules[epoch])
            self._schedules = self._schedules_now(epoch)
            self.note(self._describe(EpochEnd.BEGINS))
            self._may_have_ended()

    def _position_at_stop(self) -> Position | None:
        return self._describe()

    def _describe(self, ending: EpochEnd = EpochEnd.GOES_ON) -> Position | None:
        if not self._has_work_to_keep():
            return None
        is_in_call = self.in_call.depth > 0
        position = self._loop.describe(self._core.batches_trained, len(self._stepped), is_in_call, ending)
        if position is not None and not is_in_call and ending is not EpochEnd.BEGINS:
            position.weights = Weights.MAY_BE_SWAPPED
        return position

    def _users_objects(self) -> Mapping[str, object]:
        registered = enumerate(internals.registered_objects(self._accelerator))
        return {f"registered{index}": one for index, one in registered if not isinstance(one, BaseGuard)}

    def _default_directory(self) -> str:
        known = _numbered_directory(self._accelerator) or self._saved_in or self._accelerator.project_dir
        return known or super()._default_directory()

    def _write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Published:
        name = file_name(record["ranks"][0]["batches_trained"], "")
        if directory == _numbered_directory(self._accelerator):  # Accelerate expects nothing else there.
            name = f"checkpoint_{self._accelerator.save_iteration}"
            self._accelerator.project_configuration.iteration += 1
        return publish(directory, name, label, partial(self._save, record | label.entry(), group), group)

    def save_state(
        self, original: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """This stands in for the accelerator's method."""
        accelerator = self._accelerator
        configuration = accelerator.project_configuration
        is_writer = (
            accelerator.is_local_main_process
            if configuration.save_on_each_node
            else accelerator.is_main_process
        )
        if is_writer and output_dir is not None and not configuration.automatic_checkpoint_naming:
            Path(output_dir, RECORD_FILE).unlink(missing_ok=True)  # The folder is not whole meanwhile.
        with patched(configuration, "total_limit", None):  # Accelerate would delete before it writes.
            folder = original(output_dir, *args, **kwargs)
        self._saved_in = str(Path(folder).absolute().parent)
        # The other ranks have written their files by the time that they give their parts.
        position = partial(self._describe, EpochEnd.IS_SAVED)
        entries, record = self._entries_for_save(position, [self._saved_in], is_writer)
        if is_writer and record is not None:
            try:
                save(self._with_guard_state(record | entries), Path(folder, RECORD_FILE))
            except (OSError, RuntimeError) as error:
                logger.warning(f"oomguard: {folder} lacks the run's place in its epoch ({error!r}).")
        if is_writer and configuration.automatic_checkpoint_naming and configuration.total_limit is not None:
            _keep_at_most(configuration.total_limit, Path(folder))
        return folder

    def resume(self, path: Path, loader: Any, load_guard: Callable[[Any], None]) -> RestOfEpoch:
        accelerator, core, record = self._accelerator, self._core, _read_record(path)
        if not loaders.is_prepared(accelerator, loader):
            raise ValueError("This loader is not prepared. Pass what `accelerator.prepare(loader)` returned.")
        resumption = Resumption(record, accelerator.process_index, accelerator.num_processes, core.journal)
        with _only_this_folder(accelerator):
            accelerator.load_state(os.fspath(path))
        self._undo_repeat = ExitStack()
        core.batches_trained, self._earlier_batches = resumption.first["batches_trained"], 0
        load_guard(record["guard"])
        stateful, optimizers = [*self._users_objects().values(), *self._schedulers()], self.optimizers()
        self._schedules = record.get("schedules", {})
        if self._schedules:  # These are set back at the epoch's end instead.
            stateful, optimizers = [one for one in stateful if not isinstance(one, _SCHEDULERS)], []
        self.return_to(resumption, reloader(stateful, optimizers) if resumption.reached else None)
        rest = self._loop.return_to(resumption, loader)
        rest.before_first = partial(self._restore_variables, resumption, self._schedule_keeper())
        if rest.epoch > resumption.first["epoch"]:  # The next epoch's start may reset them.
            rest.before_first()
            rest.before_first = lambda: self._loop.find_others(
                users_variables(), resumption.own.get("opened", ())
            )
        return rest

    def _restore_variables(self, resumption: Resumption, undo_epochs_start: Callable[[], None]) -> None:
        undo_epochs_start()
        own = resumption.own
        self.restore_metrics(own, variables := users_variables())
        self._loop.find_others(variables, own.get("opened", ()))
        if own.get("done") is False:  # The loop's code before `backward` runs again, and has counted already.
            prepared, guarded = internals.prepared_optimizers(self._accelerator), self.optimizers()
            others = [one for one in prepared if one.optimizer not in guarded]
            stateful = [*self._users_objects().values(), *self._schedulers(), *others]
            self._undo_repeat.callback(reloader(stateful, guarded))
            for model in dict.fromkeys([self._model, *internals.prepared_models(self._accelerator)]):
                self._undo_repeat.callback(weights_restorer(model, resumption.warn_inexact))

    def _schedule_keeper(self) -> Callable[[], None]:
        """Return a function that takes back the schedulers' next steps, as at a repeated epoch's start.

        If there are none it does nothing, so that a learning rate that the user sets on a restart stays.
        """
        schedulers = self._schedulers()
        reload = reloader(schedulers, internals.prepared_optimizers(self._accelerator))

        def steps() -> list[Any]:
            return [one.state_dict().get("last_epoch") for one in schedulers]

        before = steps()
        return lambda: None if steps() == before else reload()

    def _begin_batch(self, batch: Any) -> None:
        self._undo_repeat.close()
        is_new_batch, is_new_epoch = self._loop.begin_batch()
        if is_new_epoch or not self.trains:
            self.trains = True
            self.find_metrics(variables := users_variables())
            self._loop.find_others(variables)
        if is_new_batch:
            self.note(self._describe())
            self.check_host(batch, self._core.batches_trained)

    def _position(self, is_training: bool) -> Position | None:
        if (position := self._describe()) is not None and not is_training and self._loop.is_past_a_batch():
            position.caveat = _BODY_CUT_SHORT
        return position

    def _schedulers(self) -> list[Any]:
        registered = [one for one in self._users_objects().values() if isinstance(one, _SCHEDULERS)]
        return [*internals.prepared_schedulers(self._accelerator), *registered]

    def _schedules_now(self, epoch: int) -> dict[int, Any]:
        """This is empty unless they are plain data. Others are loaded again once the run has caught up."""
        schedules = {
            "schedulers": [one.state_dict() for one in self._schedulers()],
            "groups": settings_of(internals.prepared_optimizers(self._accelerator)),
        }
        is_plain = _PLAIN.issuperset(map(type, tree_leaves(schedules)))
        return {epoch: copy.deepcopy(schedules)} if is_plain else {}

    def _set_back(self, schedules: Mapping[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers(), schedules["schedulers"], strict=False):
            scheduler.load_state_dict(state)
            internals.allow_step(scheduler)
        groups = (
            group for one in internals.prepared_optimizers(self._accelerator) for group in one.param_groups
        )
        for group, settings in zip(groups, schedules["groups"], strict=False):
            group.update(settings)

    def _save(self, record: dict[str, Any], group: ControlGroup, path: Path) -> None:
        accelerator, is_alone = self._accelerator, self._ranks.is_saving_alone
        with (
            _only_this_folder(accelerator),
            internals.as_main_process(accelerator) if is_alone else nullcontext(),
        ):
            # Unlike safetensors, `torch.save` copies nothing, and fails with an error when memory is short.
            group.together(lambda: type(accelerator).save_state(accelerator, path, safe_serialization=False))
        if group.rank == 0:
            save(self._with_guard_state(record), path / RECORD_FILE)

    def _with_guard_state(self, record: dict[str, Any]) -> dict[str, Any]:
        first = record["ranks"][0]
        repeats_an_end = record["reached"] is not None and first["epoch"] in self._schedules
        schedules = self._schedules if repeats_an_end else {}
        return record | {"guard": self._guard_state(first["batches_trained"]), "schedules": schedules}


def resume_without_guard(accelerator: Any, path: Path, loader: Any) -> RestOfEpoch:
    """Call `load_state`, and `skip_first_batches` if a guard has recorded how many there were."""
    if not (path / RECORD_FILE).is_file():
        accelerator.load_state(os.fspath(path))
        return RestOfEpoch(loader, 0, 0, loader.__iter__)
    saved = Resumption(_read_record(path), 0, 1, None).first
    with _only_this_folder(accelerator):
        accelerator.load_state(os.fspath(path))
    accelerator.step = saved["window"]
    iteration, index = saved["place"] or (0, None)
    has_ended = saved["place"] is not None and index is None
    done = 0 if index is None else index + saved["done"]
    rest = accelerator.skip_first_batches(loader, done)
    loader.set_epoch(iteration + has_ended + 1)
    rest.set_epoch(iteration + has_ended)
    return RestOfEpoch(loader, saved["epoch"] + has_ended, done, rest.__iter__)


def skip_taken_numbers(accelerator: Any) -> None:
    """Accelerate numbers its checkpoints from 0 in every start, and refuses a number that is taken."""
    if (directory := _numbered_directory(accelerator)) is not None and os.path.isdir(directory):
        configuration = accelerator.project_configuration
        configuration.iteration = max(
            configuration.iteration, max(_numbers_in(directory).values(), default=-1) + 1
        )


def _numbered_directory(accelerator: Any) -> str | None:
    configuration = accelerator.project_configuration
    is_numbered = configuration.automatic_checkpoint_naming and configuration.project_dir is not None
    return os.path.join(configuration.project_dir, "checkpoints") if is_numbered else None


def _numbers_in(directory: str | Path) -> dict[str, int]:
    return {match[0]: int(match[1]) for match in map(_NUMBERED.fullmatch, os.listdir(directory)) if match}


@contextmanager
def _only_this_folder(accelerator: Any) -> Iterator[None]:
    """Automatic naming would delete earlier checkpoints, and the loaders' states are a batch ahead."""
    unnamed = dataclasses.replace(accelerator.project_configuration, automatic_checkpoint_naming=False)
    with patched(accelerator, "project_configuration", unnamed), internals.without_loaders(accelerator):
        yield


def _keep_at_most(limit: int, newest: Path) -> None:
    """Delete what cannot be resumed from, and then the oldest. The last whole checkpoint always stays."""
    whole = [Path(one.path).name for one in checkpoints_in(str(newest.parent))]
    numbers = _numbers_in(newest.parent)
    names = sorted(numbers, key=lambda name: (name == newest.name, name in whole, numbers[name]))
    for name in names[: -max(limit, 1)]:
        if name not in whole[-1:]:
            (newest.parent / name / RECORD_FILE).unlink(missing_ok=True)  # A kill may leave half of the rest.
            shutil.rmtree(newest.parent / name, ignore_errors=True)


def _read_record(path: Path) -> Any:
    if not (path / RECORD_FILE).is_file():
        raise ValueError(
            f"{path} has no {RECORD_FILE}, so no guard wrote it, or its writer was killed. Pass what "
            "`last_checkpoint` returns, or load other checkpoints with `accelerator.load_state`."
        )
    return torch.load(path / RECORD_FILE, map_location="cpu", weights_only=True)
