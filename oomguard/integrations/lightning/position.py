"""This module notes each place at which a `fit` could resume, and returns a resumed one there.

Between two batches Lightning calls hooks, validates and steps schedulers. It saves checkpoints among
those, and an OOM may strike there too. So a position says what is still to come, and a resumed run does it.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from operator import itemgetter
from typing import Any

import torch

from oomguard.batches import detached, to_device
from oomguard.integrations.lightning.internals import (
    EpochSums,
    FitLoop,
    RunningHook,
    call_hook,
    key_of,
    logged_metrics,
    may_allocate,
    monitors,
    muted,
    owners_of,
    running_hook,
)
from oomguard.integrations.runs import EarlyStop
from oomguard.objects import class_names
from oomguard.resume.adapter import Adapter
from oomguard.resume.counters import reloader
from oomguard.resume.cursor import Cursor, Generators, storable
from oomguard.resume.formats import Resumption, is_loadable
from oomguard.resume.points import Position, Weights
from oomguard.resume.weights import weights_restorer

# What is still to come at each place, in their order between two batches.
STAGES = (
    "epoch_done",  # The last epoch's plateau schedulers, and then all of this epoch.
    "start",  # The hooks at the epoch's start.
    "batch_end",  # The hooks at the last batch's end.
    "validation",  # Validation, if it is due.
    "validated",  # The hooks at validation's end.
    "between",  # The next batch's fetch.
    "batch",  # The batch that has been fetched.
    "end",  # The hooks at the epoch's end.
)
BATCH_END, EPOCH_END = "on_train_batch_end", "on_train_epoch_end"
_OUTSIDE_THE_LOOP = ("on_save_checkpoint", "on_exception", "on_train_end")
_OWN_FETCHING = "`training_step(dataloader_iter)` fetches its own batches, so their place is not known."
_RELOADED = ("lr_schedulers", "callbacks")
_ABOUT_THIS_START = frozenset({"Checkpoint", "Timer", "StoppingCallback"})  # Their state is no batch's doing.
_NO_OUTPUTS = f"the last batch's outputs could not be saved, so `{BATCH_END}` is left out for it."


class FitPosition:
    """This follows one `fit`. `patches` undoes that when the run ends.

    Attributes:
        is_resuming: While True, the run is on its way to a checkpoint's position, and has none of its own.
    """

    def __init__(self, trainer: Any, adapter: Adapter, patches: ExitStack) -> None:
        self._trainer, self._adapter, self._patches = trainer, adapter, patches
        self.loop, self.sums = FitLoop(trainer), EpochSums(trainer)
        self.cursor: Cursor | None = None
        self.is_resuming = False
        self.ending = EarlyStop(lambda: (trainer.max_epochs, trainer.max_steps))
        self._stoppers = [one for one in trainer.callbacks if "EarlyStopping" in class_names(one)]
        self.until_epoch_ends = patches.enter_context(ExitStack())
        self._passed: str | None = None  # The last stage that the run has come to.
        self._step_at_backward: int | None = None
        self._outputs: list[Any] = []  # The last batch's, until the next begins.
        self._has_metrics = False
        for patch in (
            self.loop.reading_through(self.follow),
            self.loop.on_epoch("ready", self._epoch_starts),
            self.loop.on_batch("ready", self._batch_starts),
            self.loop.on_batch("completed", adapter.step_was_made),
            self.loop.before_validation(lambda: self.reach("validation")),
            self.loop.after_batch(lambda: self.pass_by("between")),
            self.loop.on_epoch("processed", self._epoch_ends),
            self.loop.on_epoch("completed", self._epoch_is_done),
        ):
            patches.enter_context(patch)

    def training_starts(self) -> None:
        self._adapter.follow_freezing(self._trainer.lightning_module)
        if not self._trainer.lightning_module.automatic_optimization:
            self._patches.enter_context(self.loop.before_backward(self._gradients_begin))
        if self._has_batch_hooks():  # A stop in the user's hooks must not depend on what they have done.
            self._patches.enter_context(self.loop.seeing_outputs(self._keep_outputs))
            self._patches.enter_context(self.loop.after_schedulers(self._batch_ends))

    def follow(self, loader: Any) -> TrackedLoader:
        kept = 2 if self.loop.may_prefetch(loader) else 1
        device = self._trainer.strategy.root_device
        # A combined loader yields each batch with its index, and with that of its loader.
        self.cursor = Cursor(loader.flattened, lambda: map(itemgetter(0), loader), device, kept)
        return TrackedLoader(loader, self.cursor, lambda: self.is_resuming)

    def pass_by(self, stage: str) -> None:
        self._look_for_ending()
        self._passed = stage

    def reach(self, stage: str) -> None:
        self.pass_by(stage)
        self._adapter.note(self._describe(stage))

    def batch_in_use(self) -> Any:
        return self.cursor and self.cursor.last_batch()

    def outside_hooks(self) -> Position | None:
        """Return where the run is, if it is between two batches, and past the place that was noted last."""
        loop, batches = self.loop, self.loop.batches
        if self._passed == "between" and self.cursor is not None and not loop.step_fetches:
            if loop.fetched > batches.ready:
                return self._describe("batch")
            return None if self.cursor.is_fetching and not loop.is_last_batch else self._describe("between")
        if self._passed == "batch" and batches.processed == batches.ready:
            return self._describe("validation")
        return self._after_epoch(has_stepped_schedulers=True) if self._passed == "epoch_done" else None

    def of_a_save(self) -> Position | None:
        """A hook that saves has done its work. Those that Lightning calls after it have not."""
        if (hook := self.hook_under_way()) is None or hook.name in _OUTSIDE_THE_LOOP:
            return self.outside_hooks()
        done = list(map(key_of, hook.reached))
        if hook.name == BATCH_END:
            return self._describe("batch_end" if self._has_batch_hooks(len(done)) else "validation", done)
        if hook.name == "on_validation_end" and self._passed == "validation":
            return self._describe("validated", done, logged_metrics(self._trainer))
        if hook.name == EPOCH_END and monitors(hook.reached[-1]):
            return self._after_epoch(has_stepped_schedulers=False)
        return self._describe("end", done) if hook.name == EPOCH_END else None

    def hook_under_way(self) -> RunningHook | None:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        return running_hook(self._trainer, reversed(frames))

    def _epoch_starts(self) -> None:
        self._has_metrics = False
        self.reach("start")

    def _batch_starts(self) -> None:
        if not self._has_metrics:
            self._has_metrics = True
            self._adapter.find_metrics()
        self._outputs.clear()
        self.reach("batch")
        self._gradients_begin()

    def _batch_ends(self) -> None:
        if self._passed == "batch":
            self.reach("batch_end")

    def _gradients_begin(self) -> None:
        self._step_at_backward = self._trainer.global_step

    def _epoch_ends(self) -> None:
        self.until_epoch_ends.enter_context(self.sums.with_those_not_logged_again())
        self.reach("end")

    def _epoch_is_done(self) -> None:
        self.until_epoch_ends.close()
        self.pass_by("epoch_done")

    def _keep_outputs(self, outputs: Any) -> None:
        self._outputs = [outputs]

    def _has_batch_hooks(self, first: int = 0) -> bool:
        return any(
            may_allocate(getattr(one, BATCH_END)) for one in owners_of(self._trainer, BATCH_END)[first:]
        )

    def _look_for_ending(self) -> dict[str, Any] | None:
        return self.ending.look(self._trainer.should_stop, self._is_judging)

    def _is_judging(self) -> bool:
        has_run_out = any(one.stopped_epoch or one.stopping_reason.value for one in self._stoppers)
        return self._passed == "validation" or (self._passed == "end" and has_run_out)

    def _after_epoch(self, has_stepped_schedulers: bool) -> Position | None:
        """`max_steps` or a timer may end an epoch early. A run that is given more goes on within it."""
        epoch = self._trainer.current_epoch - has_stepped_schedulers
        if not self.loop.has_had_all_batches:
            done = list(map(key_of, owners_of(self._trainer, EPOCH_END)))
            return self._describe("between", done, (), epoch)
        stage = "start" if has_stepped_schedulers else "epoch_done"
        return self._describe(stage, (), logged_metrics(self._trainer), epoch + 1)

    def _describe(
        self, stage: str, done: Sequence[str] = (), spent: Collection[int] = (), epoch: int | None = None
    ) -> Position | None:
        """`done` names those whose hook of that stage has run. `spent` metrics are due a reset."""
        trainer, loop, cursor = self._trainer, self.loop, self.cursor
        if cursor is None or self.is_resuming:
            return None
        progress, is_new_epoch = loop.progress(), stage in STAGES[:2]
        steps = 0 if self._step_at_backward is None else trainer.global_step - self._step_at_backward
        progress["epoch"] = progress["epoch"] if epoch is None else epoch
        if is_new_epoch:  # The counts are still those of the epoch before.
            progress["current"] = 0
        progress["is_last_batch"] &= not is_new_epoch and stage != "batch"
        tick = (progress["epoch"], progress["total"], STAGES.index(stage), len(done))
        if loop.step_fetches:
            return Position(tick, steps, lambda: {"progress": progress}, spent, _OWN_FETCHING)
        is_over = stage == "end" or (progress["is_last_batch"] and stage != "batch_end")
        # Nothing is to be gained from reading a whole epoch again, unless the loader keeps a state.
        needs_loader = not is_new_epoch and (not is_over or bool(cursor.stateful))
        bookmark = cursor.bookmark(cursor.fetched - 1 - loop.prefetched) if needs_loader else None
        random = {} if stage == "batch" else cursor.generators.capture()  # The bookmark has that batch's.
        unsaved, sums = loop.unsaved(), dict if is_new_epoch else self.sums.describe()
        outputs = self._outputs if stage == "batch_end" else []
        ending, stoppers = self._look_for_ending(), {key_of(one): one.state_dict() for one in self._stoppers}

        def describe() -> dict[str, Any]:
            kept = detached(list(outputs))
            return {
                "stage": stage,
                "progress": progress,
                "bookmark": bookmark and bookmark(),
                "random": storable(random),
                "loop": unsaved | {"sums": sums()},
                "done": list(done),
                "ending": ending,
                "stoppers": {key: state for key, state in stoppers.items() if is_loadable(state)},
                "outputs": kept if kept and is_loadable(kept) else [],
            }

        weights = Weights.BEFORE_SWAP if stage == "validation" else Weights.TRAINED
        return Position(tick, steps, describe, spent, weights=weights)


class TrackedLoader:
    """This wrapper makes Lightning's fetcher read the combined loader through a cursor.

    While it `waits` it yields nothing, because Lightning opens the loader before the resumed epoch begins.
    """

    def __init__(self, loader: Any, cursor: Cursor, waits: Callable[[], bool]) -> None:
        self._loader, self.cursor, self._waits = loader, cursor, waits

    def __iter__(self) -> Iterator[Any]:
        if self._waits():
            iter(self._loader)  # A combined loader has no length until it is opened.
            return iter(())
        return map(self._with_indices, self.cursor.open())

    def __len__(self) -> int:
        return len(self._loader)

    def reset(self) -> None:
        self.cursor.release()
        self._loader.reset()

    def _with_indices(self, batch: Any) -> tuple[Any, int, int]:
        return batch, self.cursor.fetched - 1, 0


class FitRestart:
    """Build this when Lightning has read the checkpoint, and before it restores its loops from that."""

    def __init__(
        self,
        trainer: Any,
        checkpoint: dict[str, Any],
        resumption: Resumption,
        position: FitPosition,
        adapter: Adapter,
    ) -> None:
        self._trainer, self._position, self._loop, self._adapter = trainer, position, position.loop, adapter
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
        self._undo_hooks.callback(weights_restorer(trainer.lightning_module, self._resumption.warn_inexact))
        self._undo_hooks.callback(self._loop.reload, self._checkpoint)
        self._undo_hooks.callback(reloader([], trainer.optimizers))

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
        self._adapter.return_to(self._resumption, lambda: _reload_callbacks(trainer, states))
        self._adapter.restore_metrics(self._own)
        self._position.is_resuming = False

    def _restore_random(self) -> None:
        Generators(self._trainer.strategy.root_device, self._loop.loaders).restore(self._own["random"])

    def _follow(self, loader: Any) -> TrackedLoader:
        followed = self._position.follow(loader)
        if self._is_new_epoch:
            followed.cursor.state_was_loaded()
            if self._trainer.current_epoch:
                followed.cursor.go_past_epoch({})
        elif self._own["bookmark"] is not None:
            followed.cursor.go_to(self._own["bookmark"], self._resumption)
        return followed


def _reload_callbacks(trainer: Any, states: Mapping[str, Any]) -> None:
    for callback in trainer.callbacks:
        if states.get(callback.state_key) and _ABOUT_THIS_START.isdisjoint(class_names(callback)):
            callback.load_state_dict(deepcopy(states[callback.state_key]))
