"""The passes of one comparison: the same rows together and apart, and what their difference means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches import Batch
from oomguard.check.comparison import Difference, Totals, distance, samples_of
from oomguard.check.findings import Finding
from oomguard.check.repeatable import Repeatable
from oomguard.check.watchers import CarriedState
from oomguard.context import RunContext, Span
from oomguard.loss import rules
from oomguard.loss.graph import LossSummary
from oomguard.loss.outputs import graph_of
from oomguard.loss.terms import Weights
from oomguard.loss.weights import BUILT_DIFFERENTLY, CANNOT_TELL, whole_loss
from oomguard.remedies import Request
from oomguard.rollback.transaction import Transaction

# Gives a piece its weights, from its position among the pieces and its loss.
Weigh = Callable[[int, LossSummary], Sequence[float]]

# Keeps small fp16 gradients from vanishing, and a few rows' from overflowing.
_FP16_LOSS_SCALE = 64.0
# Where rounding alone moves the results by more than this, their agreement proves nothing.
_BLURRED = 0.3
# Gradients that differ by this much have little to do with each other.
_UNRELATED = 0.2
# A number of calls that is past any warm-up, and is no round number at which a step would log or save.
_MANY_CALLS = 1_000_003

_COUPLED = (
    "the loss of a few samples is not made up of the losses of its pieces{}. Either it couples the "
    "samples of a batch, as a contrastive loss, a batch-wide Dice score or a statistic over the batch does, "
    "or `weighting` has not matched its denominator. Use a loss that is a sum or a mean over samples or "
    "tokens, or give `weighting` a function that returns the denominator."
)
_MAY_BE_STATE = " The step also changes `{}`, as each micro-batch will anew, which may be the cause."
_UPDATES_BUFFER = (
    "the step updates the buffer `{}`, which ends up otherwise when each micro-batch updates it in turn. "
    "Update it outside the step."
)
_KEEPS_COUNT = (
    "the step gives another result each time it is called, and changes `{}`, as each micro-batch will anew. "
    "Take such a count from the loop, as `self.global_step` is."
)
_FOLLOWS_COUNT = (
    "the loss depends on `{}`, which counts the calls of the step, and each micro-batch is one. Take such a "
    "count from the loop, as `self.global_step` is."
)
_IS_RANDOM = "the step gives another result each time, from a source other than torch's random numbers"
_IS_BLURRED = "rounding alone changes the gradients too much for a comparison"


class CheckedStep(NamedTuple):
    """What the split check borrows from the batch that it interrupts.

    Attributes:
        smallest: The fewest samples that a micro-batch may have.
        forward: Calls the step on a copy of some rows.
    """

    context: RunContext
    batch: Batch
    transaction: Transaction
    request: Request
    smallest: int
    forward: Callable[[Any], Any]
    backward: Callable[[Tensor], None]


@dataclass
class PassResult:
    """What the step gave on each of some pieces in turn, and what it left behind."""

    summaries: list[LossSummary]
    gradients: list[list[float]]
    buffers: dict[str, tuple[torch.Size, list[float]]]
    changed: set[str]
    counted: dict[str, int]  # How far it has moved the whole numbers in attributes.

    def totals(self, weights: Weights | None = None) -> Totals:
        weights = weights or Weights.plain([1.0])
        counted = [
            (part, own) for part, own in zip(self.summaries, weights.of_parts, strict=True) if any(own)
        ]
        terms = [0.0] * max((len(part.terms) for part, _ in counted), default=0)
        for part, own in counted:
            for index, term in enumerate(part.terms):
                if term.coefficient and (weight := own[index % len(own)]):
                    terms[index] += weight * rules.value(part, index)
        return Totals(whole_loss(self.summaries, weights), terms, self.gradients)

    def comparable(self, whole: PassResult) -> LossSummary:
        """The loss of the same rows together, as one term if its terms are not those of these pieces."""
        (summary,) = whole.summaries
        is_alike = all(piece.signature == summary.signature or piece.loss == 0 for piece in self.summaries)
        return summary if is_alike else summary.undivided()

    def is_unrelated_to(self, other: PassResult) -> bool:
        """Whether most gradients are far apart."""
        totals = (Totals(0.0, [], run.gradients) for run in (self, other))
        gaps = sorted(filter(None, Difference.between(next(totals), next(totals), by_term=False).gradients))
        return bool(gaps) and gaps[len(gaps) // 2] > _UNRELATED


class Passes:
    """Every run starts from the state before the batch."""

    def __init__(self, step: CheckedStep, mode: Repeatable, with_gradients: bool) -> None:
        self._step, self.mode, self._with_gradients = step, mode, with_gradients
        self._loss_scale: float | None = None

    def together(self, span: Span, redraw: bool = False) -> PassResult:
        return self.apart([span], redraw=redraw)

    def apart(self, spans: Sequence[Span], weigh: Weigh | None = None, redraw: bool = False) -> PassResult:
        pieces = ((self._step.batch.cut(start, stop), stop - start) for start, stop in spans)
        return self.run(pieces, weigh, redraw)

    def run(
        self, pieces: Iterable[tuple[Any, int]], weigh: Weigh | None = None, redraw: bool = False
    ) -> PassResult:
        step, transaction = self._step, self._step.transaction
        drawn = transaction.random_state()
        transaction.restore()
        counts = transaction.attributes.counters()  # Those on the model itself do not go back.
        random_state, summaries = drawn if redraw else transaction.random_state(), list[LossSummary]()
        for index, (data, rows) in enumerate(pieces):
            random_state.restore()  # A number that Python or NumPy draws for the batch is the same in each.
            summaries.append(self._run_piece(data, rows, index, weigh))
        gradients = []
        if self._with_gradients:
            gradients = samples_of(parameter.grad for parameter in step.transaction.gradients.parameters)
            step.transaction.gradients.drop()
        counted = {name: by - counts.get(name, 0) for name, by in transaction.attributes.counters().items()}
        return PassResult(summaries, gradients, self._read_buffers(), transaction.changed(), counted)

    def look_for_carried_state(self, span: Span) -> set[str]:
        """The attributes that carry a state between calls. Call after `together`, for the same rows.

        Other rows would not do, since a model may start afresh for another size.
        """
        step, rows = self._step, span[1] - span[0]
        watch = CarriedState(step.transaction.attributes, rows)
        if step.context.ranks.any(bool(watch.suspects)):
            with watch.watching():
                step.forward(step.batch.cut(*span))
        return watch.found(rows)

    def judge(self, span: Span, whole: PassResult, pieces: PassResult, weights: Weights) -> Finding:
        """Runs the rows together again where it must tell a difference from randomness or from rounding."""
        step, tolerance, on_any_rank = self._step, self.mode.tolerance, self._step.context.ranks.any
        (summary,), expected = whole.summaries, whole.totals()
        by_term = _terms_match(summary, pieces.summaries)
        gap = Difference.between(expected, pieces.totals(weights), by_term)
        is_curved = by_term and _has_curved_term(summary, pieces.summaries)
        buffer = _first_unequal_buffer(whole, pieces, 10 * tolerance.gradient)
        if not on_any_rank(bool(gap.beyond(tolerance).largest or is_curved or buffer)):
            return self._try_counters(span, whole, pieces) or Finding("agrees")

        before = step.transaction.random_state()
        repeat = self.together(span, redraw=True)
        is_random = self.mode.still_random or before.python_has_drawn()
        noise = Difference.between(expected, repeat.totals(), by_term)
        is_noise = self.mode.still_random or (
            bool(noise.beyond(tolerance).largest) and not gap.beyond(tolerance, [noise], 100).largest
        )
        rounding = []
        if on_any_rank(bool(gap.beyond(tolerance).largest) and not is_noise and not is_curved):
            for sign in (1, -1):  # One of the two tips whatever rounding has tipped, such as a ReLU at 0.
                with self.mode.jittered(sign):
                    rounding.append(Difference.between(expected, self.together(span).totals(), by_term))

        if buffer and _first_unequal_buffer(whole, repeat, tolerance.gradient) is None:
            return Finding("differs", _UPDATES_BUFFER.format(buffer))
        counters = step.transaction.attributes.numbers_on_the_model()
        if is_noise and not is_curved:
            if counters and not is_random:
                return Finding(
                    "differs",
                    _KEEPS_COUNT.format(min(counters)),
                    has_done_harm=not step.context.ranks.in_lockstep,
                )
            return Finding("unclear", _IS_RANDOM)
        if is_curved or gap.beyond(tolerance, rounding, 2).largest:
            return Finding(
                "differs", _explain(gap, summary, pieces, pieces.changed - counters), gap.describe()
            )
        if buffer:
            return Finding("unclear", _IS_RANDOM)
        if max(gap.gradients or gap.losses) > _BLURRED:
            return Finding("not run", _IS_BLURRED)
        return self._try_counters(span, whole, pieces) or Finding("agrees")

    def _try_counters(self, span: Span, whole: PassResult, pieces: PassResult) -> Finding | None:
        """A counter of calls runs faster in a split batch. See whether the loss would follow it some day."""
        step, calls = self._step, len(pieces.summaries)
        names = [name for name, by in whole.counted.items() if by and pieces.counted.get(name) == calls * by]
        if not names or not self._with_gradients or step.context.ranks.in_lockstep:
            return None
        # One on the model itself has gone on through the attempts so far, and may have passed a threshold.
        on_the_model = step.transaction.attributes.numbers_on_the_model().intersection(names)
        for by in (_MANY_CALLS, 0) if on_the_model else (_MANY_CALLS,):
            if (
                distance([whole.summaries[0].loss], [self._loss_after(span, names, by, whole)])
                > 2 * self.mode.tolerance.loss
            ):
                return Finding("differs", _FOLLOWS_COUNT.format(min(names)), has_done_harm=bool(on_the_model))
        return None

    def _loss_after(self, span: Span, names: Sequence[str], calls: int, whole: PassResult) -> float:
        transaction = self._step.transaction
        try:
            with transaction.attributes.counters_moved(names, calls, transaction.restore):
                return self._run_piece(self._step.batch.cut(*span), span[1] - span[0], 0, None).loss
        except (LookupError, ValueError, OverflowError, AssertionError):
            return whole.summaries[0].loss  # The step has no use for such a count.
        finally:
            self._step.transaction.gradients.drop()

    def _run_piece(self, data: Any, rows: int, index: int, weigh: Weigh | None) -> LossSummary:
        with self.mode.recorded() as recording:
            output = self._step.forward(data)
        graph = graph_of(output, rows, lambda: data, recording)
        del output  # The backward pass frees what the graph holds, and this may hold the logits too.
        if self._with_gradients and graph.top.requires_grad:
            if self._loss_scale is None:
                self._loss_scale = _FP16_LOSS_SCALE if torch.float16 in self.mode.dtypes else 1.0
            with graph.weighted(weigh(index, graph.summary) if weigh else [1.0]) as top:
                self._step.backward(top.sum() * self._loss_scale)
        return graph.summary

    def _read_buffers(self) -> dict[str, tuple[torch.Size, list[float]]]:
        step = self._step
        current = step.transaction.buffers.current() if step.transaction.buffers else []
        names = {id(buffer): name for name, buffer in step.context.model_index.model.named_buffers()}
        sampled = zip(current, samples_of(current), strict=True)
        return {names.get(id(buffer), ""): (buffer.shape, values) for buffer, values in sampled}


def _terms_match(whole: LossSummary, pieces: Sequence[LossSummary]) -> bool:
    is_recorded = bool(whole.terms) and all(term.result is not None for term in whole.terms)
    return is_recorded and all(piece.signature == whole.signature or piece.loss == 0 for piece in pieces)


def _has_curved_term(whole: LossSummary, pieces: Sequence[LossSummary]) -> bool:
    """The root of a mean, say. The graph shows that, even where similar rows hide it under rounding."""
    pairs = zip(whole.terms, pieces[0].terms, strict=False)
    return any(term.curved and term.coefficient and term.result != other.result for term, other in pairs)


def _first_unequal_buffer(first: PassResult, second: PassResult, tolerance: float) -> str | None:
    """One whose shape follows the number of rows is a cache for that size, such as a mask."""
    for name, (shape, values) in first.buffers.items():
        other_shape, other_values = second.buffers.get(name, (None, []))
        if shape == other_shape and distance(values, other_values) > tolerance:
            return name
    return None


def _explain(gap: Difference, whole: LossSummary, pieces: PassResult, changed: set[str]) -> str:
    filled = [piece for piece in pieces.summaries if piece.loss != 0]
    if len({(piece.rows, piece.signature) for piece in filled}) > len({piece.rows for piece in filled}):
        return BUILT_DIFFERENTLY
    if _terms_match(whole, pieces.summaries) and whole.terms[gap.losses.index(max(gap.losses))].is_opaque:
        return CANNOT_TELL
    return _COUPLED + (_MAY_BE_STATE.format(min(changed)) if changed else "")
