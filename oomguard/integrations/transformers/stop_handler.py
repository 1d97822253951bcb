"""The guard's state in the Trainer's checkpoints, the host's limit, and a stopped run's last checkpoint."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.internals import Internals
from oomguard.options import Options
from oomguard.resuming.stop_handler import HostStop, Written, forgo_checkpoint, write_checkpoint

# A file of its own, which a Trainer without a guard never opens.
STATE_FILE = "oomguard.pt"


class TrainerStopHandler:
    def __init__(self, trainer: Any, guard: BaseGuard, options: Options, training: bool) -> None:
        self._trainer, self._guard, self._options, self._training = trainer, guard, options, training
        self._internals = Internals(trainer)
        self._latest: dict[int, str] = {}  # The path of the last checkpoint, under its step.

    def following_checkpoints(self) -> AbstractContextManager[None]:
        return self._internals.following_checkpoints(self._save_state, self._load_state)

    def before_training(self, batch: Any) -> None:
        if self._host is not None:
            self._host.before_training(self._trainer.state.global_step, batch, self._control_group)

    def before_evaluation(self, batch: Any) -> None:
        if self._host is not None:
            control_group = self._control_group if self._training else None
            self._host.before_evaluation(self._trainer.state.global_step, batch, control_group)

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        """The weights are those of the last optimizer step, and a resumed run redoes the open window."""
        saves = self._options.checkpoint_dir or self._trainer.args.save_strategy != "no"
        if not (self._training and saves):
            return
        if obstacle is None:
            # Together, or the launcher would end the rank that writes as soon as another has raised.
            write_checkpoint(error, lambda: Written(self._control_group.together(self._write)))
        else:
            forgo_checkpoint(error, obstacle)

    @cached_property
    def _host(self) -> HostStop | None:
        limit = self._options.host_limit
        return None if limit is None else HostStop(limit, self._trainer.model, self.on_stop, self._loaders)

    @cached_property
    def _control_group(self) -> ControlGroup:
        return ControlGroup(self._trainer.model_wrapped)

    def _loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def _write(self) -> str:
        directory, existing = self._options.checkpoint_dir, self._latest.get(self._trainer.state.global_step)
        if existing is not None and directory in (None, os.path.dirname(existing)):
            return existing  # Writing over a good checkpoint of this very step could only damage it.
        self._trainer.model.zero_grad()  # They are not saved, and saving may need the room.
        return self._internals.save_checkpoint(directory)

    def _save_state(self, checkpoint: str) -> None:
        self._latest = {self._trainer.state.global_step: checkpoint}
        if self._trainer.args.should_save:
            torch.save(self._guard.state_dict(), os.path.join(checkpoint, STATE_FILE))

    def _load_state(self, checkpoint: str) -> None:
        self._latest = {self._trainer.state.global_step: os.fspath(checkpoint)}
        path = os.path.join(checkpoint, STATE_FILE)
        if os.path.exists(path):
            self._guard.load_state_dict(torch.load(path, weights_only=True))
