"""Decide when a split training batch needs a check, and record what the check finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from oomguard.caveats import Caveat
from oomguard.check.cuts import ROWS_ARE_ORDERED, may_refuse
from oomguard.check.findings import ON_ANOTHER_RANK, CheckedCase, Cut, Finding, Findings
from oomguard.check.passes import CheckedStep
from oomguard.check.split_check import SILENT_TERM, CheckTask, SplitCheck
from oomguard.context import Again, Attempter, Span
from oomguard.loss.graph import LossSummary
from oomguard.loss.weights import LossProfile

# The most checks for one batch. Each cut that is tried may need two, if the first leaves out a term.
MAX_CHECKS = 64
_NO_PARTNER = (
    "the step pairs each sample with a random other, as mixup does, and a micro-batch of one has no other. "
    "Set `min_micro_batch_size`, or mix the samples in the loader."
)
_KEEPS_CHANGING = "the step builds another loss each time it is called"
_OTHER_CUTS_PASS = "this cut changed the gradients, though other cuts did not"


class Checker:
    """Asks for the split checks that one batch needs, and remembers them through all attempts at it."""

    def __init__(self, findings: Findings, loss_profile: LossProfile) -> None:
        self._findings, self._loss_profile = findings, loss_profile
        self._done: set[tuple[CheckedCase, Cut]] = set()
        self._checks = 0
        self._has_asked_schedule = False

    def require(
        self,
        step: CheckedStep,
        spans: Sequence[Span],
        example: LossSummary,
        summaries: Sequence[LossSummary],
        changed: set[str],
        caveat: Callable[[], Caveat | None],
    ) -> Again | None:
        """Returns an `Again` if a check must come first, or if the plan may have to change.

        Args:
            example: The loss of one micro-batch, with targets if any has them.
            summaries: The losses of all the micro-batches that have run.
            changed: The attributes and buffers that those have changed.
            caveat: Gives the split's caveat, from the findings or from BatchNorm.
        """
        findings, on_any_rank, cut = self._findings, step.context.ranks.any, (spans[-1][1], len(spans))
        rules, had_caveat = self._loss_profile.rules_for(example), caveat() is not None
        is_auto = step.context.options.weighting == "auto"
        needs_rules = is_auto and rules is None and bool(example.terms)
        required = rules.unchecked_with_values(summaries) if rules else frozenset[int]()
        switched_off = frozenset(index for index, term in enumerate(example.terms) if not term.coefficient)
        case = CheckedCase(
            (frozenset(example.signature), example.operations, switched_off),
            # Under "auto", the rules know which terms a batch without targets has left unchecked.
            (required, example.is_empty and not is_auto, findings.uneven_padding, frozenset(changed)),
        )
        earlier = findings.enter(case, cut)
        is_inexact = findings.inexact_reason is not None or caveat() != findings.caveat()
        has_not_passed = is_inexact or (earlier is not None and earlier.result != "agrees")
        if findings.rows_are_ordered and has_not_passed and may_refuse(step.context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED)
            return Again("this cut would separate rows that belong together")
        is_new = earlier is None or needs_rules
        wanted = needs_rules if is_inexact else is_new or self._is_due(earlier)
        if on_any_rank(wanted and (case, cut) not in self._done and self._checks < MAX_CHECKS):
            self._checks += 1
            is_repeat = not on_any_rank(is_new or has_not_passed)
            task = CheckTask(spans, example, rules, required, is_repeat, only_learns=is_inexact)
            return Again("its split must be checked first", partial(self._check, step, task, case, cut))
        if wanted and earlier is None and not is_inexact:
            findings.mark_unchecked(_KEEPS_CHANGING)
        if on_any_rank(findings.last_check.pairs_rows and spans[-1][1] - spans[-1][0] == 1):
            findings.mark_inexact(_NO_PARTNER)
        if on_any_rank(findings.caveat() is not None) and findings.caveat() is None:
            findings.mark_unchecked(ON_ANOTHER_RANK["unclear"].reason)
        is_news = on_any_rank(caveat() is not None and not had_caveat)
        return Again("splitting has turned out to have a caveat") if is_news else None

    def _is_due(self, earlier: Finding | None) -> bool:
        has_asked, self._has_asked_schedule = self._has_asked_schedule, True
        return earlier is not None and not has_asked and self._findings.repeat_is_due(earlier)

    def _check(
        self, step: CheckedStep, task: CheckTask, case: CheckedCase, cut: Cut, attempt: Attempter
    ) -> None:
        findings, on_any_rank = self._findings, step.context.ranks.any
        check = SplitCheck(step, task, findings.last_check, attempt)
        finding, rules, rows_are_ordered, carried, facts = check.run()
        self._done.add((case, cut))
        findings.note_facts(facts)
        findings.note_carried_state(carried)
        if rules is not None:
            self._loss_profile.learn(rules)
        if task.only_learns:
            return
        lacks_rules = rules is not None and bool(task.example.terms) and not rules.covers(task.example)
        if on_any_rank(findings.inexact_reason is not None):  # The check has seen a carried state.
            finding = Finding("differs", findings.inexact_reason or ON_ANOTHER_RANK["differs"].reason)
        elif on_any_rank(lacks_rules) and finding.result == "agrees":
            finding = Finding("not run", SILENT_TERM)
        findings.note_order(rows_are_ordered)
        only_this_cut = findings.has_passed_in_other_cuts(case, cut) and findings.inexact_reason is None
        is_bad = finding.result == "differs" or (findings.rows_are_ordered and finding.result != "agrees")
        if is_bad and (only_this_cut or findings.rows_are_ordered) and may_refuse(step.context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED if findings.rows_are_ordered else _OTHER_CUTS_PASS)
            if only_this_cut or not findings.was_trained_in(case):
                return
        findings.record(finding, case, cut)
