"""Notes each place at which a `fit` could go on, and says which of them a checkpoint is written at."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from operator import itemgetter
from typing import Any

from oomguard.batches import detached
from oomguard.integrations.lightning.internals.fit_loop import FitLoop
from oomguard.integrations.lightning.internals.hooks import (
    RunningHook,
    key_of,
    may_allocate,
    monitors,
    owners_of,
    running_hook,
)
from oomguard.integrations.lightning.internals.sums import EpochSums, logged_metrics
from oomguard.introspection.objects import class_names
from oomguard.resume.cursor import Cursor
from oomguard.resume.keeper import Keeper
from oomguard.resume.points import Position
from oomguard.resume.randomness import is_loadable, storable
from oomguard.resume.record import EarlyStop, Freezing
from oomguard.resume.seeking import is_stateful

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
_OWN_FETCHING = "`training_step(dataloader_iter)` fetches its own batches, so their place is not known."


class FitPosition:
    """Follows one `fit`. `patches` undoes that when the run ends.

    Attributes:
        is_resuming: While True, the run is on its way to a checkpoint's position, and has none of its own.
    """

    def __init__(self, trainer: Any, keeper: Keeper, patches: ExitStack) -> None:
        self._trainer, self._keeper, self._patches = trainer, keeper, patches
        self.loop, self.sums = FitLoop(trainer), EpochSums(trainer)
        self.cursor: Cursor | None = None
        self.is_resuming = False
        self.freezing: Freezing | None = None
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
            self.loop.on_batch("completed", keeper.step_was_made),
            self.loop.before_validation(lambda: self.reach("validation")),
            self.loop.after_batch(lambda: self.pass_by("between")),
            self.loop.on_epoch("processed", self._epoch_ends),
            self.loop.on_epoch("completed", self._epoch_is_done),
        ):
            patches.enter_context(patch)

    def training_starts(self) -> None:
        self.freezing = Freezing(self._trainer.lightning_module)
        if not self._trainer.lightning_module.automatic_optimization:
            self._patches.enter_context(self.loop.before_backward(self._gradients_begin))
        if self._has_batch_hooks():  # A stop in the user's hooks must not depend on what they have done.
            self._patches.enter_context(self.loop.seeing_outputs(self._keep_outputs))
            self._patches.enter_context(self.loop.on_batch("processed", lambda: self.reach("batch_end")))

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
        self._keeper.note(self._describe(stage))

    def batch_in_use(self) -> Any:
        return self.cursor and self.cursor.last_batch()

    def outside_hooks(self) -> Position | None:
        """Where the run is, if it is between two batches, and past the place that was noted last."""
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
        if (hook := self.hook_under_way()) is None or hook.name in (
            "on_save_checkpoint",
            "on_exception",
            "on_train_end",
        ):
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
            self._keeper.find_metrics()
        self._outputs.clear()
        self.reach("batch")
        self._gradients_begin()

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
        has_run_out = any(one.stopped_epoch or one.stopping_reason.value for one in self._stoppers)
        is_verdict = self._passed == "validation" or (self._passed == "end" and has_run_out)
        return self.ending.look(self._trainer.should_stop, is_verdict)

    def _after_epoch(self, has_stepped_schedulers: bool) -> Position | None:
        """`max_steps` or a timer may end an epoch early. A run that is given more goes on within it."""
        epoch = self._trainer.current_epoch - has_stepped_schedulers
        if not self.loop.has_had_all_batches:
            return self._describe(
                "between", list(map(key_of, owners_of(self._trainer, EPOCH_END))), (), epoch
            )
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
        needs_loader = not is_new_epoch and (not is_over or any(map(is_stateful, cursor.loaders)))
        bookmark = cursor.bookmark_later(cursor.fetched - 1 - loop.prefetched) if needs_loader else None
        random = {} if stage == "batch" else cursor.generators.capture()  # The bookmark has that batch's.
        unsaved, sums = loop.unsaved(), dict if is_new_epoch else self.sums.describe()
        freezing = self.freezing and self.freezing.changes()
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
                "freezing": freezing or {},
                "stoppers": {key: state for key, state in stoppers.items() if is_loadable(state)},
                "outputs": kept if kept and is_loadable(kept) else [],
            }

        return Position(tick, steps, describe, spent)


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
