"""Checks that a module treats each row on its own: the same rows together and apart give the same."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomguard.comparing.differences import HALF, distance, gradient_distances, percent, sampled_values
from oomguard.comparing.repeatable import QUANTILES, CheckPrecision
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.generators import handle_of
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.tensors import is_dense, version
from oomguard.memory.recognise import is_oom
from oomguard.remedies.checkpointing.block_state import BlockState
from oomguard.remedies.checkpointing.blocks import Block
from oomguard.remedies.chunking.effects import Effects
from oomguard.remedies.chunking.rows import Arguments, NotChunkable, Result, call_on
from oomguard.rollback.gradients import GradientHooks
from oomguard.rollback.outside import RandomState

Span = tuple[int, int]
# A ReLU that rounding flips changes a gradient far more than it changes an output.
_GRADIENT_SLACK = 100


class ModuleState(BlockState):
    """Tells whether a module has changed its attributes or tensors, or a list that its code appends to."""

    def __init__(self, block: Block) -> None:
        super().__init__((), block)
        self._watched = [
            one for one in (*self._tensors, *block.parameters()) if type(one) in (Tensor, torch.nn.Parameter)
        ]
        self._marks = self._read()

    def has_changed(self) -> bool:
        return any(saved.changes() for saved in self.containers) or self._read() != self._marks

    def undo(self) -> None:
        """Only the containers. The batch's transaction restores the tensors."""
        for saved in self.containers:
            saved.write_back(saved.changes())

    def _read(self) -> bytes:
        """A write through `.data` shows only in the values. As bytes, NaN equals NaN."""
        readable = (one for one in self._watched if is_dense(one) and not one.is_meta)
        return pickle.dumps((list(map(version, self._watched)), sampled_values(readable)))


class IndependenceCheck:
    """Compares the outputs of as many rows as fit with those of a chunk, and the gradients of three rows.

    Attributes:
        rows_that_fit: How many rows ran together without gradients. A later check starts from there.
        effects: What the module has done besides returning its output.
    """

    def __init__(
        self, forward: Callable[..., Any], block: Block, arguments: Arguments, rows_that_fit: int
    ) -> None:
        self._forward, self._block, self._arguments = forward, block, arguments
        self.rows_that_fit = min(rows_that_fit, arguments.rows)
        self.effects = Effects()

    def run(self, model_index: ModelIndex, device: torch.device, chunk_rows: int) -> None:
        """Raises `NotChunkable`. An OOM on two rows fails the attempt."""
        precision, needs_gradients = CheckPrecision(model_index, device), torch.is_grad_enabled()
        own = (handle_of(value) for one in self._block.module.modules() for value in vars(one).values())
        self._random = RandomState([device, *model_index.devices()], list(filter(None, own)))
        compare_outputs = partial(self._compare_outputs, chunk_rows=chunk_rows)
        while True:
            try:
                with precision.repeatable() as self._mode:
                    compare_outputs(2)  # Most modules that cannot be chunked fail cheaply here.
                    self._on_most_rows(self.rows_that_fit, compare_outputs)
                    if needs_gradients:
                        self._on_most_rows(min(3, self._arguments.rows), self._compare_gradients)
                if self.effects.draws:  # Another outcome may switch on a part that mixes the samples.
                    with precision.repeatable(QUANTILES[1]) as self._mode:
                        compare_outputs(2)
                return
            except (NotChunkable, Restart, CannotRecover):
                raise
            except Exception as error:
                if precision.allow_autocast():
                    continue
                if is_oom(error):
                    raise
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                raise NotChunkable(f"it raised an error on a few rows ({reason})") from None
            finally:
                self._random.restore()

    def _on_most_rows(self, rows: int, compare: Callable[[int], None]) -> None:
        while rows > 2:
            try:
                return compare(rows)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
            rows //= 4
        return compare(2)

    @torch.no_grad()
    def _compare_outputs(self, rows: int, chunk_rows: int) -> None:
        tensors, size = self._copies(rows), min(chunk_rows, rows // 2)
        spans = list(dict.fromkeys([(0, size), (rows - size, rows), (rows // 2, rows // 2 + 1)]))
        draws_before = self.effects.draws
        self.effects.numbers_read.clear()
        together = self._call(tensors, (0, rows))
        draws_together, read_together = self.effects.draws - draws_before, set(self.effects.numbers_read)
        layout, fields = together.layout(), list(together.by_row.values())
        expected = [sampled_values(one[start:stop].contiguous() for one in fields) for start, stop in spans]
        del together, fields
        for span, values in zip(spans, expected, strict=True):
            apart = self._call(tensors, span)
            if apart.layout() != layout:
                raise NotChunkable("the shape or kind of its output depends on the other samples")
            found = sampled_values(one.contiguous() for one in apart.by_row.values())
            self._require_close("output", list(map(distance, values, found)), self._mode.tolerance.gradient)
        if self.effects.numbers_read != read_together:
            raise NotChunkable("it hands a number about its whole batch to Python")
        if rows in self._mode.permuted:
            raise NotChunkable("it shuffles the samples")
        if rows == 2 and self.effects.draws - draws_before > 2 * draws_together:
            raise NotChunkable("it draws random numbers that all its samples share")
        self.rows_that_fit = rows if rows > 2 else self.rows_that_fit

    def _compare_gradients(self, rows: int) -> None:
        tensors = self._copies(rows)
        leaves = [one for one in (*self._block.parameters(), *tensors) if one.requires_grad]
        with GradientHooks(leaves).muted():
            together, *apart = (
                self._gradients(tensors, leaves, span) for span in ((0, rows), (0, 1), (1, rows))
            )
        summed = [[sum(pair) for pair in zip(*pieces, strict=True)] for pieces in zip(*apart, strict=True)]
        limit = min(_GRADIENT_SLACK * self._mode.tolerance.gradient, 2 * HALF.gradient)
        self._require_close("gradient", gradient_distances(together, summed), limit)

    def _gradients(self, tensors: Sequence[Tensor], leaves: list[Tensor], span: Span) -> list[list[float]]:
        outputs = [one for one in self._call(tensors, span).by_row.values() if one.requires_grad]
        if not outputs:
            return []
        given = [_pattern(one, span[0]) for one in outputs]
        # The graph may go on into the step's, through a tensor that the step has put on the module.
        gradients = torch.autograd.grad(outputs, leaves, given, retain_graph=True, materialize_grads=True)
        return sampled_values(one.to_dense().contiguous() for one in gradients)

    def _copies(self, rows: int) -> list[Tensor]:
        cut = ((one[:rows] if self._arguments.has_rows(one) else one, one) for one in self._arguments.tensors)
        return [part.detach().clone().requires_grad_(whole.requires_grad) for part, whole in cut]

    def _call(self, tensors: Sequence[Tensor], span: Span) -> Result:
        pairs = zip(tensors, self._arguments.tensors, strict=True)
        own = [copy[slice(*span)] if self._arguments.has_rows(whole) else copy for copy, whole in pairs]
        with self.effects:
            result = call_on(self._arguments.piece(span[1] - span[0], own), self._forward)
        if self._random.python_has_drawn():
            raise NotChunkable(
                "it draws from Python's or NumPy's random numbers, which its samples may share"
            )
        return result

    def _require_close(self, what: str, gaps: Sequence[float], limit: float) -> None:
        if (gap := max(gaps, default=0.0)) > limit:
            raise NotChunkable(f"a sample's {what} depends on the other samples (by {percent(gap)})")


def _pattern(output: Tensor, first_row: int) -> Tensor:
    """A gradient for the output whose values depend only on their place in the whole."""
    start = first_row * output[0].numel()
    places = torch.arange(start, start + output.numel(), device=output.device)
    return (places % 101).mul(2.4).cos().to(output.dtype).view(output.shape)
