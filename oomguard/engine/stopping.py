"""Ends a run that cannot go on, with an error that says where, what was tried, and why it failed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from oomguard.batches import Batch
from oomguard.diagnostics.device import release
from oomguard.diagnostics.diagnosis import Location, Situation, diagnose
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.diagnostics.recognise import is_oom
from oomguard.diagnostics.workers import explain_loader_failure
from oomguard.distributed.ranks import Ranks, Save
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.context import RunContext
from oomguard.engine.retry import roll_back_for_good
from oomguard.engine.runner import Runner
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies
from oomguard.host_copies import release_reserve
from oomguard.model_index import ModelIndex
from oomguard.paging.offloader import Offloader
from oomguard.patching import weakly
from oomguard.remedies import Plan

_PARTLY_UPDATED = "the weights or the optimizer are partly updated"
_EARLIER_BATCHES = (
    "The batches since the check before this one were split too, so the weights may be off already."
)
_IN_MID_BATCH = "the run stopped in the middle of a batch"


class StopReason(NamedTuple):
    """This is what is kept of a `CannotRecover`, whose traceback would hold the failed attempt's tensors."""

    text: str
    is_partly_updated: bool
    nothing_fits: bool


class Stopper:
    """Builds the `OutOfRemedies` that ends a run.

    Attributes:
        before_stop: Is called before the ranks decide who writes the last checkpoint.
        on_stop: Gets each error before it is raised, with the reason why no checkpoint may be written, if
            there is one. This is where an adapter writes the last checkpoint.
    """

    def __init__(self, model_index: ModelIndex, ranks: Ranks, leaks: LeakWatch, offloader: Offloader) -> None:
        self._offloader = offloader
        self._model_index, self._ranks, self._leaks = model_index, ranks, leaks
        self.before_stop: Callable[[], None] = lambda: None
        self.on_stop: Save = lambda error, why_not_saved: None
        self.explainer = ErrorExplainer(weakly(self.from_other_rank))
        # By kind of batch and micro-batch size, the elements of the largest sample that has fitted.
        self._fitted: dict[tuple[bool, int], int] = {}

    def note_fit(self, training: bool, batch: Batch, size: int) -> None:
        key = training, size
        self._fitted[key] = max(self._fitted.get(key, 0), batch.elements // (batch.rows or 1))

    def from_other_rank(self, error: BaseException) -> OutOfRemedies | None:
        """Return another rank's stop, if that is all that `error` means."""
        return None if isinstance(error, OutOfRemedies) else self._ranks.reason_to_stop(error)

    def after_batch(self, context: RunContext, runner: Runner, reason: StopReason) -> OutOfRemedies:
        run, text, why_not_saved = (
            runner.run,
            reason.text,
            _PARTLY_UPDATED if reason.is_partly_updated else None,
        )
        release_reserve()
        try:
            roll_back_for_good(runner)
        except (CannotRecover, RuntimeError, MemoryError) as setback:
            if not isinstance(setback, CannotRecover) and not is_oom(setback):
                raise
            if isinstance(setback, CannotRecover) and setback.partly_updated:
                why_not_saved, text = _PARTLY_UPDATED, f"{text} {setback}"
            why_not_saved = why_not_saved or "the failed attempt could not be rolled back"
        if run.profile.findings.affects_earlier_batches:
            text += f" {_EARLIER_BATCHES}"
        if not run.failures:
            headline = f"stopped at step {run.step_number}{self._where()}."
            return self.stop([headline, text], Diagnosis(), why_not_saved)
        failure = run.failures[-1]
        situation = self._situation(failure)
        if run.size is not None:
            self._add_batch(situation, context, run)
        diagnosis = self._diagnose(situation)
        cause = diagnosis.text if reason.nothing_fits else ""
        lines = [self._headline(failure), _tried(run.failed_plans), text, cause]
        error = self.stop(lines, diagnosis, why_not_saved)
        error.__cause__ = failure.error
        return error

    def after_update(self, failure: Failure | None, error: CannotRecover) -> OutOfRemedies:
        why_not_saved = _PARTLY_UPDATED if error.partly_updated else None
        if failure is None:
            return self.stop([str(error)], Diagnosis(), why_not_saved)
        diagnosis = self._diagnose(self._situation(failure))
        # After an OOM in a hook, the error's text would blame the optimizer.
        reason = str(error) if failure.hook is None or error.partly_updated else ""
        return self.stop([self._headline(failure), reason, diagnosis.text], diagnosis, why_not_saved)

    def after_bookkeeping(self, failure: Failure) -> OutOfRemedies:
        diagnosis = self._diagnose(self._situation(failure))
        reason = "There is no room even for a scalar, such as a logged value or the loss scale."
        return self.stop([self._headline(failure), reason, diagnosis.text], diagnosis, _IN_MID_BATCH)

    def outside_step(self, failure: Failure, location: Location) -> OutOfRemedies:
        diagnosis = self._diagnose(self._situation(failure, location))
        reason = "That code is outside the guarded step, so the guard cannot run it again."
        return self.stop([self._headline(failure), reason, diagnosis.text], diagnosis, None)

    def stop(self, lines: Sequence[str], diagnosis: Diagnosis, why_not_saved: str | None) -> OutOfRemedies:
        error = OutOfRemedies("oomguard: " + "\n".join(filter(None, lines)), diagnosis)
        release(self._model_index.device())  # The ranks' collectives allocate outside torch's cache.
        self.before_stop()
        return self._ranks.stop(error, why_not_saved, self.on_stop)

    def _headline(self, failure: Failure) -> str:
        origin = f", in {failure.origin}" if failure.origin else ""
        return f"{failure.describe()}{self._where()}{origin}."

    def _where(self) -> str:
        return f" on {self._ranks.name}" if self._ranks.name else ""

    def _situation(self, failure: Failure, location: Location | None = None) -> Situation:
        model, optimizers = self._model_index.model, self._model_index.optimizers
        device = failure.device(self._model_index.device())
        training = failure.training and (location is None or bool(optimizers))
        situation = Situation(model, optimizers, device, failure.phase, training, error=failure.error)
        situation.location = location or (Location(failure.hook) if failure.hook else None)
        return situation

    def _diagnose(self, situation: Situation) -> Diagnosis:
        situation.shortfalls += filter(None, [self._offloader.shortfall(situation.device)])
        situation.why_not_offloaded = self._offloader.explain(situation.device)
        return diagnose(situation, self._leaks)

    def _add_batch(self, situation: Situation, context: RunContext, run: BatchRun) -> None:
        batch, planner = run.batch, context.planner
        rows = run.failed_plans[-1].sizes[0] if run.failed_plans else 1
        situation.batch, situation.sample = batch.tensors(), batch.describe_sample()
        situation.rows_tried, situation.outlier = None if batch.rows is None else rows, batch.outlier()
        situation.fitted_before = any(
            training == context.training and size >= rows and each >= batch.elements // (batch.rows or 1)
            for (training, size), each in self._fitted.items()
        )
        situation.fixed_request = _fixed_request(run)
        situation.shortfalls += planner.shortfalls()
        # Halving the activations is no cure for one sample that is several times the others.
        situation.untried += planner.untried(run.request(), only_exact=situation.outlier is not None)
        tokens = max((one.numel() for one in batch.tensors() if not one.is_floating_point()), default=0)
        situation.tokens = tokens * rows // (batch.rows or rows)


class ErrorExplainer:
    """Logs why a DataLoader failed. If an error only means that another rank has stopped, raises that."""

    def __init__(self, stop_behind: Callable[[BaseException], OutOfRemedies | None]) -> None:
        self._stop_behind = stop_behind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self.explain(error)

    def explain(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, OutOfRemedies):
            explain_loader_failure(error)
            if (stop := self._stop_behind(error)) is not None:
                raise stop from error


def _fixed_request(run: BatchRun) -> str | None:
    """Find the line at which the batch and a far smaller micro-batch both failed to get the same bytes."""
    if len(run.failed_plans) < 2 or run.failed_plans[0].sizes[0] < 2 * run.failed_plans[-1].sizes[0]:
        return None
    first, last = ((one.origin, figures(one.error).asked) for one in (run.failures[0], run.failures[-1]))
    return last[0] if first == last and last[1] else None


def _tried(plans: Sequence[Plan]) -> str:
    if not plans:
        return ""
    first, last = plans[0].describe(), plans[-1].describe()
    if first == last:
        return f"Tried it {first}."
    return f"Tried it {len(plans)} times, first {first} and last {last}."
