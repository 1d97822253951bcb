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

from oomguard.context import Setting
from oomguard.distributed import ranks_for, unwrapped
from oomguard.errors import CannotRecover
from oomguard.introspection.compiled import uses_cuda_graphs
from oomguard.introspection.model_index import Inventory
from oomguard.memory.device import in_use, release
from oomguard.memory.leaks import LeakWatch
from oomguard.memory.neighbours import wait_for_neighbours
from oomguard.optimizer import Updates
from oomguard.options import Options
from oomguard.patching import weakly
from oomguard.remedies import Remedies
from oomguard.reporting.failure import Failure
from oomguard.reporting.journal import Journal
from oomguard.reporting.report import summary
from oomguard.rollback.buffers import Buffers
from oomguard.step import hazards
from oomguard.step.bookkeeping import RetryEachCall
from oomguard.step.concurrency import Turn, Turns
from oomguard.step.evaluation import Evaluation
from oomguard.step.interface import Backward, Outcome, Step
from oomguard.step.profile import Habits
from oomguard.step.retry import Struggle
from oomguard.step.training import Training
from oomguard.step.work import Work
from oomguard.stopping import Stopper, explaining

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
        self.inventory = Inventory(unwrapped(model), optimizers)
        self.leaks = LeakWatch(self.inventory.model)
        self.stopper = Stopper(self.inventory, self.ranks, self.leaks)
        self.batches_trained = 0
        self.step_number: Callable[[], int] = weakly(self._count_of_batches)
        self._settings = {
            "training": self._setting(True, mixed_precision),
            "evaluation": self._setting(False, mixed_precision),
        }
        self._habits: dict[Hashable, Habits] = {}
        # Evaluation has its own, since a buffer that it leaves alone may well change in training.
        self._buffers = {kind: Buffers(self.inventory) for kind in self._settings}
        self._updates = Updates(weakly(self._note_update_oom), weakly(self._wait_during_update))
        self._update_failure: Failure | None = None
        self._has_waited = False
        self._turns = Turns()
        self._lock = threading.RLock()
        self._published = 0
        self._has_cuda_graphs = hazards.has_cuda_graphs(model)
        if self._has_cuda_graphs:
            journal.warn_once(hazards.USES_CUDA_GRAPHS)
        self._limit_data_parallel(model)

    def train(self, step: Step, batch: Any, backward: Backward) -> Outcome | None:
        """Add one batch's gradients to the parameters'. None if the batch was skipped."""
        if self._turns.is_inside():
            raise RuntimeError("`backward` was called inside a guarded step. Return the loss instead.")
        self._updates.unstepped = None
        with Turn(self._turns) as turn:
            self._follow_the_model()
            setting, habits = self._settings["training"], self._habits_of(step, True)
            work = Training(
                setting, step, batch, habits, self._buffers["training"], turn, backward, self._updates
            )
            outcome = self._run(work, turn)
        self.batches_trained += 1
        return outcome

    def evaluate(self, step: Step, batch: Any) -> Outcome | None:
        if self._turns.is_inside():
            return Outcome(step.forward(batch), [1])  # An OOM here is the outer step's to recover from.
        with Turn(self._turns) as turn:
            with self._lock:
                self._follow_the_model()
                habits = self._habits_of(step, False)
            # There is one copy of the buffers. A step that several threads run cannot be changing them.
            buffers = None if turn.had_company else self._buffers["evaluation"]
            work = Evaluation(self._settings["evaluation"], step, batch, habits, buffers, turn)
            return self._run(work, turn)

    @contextmanager
    def stepping(self, optimizer: Optimizer, scaler: GradScaler | None) -> Iterator[None]:
        """Whoever steps this optimizer or its scaler meanwhile does so exactly once."""
        if optimizer not in self.inventory.optimizers:
            self.inventory.optimizers = [*self.inventory.optimizers, optimizer]
        with self._updating(), self._updates.protecting(optimizer, scaler):
            yield

    def in_place(self, action: Callable[[], T]) -> T:
        """Run anything that changes gradients or weights, exactly once."""
        with self._updating():
            return self._updates.run(action, self.inventory.optimizers)

    def clip_grad_norm_(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        with self._updating():
            return self._updates.clip_grad_norm_(parameters, max_norm, norm_type, self.inventory.optimizers)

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
        return {kind: setting.remedies.state_dict() for kind, setting in self._settings.items()}

    def load_remedies_state(self, state: Mapping[str, Any]) -> None:
        for kind, learned in state.items():
            self._settings[kind].remedies.load_state_dict(learned)

    def _setting(self, training: bool, mixed_precision: bool) -> Setting:
        remedies = Remedies(self.inventory.model, self.options, training)
        remedies.mixed_precision = mixed_precision
        remedies.use_readings = not self.ranks.in_lockstep
        return Setting(self.options, self.inventory, remedies, self.ranks, self.journal)

    def _follow_the_model(self) -> None:
        if self.inventory.refresh():
            self._settings["training"].remedies.model_has_changed()

    def _count_of_batches(self) -> int:
        return self.batches_trained

    def _limit_data_parallel(self, model: nn.Module) -> None:
        for wrapper in hazards.data_parallel_wrappers(model):
            self.journal.warn_once(hazards.USES_DATA_PARALLEL)
            if len(wrapper.device_ids) > 1:
                self._settings["training"].remedies.drop_checkpointing(hazards.REPLICAS_SHARE_FORWARD)

    def _habits_of(self, step: Step, training: bool) -> Habits:
        key = (step.key, training)
        if key not in self._habits:
            graphed = uses_cuda_graphs(step.origin or step.forward)
            if graphed:
                self.journal.warn_once(hazards.USES_CUDA_GRAPHS)
            self._habits[key] = Habits(uses_cuda_graphs=graphed or self._has_cuda_graphs)
            if len(self._habits) > MAX_STEP_FUNCTIONS:
                del self._habits[next(iter(self._habits))]
        return self._habits[key]

    def _run(self, work: Work, turn: Turn) -> Outcome | None:
        step = self.step_number()
        struggle = Struggle(work.setting, work, step, self._lock, turn)
        with explaining(self.stopper.from_other_rank), self.ranks.batch(work.training, work.save_buffers):
            try:
                outcome = struggle.run()
            except CannotRecover as stop:
                reason, torn = str(stop), stop.torn or self._updates.weights_in_transit
            except BaseException:  # After Ctrl-C in a notebook, the loop may be run on too.
                work.leave()
                raise
            else:
                self._record(work, struggle, outcome, step)
                return outcome
            finally:
                work.close()
            raise self.stopper.after_batch(work, struggle, step, reason, torn)

    def _record(self, work: Work, struggle: Struggle, outcome: Outcome | None, step: int) -> None:
        with self._lock:
            if outcome is not None:
                remedies = struggle.plan.remedies
                self.journal.batch_done(
                    step, work.training, outcome.sizes, remedies, lambda: in_use(work.device)
                )
                self.stopper.fitted(work, outcome.sizes[0])
            if struggle.news is not None:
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
        device = failure.device(self.inventory.device())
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
        return wait_for_neighbours(failure.device(self.inventory.device()), self.options.wait, failure.error)

    def _report_update(self) -> None:
        if self._update_failure is not None:
            self.journal.update_recovered(self._update_failure)
            self._update_failure = None
        if self.journal.revision != self._published:
            self._published = self.journal.revision
            self.ranks.publish(summary(self.journal))
