"""Adds the guard's state and record to each of the Trainer's checkpoints, and writes one at a stop."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover
from oomguard.guard import BaseGuard
from oomguard.integrations.accelerate.guard import inner_optimizer
from oomguard.integrations.transformers.internals import Internals, Place
from oomguard.integrations.transformers.position import TrainPosition, is_users
from oomguard.options import Options
from oomguard.patching import patched
from oomguard.reporting.journal import Journal
from oomguard.resume.adapter import Adapter
from oomguard.resume.finding import RECORD_FILE, TRAINERS_STATE_FILE
from oomguard.resume.keeper import Keeper
from oomguard.resume.labels import Label
from oomguard.resume.publishing import Written, publish
from oomguard.resume.record import Resumption, save
from oomguard.resume.stop import Stops

_RECORD = "window"
_NOT_WANTED = 'save_strategy is "no" and no checkpoint_dir is set'


class TrainerAdapter(Adapter):
    """A checkpoint is one of the Trainer's own with one more file, which is written last."""

    def __init__(
        self, trainer: Any, guard: BaseGuard, journal: Journal, options: Options, trains: bool
    ) -> None:
        self._trainer, self._guard, self.journal, self.trains = trainer, guard, journal, trains
        self._internals = Internals(trainer)
        self.keeper = Keeper(self, options.checkpoint_dir)
        self.stops = Stops(self.keeper, options.host_limit)
        self._position = TrainPosition(trainer, self.keeper)
        self._latest: tuple[str, object] | None = None  # The newest ordinary checkpoint, and its place.
        self._batches, self._is_writing = 0, False

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            closing(self.keeper),
            self._position.following(),
            self._internals.saving_through(self._save),
            self._internals.starting_at(self._start),
            self._internals.after_loading(self._load),
        ):
            yield

    def before_training(self, batch: Any) -> None:
        self._position.before_training_step()
        self._batches += 1
        self.stops.before_training(batch, self._batches)

    # The keeper calls these.

    def model(self) -> nn.Module:
        model: nn.Module = self._trainer.model_wrapped
        return model

    def optimizers(self) -> Sequence[Optimizer]:
        return [inner_optimizer(self._trainer.optimizer)]

    def step_number(self) -> int:
        return int(self._trainer.state.global_step)

    def owners(self) -> Mapping[str, object]:
        callbacks = (one for one in self._trainer.callback_handler.callbacks if is_users(type(one)))
        return {type(one).__name__: one for one in callbacks}

    def loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def bytes_to_save(self) -> int:
        """safetensors copies all the weights that it saves at once."""
        return sum(one.numel() * one.element_size() for one in self.model().parameters() if one.requires_grad)

    def directory(self) -> str:
        if self._trainer.args.save_strategy == "no":
            raise CannotRecover(_NOT_WANTED)
        return self._internals.output_directory()

    def write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Written:
        entries = self.keeper.lineage.entry() | label.entry() | {_RECORD: record}
        with self._internals.saving_alone() if self.stops.ranks.is_saving_alone else nullcontext():
            if self._latest != (path := os.path.abspath(self._path_in(directory)), self._place()):
                return publish(directory, os.path.basename(path), label, partial(self._write, entries), group)
            # The ranks wait for each other, or the launcher would end the writer when another raises.
            group.together(partial(self._write_state, path, entries))  # That is all that has changed.
        return Written(path)

    def _write(self, entries: dict[str, Any], path: Path) -> None:
        self._trainer.model.zero_grad()  # Gradients are not saved, and saving may need the room.
        with patched(self, "_is_writing", True):
            self._internals.save_checkpoint(str(path.parent))
        if self.stops.ranks.is_saving_alone and not any(path.rglob("*model*")):
            raise CannotRecover("the Trainer saved no weights on this rank, and the first is in a step")
        self._write_state(str(path), entries)

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_writing or self._trainer.args.save_only_model:
            return original(*args, **kwargs)
        directory, is_writer = self._internals.output_directory(), self._trainer.args.should_save
        path = self._path_in(directory)
        for name in (RECORD_FILE, TRAINERS_STATE_FILE) if is_writer else ():
            Path(path, name).unlink(missing_ok=True)  # An earlier start's folder is not whole meanwhile.
        original(*args, **kwargs)
        entries, record = self.keeper.before_saving(self._position.of_a_save, [directory], is_writer)
        self._latest = os.path.abspath(path), self._place()
        if os.path.isdir(path):  # A subclass may save elsewhere.
            self._write_state(path, entries | {_RECORD: record})

    def _write_state(self, checkpoint: str, entries: dict[str, Any]) -> None:
        """The state has a file of its own, which a Trainer without a guard never opens."""
        if self._trainer.args.should_save:
            draft = Path(checkpoint, f".{RECORD_FILE}.{self._trainer.args.process_index}")
            save(self._guard.state_dict() | entries, draft)
            try:
                draft.replace(draft.with_name(RECORD_FILE))
            except OSError:  # A mounted bucket cannot rename.
                shutil.copyfile(draft, draft.with_name(RECORD_FILE))

    def _start(self, checkpoint: str | None, length: int, reckoned: Place) -> Place:
        resumption = None if checkpoint is None else self._resumption_in(_state_in(checkpoint))
        return self._position.start(resumption, length, reckoned)

    def _load(self, checkpoint: str) -> None:
        self.keeper.resumed_from = self.keeper.resumed_from or str(checkpoint)
        if state := _state_in(checkpoint):
            self._guard.load_state_dict(state)
            self.keeper.load_lineage(state)
            self._position.resumption = self._resumption_in(state)

    def _resumption_in(self, state: Mapping[str, Any]) -> Resumption | None:
        if (record := state.get(_RECORD)) and record["ranks"]:
            args = self._trainer.args
            return Resumption(record, args.process_index, args.world_size, self.journal)
        return None

    def _path_in(self, directory: str) -> str:
        return os.path.join(directory, f"checkpoint-{self.step_number()}")

    def _place(self) -> object:
        """An evaluation adds to the log, and may step a scheduler."""
        return len(self._trainer.state.log_history)


def _state_in(checkpoint: str) -> Any:
    path = os.path.join(checkpoint, RECORD_FILE)
    return torch.load(path, map_location="cpu", weights_only=True) if os.path.exists(path) else {}
