"""Checks that a module treats each row on its own: the same rows together and apart give the same."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from oomguard.batches.leaves import field_name
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.generators import handle_of
from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.operators import unwatched, watching
from oomguard.introspection.tensors import is_dense, version
from oomguard.memory.recognise import is_oom
from oomguard.remedies.checkpointing.block_state import BlockState
from oomguard.remedies.checkpointing.blocks import Block
from oomguard.remedies.chunking.effects import Effects
from oomguard.remedies.chunking.rows import Arguments, NotChunkable, Result, call_on
from oomguard.snapshot.gradients import GradientHooks
from oomguard.snapshot.random import RandomState
from oomguard.split.calls import OUTPUT, Call, Span
from oomguard.split.check import Check, describe_error
from oomguard.split.differences import sampled_values
from oomguard.split.formula import SUM, Total, Way
from oomguard.split.observers import check_indices
from oomguard.split.repeatable import CheckPrecision
from oomguard.split.rules import Layout, Rules
from oomguard.split.subject import Task, Weigh

T = TypeVar("T")

_VALUES_OF_A_ROW = 64  # That are compared.
_ROWS_WITH_GRADIENTS = 3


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
        """Only the containers. The batch's snapshot restores the tensors."""
        for saved in self.containers:
            saved.write_back(saved.changes())

    def _read(self) -> bytes:
        """A write through `.data` shows only in the values. As bytes, NaN equals NaN."""
        readable = (one for one in self._watched if is_dense(one) and not one.is_meta)
        return pickle.dumps((list(map(version, self._watched)), sampled_values(readable)))


class EncoderSubject:
    """One call of a module as a `Subject` of the check. Its loss is a fixed pattern times its output.

    Attributes:
        effects: What the module has done besides returning its output.
    """

    def __init__(self, forward: Callable[..., Any], block: Block, arguments: Arguments) -> None:
        self._forward, self._block, self._arguments = forward, block, arguments
        self.effects = Effects()
        self._gradients: list[list[float]] = []
        # Of each call: its rows, the layout of its output, its draws, and the floats that went to Python.
        self._calls: list[tuple[int, Any, int, frozenset[str]]] = []

    def require_independence(self, model_index: ModelIndex, device: torch.device) -> None:
        """Raises `NotChunkable`. An OOM on two rows fails the attempt."""
        own = (handle_of(value) for one in self._block.module.modules() for value in vars(one).values())
        random = self._random = RandomState([device, *model_index.devices()], list(filter(None, own)))
        rows, trains = self._arguments.rows, torch.is_grad_enabled()
        first = min(_ROWS_WITH_GRADIENTS, rows - 1)
        task = Task(
            spans=[(0, first), (first, rows)],
            smallest=1,
            trains=trains,
            precision=CheckPrecision(model_index, device),
            random=lambda: random,
            compares_all_rows=True,
            may_take_groups=False,
        )
        check = Check(self, task, Rules(loss=Total((Way(SUM),)), loss_is_given=True), _attempt)
        try:
            with unwatched():
                finding = check.run()
        finally:
            random.restore()
        if finding.result == "not run" and check.error is not None:
            if is_oom(check.error):
                raise check.error
            raise NotChunkable(f"it raised an error on a few rows ({describe_error(check.error)})")
        if finding.result != "agrees":
            raise NotChunkable(
                "a sample's output or gradient depends on the other samples, or on their order"
            )
        self._require_same_effects()

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> Call:
        arguments, draws = self._arguments, self.effects.draws
        parts = [one[slice(*span)] if arguments.has_rows(one) else one for one in arguments.tensors]
        tensors = [
            one.detach().clone().requires_grad_(one.requires_grad and weigh is not None) for one in parts
        ]
        self.effects.numbers_read.clear()
        with torch.set_grad_enabled(weigh is not None), watching(check_indices, self.effects):
            result = call_on(arguments.piece(span[1] - span[0], tensors), self._forward)
        if self._random.python_has_drawn():
            raise NotChunkable(
                "it draws from Python's or NumPy's random numbers, which its samples may share"
            )
        self._calls.append(
            (result.rows, result.layout(), self.effects.draws - draws, frozenset(self.effects.numbers_read))
        )
        call = Call(span, lambda: None, None)
        call.keep(OUTPUT, {field_name(path): _thinned(one) for path, one in result.by_row.items()})
        if weigh is not None:
            self._add_gradients(result, tensors, span)
        call.release()
        return call

    def take_gradients(self) -> list[list[float]]:
        found, self._gradients = self._gradients, []
        return found or [[]]

    def layout(self, spans: Sequence[Span]) -> Layout:
        return Layout()

    def _add_gradients(self, result: Result, tensors: Sequence[Tensor], span: Span) -> None:
        """Those of the parameters add up. Of an argument with rows, the sum over its rows is compared."""
        outputs = [one for one in result.by_row.values() if one.requires_grad]
        leaves = [one for one in (*self._block.parameters(), *tensors) if one.requires_grad]
        if not outputs or not leaves:
            return
        given = [_pattern(one, span[0]) for one in outputs]
        with GradientHooks(leaves).muted():
            # The graph may go on into the step's, through a tensor that the step has put on the module.
            gradients = torch.autograd.grad(outputs, leaves, given, retain_graph=True, materialize_grads=True)
        with_rows = {
            id(copy)
            for copy, one in zip(tensors, self._arguments.tensors, strict=True)
            if self._arguments.has_rows(one)
        }
        pairs = zip(leaves, gradients, strict=True)
        found = sampled_values(
            (one.sum(0) if id(leaf) in with_rows else one.to_dense()).contiguous() for leaf, one in pairs
        )
        earlier = self._gradients or [[0.0] * len(values) for values in found]
        self._gradients = [
            list(map(sum, zip(*pair, strict=True))) for pair in zip(earlier, found, strict=True)
        ]

    def _require_same_effects(self) -> None:
        rows, layouts, draws, numbers = zip(*self._calls, strict=True)
        if len(set(layouts)) > 1:
            raise NotChunkable("the shape or kind of its output depends on the other samples")
        if len(set(numbers)) > 1:
            raise NotChunkable("it hands a number about its whole batch to Python")
        fewest, most = rows.index(min(rows)), rows.index(max(rows))
        if draws[fewest] * rows[most] > draws[most] * rows[fewest]:
            raise NotChunkable("it draws random numbers that all its samples share")


def _attempt(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except (NotChunkable, Restart, CannotRecover):
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the call's tensors.
        return error


def _thinned(output: Tensor) -> Tensor:
    values = output.detach().reshape(len(output), -1)
    return values[:, :: values.shape[1] // _VALUES_OF_A_ROW | 1].clone()


def _pattern(output: Tensor, first_row: int) -> Tensor:
    """A gradient for the output whose values depend only on their place in the whole."""
    start = first_row * output[0].numel()
    places = torch.arange(start, start + output.numel(), device=output.device)
    return (places % 101).mul(2.4).cos().to(output.dtype).view(output.shape)
