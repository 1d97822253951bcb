"""Returns a resumed `fit` to the position in its checkpoint, and runs what was still to come there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from oomguard.batches import to_device
from oomguard.integrations.lightning.internals.hooks import call_hook, muted
from oomguard.integrations.lightning.position import BATCH_END, EPOCH_END, STAGES, FitPosition, TrackedLoader
from oomguard.introspection.objects import class_names
from oomguard.introspection.tensors import is_dense
from oomguard.memory.host_tensors import host_copy
from oomguard.resume.copies import reloader
from oomguard.resume.keeper import Keeper
from oomguard.resume.randomness import Generators
from oomguard.resume.record import Resumption

_RELOADED = ("lr_schedulers", "callbacks")
_ABOUT_THIS_START = frozenset({"Checkpoint", "Timer", "StoppingCallback"})  # Their state is no batch's doing.
_NO_OUTPUTS = f"the last batch's outputs could not be saved, so `{BATCH_END}` is left out for it."


class Restart:
    """Build this when Lightning has read the checkpoint, and before it restores its loops from that."""

    def __init__(
        self,
        trainer: Any,
        checkpoint: dict[str, Any],
        resumption: Resumption,
        position: FitPosition,
        keeper: Keeper,
    ) -> None:
        self._trainer, self._position, self._loop, self._keeper = trainer, position, position.loop, keeper
        self._resumption, self._own = resumption, resumption.own
        checkpoint["callbacks"].update(self._own.get("stoppers", {}))  # A check that runs again counts once.
        self._checkpoint = {key: checkpoint[key] for key in _RELOADED}
        self._stage = self._own["stage"]
        self._is_new_epoch = self._stage in STAGES[:2]
        self._undo_hooks = ExitStack()
        position.is_resuming = True
        if "progress" in self._own:
            self._loop.set_progress(checkpoint, self._own["progress"])
        if not self._is_new_epoch:
            self._loop.drop_loader_states(checkpoint)

    def training_starts(self, patches: ExitStack) -> None:
        patches.enter_context(self._loop.restarting(self._before_epoch, self._in_epoch, self._is_new_epoch))

    def _before_epoch(self) -> None:
        trainer = self._trainer
        self._loop.restore(self._own["loop"])
        if self._is_new_epoch:
            assert self._position.cursor is not None
            self._position.cursor.forget_position()
            if self._stage == "epoch_done":
                self._loop.finish_epoch()
            self._restore_state()
            self._restore_random()
            if self._loop.is_done:
                self._position.reach("start")  # For a checkpoint that is saved as training ends.
                raise StopIteration  # Lightning's way out of its loop.
            return
        # The hooks at the epoch's start run again, because they may set things that no checkpoint holds.
        # Their changes to what the checkpoint does hold are undone, since it includes them already.
        self._undo_hooks.callback(self._loop.reload, self._checkpoint)
        self._undo_hooks.callback(reloader([], trainer.optimizers))
        self._undo_hooks.enter_context(_unchanged(trainer.lightning_module))

    def _in_epoch(self) -> None:
        own, position = self._own, self._position
        self._undo_hooks.close()
        if self._is_new_epoch:
            self._loop.open_loader(self._follow, takes_first=False)
            return
        self._loop.restore(own["loop"])
        self._restore_state()
        sums = position.sums.continuing(own["loop"]["sums"], own["loop"].get("holds_first", False))
        position.until_epoch_ends.enter_context(sums)
        batch = self._loop.open_loader(self._follow, own["bookmark"] is not None and self._stage != "batch")
        if self._stage != "batch":
            self._finish_stage(batch)

    def _finish_stage(self, batch: Any) -> None:
        trainer, stage, done = self._trainer, self._stage, self._own.get("done", ())
        if stage == "batch_end" and self._own["outputs"] and batch is not None:
            outputs = to_device(self._own["outputs"], trainer.strategy.root_device)[0]
            with self._loop.using(batch) as moved, muted(trainer, BATCH_END, done):
                self._restore_random()
                call_hook(trainer, BATCH_END, outputs, moved, self._own["progress"]["current"] - 1)
        else:
            self._restore_random()
            if stage == "batch_end":
                self._resumption.warn_inexact(_NO_OUTPUTS)
        if stage == "validated":
            self._position.pass_by("validation")
            trainer.validating = True
            with muted(trainer, "on_validation_end", done), torch.no_grad():
                call_hook(trainer, "on_validation_end")
            trainer.training = True
        if stage == "end" or (stage == "between" and done and trainer.should_stop):
            self._position.until_epoch_ends.enter_context(muted(trainer, EPOCH_END, done))
        elif stage != "between":
            self._loop.finish_batch(validates=stage != "validated")

    def _restore_state(self) -> None:
        trainer, noted = self._trainer, self._own.get("stoppers", {})
        states = {key: state for key, state in self._checkpoint["callbacks"].items() if key not in noted}
        trainer.should_stop |= self._position.ending.resume(self._resumption)
        self._keeper.resume(self._resumption, lambda: _reload_callbacks(trainer, states))
        self._keeper.restore_metrics(self._own)
        assert self._position.freezing is not None
        self._position.freezing.restore(self._own.get("freezing", {}))
        self._position.is_resuming = False

    def _restore_random(self) -> None:
        Generators(self._trainer.strategy.root_device, self._loop.loaders).restore(self._own["random"])

    def _follow(self, loader: Any) -> TrackedLoader:
        followed = self._position.follow(loader)
        if self._own["bookmark"] is not None:
            followed.cursor.go_to(self._own["bookmark"], self._resumption)
        return followed


def _reload_callbacks(trainer: Any, states: Mapping[str, Any]) -> None:
    for callback in trainer.callbacks:
        if states.get(callback.state_key) and _ABOUT_THIS_START.isdisjoint(class_names(callback)):
            callback.load_state_dict(deepcopy(states[callback.state_key]))


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Restore the weights afterwards, from copies in host memory."""
    tensors = {name: value for name, value in model.state_dict().items() if type(value) is Tensor}
    before = {name: host_copy(tensor) for name, tensor in tensors.items() if is_dense(tensor)}
    yield
    for name, tensor in model.state_dict().items():
        if name in before and before[name].shape == tensor.shape:
            tensor.copy_(before[name])
