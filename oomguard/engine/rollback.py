"""A `Rollback` saves what the attempts at one batch may change, and restores it after each.

An OOM gives no notice, so every batch takes a `Snapshot` and keeps the earlier gradients apart. Weights and
inputs are too large for that, and few steps write to them. Only a step that does has its inputs copied for
each batch, and the weights that it is known to overwrite. An attempt that may well fail, such as a probe or a
retry, is watched for others.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import Batch
from oomguard.caveats import Caveat
from oomguard.engine.context import Backward, RunContext, Step, StepProfile
from oomguard.engine.injection import InjectionState
from oomguard.engine.threads import Turn
from oomguard.errors import CannotRecover, RetryBatch
from oomguard.operators import beneath_others, unobserved
from oomguard.paging.offloader import protect_compute
from oomguard.patching import NO_CONTEXT
from oomguard.snapshot.changes import RevertedFlags
from oomguard.snapshot.files import FileWatch
from oomguard.snapshot.gradients import FrozenParameters, Gradients
from oomguard.snapshot.lazy import LazyLayer
from oomguard.snapshot.originals import Originals, counts
from oomguard.snapshot.side_effects import SideEffects, WeightsChanged
from oomguard.snapshot.snapshot import Snapshot
from oomguard.tensors import lazy_tensors_of, parameters_of
from oomguard.writes import versions_of, written_since


class Rollback:
    """Undoes the attempts at one batch, or raises `CannotRecover` if one has done what cannot be undone.

    Attributes:
        snapshot, gradients, files: `save` sets them, after which `is_saved` is true.
        copies_overwritten: From now on, any weight or input that the step overwrites is copied first.
        has_copies_on_gpu: Those that were made ahead of this attempt lie there. No retry has any there.
        side_effects: Watches the passes of a training batch that is repeated or split.
        step_is_running: It stays true after an error, which may have left the step's hooks on.
        is_checking: The last call of the step was a check's, and not one on a real micro-batch.
    """

    snapshot: Snapshot
    gradients: Gradients
    files: FileWatch
    side_effects: SideEffects | None = None
    is_saved = step_is_running = is_checking = has_copies_on_gpu = False
    _has_uncopied_call = False  # The step has run with no copies, so no such write can be undone for sure.
    _relies_on_copies_ahead = False  # It has run with only those, and has not been rolled back yet.
    _batch: Batch
    _frozen: FrozenParameters
    _lazy: Sequence[LazyLayer] = ()
    _originals: Originals | None = None
    _flags: RevertedFlags | None = None

    def __init__(self, context: RunContext, profile: StepProfile, turn: Turn) -> None:
        self._context, self._profile, self.turn = context, profile, turn
        self.injection = InjectionState(profile.injection)
        # Only a watched batch shows that a moving average has begun, if it writes through `.data`.
        self.copies_overwritten = profile.has_untrained_weights and profile.write_reviews.due()
        # A step that overwrites may begin to write elsewhere, and on a CPU the watch keeps no GPU waiting.
        if profile.overwrites and context.model_index.device().type == "cpu":
            self.copies_overwritten = True

    @property
    def shares_state(self) -> bool:
        """Another thread is evaluating too, so what changes may not be this call's doing."""
        return self.turn.was_shared and not self._context.training

    @property
    def has_suspects(self) -> bool:
        """The step has written to weights, and the next call must show whether that is harmless."""
        return self.side_effects is not None and bool(self.side_effects.suspects)

    # Saving.

    def save(self, step: Step, batch: Batch, devices: Sequence[torch.device]) -> None:
        context, self._batch = self._context, batch
        trained = (
            (context.model_index.trained_parameters(), batch.tensors()) if context.training else ([], [])
        )
        self.gradients = Gradients(*trained)
        self._frozen = FrozenParameters(trained[0], context.model_index)
        # Their hooks are added before the snapshot, or a rollback would remove them.
        if context.model_index.lazy and not self._lazy:
            self._lazy = [LazyLayer(one, devices) for one in context.model_index.lazy if lazy_tensors_of(one)]
        origin = step.origin or step.forward
        self.snapshot = Snapshot(context.model_cache, origin, step.state, self._profile.reach, devices)
        self.snapshot.left_alone = self.injection
        if self._profile.overwrites:
            self._copy_ahead(devices[0])
        self.files, self.is_saved = FileWatch(self.snapshot.open_files), True
        if self.snapshot.metrics:
            protect_compute(self.snapshot.metrics, context.offloader)

    def save_buffers(self) -> None:
        if self.is_saved:
            self.snapshot.save_buffers()

    def copying_overwritten(self) -> Originals:
        """Surrounds one call of the step."""
        if self._originals is None:
            self._originals = self._new_originals(self._copyable_weights())
        self._originals.begin_call()
        return self._originals

    def note_unwatched_call(self) -> None:
        """Call before a call of the step that `copying_overwritten` does not surround."""
        if self._originals is None:
            self._has_uncopied_call = True
        else:
            self._relies_on_copies_ahead = True

    def _copy_ahead(self, device: torch.device) -> None:
        """The copies stay on a GPU, where they cost least, only while it clearly has room for them."""
        profile, weights = self._profile, self._copyable_weights()
        if not self.copies_overwritten:
            weights = [one for one in weights if id(one) in profile.overwritten]
        originals = self._new_originals(weights)
        size = originals.bytes_ahead(profile.overwritten, device) if device.type == "cuda" else 0
        may_fail = self.copies_overwritten and self._context.journal.stats.ooms > 0
        self.has_copies_on_gpu = size > 0 and not may_fail and profile.caution.has_room_for(size, device)
        originals.copy_ahead(profile.overwritten, on_host=not self.has_copies_on_gpu)
        self._originals = originals

    def _new_originals(self, weights: Sequence[Tensor]) -> Originals:
        context = self._context
        has_tables = context.training and not context.ranks.is_sharded
        tables = context.model_index.parameter_tables if has_tables else []
        return Originals(weights, tables, self._batch.tensors())

    def copying_from_here(self) -> AbstractContextManager[object]:
        """Enter in the middle of a call that has come to new code, as it does when a warm-up ends.

        If that is the batch's first call, it has only run code that is known to leave the weights alone.
        """
        if self.copies_overwritten or self.side_effects is None or self._profile.uses_cuda_graphs:
            return NO_CONTEXT
        with unobserved():
            if not self.side_effects.is_first_pass_without_writes():
                return NO_CONTEXT
            self.copies_overwritten, self._has_uncopied_call = True, False
            return beneath_others(self.copying_overwritten())

    def watch_side_effects(self) -> None:
        """From now on, raise if the step does what no retry can undo."""
        if self.side_effects is None:
            profile, index = self._profile, self._context.model_index
            weights = self._weights() if profile.updated_weight is None else []
            self.side_effects = SideEffects(
                index, self.gradients.parameters, weights, profile.written_parameters
            )

    def refuse_changed_weights(self) -> None:
        """Call after each call of a batch that is repeated or split. Raises if the next would differ."""
        if (originals := self._originals) is None:
            return
        weight = originals.replaced_parameter() if self.side_effects is not None else None
        if weight is None and self._profile.updated_weight is None:
            weight = originals.used_and_changed(are_first=self.can_restore_weights)
        elif weight is None:
            weight = originals.written_late()
        if weight is not None:
            raise WeightsChanged(self._context.model_index.name_of(weight))
        if self._has_uncopied_call and not (self.has_suspects or originals.shows_writes()):
            self.copies_overwritten = False  # It is too late for copies, and one call has shown all.

    def allow_weight_update(self, name: str) -> None:
        """The step changes this weight, which is right as long as each attempt calls it once."""
        self._profile.updated_weight, self._profile.overwrites, self.side_effects = name, True, None

    def watching_flags(self) -> AbstractContextManager[object]:
        """Surrounds a retry."""
        return NO_CONTEXT if self._flags is None else self._flags.watching()

    # Calling the user's code.

    def call_step(
        self, step: Step, data: Any, rows: int, may_write: bool = True, closely: bool = False
    ) -> Any:
        """`may_write` and `closely` are about files. See `FileWatch.watching`."""
        self.injection.calls.append(rows)
        self._frozen.before_call()
        # Versions show a sync of a teacher whenever it comes, and the writes of compiled code.
        compares = (self._profile.has_untrained_weights or self.copies_overwritten) and not self._lazy
        if weights := self._copyable_weights() if compares else []:
            with torch._C.DisableTorchFunction():
                versions = versions_of(weights)
        self.step_is_running = True
        with self._context.ranks.forward(), self.files.watching(may_write, closely or self.is_checking):
            output = step.forward(data)
        self.step_is_running = False
        if weights:
            self._note_written(weights, versions)
        self._frozen.after_call()
        return output

    def call_hooks(self, backward: Backward, whole_loss: Tensor | None = None) -> None:
        """After a forward pass, call the framework's hooks that have yet to run. Their changes stay."""
        keeps_changes = backward.runs_hooks and self.is_saved
        if backward.after_first_forward is not None:
            if self.is_saved:
                self.gradients.merge()  # It may zero those that a check has set aside.
            with self.snapshot.keeping_changes() if keeps_changes else NO_CONTEXT:
                backward.after_first_forward()
            backward.after_first_forward = None
        if backward.with_whole_loss is not None and whole_loss is not None:
            with self.snapshot.keeping_changes() if keeps_changes else NO_CONTEXT:
                backward.with_whole_loss(whole_loss)
            backward.with_whole_loss = None

    # Restoring.

    @property
    def can_restore_weights(self) -> bool:
        return self._originals is not None and not self._has_uncopied_call and self._originals.is_complete

    def release(self) -> None:
        """Drop the attempt's gradients, and the tensors that it has put into the user's batch."""
        self._note_written_file()
        self._frozen.end_attempt()
        self.gradients.drop()
        self._batch.drop_additions()

    def prepare_retry(self) -> None:
        """Restore everything, or raise if the step has done something of which there is no copy."""
        self._find_unseen_writes()
        self.has_copies_on_gpu = False  # Reading them has moved them.
        # A call that was cut short may have been about to take its write back.
        is_in_doubt = self.step_is_running or self._relies_on_copies_ahead
        self._restore_overwritten(weights=is_in_doubt or self._profile.updated_weight is not None)
        self._relies_on_copies_ahead = False
        name, has_run = self._profile.updated_weight, self._has_uncopied_call or self._originals is not None
        if name is not None and has_run and not self.can_restore_weights:
            raise WeightsChanged(name)
        if (changed := self._batch.changed_field()) is not None:
            self._profile.overwrites = True
            raise CannotRecover(
                f"The step changed {changed} of its batch in place, so a retry would see other data. "
                "Work on a copy (`x = x / 255`, not `x /= 255`), or set `micro_batch_size`."
            )
        if self.files.written and (file := self.files.appended) is not None:
            raise CannotRecover(
                f"The failed attempt has already appended to a file ({file}), so a retry would write those "
                "rows twice. Write them outside the step, or after all else in it."
            )
        self.restore()

    def abandon(self) -> None:
        """Leave everything as it was before a batch that is skipped, or at which the run stops."""
        if self.is_saved:
            self._frozen.end_attempt()
            self._restore_overwritten(weights=True)
            self.restore()
        try:
            if self.side_effects is not None:
                self.side_effects.compare_samples(may_retry=False)
        except WeightsChanged:
            if not self.can_restore_weights:
                raise

    def restore(self) -> None:
        """Restore the snapshot, and the RNG states too."""
        self.restore_state()
        if self.turn.was_shared:  # Another thread's draws must not be repeated.
            self.snapshot.random.forget(torchs_too=not self._context.training)
        self.snapshot.random.restore()
        for layer in self._lazy:
            layer.rewind()

    def restore_python_rng(self) -> None:
        if not self.turn.was_shared:
            self.snapshot.random.restore_python()

    def restore_state(self, kept: Collection[str] = ()) -> None:
        """Restore all of the snapshot but the RNG states, and the changes that are named in `kept`."""
        was_interrupted, self.step_is_running = self.step_is_running, False
        if self.shares_state:
            self._context.journal.add(*map(_left_to_threads, sorted(self.snapshot.changes())))
        else:
            # A flag that is reverted may stand for a write to the weights, as when a LoRA has been merged.
            if not self._context.training:
                self._restore_overwritten(weights=True)
            self._flags = self._flags or RevertedFlags()
            self._flags.note(self.snapshot.restore(kept, was_interrupted), self.is_checking, was_interrupted)

    def _find_unseen_writes(self) -> None:
        if self._originals is not None:
            if self._relies_on_copies_ahead:
                self._originals.catch_up(self._copyable_weights())
            self._originals.find_unseen_writes()

    def _restore_overwritten(self, weights: bool) -> None:
        """A retry leaves weights as they are while it is not known whether writing again changes them."""
        if self._originals is None:
            return
        self._learn_from(self._originals)
        if self.can_restore_weights:
            self._originals.restore_inputs()
            self._originals.restore_weights(not weights, may_be_once=self._profile.updated_weight is None)
            if weights and self.side_effects is not None:
                self.side_effects.suspects = set()  # Their next write is a first one again.

    # After an attempt has succeeded.

    def require_undone_writes(self) -> None:
        """Call as a retry ends. It starts again if it has run without a write that the step makes once."""
        self._find_unseen_writes()
        if self._originals is not None and self._originals.repeat_lost_writes():
            raise RetryBatch("the step writes to some weights only once")

    def confirm(self) -> None:
        """Raise if the retry has shown that a rollback before it was incomplete."""
        if self.shares_state:
            return
        self.snapshot.confirm()
        if self._originals is not None and self._originals.has_lost_a_write():
            raise CannotRecover(
                f"The step changes the weights of {self._profile.updated_weight or 'a layer'}, and did not "
                "do so again when it was repeated. Make that change outside the step.",
                partly_updated=True,
            )

    def note_overwritten(self, elements: int, width: int) -> None:
        """Remember whether the step overwrites anything, and that batches of this size have shown it."""
        if self._originals is not None:
            self._learn_from(self._originals)
            self._profile.caution.note(elements, width)
            self._profile.has_untrained_weights = self._context.training and self._has_untrained_weights()

    def close(self) -> None:
        for layer in self._lazy:
            layer.close()
        if self.is_saved:
            if self.files.written:
                self._note_written_file()
            self.snapshot.close()
            if self._flags is not None:
                self._flags.set_again()

    def _weights(self) -> list[Tensor]:
        own = self.gradients.parameters if self._context.training else self._context.model_index.parameters()
        return [*own, *self.snapshot.other_weights()]

    def _copyable_weights(self) -> list[Tensor]:
        """FSDP2 writes to its weights by itself."""
        return [] if self._context.ranks.is_sharded else self._weights()

    def _has_untrained_weights(self) -> bool:
        trained = set(
            map(id, parameters_of(*self._context.model_index.optimizers) or self.gradients.parameters)
        )
        with torch._C.DisableTorchFunction():
            return not all(one.requires_grad and id(one) in trained for one in self._copyable_weights())

    def _note_written(self, weights: Sequence[Tensor], versions: list[int]) -> None:
        with torch._C.DisableTorchFunction():
            written = written_since(weights, versions)
            self._profile.overwrites |= any(map(counts, written))
        self._profile.overwritten.update(map(id, written))

    def _learn_from(self, originals: Originals) -> None:
        self._profile.overwrites |= originals.shows_writes()
        self._profile.overwritten |= originals.written()

    def _note_written_file(self) -> None:
        findings = self._profile.findings
        findings.written_file = findings.written_file or self.files.written


def _left_to_threads(name: str) -> Caveat:
    return Caveat(
        "threads_share_state",
        f"`{name}` was not restored for a repeated call, since another thread was in `run` too.",
        "It may count some samples twice. Return such values from the step instead.",
    )
