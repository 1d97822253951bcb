"""A Transformers run writes its last checkpoint here, and keeps the guard's state in every checkpoint."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.internals import Internals
from oomguard.options import Options
from oomguard.resuming.checkpoint import Written
from oomguard.resuming.stop_handler import StopHandler

# The state has a file of its own, which a Trainer without a guard never opens.
STATE_FILE = "oomguard.pt"


class TrainerStopHandler(StopHandler):
    """This stop handler writes one of the Trainer's usual checkpoints, and adds the guard's state to each."""

    def __init__(self, trainer: Any, guard: BaseGuard, options: Options, trains: bool) -> None:
        super().__init__(
            options.host_limit, lambda: trainer.model_wrapped, lambda: trainer.state.global_step, trains
        )
        self._trainer, self._guard, self._directory = trainer, guard, options.checkpoint_dir
        self._internals = Internals(trainer)
        self._latest: dict[int, str] = {}  # The path of the last checkpoint, under its step.
        self._stepped_at: int | None = None

    def following_checkpoints(self) -> AbstractContextManager[None]:
        return self._internals.following_checkpoints(self._save_state, self._load_state)

    def optimizer_has_stepped(self, optimizers: Sequence[Optimizer]) -> None:
        self._stepped_at = self._step_number()
        self.mark_weights(optimizers)

    def hook_obstacle(self) -> str | None:
        if self._stepped_at == self._step_number():
            return "the optimizer had made a step that the Trainer and its scheduler had not yet counted"
        return super().hook_obstacle()

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        if self._trains and (self._directory or self._trainer.args.save_strategy != "no"):
            super().on_stop(error, obstacle)

    def _write_checkpoint(self) -> Written:
        """The weights are those of the last optimizer step, and a resumed run redoes the open window."""
        # The ranks wait for each other, or the launcher would end the one that writes when another raises.
        return Written(self.control_group.together(self._write))

    def _loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def _write(self) -> str:
        directory, existing = self._directory, self._latest.get(self._step_number())
        if existing is not None and directory in (None, os.path.dirname(existing)):
            return existing  # Writing over a good checkpoint of this very step could only damage it.
        self._trainer.model.zero_grad()  # Gradients are not saved, and saving may need the room.
        return self._internals.save_checkpoint(directory)

    def _save_state(self, checkpoint: str) -> None:
        self._latest = {self._step_number(): checkpoint}
        if self._trainer.args.should_save:
            torch.save(self._guard.state_dict(), os.path.join(checkpoint, STATE_FILE))

    def _load_state(self, checkpoint: str) -> None:
        self._latest = {self._step_number(): os.fspath(checkpoint)}
        path = os.path.join(checkpoint, STATE_FILE)
        if os.path.exists(path):
            self._guard.load_state_dict(torch.load(path, weights_only=True))
