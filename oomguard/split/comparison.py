"""Run one set of rows together and apart, and judge what differs.

A difference counts only if neither repeating the run nor noise the size of rounding explains it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from oomguard.batches.tree import Path
from oomguard.snapshot.rng import RandomState
from oomguard.split.calls import LOSS, STATE, Span, StepCall, taken_by_only_some, union
from oomguard.split.differences import HALF, Values, gradient_distances
from oomguard.split.findings import AGREES, Finding
from oomguard.split.formula import Undetermined, totals_in, values_by_total
from oomguard.split.learn import Gaps, RuleLearner
from oomguard.split.observers import CheckPrecision, Repeatable
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Rules, name_of
from oomguard.split.weights import LossDerivatives, WeightedTerms, loss_parts, shortcut_for

T = TypeVar("T")
MemorySaver = Callable[[], AbstractContextManager[object]]  # Turns on remedies, so that more rows fit.
Weigh = Callable[[StepCall], WeightedTerms]

_GRADIENTS = ("gradients",)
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
_DRAWS_BOTH_WAYS = (
    "one of torch's generators draws both for the whole batch, as for LayerDrop, and for each sample, as for "
    "dropout, so each micro-batch would draw the former anew. Take those from Python's `random`."
)
_SEEDS = (
    "the step seeds a generator, so each micro-batch would get the first samples' random numbers. Draw them "
    "outside the step, and pass them in the batch."
)
_IS_RANDOM = "the step gives another result each time, from a source other than torch's random numbers"
_IS_BLURRED = "rounding alone changes the gradients too much for a comparison"


class Attempter(Protocol):
    """Calls `action` as an attempt of its own, which may not fit. Returns its result, or its error."""

    def __call__(self, action: Callable[[], T]) -> T | Exception: ...


class Subject(Protocol):
    """Something that is to be run in parts: a training step, an evaluation step or an encoder."""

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
        may_take_groups: The subject may take its rows in pairs, say, so that only some cuts are sound.
        odd_rows: The smaller and the larger of the neighbouring rows that differ most in shape.
        savers: Ways to make two micro-batches fit, the quickest first.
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
    savers: Sequence[MemorySaver] = ()
    is_optional: Callable[[Path], bool] = lambda path: False
    has_room: Callable[[float, float], bool] = lambda peaks, totals: True
    shuffles: Callable[[Span], Iterator[Any]] | None = None
    is_settled: Callable[[], bool] = lambda: True
    aim: Span | None = None
    on_any_rank: Callable[[bool], bool] = bool
    least: Callable[[int], int] = int


@dataclass
class Comparison:
    """What running some rows together and apart has shown.

    Attributes:
        terms: For each piece, the positions of the loss's totals to which it has added something.
        totals: How many totals the loss has.
        are_unrelated: The results have so little in common that the cut may have parted related rows.
        follows_its_data: What the step does depends on its values, so other rows may show more.
        mixes_rows: Its operators let the rows affect each other, whether or not the numbers show that.
    """

    spans: Sequence[Span]
    finding: Finding = AGREES
    terms: list[set[int]] = field(default_factory=list)
    totals: int = 0
    has_gradients: bool = False
    are_unrelated: bool = False
    follows_its_data: bool = False
    mixes_rows: bool = False
    is_half_precision: bool = False


class OrderEffect(NamedTuple):
    """What other orders of the same rows have shown. `matters` is None if that could not be found out."""

    matters: bool | None = None  # One of them changes anything.
    decides_result: bool = False  # Each gives a result that has little to do with the first.
    changes_numbers: bool = False  # Each changes a single number.


@dataclass
class _Pass:
    """One pass over the rows of a comparison: a single call on them all, or a call on each piece."""

    calls: list[StepCall] = field(default_factory=list)
    gradients: list[list[float]] = field(default_factory=list)
    # For each call: the RNG states after it, and whether it has drawn a permutation of its rows.
    random: list[RandomState] = field(default_factory=list)
    shuffles_rows: list[bool] = field(default_factory=list)
    weights: list[WeightedTerms] = field(default_factory=list)  # What each backward pass began from.


class Comparator:
    """Runs the subject under a repeatable `mode`, and teaches the `rules`.

    `is_first` says that no comparison of this check has agreed so far, so that earlier rules may be outdated.
    """

    def __init__(
        self, subject: Subject, request: CheckRequest, rules: Rules, mode: Repeatable, is_first: bool
    ) -> None:
        self._subject, self._request, self._rules, self._mode = subject, request, rules, mode
        self._stand_ins = mode.stand_ins
        self._any, self._is_optional, self._is_first = request.on_any_rank, request.is_optional, is_first

    def compare(self, spans: Sequence[Span], gradients: bool) -> Comparison:
        """Compare the rows of these pieces together and apart, with or without their gradients."""
        while (passes := self._together_and_apart(spans, gradients)) is None:
            pass  # Each repeat gives up on another operator or device, and there are few of those.
        rules, (together, apart) = self._rules, passes
        (whole,) = together.calls
        rules.shares_python_rng = all(map(together.random[0].has_same_python_state, apart.random))
        gaps = self._value_gaps(whole, apart.calls, learns=True)
        if gradients:
            weigh = self._weigh_pieces(whole)
            if self._any(weigh is not None and not _was_weighted_by(apart, weigh)):
                apart = self._apart(together, spans, weigh)  # The first pass has only shown the weights.
            gaps |= _gradient_gaps(together.gradients, apart.gradients)
        rules.note_compared(whole, apart.calls)
        rules.draws_uniformly = self._stand_ins.has_drawn_uniformly
        result = Comparison(
            spans,
            terms=list(map(self._terms_with_values, apart.calls)),
            totals=0 if rules.loss is None else len(totals_in(rules.loss)),
            has_gradients=any(one and math.isfinite(abs(one)) for own in together.gradients for one in own),
            are_unrelated=_are_unrelated(gaps) or not self._request.trains,
            follows_its_data=whole.follows_its_data or bool(taken_by_only_some(apart.calls)),
            mixes_rows=self._mixes_rows(whole, apart.calls),
            is_half_precision=self._mode.tolerance is HALF,
        )
        if rules.loss is not None and (result.has_gradients or any(result.terms) or self._is_first):
            rules.shortcut = shortcut_for(rules.loss, whole, apart.calls)
        if self._request.only_learns:
            rules.wrong |= {path: _describe(gap) for (path, _), gap in self._exceeding(gaps).items()}
            return result
        result.finding = self._judge(together, gaps, gradients)
        if (carried := self._carried_state(whole)) is not None:
            result.finding, result.are_unrelated = Finding("differs", _CARRIES_STATE.format(carried)), False
        elif all(together.shuffles_rows + apart.shuffles_rows):
            result.finding, result.are_unrelated = Finding("differs", _SHUFFLES), False
        elif rules.draws.go_both_ways:
            result.finding, result.are_unrelated = Finding("differs", _DRAWS_BOTH_WAYS), False
        elif rules.draws.seeded and result.finding.result == "differs":
            result.finding, result.are_unrelated = Finding("differs", _SEEDS), False
        if result.finding == AGREES:  # Another cut may have differed, and parted rows that belong together.
            rules.forget_differences(but_for=self._is_optional)
        return result

    def compare_orders(self, span: Span, orders: Iterator[Any]) -> OrderEffect:
        """Compare the first of these batches with the others, which hold the same rows in other orders."""
        trains, rules = self._request.trains, self._rules
        first, *others = (self._together(span, trains, data) for data in orders)
        if self._stand_ins.still_random or not rules.shares_python_rng:
            return OrderEffect()
        gaps = [self._gaps(first, other) for other in others]
        # Returned arrays follow their rows, so only the single numbers say anything.
        numbers = {(LOSS,), *(path for path, rule in rules.by_path.items() if isinstance(rule, NumberRule))}
        limit = 100 * self._mode.tolerance.loss
        changed = [{path for (path, _), gap in one.items() if gap > limit} for one in gaps]
        changes_numbers = all(one & numbers for one in changed)
        return OrderEffect(
            matters=any(one & {_GRADIENTS, *numbers} for one in changed),
            decides_result=all(map(_are_unrelated, gaps)) if trains else changes_numbers,
            changes_numbers=changes_numbers,
        )

    # Running the rows.

    def _together_and_apart(self, spans: Sequence[Span], gradients: bool) -> tuple[_Pass, _Pass] | None:
        """None if the two have had other random numbers, and must run again."""
        self._stand_ins.begin_comparison(union(spans))
        together = self._together(union(spans), gradients)
        self._rules.tolerance = self._mode.tolerance
        apart = self._apart(together, spans, self._weigh_pieces(together.calls[0]) if gradients else None)
        return None if self._any(self._stand_ins.learn()) else (together, apart)

    def _together(self, span: Span, gradients: bool, data: Any = None, redraw: bool = False) -> _Pass:
        return self._run(
            [span], partial(WeightedTerms.of_loss, weight=1.0) if gradients else None, data, redraw
        )

    def _apart(self, together: _Pass, spans: Sequence[Span], weigh: Weigh | None) -> _Pass:
        return self._run(spans, weigh if together.gradients and not self._any(weigh is None) else None)

    def _run(
        self, spans: Sequence[Span], weigh: Weigh | None, data: Any = None, redraw: bool = False
    ) -> _Pass:
        """The generators go on from call to call as in a real split, and Python's start again."""
        done, random = _Pass(), self._request.random

        def scaled(call: StepCall) -> WeightedTerms:
            assert weigh is not None
            done.weights.append(weigh(call))
            scale = _FP16_LOSS_SCALE if torch.float16 in self._mode.dtypes else 1.0
            return WeightedTerms([(node, weight * scale) for node, weight in done.weights[-1].terms])

        for span in spans:
            if done.calls:
                random().restore_python()
                random().restore_torch(only=self._stand_ins.shared)
            elif not redraw:
                random().restore()
            self._stand_ins.begin_call(span)
            done.calls.append(call := self._subject.call(span, weigh and scaled, data))
            done.shuffles_rows.append(call.rows in self._stand_ins.permuted)
            done.random.append(random().now())
        if weigh is not None:
            done.gradients = self._subject.take_gradients()
        return done

    def _weigh_pieces(self, whole: StepCall) -> Weigh | None:
        """How to weight each piece's backward pass. None if the rules so far do not say."""
        try:
            if self._rules.loss is None:
                return None
            derivatives = LossDerivatives(self._rules.loss, [whole], None)
        except Undetermined:
            return None

        def weigh(call: StepCall) -> WeightedTerms:
            try:
                return derivatives.weigh(call)
            except Undetermined:
                return WeightedTerms([])

        return weigh

    # Measuring the differences.

    def _gaps(self, expected: _Pass, found: _Pass) -> Gaps:
        """Between two single calls on the same rows."""
        gaps = self._value_gaps(expected.calls[0], found.calls, learns=False)
        return gaps | (_gradient_gaps(expected.gradients, found.gradients) if found.gradients else {})

    def _value_gaps(self, whole: StepCall, calls: Sequence[StepCall], learns: bool) -> Gaps:
        layout = self._subject.layout([call.span for call in calls])
        relearns = self._is_first and not self._request.is_repeat
        return RuleLearner(self._rules, whole, calls, layout, learns, relearns).compare()

    def _terms_with_values(self, call: StepCall) -> set[int]:
        if self._rules.loss is None:
            return set()
        try:
            found = enumerate(values_by_total(self._rules.loss, loss_parts([call])))
            return {at for at, (_, (part,)) in found if part.node.needs_grad and not part.node.is_empty}
        except Undetermined:
            return set()

    def _exceeding(self, gaps: Gaps, noises: Sequence[Gaps] = (), factor: float = 0) -> Gaps:
        """The gaps that exceed the tolerance plus `factor` times the largest noise in their place."""
        tolerance = self._rules.tolerance
        limits: dict[Path, float] = {_GRADIENTS: tolerance.gradient, (LOSS,): tolerance.loss}

        def limit(key: tuple[Path, int]) -> float:
            noise = max([0.0, *(one.get(key, 0.0) for one in noises)])
            return limits.get(key[0], tolerance.value) + factor * noise

        return {key: gap for key, gap in gaps.items() if gap == math.inf or gap > limit(key)}

    # Judging them.

    def _judge(self, together: _Pass, gaps: Gaps, gradients: bool) -> Finding:
        """Where the two differ, run the rows together again, to rule out randomness and rounding."""
        rules, is_optional = self._rules, self._is_optional
        given_up = set(filter(is_optional, rules.wrong))
        suspects = {key: gap for key, gap in self._exceeding(gaps).items() if key[0] not in given_up}
        if not self._any(bool(suspects)):
            return AGREES

        def noise(redraw: bool = False) -> Gaps:
            return self._gaps(together, self._together(together.calls[0].span, gradients, redraw=redraw))

        random = self._random_among(suspects, noise(redraw=not rules.shares_python_rng))
        wrong = {key: gap for key, gap in suspects.items() if key not in random}
        if self._any(bool(wrong)):
            rounding = []
            for sign in (1, -1):  # One of the two flips whatever rounding has flipped, such as a ReLU at 0.
                with self._mode.jittered(sign):
                    rounding.append(noise())
            wrong = self._exceeding(wrong, rounding, 2)
        optional = {key: suspects[key] for key in (*wrong, *random) if is_optional(key[0])}
        rules.wrong |= {
            path: _describe(gap) for (path, _), gap in (wrong | optional).items() if path != _GRADIENTS
        }
        if required := {key: gap for key, gap in wrong.items() if key not in optional}:
            return _explain(required, gaps)
        if random - optional.keys():
            return Finding("unclear", _IS_RANDOM)
        return Finding("not run", _IS_BLURRED) if _largest(gaps, _GRADIENTS) > _BLURRED else AGREES

    def _random_among(self, suspects: Gaps, repeat: Gaps) -> set[tuple[Path, int]]:
        """Those that randomness may explain, given how a `repeat` of the same call has differed."""
        unexplained = self._exceeding(suspects, [repeat], 100)
        # A value that differs each time, such as a duration, has no right size. A loss's noise is small.
        varying = {key for key in self._exceeding(repeat) if key[0][0] == STATE or key not in unexplained}
        random = set(suspects) if self._stand_ins.still_random else varying & suspects.keys()
        if any(path in (_GRADIENTS, (LOSS,)) for path, _ in random):  # Then any other number may be too.
            random |= {key for key, gap in suspects.items() if gap < math.inf}
        return random

    def _mixes_rows(self, whole: StepCall, pieces: Sequence[StepCall]) -> bool:
        others = [piece.mixing for piece in pieces if piece.mixing is not None]
        return whole.mixing is not None and whole.mixing.mixes_rows(others, self._rules.has_count_of_its_own)

    def _carried_state(self, whole: StepCall) -> str | None:
        """The name of a state with a row for each sample that one call leaves and the next one reads."""
        rules = self._rules.by_path.items()
        with_rows = {path[1] for path, rule in rules if path[0] == STATE and isinstance(rule, Concatenated)}
        changes = whole.changes.items()
        names = [name for name, one in changes if one.place.pattern in with_rows and one.kind != "appended"]
        if not self._any(bool(names)):
            return None
        for kept in ((), names):  # The second call finds what the first has left.
            self._request.random().restore()
            self._stand_ins.begin_call(whole.span)
            again = self._subject.call(whole.span, None, kept=kept)
        gaps = self._exceeding(self._value_gaps(whole, [again], learns=False))
        is_read = any(not self._is_optional(path) for path, _ in gaps)
        return name_of((STATE, names[0])) if names and is_read else None


def _was_weighted_by(done: _Pass, weigh: Weigh) -> bool:
    return bool(done.weights) and all(map(WeightedTerms.is_close_to, done.weights, map(weigh, done.calls)))


def _gradient_gaps(expected: Sequence[Values], found: Sequence[Values]) -> Gaps:
    found = found or [[] for _ in expected]
    return {(_GRADIENTS, at): gap for at, gap in enumerate(gradient_distances(expected, found))}


def _largest(gaps: Gaps, path: Path) -> float:
    return max((gap for key, gap in gaps.items() if key[0] == path), default=0.0)


def _are_unrelated(gaps: Gaps) -> bool:
    """Whether most gradients are far apart."""
    found = sorted(gap for (path, _), gap in gaps.items() if path == _GRADIENTS and gap)
    return bool(found) and found[len(found) // 2] > _UNRELATED


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _describe(gap: float) -> str:
    how = f"by {_percent(gap)}" if gap < math.inf else "in shape or kind"
    return f"is not the same for some samples together as for those samples apart (it differs {how})"


def _explain(wrong: Gaps, gaps: Gaps) -> Finding:
    def size_of(path: Path) -> str:
        return _percent(min(_largest(gaps, path), 1.0))

    if any(path in (_GRADIENTS, (LOSS,)) for path, _ in wrong):
        size = f"the loss differs by {size_of((LOSS,))}"
        if (_GRADIENTS, 0) in gaps:
            size += f", and the gradients by {size_of(_GRADIENTS)}"
        return Finding("differs", _COUPLED, size)
    (path, _), gap = next(iter(wrong.items()))
    size = f"it differs by {size_of(path)}" if gap < math.inf else ""
    return Finding("differs", _VALUE_DIFFERS.format(name=name_of(path)), size)
