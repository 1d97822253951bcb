"""A Transformers run writes its last checkpoint here, and keeps the guard's state in every checkpoint."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.internals import Internals
from oomguard.options import Options
from oomguard.resuming.checkpoint import save
from oomguard.resuming.finding import RECORD_FILE
from oomguard.resuming.labels import Label
from oomguard.resuming.publishing import Written, publish
from oomguard.resuming.stop_handler import StopHandler


class TrainerStopHandler(StopHandler):
    """This stop handler writes one of the Trainer's usual checkpoints, and adds the guard's state to each."""

    def __init__(self, trainer: Any, guard: BaseGuard, options: Options, trains: bool) -> None:
        super().__init__(
            options.host_limit, lambda: trainer.model_wrapped, lambda: trainer.state.global_step, trains
        )
        self._trainer, self._guard, self._directory = trainer, guard, options.checkpoint_dir
        self._internals = Internals(trainer)
        self._latest: dict[
            int, str
        ] = {}  # The path of this run's newest ordinary checkpoint, under its step.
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
        if self._trains and self._target_directory() is not None:
            super().on_stop(error, obstacle)

    def _target_directory(self) -> str | None:
        saves = self._trainer.args.save_strategy != "no"
        return self._directory or (self._internals.output_directory() if saves else None)

    def _counters(self) -> object:
        return self._step_number()

    def _write_checkpoint(self, directory: str, label: Label) -> Written:
        """The weights are those of the last optimizer step, and a resumed run redoes the open window."""
        step, group = self._step_number(), self.control_group
        existing = self._latest.get(step)
        if existing is None or os.path.dirname(existing) != os.path.abspath(directory):
            return publish(directory, f"checkpoint-{step}", label, partial(self._write, label), group)
        # The ranks wait for each other, or the launcher would end the one that writes when another raises.
        group.together(lambda: self._write_state(existing, label.entry()))  # That is all that it lacks.
        return Written(existing)

    def _loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def _write(self, label: Label, path: Path) -> None:
        self._trainer.model.zero_grad()  # Gradients are not saved, and saving may need the room.
        self._internals.save_checkpoint(str(path.parent))
        self._write_state(str(path), label.entry())

    def _save_state(self, checkpoint: str) -> None:
        self._latest = {self._step_number(): os.path.abspath(checkpoint)}
        self._write_state(checkpoint, {})

    def _write_state(self, checkpoint: str, label: dict[str, str]) -> None:
        """The state has a file of its own, which a Trainer without a guard never opens."""
        if self._trainer.args.should_save:
            draft = Path(checkpoint, f".{RECORD_FILE}.{self._trainer.args.process_index}")
            save(self._guard.state_dict() | self.lineage.entry() | label, draft)
            draft.replace(draft.with_name(RECORD_FILE))

    def _load_state(self, checkpoint: str) -> None:
        path = os.path.join(checkpoint, RECORD_FILE)
        if os.path.exists(path):
            state = torch.load(path, weights_only=True)
            self._guard.load_state_dict(state)
            self.lineage.load(state)
