"""After each batch, a `Recorder` tells the journal how it ran, what that cost, and how to do better."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from oomguard.diagnostics.device import known_room
from oomguard.diagnostics.journal import PAGING, faster_than_offloading
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.engine.batch_run import Around, BatchRun
from oomguard.engine.context import Outcome, RunContext
from oomguard.engine.pace import Pace
from oomguard.options import REMEDIES
from oomguard.paging.page_table import is_offloaded
from oomguard.tensors import is_plain

_STATE_IS_ON_HOST = (
    "the optimizer's state does not fit on the device, so as much of it as necessary is kept in CPU memory, "
    "where each step reads and writes it. The updates are unchanged, and it returns when there is room."
)


class Recorder:
    """Records the batches of one run. Hold the run's lock around its methods."""

    def __init__(self, context: RunContext, leaks: LeakWatch, step_number: Callable[[], int]) -> None:
        self._model_index, self._options = context.model_index, context.options
        self._journal, self._offloader, self._ranks = context.journal, context.offloader, context.ranks
        self._leaks, self._pace, self._step_number = leaks, Pace(context.journal), step_number

    def forward_measurer(self) -> Around | None:
        """Now and then, advice on BatchNorm needs to know how much a forward pass allocates."""
        is_due = self._pace.is_sampling and self._model_index.training_batch_norms()
        return self._pace.measuring_forward if is_due else None

    def batch_done(self, run: BatchRun, training: bool, outcome: Outcome | None) -> None:
        """`outcome` is None for a batch that was skipped."""
        journal = self._journal
        lost = (time.perf_counter() if outcome is None else run.attempt_began) - run.began
        journal.seconds_lost += lost
        if outcome is not None:
            levels = self._levels_of(run)
            journal.batch_done(run.step_number, training, outcome.sizes, levels, run.device)
            if training:
                is_steady = not run.failures and not (run.pager and run.pager.has_met_oom)
                advice = partial(self._faster_than_offloading, run)
                self._pace.batch_done(run.batch.elements, list(levels), lost, is_steady, advice)
            # A setting would also apply to training, so evaluation counts only in a run that does not train.
            if journal.stats.remedies and (training or journal.stats.micro_batch_size is None):
                self._note_advice(run, outcome.sizes)
        if journal.stats.ooms:
            self._watch_memory(run.device, run.step_number)

    def healthy_batch_done(
        self, training: bool, sizes: Sequence[int], elements: int, device: torch.device
    ) -> None:
        journal, step = self._journal, self._step_number()
        journal.batch_done(step, training, sizes, {}, device)
        if training:
            self._pace.batch_done(elements)
        if journal.stats.ooms:
            self._watch_memory(device, step)

    def unguarded_step_done(self, step: int, elements: int, rows: int, is_paged: bool, met_oom: bool) -> None:
        journal, device = self._journal, self._model_index.device()
        if is_paged or journal.stats.remedies:
            journal.batch_done(step, True, [rows], {"offload": 1, PAGING: 1} if is_paged else {}, device)
            journal.advice.note_remedies(journal.stats.remedies, ())
            self._leaks.observe(device, step)
        self._pace.batch_done(elements, ("offload",) * is_paged, 0.0, not met_oom)

    def _watch_memory(self, device: torch.device, step: int) -> None:
        self._leaks.observe(device, step)
        self._ranks.leave_room(device, has_just_failed=False)

    def _levels_of(self, run: BatchRun) -> dict[str, int]:
        """Those of its plan. Offloaded optimizer state counts as "offload", and so does an active pager."""
        plan, has_state_on_host = run.plan, self._offloader.state_eighths
        is_paged = plan.is_paged or (run.pager is not None and run.pager.is_active)
        if not (plan.remedies or is_paged or has_state_on_host):
            return {}
        if has_state_on_host:
            self._journal.warn_once(_STATE_IS_ON_HOST)
        on = (*plan.remedies, "offload") if is_paged or has_state_on_host else plan.remedies
        planned = {"split": len(plan.sizes), **plan.levels}
        levels = {name: planned.get(name, 1) for name in REMEDIES if name in on}
        return levels | {PAGING: 1} if is_paged else levels

    def _note_advice(self, run: BatchRun, sizes: Sequence[int]) -> None:
        advice = self._journal.advice
        advice.note_remedies(self._journal.stats.remedies, self._model_index.modules)
        if len(sizes) > 1:
            advice.note_split(sizes, self._options.micro_batch_size, run.splitting.caveat() is None)

    def _faster_than_offloading(self, run: BatchRun) -> str | None:
        rows = run.batch.rows if run.splitting.batch_norms_in_use() else None
        state = self._model_index.optimizers if self._offloader.state_eighths else []
        weights = filter(is_plain, self._model_index.trained_parameters())
        room = known_room(run.device) or 0
        room -= sum(one.nbytes * (one.requires_grad + is_offloaded(one)) for one in weights)
        weights_fit = room > 0 or not run.plan.is_paged
        return faster_than_offloading(rows, room, self._pace.forward_bytes, weights_fit, state)
