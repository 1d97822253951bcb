"""Decide when a split batch needs a check, and record what the check finds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial

from oomguard.batches import CannotSplit
from oomguard.batches.tree import Path
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.context import RunContext
from oomguard.engine.cuts import ROWS_ARE_ORDERED, can_shuffle, may_refuse, shuffles
from oomguard.engine.runner import NeedsCheck
from oomguard.errors import Restart
from oomguard.operators import Observer
from oomguard.paging.scope import paging
from oomguard.remedies import RemedyFailed
from oomguard.split.calls import GIVEN, OUTPUT, ROWS, Jump, Span
from oomguard.split.check import Check
from oomguard.split.comparison import Attempter, CheckRequest, MemorySaver, Subject
from oomguard.split.findings import ON_ANOTHER_RANK, Case, Cut, Finding, Shapes, forget_oldest
from oomguard.split.formula import MEAN, SUM, Reduction, Total
from oomguard.split.observers import CheckPrecision, HostMeter
from oomguard.split.rules import Concatenated, Rules

_OTHER_CUTS_PASS = "this cut changed the result, though other cuts did not"
_TIME_MAJOR = (
    "The rows of this batch affect each other's outputs, and the model has a layer with batch_first=False, "
    "so the first dimension may be time. Set `batch_dim=1`, or `split=`."
)


class Checker:
    """Asks for the checks that one batch needs, and remembers them through all attempts at it."""

    def __init__(
        self, context: RunContext, run: BatchRun, subject: Subject, is_optional: Callable[[Path], bool]
    ) -> None:
        self._context, self._rollback = context, run.rollback
        self._run, self._subject, self._is_optional = run, subject, is_optional
        self._findings, self._any = run.profile.findings, self._context.ranks.any
        self._checked: dict[Cut, Case] = {}
        self._checked_again: set[tuple[Cut, bool]] = set()
        self._key: Hashable = None
        self._has_asked_schedule = False
        self._is_prompted = False  # By something new in this batch, so earlier ones are not in doubt.

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self._run.batch, self._findings.padded)

    @property
    def _cut(self) -> Cut:
        return self._run.batch.rows or 1, len(self._run.plan.sizes)

    def observers_for_first_call(self) -> list[Observer] | None:
        """None if a check has vouched for batches like this one, so that the call needs no watching."""
        findings, latest = self._findings, self._findings.latest
        if self._shapes.form in findings.checked_shapes and latest and latest.finding_for(self._cut):
            return None
        self._run.profile.host = HostMeter()
        return [self._run.profile.host] if self._run.device.type == "cpu" else []

    def require(self, loss: Hashable, branches: frozenset[Jump]) -> None:
        """Raises `Restart` if a check must come first, or if the plan may have to change."""
        run, findings, cut = self._run, self._findings, self._cut
        findings.padded, had_caveat = self._shapes.padded(), run.splitting.caveat() is not None
        self._key = key = loss, self._shapes.kind()
        case = self._checked.get(cut) or findings.cases.get(key)
        earlier = None if case is None else case.finding_for(cut)
        is_inexact = (caveat := run.splitting.caveat()) is not None and caveat.level == "inexact"
        has_not_passed = is_inexact or (earlier is not None and earlier.result != "agrees")
        if findings.rows_are_ordered and has_not_passed and may_refuse(self._context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED)
            raise Restart("this cut would separate rows that belong together")
        if case is not None and earlier is not None and not has_not_passed and branches - case.rules.branches:
            self._is_prompted, earlier = True, None
        is_wanted = case is None if is_inexact else earlier is None or self._is_due(earlier)
        if self._any(is_wanted and cut not in self._checked):
            is_repeat = not self._any(earlier is None or has_not_passed)
            raise self._needs_check(case or Case(self._new_rules()), is_repeat, is_inexact, lambda: True)
        assert case is not None
        findings.enter(key, case, cut)
        findings.checked_shapes[self._shapes.form] = None
        forget_oldest(findings.checked_shapes)
        if self._any(findings.caveat() is not None) and findings.caveat() is None:
            findings.doubt = ON_ANOTHER_RANK["unclear"].reason
        if self._any(run.splitting.caveat() is not None and not had_caveat):
            raise Restart("splitting has turned out to have a caveat")

    def require_again(
        self, is_needed: bool, would_help: bool, is_settled: Callable[[], bool], aim: Span | None = None
    ) -> None:
        """The rules have failed on this batch. Each cut gets one more check, and one with an `aim`."""
        findings, key = self._findings, (self._cut, aim is None)
        is_wanted = key not in self._checked_again and (is_needed or (would_help and findings.rechecks.due()))
        if not self._any(is_wanted):
            return
        self._checked_again.add(key)
        self._is_prompted = True
        aim = None if self._context.ranks.in_lockstep else aim
        raise self._needs_check(findings.latest or Case(self._new_rules()), False, False, is_settled, aim)

    def _is_due(self, earlier: Finding) -> bool:
        has_asked, self._has_asked_schedule = self._has_asked_schedule, True
        return not has_asked and self._findings.repeat_is_due(earlier)

    def _new_rules(self) -> Rules:
        weighting = self._context.options.weighting
        if weighting == "auto" or not self._context.training:
            return Rules()
        way = (
            Reduction(SUM)
            if weighting == "sum"
            else Reduction(MEAN, ROWS if weighting == "samples" else GIVEN)
        )
        return Rules(loss=Total((way,), is_certain=True), loss_is_given=True)

    def _needs_check(
        self,
        case: Case,
        is_repeat: bool,
        only_learns: bool,
        is_settled: Callable[[], bool],
        aim: Span | None = None,
    ) -> NeedsCheck:
        run, context = self._run, self._context
        task = CheckRequest(
            random=lambda: self._rollback.snapshot.random,
            spans=run.spans(),
            smallest=run.splitting.smallest_micro_batch(),
            trains=context.training,
            precision=CheckPrecision(context.model_index, run.device, self._any),
            # In evaluation the whole batch has just failed to fit, with no activations to drop.
            compares_all_rows=context.training and not is_repeat,
            is_repeat=is_repeat,
            only_learns=only_learns,
            odd_rows=self._shapes.most_different_rows(),
            savers=self._aids(),
            is_optional=self._is_optional,
            has_room=self._host_has_room,
            shuffles=partial(shuffles, run.batch, context) if can_shuffle(context, run.batch) else None,
            is_settled=is_settled,
            aim=aim,
            on_any_rank=self._any,
            least=context.ranks.least,
        )
        return NeedsCheck(
            "its split must be checked first", partial(self._check, task, case, self._key, self._cut)
        )

    def _check(self, task: CheckRequest, case: Case, key: Hashable, cut: Cut, attempt: Attempter) -> None:
        findings = self._findings
        check = Check(self._subject, task, case.rules, attempt)
        finding = check.run()
        self._checked[cut] = case
        findings.enter(key, case, cut)
        if task.only_learns:
            case.record(Finding("not run", "the split is known to differ"), cut)
            return
        if finding.result == "differs" and self._may_be_time_major(case.rules):
            del findings.cases[key]  # The next batch is refused too.
            raise CannotSplit(_TIME_MAJOR)
        findings.rows_are_ordered |= check.rows_are_ordered
        only_this_cut = case.has_passed_in_other_cuts(cut)
        is_bad = finding.result == "differs" or (findings.rows_are_ordered and finding.result != "agrees")
        if is_bad and (only_this_cut or findings.rows_are_ordered) and may_refuse(self._context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED if findings.rows_are_ordered else _OTHER_CUTS_PASS)
            if only_this_cut or not case.was_trained_in:
                case.rules.forget_differences(but_for=self._is_optional)
                return
        if finding.result == "differs":  # If a routine repeat finds that, earlier batches were inexact too.
            findings.inexact_reason = findings.inexact_reason or str(finding)
            findings.affects_earlier_batches |= case.was_trained_in and not self._is_prompted
        case.record(finding, cut)
        findings.enter(key, case, cut)

    def _aids(self) -> list[MemorySaver]:
        run, offloader = self._run, self._context.offloader
        ways = self._context.planner.aids_for_a_check(run.request())
        aids: list[MemorySaver] = [partial(self._aided, levels) for levels in ways]
        if offloader.why_unavailable(run.device, runs_test=False) is None:
            aids.append(
                partial(self._aided, ways[0] if ways and self._context.training else {}, is_paged=True)
            )
        return aids

    @contextmanager
    def _aided(self, levels: Mapping[str, int], is_paged: bool = False) -> Iterator[None]:
        paged = paging(at_once=True) if is_paged else nullcontext()
        try:
            with paged, self._run.remedies_on(levels):
                yield
        except RemedyFailed as failure:
            if failure.torn:
                raise
            raise RuntimeError(failure.reason) from None  # It only means that this comparison cannot run.

    def _host_has_room(self, peaks: float, totals: float) -> bool:
        """On a CPU, nothing raises an error before the kernel kills the process."""
        run = self._run
        return not self._any(not run.profile.host.has_room(self._context.options.host_limit, peaks, totals))

    def _may_be_time_major(self, rules: Rules) -> bool:
        """Many such models transpose their input themselves, so only a check can tell."""
        options = self._context.options
        if self._context.training or options.batch_dim != 0 or options.split:
            return False
        has_such_layer = any(
            vars(module).get("batch_first") is False for module in self._context.model_index.modules
        )
        wrong = [path for path in rules.wrong if isinstance(rules.by_path.get(path), Concatenated)]
        return has_such_layer and bool(wrong) and all(path[0] == OUTPUT for path in wrong)
