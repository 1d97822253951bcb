"""A Transformers run writes its last checkpoint here, and keeps the guard's state in every checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from oomguard.errors import CannotRecover, OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.internals import Internals
from oomguard.options import Options
from oomguard.reporting.journal import Journal
from oomguard.resuming.checkpoint import Resumption, make_record, save
from oomguard.resuming.finding import RECORD_FILE
from oomguard.resuming.labels import Label
from oomguard.resuming.publishing import Written, publish
from oomguard.resuming.randomness import Generators, storable
from oomguard.resuming.stop_handler import StopHandler
from oomguard.resuming.windows import ResumePlace, WindowStart

_RECORD = "window"
_NOT_WANTED = 'save_strategy is "no" and no checkpoint_dir is set'


class TrainerStopHandler(StopHandler):
    """This stop handler writes one of the Trainer's usual checkpoints, and adds the guard's state to each."""

    def __init__(
        self, trainer: Any, guard: BaseGuard, journal: Journal, options: Options, trains: bool
    ) -> None:
        super().__init__(
            options.host_limit, lambda: trainer.model_wrapped, lambda: trainer.state.global_step, trains
        )
        self._trainer, self._guard, self._directory = trainer, guard, options.checkpoint_dir
        self._internals, self._journal = Internals(trainer), journal
        self._latest: dict[int, str] = {}  # This run's newest ordinary checkpoint, under its step.
        self._stepped_at: int | None = None
        self._is_training = False  # Whether the last batch was one of training.
        self._resumption: Resumption | None = None

    @contextmanager
    def following_checkpoints(self) -> Iterator[None]:
        with (
            self._internals.following_checkpoints(self._save_state, self._load_state),
            self._internals.after_loading_rng_state(self._restore_rng_state),
        ):
            yield

    def before_training(self, batch: Any) -> None:
        if self._resumption is not None:
            if self._resumption.own["is_at_batch"]:
                self._restore_rng_state()  # Again, since opening an epoch's loader draws a number.
            self._resumption.warn_of_caveats()
        self._is_training, self._resumption = True, None
        super().before_training(batch)

    def before_evaluation(self, batch: Any) -> None:
        self._is_training = False
        self.note_window()
        super().before_evaluation(batch)

    def mark_weights(self, optimizers: Sequence[Optimizer]) -> None:
        if self._target_directory() is not None:
            super().mark_weights(optimizers)

    def optimizer_has_stepped(self, optimizers: Sequence[Optimizer]) -> None:
        self._stepped_at = self._step_number()
        self.mark_weights(optimizers)

    def hook_obstacle(self) -> str | None:
        if self._target_directory() is None:
            return _NOT_WANTED
        if self._stepped_at == self._step_number():
            return "the optimizer had made a step that the Trainer and its scheduler had not yet counted"
        return super().hook_obstacle()

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        if not self._trains:
            return
        if self._target_directory() is None:
            obstacle = obstacle or _NOT_WANTED
        super().on_stop(error, obstacle)

    def _target_directory(self) -> str | None:
        saves = self._trainer.args.save_strategy != "no"
        return self._directory or (self._internals.output_directory() if saves else None)

    def _counters(self) -> object:
        return self._step_number()

    def _write_checkpoint(self, directory: str, label: Label) -> Written:
        """The weights are those of the last optimizer step, and a resumed run redoes the open window."""
        step, group, record = self._step_number(), self.control_group, self._record()
        existing, entries = self._latest.get(step), label.entry() | {_RECORD: record}
        with self._internals.saving_alone() if self._ranks.is_saving_alone else nullcontext():
            if existing is None or os.path.dirname(existing) != os.path.abspath(directory):
                written = publish(
                    directory, f"checkpoint-{step}", label, partial(self._write, entries), group
                )
            else:
                # The ranks wait for each other, or the launcher would end the writer when another raises.
                group.together(lambda: self._write_state(existing, entries))  # That is all that it lacks.
                written = Written(existing)
        return written._replace(caveat=record and record["caveat"])

    def _record(self) -> Any:
        """Each rank's RNG state at the start of the open window, if a window has begun."""
        if (start := self._start_to_repeat()) is not None:
            return self._record_at(start)
        latest = self._windows.latest if self._windows else None
        if latest is None:
            return None
        return make_record(self._model(), [], self.control_group, latest.place.own, with_gradients=False)

    def _repeats_windows(self) -> bool:
        return self._trains

    def _stage_between_windows(self, latest: WindowStart | None) -> str | None:
        stage = "training" if self._is_training else "evaluation"
        if latest is None or latest.counters != self._step_number():
            return stage
        return None if latest.place.shared["is_at_batch"] else stage

    def _place(self) -> ResumePlace:
        random, shared = Generators(self._trainer.args.device).capture(), {"is_at_batch": self._is_training}
        return ResumePlace(lambda: shared | {"random": storable(random)}, shared)

    def _restore_rng_state(self) -> None:
        if self._resumption is not None:
            Generators(self._trainer.args.device).restore(self._resumption.own["random"])

    def _loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def _write(self, entries: dict[str, Any], path: Path) -> None:
        self._trainer.model.zero_grad()  # Gradients are not saved, and saving may need the room.
        self._internals.save_checkpoint(str(path.parent))
        if self._ranks.is_saving_alone and not any(path.rglob("*model*")):
            raise CannotRecover("the Trainer saved no weights on this rank, and the first is in a step")
        self._write_state(str(path), entries)

    def _save_state(self, checkpoint: str) -> None:
        self._latest = {self._step_number(): os.path.abspath(checkpoint)}
        self._write_state(checkpoint, {})

    def _write_state(self, checkpoint: str, entries: dict[str, Any]) -> None:
        """The state has a file of its own, which a Trainer without a guard never opens."""
        if self._trainer.args.should_save:
            draft = Path(checkpoint, f".{RECORD_FILE}.{self._trainer.args.process_index}")
            save(self._guard.state_dict() | self.lineage.entry() | entries, draft)
            draft.replace(draft.with_name(RECORD_FILE))

    def _load_state(self, checkpoint: str) -> None:
        path = os.path.join(checkpoint, RECORD_FILE)
        if os.path.exists(path):
            state = torch.load(path, weights_only=True)
            self._guard.load_state_dict(state)
            self.lineage.load(state)
            if (record := state.get(_RECORD)) and record["ranks"]:
                args = self._trainer.args
                self._resumption = Resumption(record, args.process_index, args.world_size, self._journal)
