"""Run a training step on some rows, together or apart in pieces, and judge the difference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches import Batch
from oomguard.check.findings import AGREES, Finding
from oomguard.check.watchers import CarriedState, ranked_lengths
from oomguard.comparing.differences import Difference, distance, gradient_distances, sampled_values
from oomguard.comparing.repeatable import Repeatable
from oomguard.context import RunContext, Span
from oomguard.loss.graph import LossSummary
from oomguard.loss.outputs import graph_of
from oomguard.loss.recording import Recording
from oomguard.loss.terms import Weights
from oomguard.loss.weights import BUILT_DIFFERENTLY, CANNOT_TELL, whole_loss
from oomguard.remedies import Request
from oomguard.rollback.transaction import Transaction

# Returns the weights of a piece, given its position and its loss.
Weigh = Callable[[int, LossSummary], Sequence[float]]

# Large enough that small fp16 gradients do not vanish, and small enough that none overflows.
_FP16_LOSS_SCALE = 64.0
# Where rounding alone moves the results by more than this, their agreement proves nothing.
_BLURRED = 0.3
# Gradients that differ by this much have little to do with each other.
_UNRELATED = 0.2
_UNWEIGHTED = Weights.plain([1.0])
# A number of calls that is past any warm-up, and is no round number at which a step would log or save.
_MANY_CALLS = 1_000_003

_COUPLED = (
    "the loss of some samples together is not what their separate losses add up to{}. Either it couples the "
    "samples of a batch, as a contrastive loss, a batch-wide Dice score or a statistic over the batch does, "
    "or `weighting` does not match its denominator. Use a loss that is a sum or a mean over samples or "
    "tokens, or give `weighting` a function that returns the denominator."
)
_MAY_BE_STATE = " The step also changes `{}` once for each micro-batch, which may be the cause."
_UPDATES_BUFFER = (
    "the step updates the buffer `{}`, which gets another value when each micro-batch updates it in turn. "
    "Update it outside the step."
)
_KEEPS_COUNT = (
    "the step gives another result each time it is called, and changes `{}` once for each micro-batch. "
    "Take such a count from the loop, as `self.global_step` is."
)
_FOLLOWS_COUNT = (
    "the loss depends on `{}`, which counts the calls of the step, and each micro-batch is a call. Take "
    "such a count from the loop, as `self.global_step` is."
)
_IS_RANDOM = "the step gives another result each time, from a source other than torch's random numbers"
_IS_BLURRED = "rounding alone changes the gradients too much for a comparison"


class CheckedStep(NamedTuple):
    """The training batch that a split check examines, and the means to run its step."""

    context: RunContext
    batch: Batch
    transaction: Transaction
    request: Request
    smallest: int  # The fewest samples that a micro-batch may have.
    remedies_on: Callable[[Mapping[str, int]], AbstractContextManager[None]]
    forward: Callable[[Any], Any]  # Calls the step on a copy of some rows.
    backward: Callable[[Tensor], None]


class PassResult(NamedTuple):
    """The losses of some pieces that ran in turn, and the state that they left behind."""

    summaries: list[LossSummary]
    gradients: list[list[float]]  # A few values of each parameter's gradient.
    buffers: dict[str, tuple[torch.Size, list[float]]]
    changed: set[str]  # The attributes and buffers that the step has changed.
    counted: dict[str, int]  # How much it has added to each integer attribute.

    def losses(self, by_term: bool, weights: Weights) -> list[float]:
        """The weighted sum over the pieces, of each term or of the whole loss."""
        if not by_term:
            return [whole_loss(self.summaries, weights)]
        weighted = [
            pair for pair in zip(self.summaries, weights.of_micro_batches, strict=True) if any(pair[1])
        ]
        terms = [0.0] * max((len(piece.terms) for piece, _ in weighted), default=0)
        for piece, own in weighted:
            for index, term in enumerate(piece.terms):
                if term.coefficient and (weight := own[index % len(own)]):
                    terms[index] += weight * term.value
        return terms

    def difference_from(self, whole: PassResult, by_term: bool, weights: Weights = _UNWEIGHTED) -> Difference:
        pairs = zip_longest(whole.losses(by_term, _UNWEIGHTED), self.losses(by_term, weights), fillvalue=0.0)
        losses = [distance([expected], [found]) for expected, found in pairs]
        return Difference(losses, gradient_distances(whole.gradients, self.gradients))

    def comparable(self, whole: PassResult) -> LossSummary:
        """The loss of the same rows together, as a single term if these pieces have other terms."""
        (summary,) = whole.summaries
        is_alike = all(piece.matches(summary.signature) for piece in self.summaries)
        return summary if is_alike else summary.undivided()

    def is_unrelated_to(self, other: PassResult) -> bool:
        """Whether most gradients are far apart."""
        gaps = sorted(filter(None, gradient_distances(self.gradients, other.gradients)))
        return bool(gaps) and gaps[len(gaps) // 2] > _UNRELATED


class Passes:
    """Runs the passes of one comparison. Each run starts from the state before the batch."""

    def __init__(self, step: CheckedStep, mode: Repeatable, with_gradients: bool) -> None:
        self._step, self._transaction, self.mode = step, step.transaction, mode
        self.with_gradients = with_gradients
        self._loss_scale: float | None = None
        self.ranked: dict[int, set[int]] = {}  # By the rows of a piece, the lengths that its loss has sorted.

    def run(self, spans: Sequence[Span], weigh: Weigh | None = None, redraw: bool = False) -> PassResult:
        """Call the step on each span of rows. With `redraw`, the RNG states are not rolled back first."""
        return self._run(((self._step.batch.cut(a, b), b - a) for a, b in spans), weigh, redraw)

    def effects_of_order(self, orders: Iterable[Any], span: Span) -> tuple[bool, bool]:
        """Whether the gradients differ between these orders of the same rows, and whether the loss does."""
        before = self._transaction.random_state()
        first, *others = (self._run([(data, span[1] - span[0])], None, False) for data in orders)
        is_random = self.mode.still_random or before.python_has_drawn()
        varies = is_random or self._transaction.attributes.numbers_on_the_model()  # In any order.
        gap = min(distance([first.summaries[0].loss], [other.summaries[0].loss]) for other in others)
        return not varies and all(map(first.is_unrelated_to, others)), gap > 100 * self.mode.tolerance.loss

    def look_for_carried_state(self, span: Span) -> set[str]:
        """The attributes that carry a state between calls. Call right after running the same rows.

        Other rows would not do, since a model may start afresh for another size.
        """
        step, rows = self._step, span[1] - span[0]
        watch = CarriedState(step.transaction.attributes, rows)
        if step.context.ranks.any(bool(watch.suspects)):
            with watch.watching():
                step.forward(step.batch.cut(*span))
        return watch.found(rows)

    def judge(self, span: Span, whole: PassResult, pieces: PassResult, weights: Weights) -> Finding:
        """Where the two differ, run the rows together again, to rule out randomness and rounding."""
        transaction, ranks, tolerance = self._transaction, self._step.context.ranks, self.mode.tolerance
        (summary,) = whole.summaries
        is_recorded = bool(summary.terms) and all(term.result is not None for term in summary.terms)
        by_term = is_recorded and all(piece.matches(summary.signature) for piece in pieces.summaries)
        gap = pieces.difference_from(whole, by_term, weights)
        is_curved = by_term and _has_curved_term(summary, pieces.summaries[0])
        buffer = _first_unequal_buffer(whole, pieces, 10 * tolerance.gradient)
        if not ranks.any(bool(gap.exceeds(tolerance) or is_curved or buffer)):
            return self._try_counters(span, whole, pieces)

        before = transaction.random_state()
        repeat = self.run([span], redraw=True)
        is_random = self.mode.still_random or before.python_has_drawn()
        noise = repeat.difference_from(whole, by_term)
        noise_explains_it = noise.exceeds(tolerance) and not gap.exceeds(tolerance, [noise], 100)
        is_noise = (self.mode.still_random or noise_explains_it) and not is_curved
        rounding = []
        if ranks.any(gap.exceeds(tolerance) and not is_noise and not is_curved):
            for sign in (1, -1):  # One of the two flips whatever rounding has flipped, such as a ReLU at 0.
                with self.mode.jittered(sign):
                    rounding.append(self.run([span]).difference_from(whole, by_term))

        if buffer and _first_unequal_buffer(whole, repeat, tolerance.gradient) is None:
            return Finding("differs", _UPDATES_BUFFER.format(buffer))
        counters = transaction.attributes.numbers_on_the_model()
        if is_noise and counters and not is_random:
            return Finding("differs", _KEEPS_COUNT.format(min(counters)), has_done_harm=not ranks.in_lockstep)
        if is_curved or (not is_noise and gap.exceeds(tolerance, rounding, 2)):
            is_opaque = by_term and summary.terms[gap.losses.index(max(gap.losses))].is_opaque
            return Finding("differs", _explain(pieces, is_opaque, pieces.changed - counters), gap.describe())
        if is_noise or buffer:
            return Finding("unclear", _IS_RANDOM)
        if max(gap.gradients or gap.losses) > _BLURRED:
            return Finding("not run", _IS_BLURRED)
        return self._try_counters(span, whole, pieces)

    def ranks_its_rows(self) -> bool:
        """Whether the loss has sorted as many values as it had rows, in every piece and in the whole."""
        return bool(self.ranked) and all(rows in lengths for rows, lengths in self.ranked.items())

    def _try_counters(self, span: Span, whole: PassResult, pieces: PassResult) -> Finding:
        """A counter of calls runs faster in a split batch. See whether the loss would ever depend on it."""
        calls, loss = len(pieces.summaries), whole.summaries[0].loss
        names = [name for name, by in whole.counted.items() if by and pieces.counted.get(name) == calls * by]
        if not names or not self.with_gradients or self._step.context.ranks.in_lockstep:
            return AGREES
        # A counter on the model itself is not rolled back, so it may have passed a threshold already.
        on_the_model = self._transaction.attributes.numbers_on_the_model().intersection(names)
        for by in (_MANY_CALLS, 0) if on_the_model else (_MANY_CALLS,):
            later = self._loss_after(span, names, by)
            if later is not None and distance([loss], [later]) > 2 * self.mode.tolerance.loss:
                return Finding("differs", _FOLLOWS_COUNT.format(min(names)), has_done_harm=bool(on_the_model))
        return AGREES

    def _loss_after(self, span: Span, names: Sequence[str], calls: int) -> float | None:
        """The loss as if the step had been called so many more times. None if it rejects such a count."""
        try:
            with self._transaction.attributes.counters_moved(names, calls, self._transaction.restore):
                return self._run_piece(self._step.batch.cut(*span), span[1] - span[0], 0, None).loss
        except (LookupError, ValueError, OverflowError, AssertionError):
            return None
        finally:
            self._transaction.gradients.drop()

    def _run(self, pieces: Iterable[tuple[Any, int]], weigh: Weigh | None, redraw: bool) -> PassResult:
        transaction, drawn = self._transaction, self._transaction.random_state()
        transaction.restore()
        counts = transaction.attributes.counters()  # Those on the model itself are not rolled back.
        random_state, summaries, gradients = drawn if redraw else transaction.random_state(), [], []
        for index, (data, rows) in enumerate(pieces):
            random_state.restore()  # A number that Python or NumPy draws for the batch is the same in each.
            summaries.append(self._run_piece(data, rows, index, weigh))
        if self.with_gradients:
            gradients = sampled_values(parameter.grad for parameter in transaction.gradients.parameters)
            transaction.gradients.drop()
        counted = {name: by - counts.get(name, 0) for name, by in transaction.attributes.counters().items()}
        return PassResult(summaries, gradients, self._read_buffers(), transaction.changed(), counted)

    def _run_piece(self, data: Any, rows: int, index: int, weigh: Weigh | None) -> LossSummary:
        recording = Recording()
        with self.mode.observed_by(recording.observe):
            output = self._step.forward(data)
        graph = graph_of(output, rows, lambda: data, recording)
        del output  # The backward pass frees what the graph holds, and this may hold the logits too.
        self.ranked[rows] = ranked_lengths(graph.top)
        if self.with_gradients and graph.top.requires_grad:
            if self._loss_scale is None:
                self._loss_scale = _FP16_LOSS_SCALE if torch.float16 in self.mode.dtypes else 1.0
            with graph.weighted(weigh(index, graph.summary) if weigh else [1.0]) as top:
                self._step.backward(top.sum() * self._loss_scale)
        return graph.summary

    def _read_buffers(self) -> dict[str, tuple[torch.Size, list[float]]]:
        current = self._transaction.buffers.current() if self._transaction.buffers else []
        names = {id(buffer): name for name, buffer in self._step.context.model_index.model.named_buffers()}
        sampled = zip(current, sampled_values(current), strict=True)
        return {names.get(id(buffer), ""): (buffer.shape, values) for buffer, values in sampled}


def _has_curved_term(whole: LossSummary, piece: LossSummary) -> bool:
    """The graph shows a term like the root of a mean, even where similar rows hide it under rounding."""
    pairs = zip(whole.terms, piece.terms, strict=False)
    return any(term.curved and term.coefficient and term.result != other.result for term, other in pairs)


def _first_unequal_buffer(first: PassResult, second: PassResult, tolerance: float) -> str | None:
    """Buffers of different shapes are skipped, since they are caches for one size, such as a mask."""
    for name, (shape, values) in first.buffers.items():
        other_shape, other_values = second.buffers.get(name, (None, []))
        if shape == other_shape and distance(values, other_values) > tolerance:
            return name
    return None


def _explain(pieces: PassResult, is_opaque: bool, changed: set[str]) -> str:
    """The likeliest cause of a difference. `is_opaque` says that the worst term hides its denominator."""
    filled = [piece for piece in pieces.summaries if piece.loss != 0]
    if len({(piece.rows, piece.signature) for piece in filled}) > len({piece.rows for piece in filled}):
        return BUILT_DIFFERENTLY
    return CANNOT_TELL if is_opaque else _COUPLED + (_MAY_BE_STATE.format(min(changed)) if changed else "")
