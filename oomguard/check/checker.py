"""Start a split check when one training batch needs it, and act on what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oomguard.check.findings import ON_ANOTHER_RANK, Cut, Finding, Situation
from oomguard.check.order import ROWS_ARE_ORDERED
from oomguard.check.passes import CheckedStep
from oomguard.check.split_check import SILENT_TERM, SplitCheck
from oomguard.check.trials import Span
from oomguard.context import RunContext
from oomguard.errors import Restart
from oomguard.loss.graph import LossSummary
from oomguard.loss.weights import LossProfile

# For one batch. Each cut that is tried may need one, and another for a term that the first left out.
MAX_CHECKS = 64
_NO_PARTNER = (
    "the step pairs each sample with a random other, as mixup does, and a micro-batch of one has no other. "
    "Set `min_micro_batch_size`, or mix the samples in the loader."
)
_KEEPS_CHANGING = "the step builds another loss each time it is called"
_OTHER_CUTS_PASS = "it gave other gradients than on the rows together, though other cuts did not"


class _Pending(NamedTuple):
    check: SplitCheck
    situation: Situation
    cut: Cut
    lead: LossSummary


class Checker:
    """Lives through all attempts at one batch."""

    def __init__(self, weigher: LossProfile) -> None:
        self._weigher = weigher
        self._pending: _Pending | None = None
        self._done: set[tuple[Situation, Cut]] = set()
        self._checks = 0
        self._has_asked_schedule = False

    @property
    def is_running(self) -> bool:
        return self._pending is not None

    def require(
        self, step: CheckedStep, spans: Sequence[Span], lead: LossSummary, parts: Sequence[LossSummary]
    ) -> None:
        """Raises `Restart` if a check must come first, or if the split has turned out to have a caveat.

        Call it once a part has run, so that a batch that cannot fit costs no check.
        """
        findings, ranks = step.findings, step.context.ranks
        loss_rules, cut = self._weigher.rules_for(lead), (spans[-1][1], len(spans))
        needs_rules = step.context.options.weighting == "auto" and loss_rules is None and bool(lead.terms)
        required = loss_rules.unchecked_with_values(parts) if loss_rules else frozenset[int]()
        situation, had_caveat = _situation(step, lead, required), step.caveat() is not None
        earlier = findings.enter(situation, cut)
        is_known = findings.coupling is not None or step.caveat() != findings.caveat()
        has_not_passed = is_known or (earlier is not None and earlier.result != "agrees")
        if findings.rows_are_ordered and has_not_passed and may_refuse(step.context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED)
            raise Restart
        is_new = earlier is None or needs_rules
        is_due = not is_new and not is_known and self._is_due(step, earlier)
        wanted = needs_rules if is_known else is_new or is_due
        if ranks.any(wanted and (situation, cut) not in self._done and self._checks < MAX_CHECKS):
            is_repeat = not ranks.any(is_new or earlier is None or earlier.result != "agrees")
            check = SplitCheck(step, spans, lead, loss_rules, required, is_repeat, only_learns=is_known)
            self._pending, self._checks = _Pending(check, situation, cut, lead), self._checks + 1
            raise Restart
        if wanted and earlier is None and not is_known:
            findings.doubts(_KEEPS_CHANGING)
        if ranks.any(findings.pairs_rows and spans[-1][1] - spans[-1][0] == 1):
            findings.differs(_NO_PARTNER)
        if ranks.any(findings.caveat() is not None) and findings.caveat() is None:
            findings.doubts(ON_ANOTHER_RANK["unclear"].reason)
        if ranks.any(step.caveat() is not None and not had_caveat):
            raise Restart  # That may call for another remedy.

    def run_phase(self, step: CheckedStep) -> None:
        assert self._pending is not None
        self._pending.check.run_phase(step)
        if (finding := self._pending.check.finding) is not None:
            self._conclude(step, self._pending, finding)
            self._pending = None

    def failed(self, error: Exception) -> None:
        assert self._pending is not None
        self._pending.check.failed(error)

    def _is_due(self, step: CheckedStep, earlier: Finding | None) -> bool:
        has_asked, self._has_asked_schedule = self._has_asked_schedule, True
        return earlier is not None and not has_asked and step.findings.repeat_is_due(earlier)

    def _conclude(self, step: CheckedStep, pending: _Pending, finding: Finding) -> None:
        (check, situation, cut, lead), findings = pending, step.findings
        self._done.add((situation, cut))
        if check.loss_rules is not None:
            self._weigher.learn(check.loss_rules)
        if check.only_learns:
            return
        lacks_rules = check.loss_rules is not None and bool(lead.terms) and not check.loss_rules.covers(lead)
        if step.context.ranks.any(findings.coupling is not None):  # The check has seen a carried state.
            finding = Finding("differs", findings.coupling or ON_ANOTHER_RANK["differs"].reason)
        elif step.context.ranks.any(lacks_rules) and finding.result == "agrees":
            finding = Finding("not run", SILENT_TERM)
        findings.rows_are_ordered |= check.rows_are_ordered
        only_this_cut = findings.has_passed_in_other_cuts(situation, cut) and findings.coupling is None
        is_bad = finding.result == "differs" or (findings.rows_are_ordered and finding.result != "agrees")
        if is_bad and (only_this_cut or findings.rows_are_ordered) and may_refuse(step.context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED if findings.rows_are_ordered else _OTHER_CUTS_PASS)
            if only_this_cut or not findings.was_trained_in(situation):
                return
        findings.record(finding, situation, cut)


def _situation(step: CheckedStep, lead: LossSummary, required: frozenset[int]) -> Situation:
    switched_off = frozenset(index for index, term in enumerate(lead.terms) if not term.coefficient)
    loss = (frozenset(lead.signature), lead.operations, switched_off)
    # Under "auto", the recipe knows which terms a batch without targets has left unchecked.
    is_empty = lead.is_empty and step.context.options.weighting != "auto"
    return Situation(loss, (required, is_empty, step.findings.uneven_padding, frozenset(step.changed())))


def may_refuse(context: RunContext, cut: Cut) -> bool:
    """The cut that `micro_batch_size` asks for is made, with a caveat. Ranks in lockstep cannot differ."""
    (rows, parts), largest = cut, context.options.micro_batch_size
    is_asked_for = largest is not None and parts <= -(-rows // largest)
    return not is_asked_for and not context.ranks.in_lockstep
