"""This module adds the guard's record to each Lightning checkpoint, and writes one at a stop.

Without a guard, Lightning loads such a checkpoint, but does not return to the batch.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from oomguard.batches import tensors
from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover
from oomguard.integrations.lightning.internals import (
    NOT_THE_USERS,
    FitLoop,
    RunningHook,
    call_hook,
    key_of,
    may_allocate,
    muted,
    owners_of,
    running_hook,
)
from oomguard.integrations.lightning.position import FitPosition, FitRestart
from oomguard.objects import class_names
from oomguard.options import is_url
from oomguard.patching import patched, routed, weakly
from oomguard.resume.adapter import Adapter
from oomguard.resume.counters import schedules_of
from oomguard.resume.files import Label, Published, file_name, publish, save, unique_name
from oomguard.resume.formats import Resumption
from oomguard.resume.points import NOT_BEGUN, Position
from oomguard.resume.weights import WeightsMark
from oomguard.snapshot.files import FileWatch

KEY = "oomguard"
# These write what `torch.save` does, but build it in memory first or finish too late, so they are bypassed.
_PLAIN_PLUGINS = ("TorchCheckpointIO", "AsyncCheckpointIO")
# With the hooks that may undo what each has done, the likelier one first.
_VALIDATION_STARTS = {
    "on_validation_start": ("on_validation_end", "on_validation_epoch_end"),
    "on_validation_epoch_start": ("on_validation_epoch_end", "on_validation_end"),
}
_NOT_WANTED = "the Trainer's checkpointing is off and no checkpoint_dir is set"


class LightningAdapter(Adapter):
    """The callbacks of one Trainer share one adapter for each run."""

    def __init__(
        self,
        trainer: Any,
        directory: str | Literal[False] | None,
        host_limit: int | str | None,
        stops_early: bool,
    ) -> None:
        super().__init__(directory, host_limit, trainer.state.fn == "fit", stops_early)
        self._trainer, self._loop, self._patches = trainer, FitLoop(trainer), ExitStack()
        self._position: FitPosition | None = None
        self._restart: FitRestart | None = None
        self._without_position: Resumption | None = None
        self._failed_hook: RunningHook | None = None
        self._has_begun = self._is_writing = False
        self._swapper: tuple[Any, str] | None = None  # Whose hook has changed the weights for validation.
        self._around_start_hooks = self._patches.enter_context(ExitStack())
        if self.trains:  # The position's own patch goes around this one, and so notes its point first.
            self._patches.enter_context(self._loop.before_validation(weakly(self._before_validation)))
        if self.trains and (directory or trainer.checkpoint_callback is not None):
            self._position = FitPosition(trainer, self, self._patches)
        if self.trains and host_limit is not None:
            self._patches.enter_context(self._loop.on_batch("ready", weakly(self._check_host)))

    def close(self) -> None:
        self._patches.close()
        super().close()

    # The callbacks call these.

    def entries(self) -> dict[str, Any]:
        """Return what to add to a checkpoint that Lightning is saving."""
        if self._position is None or self._is_writing:
            return self._lineage.entry()
        trainer = self._trainer
        places = [str(one.dirpath) for one in trainer.checkpoint_callbacks if getattr(one, "dirpath", None)]
        entries, record = self._entries_for_save(self._position.of_a_save, places, trainer.is_global_zero)
        return entries if record is None else entries | {KEY: record}

    def load(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        if not self.trains or self._has_begun:  # A learning rate finder restores one in the middle of a run.
            return
        self._load_lineage(checkpoint)
        self.resumed_from = trainer.ckpt_path and str(trainer.ckpt_path)
        if KEY in checkpoint and "lr_schedulers" in checkpoint:
            resumption = Resumption(checkpoint[KEY], trainer.global_rank, trainer.world_size, self.journal)
            for saver in trainer.checkpoint_callbacks:
                self._keep_the_best(saver, checkpoint["callbacks"].get(saver.state_key, {}))
            if "stage" not in resumption.own:
                self._without_position = resumption
                return
            self._position = self._position or FitPosition(trainer, self, self._patches)
            self._restart = FitRestart(trainer, checkpoint, resumption, self._position, self)

    def training_starts(self) -> None:
        self._has_begun, restart, self._restart = True, self._restart, None
        if self._position is not None:
            self._position.training_starts()
        if restart is not None:
            restart.training_starts(self._patches)
        elif self._without_position is not None:
            self.return_to(self._without_position)
            self._without_position = None

    def was_interrupted(self, error: BaseException, place: str) -> None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        self._failed_hook = running_hook(self._trainer, frames)
        super().was_interrupted(error, place)

    # The base class calls these.

    def model(self) -> nn.Module:
        model: nn.Module = self._trainer.strategy.model
        return model

    def optimizers(self) -> Sequence[Optimizer]:
        optimizers: Sequence[Optimizer] = self._trainer.strategy.optimizers
        return optimizers

    def step_number(self) -> int:
        return int(self._trainer.global_step)

    def _users_objects(self) -> Mapping[str, object]:
        callbacks = (
            one for one in self._trainer.callbacks if not type(one).__module__.startswith(NOT_THE_USERS)
        )
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return {key_of(one): one for one in callbacks} | schedules_of(schedulers, self.optimizers())

    def loaders(self) -> list[Any]:
        return self._loop.loaders

    def _default_directory(self) -> str:
        if (callback := self._trainer.checkpoint_callback) is None:
            raise CannotRecover(_NOT_WANTED)
        return str(getattr(callback, "dirpath", None) or Path(self._trainer.default_root_dir, "checkpoints"))

    def _position_at_stop(self) -> Position | None:
        if self._position is None or self._failed_hook or self._position.hook_under_way():
            return None
        return self._position.outside_hooks()

    def _prepare_to_write(self) -> None:
        trainer = self._trainer
        # Lightning cannot load a sharded checkpoint whose optimizers have no state yet.
        can_be_loaded = trainer.global_step or self._saves_one_file()
        if self._position is None or trainer.sanity_checking or not can_be_loaded:
            raise CannotRecover(NOT_BEGUN)
        if trainer.validating:
            self._undo_validation_hooks()
        elif (hook := self._failed_hook or self._position.hook_under_way()) is not None:
            # If there has been no error in the hook itself, it has called the guard.
            self._trained_at_latest, self.interrupted = None, self.interrupted or f"`{hook.name}`"
            for callback in (one for one in hook.reached if not isinstance(one, nn.Module)):
                if may_allocate(getattr(callback, hook.name)) and _has_tensor_state(callback):
                    state = f"the state of {type(callback).__name__}"
                    raise CannotRecover(f"`{hook.name}` was cut short, and may have updated {state}")

    def _write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Published:
        trainer, strategy, is_alone = self._trainer, self._trainer.strategy, self._ranks.is_saving_alone
        with patched(self, "_is_writing", True):
            checkpoint = group.together(self._loop.dump) | label.entry() | {KEY: record}
        if "progress" in record["ranks"][0]:
            self._loop.set_progress(checkpoint, record["ranks"][0]["progress"])
        name = file_name(self.step_number(), ".ckpt")
        saver = strategy.checkpoint_io if is_alone else strategy  # A strategy saves only on the first rank.
        has_own_plugin = type(strategy.checkpoint_io).__name__ not in _PLAIN_PLUGINS
        if is_url(directory) and has_own_plugin and self._saves_one_file():  # It may take nothing but URLs.
            url = f"{directory.rstrip('/')}/{unique_name(name, label)}"
            group.together(lambda: saver.save_checkpoint(checkpoint, url))
            return Published(url)

        def write(path: Path) -> None:
            if has_own_plugin or not self._saves_one_file():
                saver.save_checkpoint(checkpoint, path)
            elif trainer.is_global_zero or is_alone:
                save(checkpoint, path)

        return publish(directory, name, label, write, group)

    def _keep_the_best(self, saver: Any, state: dict[str, Any]) -> None:
        """A restart logs into a new version's folder, and `ModelCheckpoint` would begin its ranking anew."""
        if "ModelCheckpoint" not in class_names(saver) or "best_k_models" not in state:
            return
        best, has_moved = state["best_model_path"], state["dirpath"] != saver.dirpath
        paths = {best, *state["best_k_models"]}
        elsewhere = {one for one in paths if has_moved or not one.startswith(os.path.join(saver.dirpath, ""))}
        self._patches.enter_context(self._loop.never_deleting(saver, elsewhere))  # Other jobs may need them.
        if has_moved and (not best or saver.file_exists(best, self._trainer)):
            state.update(dirpath=saver.dirpath, last_model_path="")

    def _check_host(self) -> None:
        self.check_host(self._position and self._position.batch_in_use(), self._loop.batches_processed)

    def _saves_one_file(self) -> bool:
        return bool(type(self._trainer.strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint")

    def _before_validation(self) -> None:
        """Find out whose hook swaps averaged weights in, if any does."""
        trainer, weights = self._trainer, self._latest_weights()
        self._around_start_hooks.close()
        self._swapper = None
        hooks = [(one, name) for name in _VALIDATION_STARTS for one in owners_of(trainer, name)]
        hooks = [(owner, name) for owner, name in hooks if may_allocate(getattr(owner, name))]
        if weights is None or not hooks or trainer.sanity_checking:
            return
        weights.read_all(self.count_oom)
        for owner, name in hooks:
            once = self._around_start_hooks.enter_context(ExitStack())
            once.enter_context(routed(owner, name, self._start_hook, weights, once, owner, name))

    def _start_hook(
        self,
        weights: WeightsMark,
        once: ExitStack,
        owner: Any,
        name: str,
        hook: Callable[..., None],
        *args: Any,
    ) -> None:
        once.close()
        hook(*args)
        if self._swapper is None and weights.has_changed():
            self._swapper = owner, name

    def _undo_validation_hooks(self) -> None:
        self._loop.leave_evaluation_mode()  # In case this very module is resumed.
        trainer, weights = self._trainer, self._latest_weights()
        if self._swapper is None or weights is None:
            return
        owner, start = self._swapper
        for hook in _VALIDATION_STARTS[start]:
            if not weights.has_changed():
                return
            others = {key_of(one) for one in owners_of(trainer, hook)} - {key_of(owner)}
            # It may do more, with half of the results. If it fails, the weights show how far it has come.
            with suppress(Exception), FileWatch([]).watching(may_write=False), muted(trainer, hook, others):
                call_hook(trainer, hook)
            if not str(getattr(getattr(owner, hook), "__module__", "")).startswith(NOT_THE_USERS):
                self.interrupted = self.interrupted or "validation"


def _has_tensor_state(callback: Any) -> bool:
    """Lightning's averagers, and others like them, put their state into the checkpoint by a hook."""
    return bool([*tensors(callback.state_dict())]) or may_allocate(callback.on_save_checkpoint)
