"""End a run that cannot go on: say where, what was tried and why, and tell the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies
from oomguard.introspection.model_index import ModelIndex
from oomguard.memory.host import explain_loader_failure
from oomguard.memory.leaks import LeakWatch
from oomguard.memory.recognise import is_oom
from oomguard.memory.reserve import release_reserve
from oomguard.ranks import Ranks
from oomguard.remedies import Plan
from oomguard.reporting.diagnosis import Situation, diagnose
from oomguard.reporting.failure import Failure
from oomguard.reporting.journal import describe_attempt
from oomguard.step.batch_run import Work
from oomguard.step.retry import RetryLoop

_TORN = "the weights or the optimizer are partly updated"
_IN_MID_BATCH = "the run stopped in the middle of a batch"
NO_AGREEMENT = "the ranks could not agree on the stop"


class Stopper:
    """Attributes:
    on_stop: Gets each error before it is raised, with the reason why no checkpoint may be written, if
        there is one. This is where an adapter writes the last checkpoint.
    """

    def __init__(self, model_index: ModelIndex, ranks: Ranks, leaks: LeakWatch) -> None:
        self._model_index, self._ranks, self._leaks = model_index, ranks, leaks
        self.on_stop: Callable[[OutOfRemedies, str | None], None] = lambda error, obstacle: None
        # For training and evaluation and each micro-batch size, the largest sample that has fitted.
        self._fitted: dict[tuple[bool, int], int] = {}

    def fitted(self, work: Work, size: int) -> None:
        key = (work.training, size)
        self._fitted[key] = max(self._fitted.get(key, 0), _sample_elements(work))

    def from_other_rank(self, error: BaseException) -> OutOfRemedies | None:
        """Another rank's stop, if that is all that `error` means."""
        stop = None if isinstance(error, OutOfRemedies) else self._ranks.reason_to_stop(error)
        if stop is not None:
            self.on_stop(stop, NO_AGREEMENT)
        return stop

    def after_batch(self, work: Work, loop: RetryLoop, step: int, reason: str, torn: bool) -> OutOfRemedies:
        obstacle = _TORN if torn else None
        release_reserve()
        try:
            work.take_back()
        except (CannotRecover, RuntimeError, MemoryError) as setback:
            if not isinstance(setback, CannotRecover) and not is_oom(setback):
                raise
            if isinstance(setback, CannotRecover) and setback.torn:
                obstacle, reason = _TORN, f"{reason} {setback}"
            obstacle = obstacle or "the failed attempt could not be taken back"
        failure = loop.last
        if failure is None:
            return self.stop([f"stopped at step {step}{self._where()}.", reason], Diagnosis(), obstacle)
        rows = loop.tried[-1].sizes[0] if loop.tried else 1
        sample = "" if loop.load is None else work.batch.describe_sample()
        before = loop.load is not None and any(
            training == work.training and size >= rows and elements >= _sample_elements(work)
            for (training, size), elements in self._fitted.items()
        )
        untried = work.context.remedies.untried()
        diagnosis = self._diagnose(failure, sample, rows, before, untried)
        lines = [self._headline(failure), _tried(loop.tried), reason]
        error = self.stop([*lines, diagnosis.text if loop.exhausted else ""], diagnosis, obstacle)
        error.__cause__ = failure.error
        return error

    def after_update(self, failure: Failure | None, reason: str, torn: bool) -> OutOfRemedies:
        obstacle = _TORN if torn else None
        if failure is None:
            return self.stop([reason], Diagnosis(), obstacle)
        diagnosis = self._diagnose(failure, "", 1, False, [])
        return self.stop([self._headline(failure), reason, diagnosis.text], diagnosis, obstacle)

    def after_bookkeeping(self, failure: Failure) -> OutOfRemedies:
        diagnosis = self._diagnose(failure, "", 1, False, [])
        reason = "There is no room even for a scalar, such as a logged value or the loss scale."
        return self.stop([self._headline(failure), reason, diagnosis.text], diagnosis, _IN_MID_BATCH)

    def stop(self, lines: Sequence[str], diagnosis: Diagnosis, obstacle: str | None) -> OutOfRemedies:
        error = OutOfRemedies("oomguard: " + "\n".join(filter(None, lines)), diagnosis)
        if self._ranks.count > 1:
            error, obstacle = self._ranks.stop(error), obstacle or NO_AGREEMENT
        self.on_stop(error, obstacle)
        return error

    def _headline(self, failure: Failure) -> str:
        origin = f", in {failure.origin}" if failure.origin else ""
        return f"{failure.describe()}{self._where()}{origin}."

    def _where(self) -> str:
        return f" on rank {self._ranks.rank}" if self._ranks.count > 1 else ""

    def _diagnose(
        self, failure: Failure, sample: str, rows: int, before: bool, untried: list[str]
    ) -> Diagnosis:
        model_index = self._model_index
        situation = Situation(
            model=model_index.model,
            optimizers=model_index.optimizers,
            device=failure.device(model_index.device()),
            phase=failure.phase,
            training=failure.training,
            sample=sample,
            rows_tried=rows,
            fitted_before=before,
            untried=untried,
            error=failure.error,
        )
        return diagnose(situation, self._leaks)


class explaining:
    """Errors pass through, unless `stop_behind` finds that they only mean that another rank has stopped.

    A class and not a generator, because every step enters it.
    """

    def __init__(self, stop_behind: Callable[[BaseException], OutOfRemedies | None]) -> None:
        self._stop_behind = stop_behind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OutOfRemedies):
            explain_loader_failure(error)
            if (stop := self._stop_behind(error)) is not None:
                raise stop from error


def _sample_elements(work: Work) -> int:
    return work.batch.elements // (work.batch.rows or 1)


def _tried(plans: Sequence[Plan]) -> str:
    if not plans:
        return ""
    first, last = (describe_attempt(plan.sizes, plan.blocks, plan.bf16) for plan in (plans[0], plans[-1]))
    return (
        f"Tried it {first}."
        if first == last
        else f"Tried it {len(plans)} times, first {first} and last {last}."
    )
