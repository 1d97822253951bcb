"""Nearly every batch is healthy: it is like one that has just run with no remedy, so it needs no plan.

Such a batch only saves what a rollback would need, and runs as it would without a guard. All that a recovery
takes is built after a failure, from the `Handover`.
"""

from __future__ import annotations

import time
from typing import Any

import torch

from oomguard.batches import Batch, detached
from oomguard.engine.batch_run import BatchRun, Handover
from oomguard.engine.context import Backward, Outcome, RunContext, Step, StepProfile, loss_of
from oomguard.engine.placement import Placement, is_placed
from oomguard.engine.recorder import Recorder
from oomguard.engine.rollback import Rollback
from oomguard.model_index import CPU
from oomguard.objects import forget_oldest
from oomguard.paging.pool import is_anything_offloaded
from oomguard.patching import NO_CONTEXT
from oomguard.writes import counting_writes

_MOST_ROW_COUNTS = 1024  # That are remembered for one step. Batches of graphs may all differ.


class HealthyPath:
    """Runs the healthy training batches of a run, or its healthy evaluation batches."""

    def __init__(self, context: RunContext, recorder: Recorder) -> None:
        self._context, self._recorder = context, recorder
        self._revision: int | None = None  # The journal's, if the last planned batch has left all at rest.

    def learn_from(self, run: BatchRun) -> None:
        """After a planned batch, decide whether the next ones can do without a plan."""
        context, profile = self._context, run.profile
        is_at_rest = context.planner.is_at_rest and context.offloader.is_at_rest
        self._revision = context.journal.revision if is_at_rest else None
        if profile.host_inputs.lengths or profile.batches_to_offload:
            profile.healthy_sizes.clear()
        elif is_at_rest and run.is_plain and context.ranks.decides_alone:
            rows, sizes = run.batch.rows, profile.healthy_sizes
            sizes[rows] = max(sizes.get(rows, 0), run.batch.elements)
            forget_oldest(sizes, _MOST_ROW_COUNTS)

    def run(
        self, step: Step, data: Any, backward: Backward | None, profile: StepProfile, rollback: Rollback
    ) -> Outcome | Handover | None:
        """Returns None if the batch needs a plan, and a `Handover` if it has begun and is not finished."""
        context = self._context
        if self._revision != context.journal.revision or not profile.healthy_sizes or is_anything_offloaded():
            return None
        if rollback.copies_overwritten:
            return None
        options, ranks, began = context.options, context.ranks, time.perf_counter()
        batch, placement, phase = None, None, "forward"
        try:
            found = Batch(data, options.batch_dim, options.split)
            rows, elements, batch = found.rows, found.elements, found
            if elements > profile.healthy_sizes.get(rows, 0) or not context.planner.skips_batch():
                return None
            devices = context.model_index.devices()
            device = devices[0] if devices else CPU
            with ranks.attempt(is_unwatched=True, whole=True):
                rollback.save(step, batch, devices or [CPU])
                gradients = rollback.gradients
                with counting_writes(device), NO_CONTEXT if backward is None else torch.enable_grad():
                    phase = "transfer"
                    if step.place is not None:
                        data = step.place(data)
                    elif not is_placed(batch.tensors(), devices):
                        placement = Placement(batch.tensors(), devices, profile.host_inputs)
                        data = placement.place(data)
                    phase = "forward"
                    rollback.note_unwatched_call()
                    output = rollback.call_step(step, data, rows or 1)
                    if backward is not None:
                        loss = loss_of(output)
                        rollback.call_hooks(backward, loss)
                        if loss is not None:
                            phase = "backward"
                            if not ranks.reduces_during_backward:
                                gradients.set_aside(hooks_run=True)
                            backward.run(loss)
                        output = detached(output)
                ranks.end_attempt(True)
        except BaseException as error:
            return Handover([error], batch, phase, placement, began)
        outcome = Outcome(output, [rows or 1])
        if gradients.merging_allocates:
            return Handover([outcome], batch, phase, placement, began)
        try:
            gradients.merge()
            ranks.finish(skipped=False)
            with context.lock:
                self._recorder.healthy_batch_done(context.training, outcome.sizes, elements, device)
        except BaseException:
            gradients.abandon()
            raise
        finally:
            if placement is not None:
                placement.finish()
            rollback.close()
        return outcome
