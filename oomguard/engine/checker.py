"""Decide when a split batch needs a check, and record what the check finds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from oomguard.batches import Batch, CannotSplit
from oomguard.batches.layout import dimensions_in
from oomguard.batches.tree import Path
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.context import RunContext
from oomguard.errors import RetryBatch
from oomguard.host_copies import HostCopy
from oomguard.operators import Observer
from oomguard.paging.scope import paging
from oomguard.remedies import RemedyFailed
from oomguard.split.calls import IGNORED_LABEL, OUTPUT, Span, StepCall, first_fields, place_of
from oomguard.split.check import Check
from oomguard.split.comparison import Attempter, CheckRequest, MemorySaver, Subject
from oomguard.split.findings import ON_ANOTHER_RANK, Case, Cut, Finding
from oomguard.split.join import concatenate
from oomguard.split.observers import CheckPrecision, HostMeter
from oomguard.split.rules import Concatenated, Rules, name_of

_SAMPLED_POSITIONS = 64  # In each row of a field, where padding is looked for.
_ROWS_ARE_ORDERED = (
    "its result depends on the order of the rows, so that a cut would separate rows that belong together "
    "(as where all the chosen answers come before all the rejected ones)"
)
_OTHER_CUTS_PASS = "this cut changed the result, though other cuts did not"
_TIME_MAJOR = (
    "The rows of this batch affect each other's outputs, and the model has a layer with batch_first=False, "
    "so the first dimension may be time. Set `batch_dim=1`, or `split=`."
)


class NeedsCheck(RetryBatch):
    """The batch starts again once the retry loop has run `check`."""

    def __init__(self, reason: str, check: Callable[[Attempter], None]) -> None:
        super().__init__(reason)
        self.check = check


class Checker:
    """Asks for the checks that one batch needs, and remembers them through all attempts at it.

    Each `require` method returns if the batch may go on. Otherwise it raises `NeedsCheck`, or `RetryBatch` if
    splitting has turned out to have a caveat, so that the plan may have to change.
    """

    def __init__(
        self, context: RunContext, run: BatchRun, subject: Subject, is_optional: Callable[[Path], bool]
    ) -> None:
        self._context, self._run, self._subject, self._is_optional = context, run, subject, is_optional
        self._findings, self._policy, self._any = run.profile.findings, run.splitting, context.ranks.any
        self._checked: dict[Cut, Case] = {}
        self._checked_again: set[tuple[Cut, bool]] = set()
        self._key: Hashable = None  # Of this batch's case.
        self._has_asked_schedule = False
        self._is_prompted = False  # By something new in this batch, so earlier ones are not in doubt.

    @property
    def rules(self) -> Rules:
        """Those of this batch's case, or before its first call those of the last batch's."""
        return Rules() if self._findings.latest is None else self._findings.latest.rules

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._run.batch, self._findings.padded)

    @property
    def _cut(self) -> Cut:
        return self._run.batch.rows or 1, len(self._run.plan.sizes)

    def safeguards(self) -> list[Observer] | None:
        """Observers for the first call. None if a check has vouched for batches like this one."""
        findings, latest = self._findings, self._findings.latest
        if self._shapes.form in findings.checked_shapes and latest and latest.finding_for(self._cut):
            return None
        meter = self._run.profile.host = HostMeter()
        return [meter] if self._run.device.type == "cpu" else []

    # Deciding whether a check is needed.

    def require(self, first: StepCall) -> None:
        """The case of the first call must have had a check in this cut, and not too long ago."""
        findings, cut, verdict = self._findings, self._cut, self._policy.verdict()
        self._key = self._key_of(first)
        case = self._checked.get(cut) or findings.cases.get(self._key)
        earlier = None if case is None else case.finding_for(cut)
        is_inexact = verdict == "inexact"
        has_not_passed = is_inexact or (earlier is not None and earlier.result != "agrees")
        if findings.rows_are_ordered and has_not_passed and self._policy.may_refuse(cut):
            findings.refuse(cut, _ROWS_ARE_ORDERED)
            raise RetryBatch("this cut would separate rows that belong together")
        has_new_branch = case and not has_not_passed and first.branches - case.rules.branches
        if earlier and (has_new_branch or not earlier.for_any_batch):
            self._is_prompted, earlier = True, None
        is_wanted = case is None if is_inexact else earlier is None or self._is_due(earlier)
        if self._any(is_wanted and cut not in self._checked):
            is_repeat = not self._any(earlier is None or has_not_passed)
            raise self._needs_check(case, is_repeat=is_repeat, only_learns=is_inexact)
        assert case is not None
        findings.enter(self._key, case, cut)
        findings.note_checked(self._shapes.form)
        if self._any(findings.caveat() is not None):
            if findings.caveat() is None:
                findings.doubt = ON_ANOTHER_RANK["unclear"].reason
            if self._any(verdict == "exact"):
                raise RetryBatch("splitting has turned out to have a caveat")

    def require_branches(self, calls: Sequence[StepCall]) -> None:
        """Compared rows must have gone each way that these calls have, and have parted where these have."""
        rules = self.rules
        new, mixed = rules.unseen_branches(calls)
        rarest = min(new | mixed, key=lambda one: sum(one in call.branches for call in calls), default=None)
        aim = next((call.span for call in calls if rarest in call.branches), None)
        self._check_again(aim is not None, False, lambda: not any(rules.unseen_branches(calls)), aim)
        # What is left depends on something that a check changes, such as random numbers or precision.
        rules.branches |= new
        is_explained = rules.draws_uniformly or bool(self._run.rollback.injection.caveats())
        if self._any(bool(mixed) and not is_explained):
            where = place_of(next(iter(mixed))) if mixed else "another rank"
            self._policy.doubt = (
                f"its micro-batches took different branches ({where}), and the compared rows did not"
            )
            raise RetryBatch("its micro-batches have taken different branches")

    def require_rules(self, failures: Mapping[Path, str], is_settled: Callable[[], bool]) -> None:
        """Check again for values that the rules do not give, and then give up on splitting this batch."""
        required = [path for path in failures if not self._is_optional(path)]
        self._check_again(bool(required), bool(failures.keys() - self.rules.wrong.keys()), is_settled)
        if self._any(bool(required)):
            self._policy.difference = (
                f"{name_of(required[0])} {failures[required[0]]}."
                if required
                else "it does so on another rank."
            )
            raise RetryBatch("its values cannot be joined")

    def _key_of(self, first: StepCall) -> Hashable:
        """A case is one loss, built by one piece of code, on one kind of shape."""
        first.read()
        findings, graph = self._findings, first.graph
        findings.padded = self._shapes.padded()
        key = first.functions, findings.padded, self._shapes.form
        if graph is None:
            return key
        if not (findings.below_loss and "chunking" in self._run.plan.levels):
            findings.below_loss = graph.below()  # A chunked head has another graph for the same loss.
        switched_off = tuple(at for at, factor in enumerate(first.factors) if factor == ("multiplier", 0))
        return *key, graph.top, findings.below_loss, switched_off

    def _is_due(self, earlier: Finding) -> bool:
        has_asked, self._has_asked_schedule = self._has_asked_schedule, True
        return not has_asked and self._findings.repeat_is_due(earlier)

    def _check_again(
        self, is_needed: bool, would_help: bool, is_settled: Callable[[], bool], aim: Span | None = None
    ) -> None:
        """The rules have failed on this batch. Each cut gets one more check, and one with an `aim`."""
        findings, key = self._findings, (self._cut, aim is None)
        if self._any(
            key not in self._checked_again and (is_needed or (would_help and findings.rechecks.due()))
        ):
            self._checked_again.add(key)
            self._is_prompted = True
            raise self._needs_check(findings.latest, is_settled=is_settled, aim=aim)

    # Running a check.

    def _needs_check(self, case: Case | None, is_repeat: bool = False, **further: Any) -> NeedsCheck:
        """`further` are fields of the `CheckRequest`."""
        run, context = self._run, self._context
        request = CheckRequest(
            spans=run.spans(),
            smallest=self._policy.smallest_micro_batch(),
            trains=context.training,
            precision=CheckPrecision(context.model_index, run.device),
            random=lambda: run.rollback.snapshot.random,
            # In evaluation the whole batch has just failed to fit, with no activations to drop.
            compares_all_rows=context.training and not is_repeat,
            is_repeat=is_repeat,
            odd_rows=self._shapes.most_different_rows(),
            savers=self._savers(),
            is_optional=self._is_optional,
            has_room=self._host_has_room,
            shuffles=self._shuffles if self._can_shuffle() else None,
            on_any_rank=self._any,
            least=context.ranks.least,
            **further,
        )
        case = case or Case(Rules.for_weighting(context.options.weighting if context.training else "auto"))
        return NeedsCheck(
            "its split must be checked first", partial(self._check, request, case, self._key, self._cut)
        )

    def _check(self, request: CheckRequest, case: Case, key: Hashable, cut: Cut, attempt: Attempter) -> None:
        findings, check = self._findings, Check(self._subject, request, case.rules, attempt)
        finding = check.run()
        self._checked[cut] = case
        findings.enter(key, case, cut)
        if request.only_learns:
            case.record(Finding("not run", "the split is known to differ"), cut)
            return
        if finding.result == "differs" and self._may_be_time_major(case.rules):
            del findings.cases[key]  # The next batch is refused too.
            raise CannotSplit(_TIME_MAJOR)
        findings.rows_are_ordered |= check.rows_are_ordered
        is_ordered, only_this_cut = findings.rows_are_ordered, case.has_passed_in_other_cuts(cut)
        is_bad_cut = (
            finding.result != "agrees" if is_ordered else only_this_cut and finding.result == "differs"
        )
        if is_bad_cut and self._policy.may_refuse(cut):
            findings.refuse(cut, _ROWS_ARE_ORDERED if is_ordered else _OTHER_CUTS_PASS)
            if only_this_cut or not case.was_trained_in:
                case.rules.forget_differences(but_for=self._is_optional)
                return
        if finding.result == "differs":  # If a routine repeat finds that, earlier batches were inexact too.
            findings.inexact_reason = findings.inexact_reason or str(finding)
            findings.affects_earlier_batches |= case.was_trained_in and not self._is_prompted
        case.record(finding, cut)
        findings.enter(key, case, cut)

    def _savers(self) -> list[MemorySaver]:
        run, context = self._run, self._context
        choices = context.planner.aids_for_a_check(run.request())
        savers: list[MemorySaver] = [partial(self._saving_memory, levels) for levels in choices]
        if context.offloader.why_unavailable(run.device, runs_test=False) is None:
            levels = choices[0] if choices and context.training else {}
            savers.append(partial(self._saving_memory, levels, is_paged=True))
        return savers

    @contextmanager
    def _saving_memory(self, levels: Mapping[str, int], is_paged: bool = False) -> Iterator[None]:
        try:
            with paging(at_once=True) if is_paged else nullcontext(), self._run.remedies_on(levels):
                yield
        except RemedyFailed as failure:
            if failure.partly_updated:
                raise
            raise RuntimeError(failure.reason) from None  # It only means that this comparison cannot run.

    def _host_has_room(self, peaks: float, totals: float) -> bool:
        """On a CPU, nothing raises an error before the kernel kills the process."""
        meter, limit = self._run.profile.host, self._context.options.host_limit
        return not self._any(not meter.has_room(limit, peaks, totals))

    def _can_shuffle(self) -> bool:
        """Only plain rows can be joined into a batch again, and FSDP2's ranks could not act on the result."""
        context = self._context
        return (
            context.options.split is None and self._run.batch.layout is None and context.ranks.decides_alone
        )

    def _shuffles(self, span: Span) -> Iterator[Any]:
        """Yield these rows as they are, reversed, and rotated. The order matters if both change the result.

        A step that only pairs each sample with another, by `flip` or `roll`, is unchanged by one of the two.
        """
        rows, dims = list(range(*span)), dimensions_in(self._context.options.batch_dim)
        for order in (rows, rows[::-1], rows[1:] + rows[:1]):
            yield concatenate([self._run.batch.cut(row, row + 1) for row in order], dims)

    def _may_be_time_major(self, rules: Rules) -> bool:
        """Many such models transpose their input themselves, so only a check can tell."""
        context, options = self._context, self._context.options
        if context.training or options.batch_dim != 0 or options.split:
            return False
        has_such_layer = any(vars(one).get("batch_first") is False for one in context.model_index.modules)
        wrong = [path for path in rules.wrong if isinstance(rules.by_path.get(path), Concatenated)]
        return has_such_layer and bool(wrong) and all(path[0] == OUTPUT for path in wrong)


class Shapes:
    """The kind of shape that a batch has. Build it before a forward pass, so that the two share one wait.

    Without uneven padding, a mean over tokens looks like a mean over rows. Without samples of different
    shapes, a step that pads to its largest looks like one that does not. `padded` has the index and the
    padding value of each field that earlier batches have shown to be padded unevenly.
    """

    def __init__(self, batch: Batch, padded: frozenset[tuple[int, int]]) -> None:
        self._batch, self._padded, self._answers = batch, padded, {}
        for index, tensor in enumerate(first_fields(batch.tensors())):
            markers = [IGNORED_LABEL] * (tensor.dtype is torch.int64) + [0] * (tensor.ndim == 2)
            markers = [marker for marker in markers if (index, marker) not in padded]
            thinned = _thinned(tensor) if markers else tensor
            for marker in markers:
                marks = thinned == marker
                self._answers[index, marker] = HostCopy((marks != marks[0]).any())
        self._ragged = batch.ragged_fields()
        self.form: Hashable = frozenset(self._ragged), bool(batch.loads())  # What shows without a wait.

    def padded(self) -> frozenset[tuple[int, int]]:
        return self._padded | {key for key, answer in self._answers.items() if answer.item()}

    def most_different_rows(self) -> tuple[int, int] | None:
        """The smaller and the larger of the two neighbouring samples that differ most. None if none do."""
        fields = [*self._ragged.values(), *filter(None, [self._batch.loads()])]
        if not fields:
            return None
        sizes = max(fields, key=lambda sizes: max(sizes) - min(sizes))
        first = max(range(len(sizes) - 1), key=lambda row: abs(sizes[row] - sizes[row + 1]))
        return (first, first + 1) if sizes[first] <= sizes[first + 1] else (first + 1, first)


def _thinned(tensor: Tensor) -> Tensor:
    """A view of a few positions in each row, the last among them. This runs when memory is short."""
    count = round(_SAMPLED_POSITIONS ** (1 / max(tensor.ndim - 1, 1)))
    steps = [(size, -(-size // count)) for size in tensor.shape[1:]]
    return tensor[(slice(None), *(slice((size - 1) % step, None, step) for size, step in steps))]
