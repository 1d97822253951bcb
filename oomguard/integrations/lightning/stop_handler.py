"""A Lightning run writes its last checkpoint here. The callbacks of one Trainer share one handler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from oomguard.caveats import Caveat
from oomguard.core import Core
from oomguard.errors import OutOfRemedies
from oomguard.integrations.lightning.internals.fit_loop import FitLoop
from oomguard.integrations.lightning.position import EpochPosition
from oomguard.introspection.objects import class_names
from oomguard.memory.host_tensors import keep_reserve
from oomguard.options import is_url
from oomguard.reporting.journal import Journal
from oomguard.resuming.checkpoint import HALF_DONE, Resumption, file_name, make_record, save
from oomguard.resuming.labels import LINEAGE_KEY, Label
from oomguard.resuming.publishing import Written, publish, unique_name
from oomguard.resuming.stop_handler import StopHandler
from oomguard.resuming.windows import STEP_WAS_PENDING, ResumePlace, WindowStart

KEY = "oomguard"
# These write what `torch.save` does, but build it in memory first or finish too late, so they are bypassed.
_PLAIN_PLUGINS = ("TorchCheckpointIO", "AsyncCheckpointIO")

_HOOKS_RUN_AGAIN = Caveat(
    "resume_unchecked", "The run stopped between two epochs, and the hooks there run again."
)
_NO_EPOCH = "the run stopped in a hook outside any epoch, where only Lightning's own state is saved."
_NOT_WANTED = "the Trainer's checkpointing is off and no checkpoint_dir is set"
_OWN_FETCHING = "`training_step(dataloader_iter)` fetches its own batches, so their place is not known."
_EPOCH_METRIC = (
    "a scheduler or a callback monitors a training metric of the whole epoch, which one rank cannot compute "
    "alone. This once, it gets the last batch's value."
)
_SWAPPED = (
    "the run stopped in validation, for which a hook had changed the weights (as for a moving average). "
    "The checkpoint holds them as they were changed."
)


class LightningStopHandler(StopHandler):
    """This stop handler writes a Lightning checkpoint, with a record for resuming in mid-epoch.

    Attributes:
        core, journal: Those of `OOMGuard`, if the Trainer has one.
    """

    def __init__(self, trainer: Any, host_limit: int | str | None, directory: str | None) -> None:
        fits = trainer.state.fn == "fit"
        super().__init__(host_limit, lambda: trainer.strategy.model, lambda: trainer.global_step, fits)
        self._trainer, self._loop, self._directory = trainer, FitLoop(trainer), directory
        self.core: Callable[[], Core] | None = None
        self.journal: Journal | None = None
        self._module = trainer.lightning_module
        self._patches = ExitStack()
        self._may_write = fits and (directory is not None or trainer.checkpoint_callback is not None)
        self.position = EpochPosition(trainer, self._may_write, self._patches)
        self._work_before_batch = (0, 0)
        if self._may_write:
            keep_reserve()
            self._patches.enter_context(self._loop.before_validation(self._validation_starts))
            self._patches.enter_context(self._loop.before_epoch_hooks(self._edge_is_reached))

    def close(self) -> None:
        self._patches.close()

    def load(self, checkpoint: dict[str, Any]) -> None:
        if LINEAGE_KEY in checkpoint or KEY in checkpoint or "OOMGuard" in checkpoint.get("callbacks", ()):
            self.lineage.load(checkpoint)
        if self._trains and KEY in checkpoint:
            rank, count = self._trainer.global_rank, self._trainer.world_size
            self.position.load(checkpoint, Resumption(checkpoint[KEY], rank, count, self.journal))

    def fit_starts(self) -> None:
        if self._host_limit is not None:
            _ = self.control_group  # It is built here, where all ranks have built the same groups so far.

    def before_training(self, batch: Any) -> None:
        if self._may_write:
            self._work_before_batch = self._work_done()
        super().before_training(batch)

    def mark(self) -> None:
        if self._may_write:
            self.mark_weights(self._trainer.optimizers)

    def hook_obstacle(self) -> str | None:
        if not self._may_write:
            return _NOT_WANTED
        self._undo_validation_hooks()
        return super().hook_obstacle()

    def on_stop(self, error: OutOfRemedies, obstacle: str | None = None) -> None:
        if not self._trains:
            return
        # Lightning cannot load a sharded checkpoint whose optimizers have no state yet.
        is_early = self._loop.edge == "start" or not self._saves_one_file()
        if self._trainer.sanity_checking or (self._trainer.global_step == 0 and is_early):
            obstacle = obstacle or "training had not begun"
        elif self._target_directory() is None:
            obstacle = obstacle or _NOT_WANTED
        super().on_stop(error, obstacle)

    def _validation_starts(self) -> None:
        self.mark()
        self.position.note_rng_state()
        self.note_window()

    def _edge_is_reached(self) -> None:
        self.position.note_rng_state()
        self.note_window()

    def _target_directory(self) -> str | None:
        return self._directory or getattr(self._trainer.checkpoint_callback, "dirpath", None)

    def _counters(self) -> object:
        trainer, loop = self._trainer, self._loop
        stage = loop.is_in_epoch, trainer.validating, *filter(None, [loop.edge])
        return trainer.global_step, trainer.current_epoch, loop.batches.processed, stage

    def _write_checkpoint(self, directory: str, label: Label) -> Written:
        name, checkpoint = file_name(self._step_number(), ".ckpt"), self._checkpoint()
        # A strategy saves only on the first rank.
        saver = (
            self._trainer.strategy.checkpoint_io if self._ranks.is_saving_alone else self._trainer.strategy
        )
        checkpoint.update(label.entry())
        strategy, caveat = self._trainer.strategy, checkpoint[KEY]["caveat"]
        has_own_plugin = type(strategy.checkpoint_io).__name__ not in _PLAIN_PLUGINS
        if is_url(directory) and has_own_plugin and self._saves_one_file():  # It may take nothing but URLs.
            url = f"{directory.rstrip('/')}/{unique_name(name, label)}"
            self.control_group.together(lambda: saver.save_checkpoint(checkpoint, url))
            return Written(url, caveat)

        def write(path: Path) -> Any:
            if has_own_plugin or not self._saves_one_file():
                saver.save_checkpoint(checkpoint, path)
            elif self._trainer.is_global_zero or self._ranks.is_saving_alone:
                save(checkpoint, path)
            return caveat

        return publish(directory, name, label, write, self.control_group)

    def _saves_one_file(self) -> bool:
        return bool(type(self._trainer.strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint")

    def _repeats_windows(self) -> bool:
        return self._may_write and super()._repeats_windows()

    def _has_position(self) -> bool:
        return (self._loop.is_in_epoch or self._loop.edge is not None) and not self._loop.step_fetches

    def _stage_between_windows(self, latest: WindowStart | None) -> str | None:
        trainer, batches = self._trainer, self._loop.batches
        is_in_batch = trainer.training and batches.started != batches.completed
        if not self._has_position() or is_in_batch:
            return None
        if latest is None or self._loop.edge is not None:
            return "fit"
        then = latest.place.shared
        is_open = then["step"] == trainer.global_step and then["batches"] != batches.processed
        return None if is_open and then["edge"] is None else "fit"

    def _place(self) -> ResumePlace:
        trainer, loop, edge = self._trainer, self._loop, self._loop.edge
        redo, batches = trainer.training and edge is None, loop.batches.processed
        shared = {"step": trainer.global_step, "batches": batches, "edge": edge, "redo": redo}
        place = ResumePlace(self.position.describe(redo, may_sync=False), shared)
        epoch_is_over = edge == "end" or (trainer.validating and loop.is_last_batch)
        latest = self._windows.latest if self._windows else None
        if latest is None or latest.place.shared["step"] == trainer.global_step:
            is_closed = epoch_is_over or edge is not None or batches % trainer.accumulate_grad_batches == 0
            place.follows_a_step = self._module.automatic_optimization and is_closed
        if self.position.pending_step is not None:
            place.caveat = STEP_WAS_PENDING
        elif epoch_is_over and loop.monitors_an_epoch_metric():
            place.caveat = _EPOCH_METRIC
        return place

    def _start_to_repeat(self) -> WindowStart | None:
        return super()._start_to_repeat() if self._has_position() else None

    def _checkpoint(self) -> dict[str, Any]:
        if self._loop.edge is not None and self.journal is not None:
            self.journal.add(_HOOKS_RUN_AGAIN)
        if (start := self._start_to_repeat()) is not None:
            self._undo_validation_hooks()
            shared = start.place.shared
            return self._loop.dump(shared["redo"], shared["batches"]) | {KEY: self._record_at(start)}
        trainer, batches, in_epoch = self._trainer, self._loop.batches, self._loop.is_in_epoch
        no_position = _OWN_FETCHING if self._loop.step_fetches else None
        if self._loop.edge is None:
            no_position = no_position if in_epoch else _NO_EPOCH
        redo = in_epoch and trainer.training and batches.processed == batches.completed
        unstepped, caveat = self._unfinished_work() if redo else (None, self._undo_validation_hooks())
        if self._ranks.is_saving_alone:  # With no position, and without the other ranks' gradients.
            group = self.control_group
            record = make_record(self._module, [], group, dict, with_gradients=False, caveat=no_position)
            record["ranks"] *= self._ranks.count
            return self._loop.dump(redo, batches.processed) | {KEY: record}
        in_window = in_epoch and batches.processed % trainer.accumulate_grad_batches > 0
        keeps_gradients = unstepped is not None or in_window or not self._module.automatic_optimization
        checkpoint = self.control_group.together(lambda: self._loop.dump(redo, batches.processed))
        checkpoint[KEY] = make_record(
            self._module,
            trainer.optimizers,
            self.control_group,
            lambda: self.position.describe(redo)() if no_position is None else {},
            with_gradients=keeps_gradients and caveat != HALF_DONE,
            unstepped=unstepped,
            caveat=no_position or caveat,
        )
        return checkpoint

    def _unfinished_work(self) -> tuple[Any, str | None]:
        """Return the optimizer whose step alone is missing, or why the batch cannot be redone exactly."""
        batches, pending = self._loop.batches, self.position.pending_step
        if pending is not None and (due := pending.take_over()) is not None:
            return due, None
        if batches.started == batches.processed or self._work_done() == self._work_before_batch:
            return None, None
        unstepped = self.core().unstepped if self.core else None
        if unstepped is None or self._trainer.global_step != self._work_before_batch[0]:
            return None, HALF_DONE
        return unstepped, None

    def _work_done(self) -> tuple[int, int]:
        return self._trainer.global_step, self.core().batches_trained if self.core else 0

    def _undo_validation_hooks(self) -> str | None:
        """Undo what validation's hooks did. Return a caveat if the weights still differ from training's."""
        if not self._trainer.validating or self._weights is None:
            return None
        self._loop.leave_evaluation_mode()  # In case this very module is resumed.
        for callback in self._trainer.callbacks:
            if "WeightAveraging" in class_names(callback) and self._weights.has_changed():
                callback.on_validation_epoch_end(self._trainer, self._module)  # Swaps them back.
        return _SWAPPED if self._weights.has_changed() else None

    def _loaders(self) -> list[Any]:
        return self._loop.loaders
