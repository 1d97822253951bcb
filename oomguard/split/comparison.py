"""Run one set of rows together and apart, and judge what differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from oomguard.batches.tree import Path
from oomguard.snapshot.rng import RandomState
from oomguard.split.calls import LOSS, STATE, Span, StepCall, in_any, in_only_some, union
from oomguard.split.differences import HALF, Values, gradient_distances, percent
from oomguard.split.findings import AGREES, Finding
from oomguard.split.formula import Undetermined, reductions, totals_in
from oomguard.split.graph import ranked_lengths
from oomguard.split.learn import RuleLearner
from oomguard.split.observers import CheckPrecision, Repeatable
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Rules, name_of
from oomguard.split.weights import LossDerivatives, WeightedTerms, loss_parts, shortcut_for

# What a check needs from whoever asks for it.

T = TypeVar("T")


MemorySaver = Callable[[], AbstractContextManager[object]]


Weigh = Callable[[StepCall], WeightedTerms]


class Attempter(Protocol):
    """Calls `action` as an attempt of its own, which may not fit. Returns its result, or its error."""

    def __call__(self, action: Callable[[], T]) -> T | Exception: ...


class Subject(Protocol):
    """Something that is to be run in parts."""

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> StepCall:
        """Restore the state but for the `kept` names, and run these rows, or `data` in their place.

        It traces the call, and runs its backward pass if `weigh` is given.
        """

    def take_gradients(self) -> list[list[float]]:
        """Return a few values of each gradient, and drop the gradients."""

    def layout(self, spans: Sequence[Span]) -> OutputLayout: ...


@dataclass
class CheckRequest:
    """What a check is asked to examine, and the means that it has.

    Attributes:
        spans: The rows of each real micro-batch.
        smallest: The fewest rows that a call may have.
        random: Gives the RNG states that each call starts from.
        compares_all_rows: Whether to begin with the values of the whole batch, without gradients.
        is_repeat: Batches have relied on the rules, so a rule that fails is a finding, and is not replaced.
        only_learns: Splitting is known to change the result, and only the rules are needed.
        odd_rows: The smaller and the larger of the neighbouring rows that differ most in shape.
        aids: Ways to make two micro-batches fit, the quickest first.
        is_optional: Whether a value can be left out, so that its difference does not count.
        has_room: Whether the host has room for so many times one micro-batch's peak, and its total.
        shuffles: Yields some rows in three orders, if they can be reordered.
        is_settled: Whether the rules give every value of the real micro-batches.
        aim: The rows that have called for this check.
        on_any_rank, least: Under FSDP2 all ranks must run the same passes, so they vote on those.
    """

    spans: Sequence[Span]
    smallest: int
    trains: bool
    precision: CheckPrecision
    random: Callable[[], RandomState]
    compares_all_rows: bool
    is_repeat: bool = False
    only_learns: bool = False
    may_take_groups: bool = True
    odd_rows: tuple[int, int] | None = None
    aids: Sequence[MemorySaver] = ()
    is_optional: Callable[[Path], bool] = lambda path: False
    has_room: Callable[[float, float], bool] = lambda peaks, totals: True
    shuffles: Callable[[Span], Iterator[Any]] | None = None
    is_settled: Callable[[], bool] = lambda: True
    aim: Span | None = None
    on_any_rank: Callable[[bool], bool] = bool
    least: Callable[[int], int] = int


Gaps = dict[tuple[Path, int], float]
GRADIENTS = ("gradients",)
_FP16_LOSS_SCALE = 64.0  # Large enough that small gradients do not vanish, and too small to overflow any.
_BLURRED = 0.3  # Where rounding alone moves the gradients by more than this, their agreement proves nothing.
_UNRELATED = 0.2  # Gradients that differ by this much have little to do with each other.
_COUPLED = (
    "the loss of some samples together is not what their separate losses add up to{}. Either it couples the "
    "samples of a batch, as a contrastive loss or a statistic over the batch does, or the guard cannot see "
    "its denominator. Use a loss that is a formula of sums and means over samples or tokens, or give "
    "`weighting` a function that returns the denominator."
)
_VALUE_DIFFERS = (
    "{name} is not the same for some samples together as for those samples apart{{}}. Keep a value for each "
    "sample, and reduce it outside the step."
)
_CARRIES_STATE = (
    "each call of the step reads what the last one left in {}, such as a hidden state, so a micro-batch "
    "would get that of other samples. Keep it in the batch, with a row for each sample."
)
_SHUFFLES = (
    "the step pairs each sample with a random other, as mixup does, and a micro-batch has fewer to choose "
    "from. Mix the samples in the loader."
)
_IS_RANDOM = "the step gives another result each time, from a source other than torch's random numbers"
_IS_BLURRED = "rounding alone changes the gradients too much for a comparison"
_RANKS_ITS_ROWS = "the loss sorts its samples, so that one batch may agree by chance and the next one differ"


@dataclass
class Comparison:
    """What running some rows together and apart has shown."""

    spans: Sequence[Span]
    finding: Finding = AGREES
    terms: list[set[int]] = field(default_factory=list)  # Of each piece, the loss's leaves that have a value.
    leaves: int = 0  # How many the loss has.
    has_gradients: bool = False
    are_unrelated: bool = False
    follows_its_data: bool = False
    is_half_precision: bool = False


class Order(NamedTuple):
    """What other orders of the same rows have shown. `matters` is None if that could not be found out."""

    matters: bool | None = None  # One of them changes anything.
    decides_result: bool = False  # Each gives a result that has little to do with the first.
    changes_numbers: bool = False  # Each changes a single number.


class Comparator:
    """Runs the subject under a repeatable `mode`, and teaches the `rules`.

    `is_first` says that no comparison of this check has agreed so far, so that earlier rules may be outdated.
    """

    def __init__(
        self, subject: Subject, task: CheckRequest, rules: Rules, mode: Repeatable, is_first: bool
    ) -> None:
        self._subject, self._task, self._rules, self._mode = subject, task, rules, mode
        self._any, self._is_first = task.on_any_rank, is_first

    def compare(self, spans: Sequence[Span], gradients: bool) -> Comparison:
        task, rules, span = self._task, self._rules, union(spans)
        whole = self._together(span, gradients)
        rules.tolerance = self._mode.tolerance
        apart = self._apart(whole, spans, self._slopes(whole.call) if gradients else None)
        rules.shares_python_rng = all(whole.random.has_same_python_state(one) for one in apart.random)
        gaps = self._gaps(whole, apart.calls, [], learns=True)
        if gradients:
            slopes = self._slopes(whole.call)
            is_new = slopes is not None and not apart.were_weighted_by(slopes)
            if self._any(is_new):  # The first pass has only shown how the pieces must be weighted.
                apart = self._apart(whole, spans, slopes)
            gaps |= _gradient_gaps(whole.gradients, apart.gradients)
        result = Comparison(spans, terms=list(map(self._terms_with_values, apart.calls)))
        rules.loss_graphs |= {call.graph.top for call in (whole.call, *apart.calls) if call.graph is not None}
        taken = [call.branches for call in apart.calls]
        rules.branches |= in_any([whole.call.branches, *taken])
        rules.mixed_branches |= in_only_some(taken)
        rules.draws_uniformly = self._mode.has_drawn_uniformly
        result.follows_its_data = whole.call.follows_its_data or bool(in_only_some(taken))
        result.leaves = 0 if rules.loss is None else len(totals_in(rules.loss))
        result.has_gradients = any(
            one and math.isfinite(abs(one)) for values in whole.gradients for one in values
        )
        result.is_half_precision = self._mode.tolerance is HALF
        result.are_unrelated = _are_unrelated(gaps) or not task.trains
        if rules.loss is not None and (result.has_gradients or any(result.terms) or self._is_first):
            rules.shortcut = shortcut_for(rules.loss, whole.call, apart.calls)
        if task.only_learns:
            rules.wrong |= {path: _describe(gap) for (path, _), gap in self._exceeding(gaps).items()}
            return result
        result.finding = self._judge(whole, gaps, gradients)
        if (carried := self._carried_state(whole)) is not None:
            result.finding, result.are_unrelated = Finding("differs", _CARRIES_STATE.format(carried)), False
        elif whole.shuffles_its_rows and all(apart.shuffle_their_rows):
            result.finding, result.are_unrelated = Finding("differs", _SHUFFLES), False
        elif result.finding == AGREES and whole.ranks_its_rows and all(apart.rank_their_rows):
            result.finding = Finding("unclear", _RANKS_ITS_ROWS)
        if result.finding == AGREES:  # Another cut may have differed, and parted rows that belong together.
            rules.wrong = {path: how for path, how in rules.wrong.items() if task.is_optional(path)}
        return result

    def follows_order(self, span: Span, orders: Iterator[Any]) -> Order:
        task, rules = self._task, self._rules
        first, *others = (self._together(span, task.trains, data) for data in orders)
        if self._mode.still_random or not rules.shares_python_rng:
            return Order()
        gaps = [self._gaps(first, [one.call], one.gradients, learns=False) for one in others]
        # Returned arrays follow their rows, so only the single numbers say anything.
        numbers = {(LOSS,), *(path for path, rule in rules.by_path.items() if isinstance(rule, NumberRule))}
        limit = 100 * self._mode.tolerance.loss
        changed = [{path for (path, _), gap in one.items() if gap > limit} for one in gaps]
        numbers_follow = all(one & numbers for one in changed)
        matters = any(one & {GRADIENTS, *numbers} for one in changed)
        return Order(
            matters, all(map(_are_unrelated, gaps)) if task.trains else numbers_follow, numbers_follow
        )

    def _together(self, span: Span, gradients: bool, data: Any = None, redraw: bool = False) -> _Together:
        if not redraw:
            self._task.random().restore()
        self._mode.permuted.clear()
        ranked: set[int] = set()

        def weigh(call: StepCall) -> WeightedTerms:
            ranked.update(ranked_lengths(call.tensor) if call.loss is not None else ())
            return WeightedTerms(
                [(call.loss, _loss_scale(self._mode))] if call.loss and call.loss.needs_grad else []
            )

        call = self._subject.call(span, weigh if gradients else None, data)
        sampled = self._subject.take_gradients() if gradients else []
        return _Together(
            call, sampled, self._task.random().now(), call.rows in self._mode.permuted, call.rows in ranked
        )

    def _apart(self, whole: _Together, spans: Sequence[Span], slopes: LossDerivatives | None) -> _Apart:
        apart = _Apart()
        trains = bool(whole.gradients) and not self._any(slopes is None)

        def weigh(call: StepCall) -> WeightedTerms:
            assert slopes is not None
            apart.rank_their_rows.append(call.loss is not None and call.rows in ranked_lengths(call.tensor))
            apart.weights.append(_weigh(slopes, call))
            return WeightedTerms(
                [(node, weight * _loss_scale(self._mode)) for node, weight in apart.weights[-1].terms]
            )

        for span in spans:
            self._task.random().restore()  # What Python draws for the batch is the same in each piece.
            self._mode.permuted.clear()
            apart.calls.append(self._subject.call(span, weigh if trains else None))
            apart.shuffle_their_rows.append(span[1] - span[0] in self._mode.permuted)
            apart.random.append(self._task.random().now())
        apart.gradients = self._subject.take_gradients() if trains else []
        return apart

    def _slopes(self, whole: StepCall) -> LossDerivatives | None:
        try:
            return None if self._rules.loss is None else LossDerivatives(self._rules.loss, [whole], None)
        except Undetermined:
            return None

    def _gaps(
        self, whole: _Together, calls: Sequence[StepCall], gradients: Sequence[Values], learns: bool
    ) -> Gaps:
        layout = self._subject.layout([call.span for call in calls])
        relearns = self._is_first and not self._task.is_repeat
        comparer = RuleLearner(self._rules, whole.call, calls, layout, learns, relearns)
        return comparer.compare() | (_gradient_gaps(whole.gradients, gradients) if gradients else {})

    def _terms_with_values(self, call: StepCall) -> set[int]:
        if self._rules.loss is None:
            return set()
        try:
            found = enumerate(reductions(self._rules.loss, loss_parts([call])))
            return {at for at, (_, (part,)) in found if part.node.needs_grad and not part.node.is_empty}
        except Undetermined:
            return set()

    # Judging a comparison.

    def _limit(self, path: Path) -> float:
        tolerance = self._rules.tolerance
        return {GRADIENTS: tolerance.gradient, (LOSS,): tolerance.loss}.get(path, tolerance.value)

    def _exceeding(self, gaps: Gaps, noises: Sequence[Gaps] = (), factor: float = 0) -> Gaps:
        """The gaps that exceed the tolerance plus `factor` times the largest noise in their place."""
        return {
            key: gap
            for key, gap in gaps.items()
            if gap == math.inf
            or gap > self._limit(key[0]) + factor * max([0.0, *(n.get(key, 0.0) for n in noises)])
        }

    def _judge(self, whole: _Together, gaps: Gaps, gradients: bool) -> Finding:
        """Where the two differ, run the rows together again, to rule out randomness and rounding."""
        task, rules, span = self._task, self._rules, whole.call.span
        suspects = {
            key: gap
            for key, gap in self._exceeding(gaps).items()
            if key[0] not in rules.wrong or not task.is_optional(key[0])
        }
        if not self._any(bool(suspects)):
            return AGREES

        def noise(redraw: bool = False) -> Gaps:
            again = self._together(span, gradients, redraw=redraw)
            return self._gaps(whole, [again.call], again.gradients, learns=False)

        repeat = noise(redraw=not rules.shares_python_rng)
        unexplained = self._exceeding(suspects, [repeat], 100)
        # A value that differs each time, such as a duration, has no right size. A loss's noise is small.
        varying = {key for key in self._exceeding(repeat) if key[0][0] == STATE or key not in unexplained}
        noisy = set(suspects) if self._mode.still_random else varying & suspects.keys()
        if any(key[0] in (GRADIENTS, (LOSS,)) for key in noisy):
            noisy |= {key for key, gap in suspects.items() if gap < math.inf}
        wrong = {key: gap for key, gap in suspects.items() if key not in noisy}
        if self._any(bool(wrong)):
            rounding = []
            for sign in (1, -1):  # One of the two flips whatever rounding has flipped, such as a ReLU at 0.
                with self._mode.jittered(sign):
                    rounding.append(noise())
            wrong = self._exceeding(wrong, rounding, 2)
        optional = {key: suspects[key] for key in (*wrong, *noisy) if task.is_optional(key[0])}
        rules.wrong |= {
            path: _describe(gap) for (path, _), gap in (wrong | optional).items() if path != GRADIENTS
        }
        if required := {key: gap for key, gap in wrong.items() if key not in optional}:
            return _explain(required, gaps)
        if noisy - optional.keys():
            return Finding("unclear", _IS_RANDOM)
        is_blurred = max([0.0, *(gap for key, gap in gaps.items() if key[0] == GRADIENTS)]) > _BLURRED
        return Finding("not run", _IS_BLURRED) if is_blurred else AGREES

    def _carried_state(self, whole: _Together) -> str | None:
        """The name of a state with a row for each sample that one call leaves and the next one reads."""
        rules, changes = self._rules.by_path, whole.call.changes
        with_rows = {
            path[1] for path, rule in rules.items() if path[0] == STATE and isinstance(rule, Concatenated)
        }
        names = [
            name
            for name in changes
            if changes[name].place.pattern in with_rows and changes[name].kind != "appended"
        ]
        if not self._any(bool(names)):
            return None
        for kept in ((), names):
            self._task.random().restore()
            again = self._subject.call(whole.call.span, None, kept=kept)
        gaps = self._exceeding(self._gaps(whole, [again], [], learns=False))
        return (
            name_of((STATE, names[0]))
            if names and any(not self._task.is_optional(path) for path, _ in gaps)
            else None
        )


class _Together(NamedTuple):
    """One call on all the rows of a comparison. `random` has the RNG states after it."""

    call: StepCall
    gradients: list[list[float]]
    random: RandomState
    shuffles_its_rows: bool
    ranks_its_rows: bool


@dataclass
class _Apart:
    """The calls on the pieces of a comparison, with the same facts about each."""

    calls: list[StepCall] = field(default_factory=list)
    gradients: list[list[float]] = field(default_factory=list)
    weights: list[WeightedTerms] = field(default_factory=list)
    random: list[RandomState] = field(default_factory=list)
    shuffle_their_rows: list[bool] = field(default_factory=list)
    rank_their_rows: list[bool] = field(default_factory=list)

    def were_weighted_by(self, slopes: LossDerivatives) -> bool:
        right = (_weigh(slopes, call) for call in self.calls)
        return bool(self.weights) and all(map(WeightedTerms.is_close_to, self.weights, right))


def _weigh(slopes: LossDerivatives, call: StepCall) -> WeightedTerms:
    try:
        return slopes.weigh(call)
    except Undetermined:
        return WeightedTerms([])


def _loss_scale(mode: Repeatable) -> float:
    return _FP16_LOSS_SCALE if torch.float16 in mode.dtypes else 1.0


def _gradient_gaps(expected: Sequence[Values], found: Sequence[Values]) -> Gaps:
    found = found or [[] for _ in expected]
    return {(GRADIENTS, at): gap for at, gap in enumerate(gradient_distances(expected, found))}


def _are_unrelated(gaps: Gaps) -> bool:
    """Whether most gradients are far apart."""
    found = sorted(gap for (path, _), gap in gaps.items() if path == GRADIENTS and gap)
    return bool(found) and found[len(found) // 2] > _UNRELATED


def _describe(gap: float) -> str:
    how = f"by {percent(gap)}" if gap < math.inf else "in shape or kind"
    return f"is not the same for some samples together as for those samples apart (it differs {how})"


def _explain(wrong: Gaps, gaps: Gaps) -> Finding:
    def largest(path: Path) -> str:
        return percent(min(max((gap for key, gap in gaps.items() if key[0] == path), default=0.0), 1.0))

    paths = [path for path, _ in wrong]
    if GRADIENTS in paths or (LOSS,) in paths:
        has_gradients = any(path == GRADIENTS for path, _ in gaps)
        size = f"the loss differs by {largest((LOSS,))}"
        return Finding(
            "differs",
            _COUPLED,
            f"{size}, and the gradients by {largest(GRADIENTS)}" if has_gradients else size,
        )
    size = f"it differs by {largest(paths[0])}" if wrong[next(iter(wrong))] < math.inf else ""
    return Finding("differs", _VALUE_DIFFERS.format(name=name_of(paths[0])), size)
