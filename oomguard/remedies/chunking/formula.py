"""Records calls that treat each row of a matrix on its own, and runs them a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Operand:
    """A tensor that a formula reads. If it is `by_row`, all dimensions but its last count the rows."""

    tensor: Tensor
    by_row: bool


class Modes(NamedTuple):
    """The modes under which a call was made, and under which it is made again."""

    device_type: str
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> Modes:
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(kind, torch.is_grad_enabled(), autocast)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A cast that autocast cached here would have no gradient, and later layers would be given it.
        autocast = torch.autocast(self.device_type, self.autocast, self.autocast is not None, False)
        with autocast, torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
            return function(*args, **kwargs)


@dataclass(eq=False)
class Call:
    """A function of operands, of other calls' results, and of constants."""

    function: Callable[..., Any]
    modes: Modes
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


Formula = Operand | Call


def parts_of(formula: Formula, seen: dict[Formula, None] | None = None) -> list[Formula]:
    """Each part once, and before the calls that use it."""
    seen = {} if seen is None else seen
    if formula not in seen:
        for argument in (*formula.args, *formula.kwargs.values()) if isinstance(formula, Call) else ():
            if isinstance(argument, Formula):
                parts_of(argument, seen)
        seen[formula] = None
    return list(seen)


def operands_of(formula: Formula) -> list[Operand]:
    return [part for part in parts_of(formula) if isinstance(part, Operand)]


def rebuilt(formula: Formula, operand_for: Callable[[Operand], Any], call_for: Callable[..., Any]) -> Any:
    """Go through a formula from its operands up. `call_for` gets a call and its rebuilt arguments."""
    results: dict[Formula, Any] = {}

    def resolved(value: Any) -> Any:
        return results[value] if isinstance(value, Formula) else value

    for part in parts_of(formula):
        if isinstance(part, Operand):
            results[part] = operand_for(part)
        else:
            kwargs = {name: resolved(value) for name, value in part.kwargs.items()}
            results[part] = call_for(part, list(map(resolved, part.args)), kwargs)
    return results[formula]


def with_tensors(formula: Formula, tensor_for: Callable[[Operand], Tensor]) -> Formula:
    """The same calls on other tensors."""
    result: Formula = rebuilt(
        formula,
        lambda operand: Operand(tensor_for(operand), operand.by_row),
        lambda call, args, kwargs: replace(call, args=args, kwargs=kwargs),
    )
    return result


def computed(formula: Formula, rows_per_chunk: int) -> tuple[Tensor, ...]:
    """The formula's results, with their rows in one dimension. Backward computes each chunk again."""
    tensors = [_flat(one.tensor) if one.by_row else one.tensor for one in operands_of(formula)]
    nothing = torch.empty(0, device="cpu")
    skeleton = with_tensors(formula, lambda _: nothing)  # Or the graph would hold them after backward.
    results: tuple[Tensor, ...] = _InChunks.apply(skeleton, rows_per_chunk, *tensors)  # type: ignore[no-untyped-call]
    return results


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _run(formula: Formula, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    given = dict(zip(operands_of(formula), tensors, strict=True))
    result = rebuilt(
        formula, given.get, lambda call, args, kwargs: call.modes.call(call.function, args, kwargs)
    )
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _chunks(formula: Formula, size: int, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
    pairs = [(tensor, one.by_row) for tensor, one in zip(tensors, operands_of(formula), strict=True)]
    for start in range(0, max(_count_rows(formula, tensors), 1), size):
        rows = slice(start, start + size)
        yield rows, [tensor[rows] if by_row else tensor for tensor, by_row in pairs]


def _count_rows(formula: Formula, tensors: Sequence[Tensor]) -> int:
    return next(len(tensor) for tensor, one in zip(tensors, operands_of(formula), strict=True) if one.by_row)


class _InChunks(torch.autograd.Function):
    """Runs a formula chunk by chunk, forward and backward. It saves only the operands."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, size: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.formula, ctx.size = formula, size
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        count, results = _count_rows(formula, tensors), list[Tensor]()
        for rows, chunk in _chunks(formula, size, tensors):
            for index, part in enumerate(_run(formula, chunk)):
                if index == len(results):
                    results.append(part.new_empty(count, *part.shape[1:]))
                results[index][rows] = part
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, operands = ctx.saved_tensors, operands_of(ctx.formula)
        needed = [index for index, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        sums: list[Tensor | None] = [None] * len(tensors)
        builds_graph = torch.is_grad_enabled()  # As for a gradient penalty.
        for rows, chunk in _chunks(ctx.formula, ctx.size, tensors):
            gradients = _gradients(
                ctx.formula, chunk, needed, [_rows(one, rows) for one in given], builds_graph
            )
            for index in needed:
                if (gradient := gradients.pop(0)) is not None:
                    sums[index] = _added(
                        sums[index], gradient, tensors[index], operands[index].by_row and rows
                    )
                del gradient
        return None, None, *sums


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def _gradients(
    formula: Formula, chunk: list[Tensor], needed: list[int], given: list[Tensor | None], builds_graph: bool
) -> list[Tensor | None]:
    with torch.enable_grad():
        chunk = [one.view_as(one) if builds_graph else one.detach() for one in chunk]
        inputs = [chunk[index].requires_grad_() for index in needed]
        pairs = [(a, b) for a, b in zip(_run(formula, chunk), given, strict=True) if b is not None]
    if not (pairs := [(result, gradient) for result, gradient in pairs if result.requires_grad]):
        return [None] * len(needed)
    results, gradients = zip(*pairs, strict=True)
    return list(torch.autograd.grad(results, inputs, gradients, create_graph=builds_graph, allow_unused=True))


def _added(total: Tensor | None, gradient: Tensor, like: Tensor, rows: slice | bool) -> Tensor:
    """Put a chunk's gradient in its rows, or add it to the sum. 16 bits would lose much of a long sum."""
    if isinstance(rows, slice):
        total = torch.zeros_like(like) if total is None else total
        total[rows] = gradient
        return total
    if total is None:
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    return total + gradient if gradient.requires_grad else total.add_(gradient)
