"""`Core` puts the guard's components together. `Guard` and every framework adapter call one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oomguard.context import RunContext
from oomguard.distributed import ranks_for, unwrapped
from oomguard.errors import CannotRecover
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.operators import uses_cuda_graphs
from oomguard.memory.host.budget import HostBudget
from oomguard.memory.leaks import LeakWatch
from oomguard.memory.results import Results
from oomguard.optimizer import GuardedUpdates, HostState
from oomguard.optimizer.state_tensors import has_state_on_host
from oomguard.options import REMEDIES, Options
from oomguard.patching import weakly
from oomguard.remedies import Planner, RemedyScope
from oomguard.reporting.failure import Failure
from oomguard.reporting.journal import Journal
from oomguard.reporting.report import summary
from oomguard.snapshot.walk import ModelCache
from oomguard.step.attempt import run_batch
from oomguard.step.batch_run import BatchRun, StepProfile
from oomguard.step.concurrency import CallSlot, ConcurrencyLimiter
from oomguard.step.evaluation import Evaluation
from oomguard.step.interface import Backward, Outcome, Step
from oomguard.step.retry import NothingFits
from oomguard.step.runner import Runner
from oomguard.step.training import Training
from oomguard.stopping import Stopper, StopReason
from oomguard.updating import UpdateWatch

T = TypeVar("T")

# Step functions whose profiles are remembered. The oldest is forgotten, and learned again.
MAX_STEP_FUNCTIONS = 64
_USES_CUDA_GRAPHS = (
    'the step uses CUDA graphs (as torch.compile\'s "reduce-overhead" and "max-autotune" modes do), which '
    "cannot safely be run again after an OOM. On a GPU, an OOM in the step will stop the run. Compile in "
    'the default mode, or with "max-autotune-no-cudagraphs".'
)
_STATE_IS_ON_HOST = (
    "the optimizer's state does not fit on the device, so as much of it as necessary is kept in CPU memory, "
    "and visits the device for each step. The updates are unchanged, and it returns when there is room."
)
_RESULTS_ARE_ON_HOST = (
    "memory ran short while results were collected (an evaluation's logits, or a metric's states), so they "
    "are kept and computed in CPU memory. Their values are the same, up to rounding."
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
        self.options, self.journal = options, journal
        self.ranks = ranks_for(model)
        if self.ranks.count > 1:
            journal.prefix = f"oomguard (rank {self.ranks.rank}): "
        self.model_index = model_index = ModelIndex(unwrapped(model), optimizers)
        self.leaks = LeakWatch(model_index.model)
        self.host_state = HostState(options, self.ranks.in_lockstep)
        self.stopper = Stopper(model_index, self.ranks, self.leaks, self.host_state)
        self.batches_trained = 0
        weak = weakref.proxy(self)  # A cycle would keep the model alive until a garbage collection.
        self.step_number: Callable[[], int] = lambda: int(weak.batches_trained)
        self._lock, self._limiter = threading.RLock(), ConcurrencyLimiter()
        note_move = partial(journal.warn_once, _RESULTS_ARE_ON_HOST)
        self.results = Results(HostBudget(options.host_limit), weakly(self._note_results_oom), note_move)
        shared = options, model_index, self.ranks, journal, ModelCache(model_index), self.results, self._lock
        self._contexts = {}
        for kind, training in (("training", True), ("evaluation", False)):
            planner = Planner(
                RemedyScope(model_index, options, training, mixed_precision, self.ranks.in_lockstep)
            )
            self._contexts[kind] = RunContext(training, *shared, planner)
        self._profiles: dict[Hashable, StepProfile] = {}
        self._update_watch = UpdateWatch(self._contexts["training"], self.stopper, lambda: weak.step_number())
        self._updates = GuardedUpdates(self._update_watch.note_oom, self._update_watch.wait, self.host_state)
        self._published = 0
        self._has_cuda_graphs = any(map(uses_cuda_graphs, model.modules()))
        if self._has_cuda_graphs:
            journal.warn_once(_USES_CUDA_GRAPHS)
        if model_index.data_parallel_wrappers():
            journal.warn_once(_USES_DATA_PARALLEL)

    def train(self, step: Step, batch: Any, backward: Backward) -> Outcome | None:
        """Add one batch's gradients to the parameters'. None if the batch was skipped."""
        if self._limiter.is_inside():
            raise RuntimeError("`backward` was called inside a guarded step. Return the loss instead.")
        self._updates.unstepped = None
        if self.host_state.is_in_use:
            self.host_state.before_training(self.model_index.optimizers)
        with CallSlot(self._limiter) as slot:
            outcome = self._run(Training(self._begin("training", step, batch, slot), backward, self._updates))
        self.batches_trained += 1
        return outcome

    def evaluate(self, step: Step, batch: Any) -> Outcome | None:
        """Run one batch for its outputs. None if the batch was skipped."""
        if self._limiter.is_inside():
            return Outcome(step.forward(batch), [1])  # An OOM here is the outer step's to recover from.
        with CallSlot(self._limiter) as slot:
            return self._run(Evaluation(self._begin("evaluation", step, batch, slot)))

    @contextmanager
    def stepping(self, optimizer: Optimizer, scaler: GradScaler | None) -> Iterator[None]:
        """In this block, a step of the optimizer or its scaler is applied exactly once, despite any OOM."""
        if optimizer not in (known := self.model_index.optimizers):
            self.model_index.optimizers = [*known, optimizer]
        with self._update_watch, self._updates.protecting(optimizer, scaler):
            yield
        self._publish_report()

    def in_place(self, action: Callable[[], T]) -> T:
        """Run anything that changes gradients or parameters, exactly once."""
        with self._update_watch:
            return self._updates.run(action, self.model_index.optimizers)

    def clip_grad_norm_(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        with self._update_watch:
            return self._updates.clip_grad_norm_(parameters, max_norm, norm_type, self.model_index.optimizers)

    def bookkeeping(self) -> AbstractContextManager[object]:
        """Surrounds small operations outside any attempt. On an accelerator even a scalar can fail."""
        return self._update_watch.bookkeeping()

    def left_on_host(self, error: BaseException) -> None:
        """A framework could not move a batch to the device, so the guard will move it in micro-batches."""
        self.journal.left_on_host(Failure.of(error, self.step_number(), "transfer", training=True))

    @property
    def unstepped(self) -> Optimizer | None:
        """The optimizer whose own step could not be made, since the last training batch."""
        return self._updates.unstepped

    def remedies_state(self) -> dict[str, Any]:
        state = {kind: context.planner.state_dict() for kind, context in self._contexts.items()}
        if eighths := self.host_state.eighths_needed:
            state["training"]["optimizer_on_host"] = eighths
        return state

    def load_remedies_state(self, state: Mapping[str, Any]) -> None:
        for kind, learned in state.items():
            self._contexts[kind].planner.load_state_dict(learned)
        self.host_state.resume(state.get("training", {}).get("optimizer_on_host", 0))

    def _note_results_oom(self, error: Exception) -> None:
        self.journal.oom(Failure.of(error, self.step_number(), "collected results", training=True), 0.0)

    def _begin(self, kind: str, step: Step, batch: Any, slot: CallSlot) -> BatchRun:
        with self._lock:
            if self.model_index.refresh():
                for context in self._contexts.values():
                    context.planner.model_has_changed()
            profile = self._profiles.get(key := (step.key, kind)) or self._add_profile(key, step)
        return BatchRun(self._contexts[kind], step, batch, profile, slot, self.step_number(), self.host_state)

    def _run(self, runner: Runner) -> Outcome | None:
        """Run the batch, and then record it or stop the run."""
        run, outcome = runner.run, None
        with self.stopper.explainer, self.ranks.batch(run.context.training, run.save_buffers):
            try:
                outcome = run_batch(runner)
            except BaseException as error:
                self.journal.add(*run.lasting_caveats())
                if not isinstance(error, CannotRecover):
                    runner.abort()  # After Ctrl-C in a notebook, the loop may be run on too.
                    raise
                is_torn = error.torn or self._updates.parameters_have_moved
                reason = StopReason(str(error), is_torn, isinstance(error, NothingFits))
            else:
                self._record(run, outcome)
                return outcome
            finally:
                run.close()
            raise self.stopper.after_batch(runner, reason)

    def _record(self, run: BatchRun, outcome: Outcome | None) -> None:
        training, step = run.context.training, run.step_number
        with self._lock:
            if outcome is not None:
                self.journal.batch_done(step, training, outcome.sizes, self._remedies_of(run), run.device)
                self.stopper.note_fit(run, outcome.sizes[0])
                if self.journal.stats.remedies:
                    self._note_advice(run, outcome.sizes)
            if run.failed_plans and not all(plan.is_probe for plan in run.failed_plans):
                self.leaks.after_oom()
            self.leaks.observe(run.device, training, step)
            self._update_watch.report()
            self._publish_report()

    def _note_advice(self, run: BatchRun, sizes: Sequence[int]) -> None:
        """A setting would also apply to training, so evaluation counts only in a run that does not train."""
        journal = self.journal
        if run.context.training or journal.stats.micro_batch_size is None:
            journal.advice.note_remedies(journal.stats.remedies, self.model_index.modules)
            if len(sizes) > 1:
                journal.advice.note_split(sizes, self.options.micro_batch_size, run.split_caveat() is None)

    def _remedies_of(self, run: BatchRun) -> tuple[str, ...]:
        """Those of its plan, and "offload" also for optimizer state on the host."""
        if not (self.host_state.is_in_use and any(map(has_state_on_host, self.model_index.optimizers))):
            return run.plan.remedies
        self.journal.warn_once(_STATE_IS_ON_HOST)
        return tuple(name for name in REMEDIES if name in (*run.plan.remedies, "offload"))

    def _add_profile(self, key: Hashable, step: Step) -> StepProfile:
        if is_graphed := uses_cuda_graphs(step.origin or step.forward):
            self.journal.warn_once(_USES_CUDA_GRAPHS)
        self._profiles[key] = StepProfile(uses_cuda_graphs=is_graphed or self._has_cuda_graphs)
        if len(self._profiles) > MAX_STEP_FUNCTIONS:
            del self._profiles[next(iter(self._profiles))]
        return self._profiles[key]

    def _publish_report(self) -> None:
        if self.journal.revision != self._published:
            self._published = self.journal.revision
            self.ranks.publish(summary(self.journal))
