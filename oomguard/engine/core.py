"""`Core` puts the guard's components together. `Guard` and every framework adapter call one."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oomguard.compiling import uses_cuda_graphs
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.journal import Journal
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.diagnostics.recognise import confirm
from oomguard.diagnostics.report import summary
from oomguard.distributed import ranks_for, unwrapped
from oomguard.engine.batch_run import BatchRun, Handover
from oomguard.engine.context import Backward, Outcome, RunContext, Step, StepProfile
from oomguard.engine.healthy import HealthyPath
from oomguard.engine.optimizer_step import GuardedUpdates
from oomguard.engine.recorder import Recorder
from oomguard.engine.retry import NothingFits, run_batch
from oomguard.engine.rollback import Rollback
from oomguard.engine.runner import Evaluation, Training
from oomguard.engine.stopping import Stopper, StopReason
from oomguard.engine.threads import Threads, Turn
from oomguard.engine.updating import UpdateWatch
from oomguard.errors import CannotRecover, StepExited
from oomguard.model_index import ModelIndex
from oomguard.objects import forget_oldest
from oomguard.options import Options
from oomguard.paging.offloader import Offloader
from oomguard.paging.page_table import page_tables
from oomguard.paging.scope import paging_paused
from oomguard.patching import weakly
from oomguard.remedies import Planner, RemedyScope
from oomguard.snapshot.walk import ModelCache

T = TypeVar("T")

# Step functions whose profiles are remembered. The oldest is forgotten, and learned again.
MAX_STEP_FUNCTIONS = 64
_USES_CUDA_GRAPHS = (
    'the step uses CUDA graphs (as torch.compile\'s "reduce-overhead" and "max-autotune" modes do), which '
    "cannot safely be run again after an OOM. On a GPU, an OOM in the step will stop the run. Compile in "
    'the default mode, or with "max-autotune-no-cudagraphs".'
)
_USES_DATA_PARALLEL = (
    "the model uses nn.DataParallel. Over several GPUs the guard can split its batches, but cannot turn on "
    "activation checkpointing. Use DistributedDataParallel."
)


class Core:
    """Guards the batches and the optimizer steps of one model.

    Attributes:
        step_number: Gives the number by which messages name the current step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        options: Options,
        journal: Journal,
        mixed_precision: bool = False,
    ) -> None:
        self.options, self.journal, journal.has_run = options, journal, True
        self.ranks = ranks_for(model, weakly(self.note_paged))
        if self.ranks.name:
            journal.prefix = f"oomguard ({self.ranks.name}): "
        self.model_index = model_index = ModelIndex(unwrapped(model), optimizers)
        leaks = LeakWatch(model_index.model, journal)
        self.offloader = offloader = Offloader(
            model_index, options, self.ranks.is_sharded, weakly(self.note_paged)
        )
        self.stopper = Stopper(model_index, self.ranks, leaks, offloader)
        self.batches_trained = 0
        weak = weakref.proxy(self)  # A cycle would keep the model alive until a garbage collection.
        self.step_number: Callable[[], int] = lambda: int(weak.batches_trained)
        self._lock, self._threads = threading.RLock(), Threads()
        self._model_cache, self._mixed_precision = ModelCache(model_index), mixed_precision
        self._training = self.new_context(True, options, journal)
        self._evaluation = self.new_context(False, options, journal)
        self._contexts = {"training": self._training, "evaluation": self._evaluation}
        self._recorder = Recorder(self._training, leaks, lambda: weak.step_number())
        self._healthy = {one.training: HealthyPath(one, self._recorder) for one in self._contexts.values()}
        self._profiles: dict[Hashable, StepProfile] = {}
        self._update_watch = UpdateWatch(self._training, self.stopper, lambda: weak.step_number())
        self.updates = GuardedUpdates(self._update_watch.note_oom, self._update_watch.wait, offloader)
        self._published = 0
        confirm(None, model_index.device())
        self._has_cuda_graphs = any(map(uses_cuda_graphs, model.modules()))
        if self._has_cuda_graphs:
            journal.warn_once(_USES_CUDA_GRAPHS)
        if model_index.data_parallel_wrappers():
            journal.warn_once(_USES_DATA_PARALLEL)

    def new_context(self, training: bool, options: Options, journal: Journal) -> RunContext:
        """One whose planner has learned nothing yet."""
        index, ranks, offloader = self.model_index, self.ranks, self.offloader
        scope = RemedyScope(index, options, training, self._mixed_precision, ranks.is_sharded)
        planner = Planner(scope, offloader.can_page, reads_allocator=ranks.decides_alone)
        return RunContext(
            training, options, index, ranks, journal, self._model_cache, offloader, self._lock, planner
        )

    def train(self, step: Step, batch: Any, backward: Backward) -> Outcome | None:
        """Add one batch's gradients to the parameters'. None if the batch was skipped."""
        if self._threads.running and self._threads.is_inside():
            raise RuntimeError("`backward` was called inside a guarded step. Return the loss instead.")
        outcome = self._run(self._training, step, batch, backward)
        self.batches_trained += 1
        return outcome

    def evaluate(self, step: Step, batch: Any) -> Outcome | None:
        """Run one batch for its outputs. None if the batch was skipped."""
        if self._threads.running and self._threads.is_inside():
            return Outcome(step.forward(batch), [1])  # An OOM here is the outer step's to recover from.
        return self._run(self._evaluation, step, batch, None)

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, action: Callable[[], T]) -> T:
        """Call `action`, in which the optimizer or its scaler steps exactly once, despite any OOM."""
        if optimizer not in (known := self.model_index.optimizers):
            self.model_index.optimizers = [*known, optimizer]
        with self._update_watch, self.updates.protecting(optimizer, scaler):
            result = action()
        self._publish_report()
        return result

    def in_place(self, action: Callable[[], T]) -> T:
        """Run anything that changes gradients or parameters, exactly once."""
        with self._update_watch:
            return self.updates.run(action)

    def clip_grad_norm_(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        with self._update_watch:
            return self.updates.clip_grad_norm_(parameters, max_norm, norm_type)

    def bookkeeping(self) -> AbstractContextManager[object]:
        """Surrounds small operations outside any attempt. On an accelerator even a scalar can fail."""
        return self._update_watch.bookkeeping()

    def left_on_host(self, error: BaseException) -> None:
        """A framework could not move a batch to the device, so the guard will move it in micro-batches."""
        self.journal.left_on_host(Failure.of(error, self.step_number(), "transfer", training=True))

    def remedies_state(self) -> dict[str, Any]:
        state = {kind: context.planner.state_dict() for kind, context in self._contexts.items()}
        if eighths := self.offloader.state_eighths:
            state["training"]["optimizer_on_host"] = eighths
        return state

    def load_remedies_state(self, state: Mapping[str, Any]) -> None:
        for kind, learned in state.items():
            self._contexts[kind].planner.load_state_dict(learned)
        self.offloader.resume(state.get("training", {}).get("optimizer_on_host", 0))

    def note_unguarded_step(self, elements: int, rows: int, is_paged: bool, met_oom: bool) -> None:
        """A training step that does its own backward pass and update has run, perhaps under the pager."""
        self._recorder.unguarded_step_done(self.step_number(), elements, rows, is_paged, met_oom)
        for table in page_tables.values():
            table.bring_back_if_ample()
        self.offloader.after_batch()

    def uses_cuda_graphs(self, step: Step) -> bool:
        return self._has_cuda_graphs or uses_cuda_graphs(step.origin or step.forward)

    def close(self) -> None:
        self.ranks.close()
        self.offloader.close()

    def note_paged(self, place: str, error: BaseException) -> None:
        self.journal.paged(Failure.of(error, self.step_number(), place, training=True))

    def _run(self, context: RunContext, step: Step, data: Any, backward: Backward | None) -> Outcome | None:
        with Turn(self._threads) as turn, paging_paused():
            with self._lock:
                if self.model_index.refresh():
                    for one in self._contexts.values():
                        one.planner.model_has_changed()
                key = step.key, context.training
                profile = self._profiles.get(key) or self._add_profile(key, step)
            rollback = Rollback(context, profile, turn)
            with self.stopper.explainer, self.ranks.batch(context.training, rollback.save_buffers):
                first = self._healthy[context.training].run(step, data, backward, profile, rollback)
                if isinstance(first, Outcome):
                    return first
                if first is None and context.training:
                    self.offloader.before_training()
                run = BatchRun(context, step, data, profile, rollback, self.step_number())
                return self._run_planned(context, run, backward, first)

    def _run_planned(
        self, context: RunContext, run: BatchRun, backward: Backward | None, handover: Handover | None
    ) -> Outcome | None:
        """Run the batch through the retry loop, and then record it or stop the run."""
        if handover is not None:
            run.take_over(handover)
        runner = (
            Evaluation(context, run)
            if backward is None
            else Training(context, run, backward, self.updates, self._recorder.forward_measurer())
        )
        try:
            outcome = run_batch(context, runner, handover)
        except BaseException as error:
            self.journal.add(*run.lasting_caveats())
            self.journal.seconds_lost += (time.perf_counter() - run.began) * bool(run.failures)
            if not isinstance(error, CannotRecover):
                runner.abort()  # After Ctrl-C in a notebook, the loop may be run on too.
                if isinstance(error, StepExited):
                    raise error.original from None
                raise
            is_partly_updated = error.partly_updated or self.updates.parameters_have_moved
            reason = StopReason(str(error), is_partly_updated, isinstance(error, NothingFits))
        else:
            self._record(run, context.training, outcome)
            return outcome
        finally:
            run.close()
        raise self.stopper.after_batch(context, runner, reason)

    def _record(self, run: BatchRun, training: bool, outcome: Outcome | None) -> None:
        with self._lock:
            if page_tables:
                self.offloader.after_batch()
            if outcome is not None:
                if training:
                    self.offloader.is_paging = run.plan.is_paged
                self.stopper.note_fit(training, run.batch, outcome.sizes[0])
            self._recorder.batch_done(run, training, outcome)
            self._update_watch.report()
            self._publish_report()
            if outcome is not None:
                self._healthy[training].learn_from(run)

    def _add_profile(self, key: Hashable, step: Step) -> StepProfile:
        if is_graphed := self.uses_cuda_graphs(step):
            self.journal.warn_once(_USES_CUDA_GRAPHS)
        self._profiles[key] = StepProfile(uses_cuda_graphs=is_graphed)
        forget_oldest(self._profiles, MAX_STEP_FUNCTIONS)
        return self._profiles[key]

    def _publish_report(self) -> None:
        if self.journal.revision != self._published:
            self._published = self.journal.revision
            self.ranks.publish(summary(self.journal))
