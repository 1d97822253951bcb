"""The guard's state in the Trainer's checkpoints, and the last checkpoint of a run that must stop."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.internals import Internals
from oomguard.stopping import write_checkpoint

# A file of its own, which a Trainer without a guard never opens.
STATE_FILE = "oomguard.pt"


class Checkpoints:
    def __init__(self, trainer: Any, guard: BaseGuard, directory: str | None) -> None:
        self._trainer, self._guard, self._directory = trainer, guard, directory
        self._internals = Internals(trainer)
        self._latest: dict[int, str] = {}  # The path of the last checkpoint, under its step.

    def followed(self) -> AbstractContextManager[None]:
        return self._internals.following_checkpoints(self._save_state, self._load_state)

    def on_stop(self, error: OutOfRemedies, obstacle: str | None) -> None:
        """The weights are those of the last optimizer step, and a resumed run redoes the open window."""
        if self._directory is not None or self._trainer.args.save_strategy != "no":
            write_checkpoint(error, obstacle, self._write)

    def _write(self) -> str:
        # Writing over a good checkpoint of this very step could only damage it.
        existing = self._latest.get(self._trainer.state.global_step)
        if existing is not None and self._directory in (None, os.path.dirname(existing)):
            return existing
        self._trainer.model.zero_grad()  # They are not saved, and saving may need the room.
        return self._internals.save_checkpoint(self._directory)

    def _save_state(self, checkpoint: str) -> None:
        self._latest = {self._trainer.state.global_step: checkpoint}
        if self._trainer.args.should_save:
            torch.save(self._guard.state_dict(), os.path.join(checkpoint, STATE_FILE))

    def _load_state(self, checkpoint: str) -> None:
        self._latest = {self._trainer.state.global_step: os.fspath(checkpoint)}
        path = os.path.join(checkpoint, STATE_FILE)
        if os.path.exists(path):
            self._guard.load_state_dict(torch.load(path, weights_only=True))
