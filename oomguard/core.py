"""The parts put together. `Guard` and every framework adapter are a front to one `Core`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oomguard.context import RunContext
from oomguard.distributed import ranks_for, unwrapped
from oomguard.errors import CannotRecover
from oomguard.introspection.compiled import uses_cuda_graphs
from oomguard.introspection.model_index import ModelIndex
from oomguard.memory.device import in_use, release
from oomguard.memory.leaks import LeakWatch
from oomguard.memory.neighbours import wait_for_neighbours
from oomguard.optimizer import GuardedUpdates
from oomguard.options import Options
from oomguard.patching import weakly
from oomguard.remedies import Planner
from oomguard.reporting.failure import Failure
from oomguard.reporting.journal import Journal
from oomguard.reporting.report import summary
from oomguard.rollback.buffers import Buffers
from oomguard.step import hazards
from oomguard.step.batch_run import Work
from oomguard.step.concurrency import CallSlot, ConcurrencyLimiter
from oomguard.step.evaluation import Evaluation
from oomguard.step.interface import Backward, Outcome, Step
from oomguard.step.profile import StepProfile
from oomguard.step.retry import RetryLoop
from oomguard.step.training import Training
from oomguard.stopping import Stopper, explaining
from oomguard.updating import RetryEachCall

T = TypeVar("T")

# Step functions whose habits are remembered. The oldest is forgotten, and learned again.
MAX_STEP_FUNCTIONS = 64


class Core:
    """Attributes:
    step_number: The number by which messages name the current step.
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
        self.model_index = ModelIndex(unwrapped(model), optimizers)
        self.leaks = LeakWatch(self.model_index.model)
        self.stopper = Stopper(self.model_index, self.ranks, self.leaks)
        self.batches_trained = 0
        self.step_number: Callable[[], int] = weakly(self._count_of_batches)
        self._contexts = {
            "training": self._context(True, mixed_precision),
            "evaluation": self._context(False, mixed_precision),
        }
        self._profiles: dict[Hashable, StepProfile] = {}
        # Evaluation has its own, since a buffer that it leaves alone may well change in training.
        self._buffers = {kind: Buffers(self.model_index) for kind in self._contexts}
        self._updates = GuardedUpdates(weakly(self._note_update_oom), weakly(self._wait_during_update))
        self._update_failure: Failure | None = None
        self._has_waited = False
        self._limiter = ConcurrencyLimiter()
        self._lock = threading.RLock()
        self._published = 0
        self._has_cuda_graphs = hazards.has_cuda_graphs(model)
        if self._has_cuda_graphs:
            journal.warn_once(hazards.USES_CUDA_GRAPHS)
        self._limit_data_parallel(model)

    def train(self, step: Step, batch: Any, backward: Backward) -> Outcome | None:
        """Add one batch's gradients to the parameters'. None if the batch was skipped."""
        if self._limiter.is_inside():
            raise RuntimeError("`backward` was called inside a guarded step. Return the loss instead.")
        self._updates.unstepped = None
        with CallSlot(self._limiter) as slot:
            self._follow_the_model()
            context, profile = self._contexts["training"], self._profile_of(step, True)
            work = Training(
                context, step, batch, profile, self._buffers["training"], slot, backward, self._updates
            )
            outcome = self._run(work, slot)
        self.batches_trained += 1
        return outcome

    def evaluate(self, step: Step, batch: Any) -> Outcome | None:
        if self._limiter.is_inside():
            return Outcome(step.forward(batch), [1])  # An OOM here is the outer step's to recover from.
        with CallSlot(self._limiter) as slot:
            with self._lock:
                self._follow_the_model()
                profile = self._profile_of(step, False)
            # There is one copy of the buffers. A step that several threads run cannot be changing them.
            buffers = None if slot.had_company else self._buffers["evaluation"]
            work = Evaluation(self._contexts["evaluation"], step, batch, profile, buffers, slot)
            return self._run(work, slot)

    @contextmanager
    def stepping(self, optimizer: Optimizer, scaler: GradScaler | None) -> Iterator[None]:
        """Whoever steps this optimizer or its scaler meanwhile does so exactly once."""
        if optimizer not in self.model_index.optimizers:
            self.model_index.optimizers = [*self.model_index.optimizers, optimizer]
        with self._updating(), self._updates.protecting(optimizer, scaler):
            yield

    def in_place(self, action: Callable[[], T]) -> T:
        """Run anything that changes gradients or weights, exactly once."""
        with self._updating():
            return self._updates.run(action, self.model_index.optimizers)

    def clip_grad_norm_(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        with self._updating():
            return self._updates.clip_grad_norm_(parameters, max_norm, norm_type, self.model_index.optimizers)

    def bookkeeping(self) -> AbstractContextManager[object]:
        """Surrounds small operations outside any attempt. On an accelerator even a scalar can fail."""
        on_host = torch.accelerator.current_accelerator() is None
        return nullcontext() if on_host else RetryEachCall(self._make_room_for_bookkeeping)

    def left_on_host(self, error: BaseException) -> None:
        """A framework could not move a batch to the device, and the guard will move it part by part."""
        self.journal.left_on_host(Failure.of(error, self.step_number(), "transfer", training=True))

    @property
    def unstepped(self) -> Optimizer | None:
        """The optimizer whose own step could not be made, since the last training batch."""
        return self._updates.unstepped

    def remedies_state(self) -> dict[str, Any]:
        return {kind: context.remedies.state_dict() for kind, context in self._contexts.items()}

    def load_remedies_state(self, state: Mapping[str, Any]) -> None:
        for kind, learned in state.items():
            self._contexts[kind].remedies.load_state_dict(learned)

    def _context(self, training: bool, mixed_precision: bool) -> RunContext:
        remedies = Planner(self.model_index.model, self.options, training)
        remedies.mixed_precision = mixed_precision
        remedies.use_readings = not self.ranks.in_lockstep
        return RunContext(self.options, self.model_index, remedies, self.ranks, self.journal)

    def _follow_the_model(self) -> None:
        if self.model_index.refresh():
            self._contexts["training"].remedies.model_has_changed()

    def _count_of_batches(self) -> int:
        return self.batches_trained

    def _limit_data_parallel(self, model: nn.Module) -> None:
        for wrapper in hazards.data_parallel_wrappers(model):
            self.journal.warn_once(hazards.USES_DATA_PARALLEL)
            if len(wrapper.device_ids) > 1:
                self._contexts["training"].remedies.drop_checkpointing(hazards.REPLICAS_SHARE_FORWARD)

    def _profile_of(self, step: Step, training: bool) -> StepProfile:
        key = (step.key, training)
        if key not in self._profiles:
            graphed = uses_cuda_graphs(step.origin or step.forward)
            if graphed:
                self.journal.warn_once(hazards.USES_CUDA_GRAPHS)
            self._profiles[key] = StepProfile(uses_cuda_graphs=graphed or self._has_cuda_graphs)
            if len(self._profiles) > MAX_STEP_FUNCTIONS:
                del self._profiles[next(iter(self._profiles))]
        return self._profiles[key]

    def _run(self, work: Work, slot: CallSlot) -> Outcome | None:
        step = self.step_number()
        loop = RetryLoop(work.context, work, step, self._lock, slot)
        with explaining(self.stopper.from_other_rank), self.ranks.batch(work.training, work.save_buffers):
            try:
                outcome = loop.run()
            except CannotRecover as stop:
                reason, torn = str(stop), stop.torn or self._updates.weights_in_transit
            except BaseException:  # After Ctrl-C in a notebook, the loop may be run on too.
                work.leave()
                raise
            else:
                self._record(work, loop, outcome, step)
                return outcome
            finally:
                work.close()
            raise self.stopper.after_batch(work, loop, step, reason, torn)

    def _record(self, work: Work, loop: RetryLoop, outcome: Outcome | None, step: int) -> None:
        with self._lock:
            if outcome is not None:
                remedies = loop.plan.remedies
                self.journal.batch_done(
                    step, work.training, outcome.sizes, remedies, lambda: in_use(work.device)
                )
                self.stopper.fitted(work, outcome.sizes[0])
            if loop.first_failure is not None:
                self.leaks.after_oom()
            self.leaks.observe(work.device, work.training, step)
            self._report_update()

    @contextmanager
    def _updating(self) -> Iterator[None]:
        self._has_waited = False
        with explaining(self.stopper.from_other_rank):
            try:
                yield
            except CannotRecover as stop:
                failure, self._update_failure = self._update_failure, None
                raise self.stopper.after_update(failure, str(stop), stop.torn) from stop.__cause__
        self._report_update()

    def _make_room_for_bookkeeping(self, error: Exception, failures: int) -> None:
        failure = Failure.of(error, self.step_number(), "logging or loss scaling", training=True)
        device = failure.device(self.model_index.device())
        self.journal.oom(failure, 0.0)
        if failures < 2:
            release(device, collect=failures > 0)
        elif failures > 2 or not wait_for_neighbours(device, self.options.wait, error):
            raise self.stopper.after_bookkeeping(failure) from error

    def _note_update_oom(self, error: BaseException) -> None:
        self._update_failure = Failure.of(error, self.step_number(), "optimizer step", training=True)
        self.journal.oom(self._update_failure, 0.0)

    def _wait_during_update(self) -> bool:
        if self._has_waited or self._update_failure is None:
            return False
        self._has_waited = True
        failure = self._update_failure
        return wait_for_neighbours(
            failure.device(self.model_index.device()), self.options.wait, failure.error
        )

    def _report_update(self) -> None:
        if self._update_failure is not None:
            self.journal.update_recovered(self._update_failure)
            self._update_failure = None
        if self.journal.revision != self._published:
            self._published = self.journal.revision
            self.ranks.publish(summary(self.journal))
