"""Tell from its operators that a step mixes its rows, even while that changes no number.

A comparison cannot see a coupling that has no effect on the compared rows: class weights that are equal until
some epoch, a factor that starts at 0, a ranking that still keeps all samples, or labels that all differ.
Each of these combines the rows twice on the way to the loss. An ordinary loss does so once, at its end.
A bound on a total counts as the second time, if that total is too large for a formula.

No operator says which of its dimensions holds the rows. One that combines them takes in more values for the
rows together than it does for any piece of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from oomguard.operators import Run, Traits, storages_in, tensors_in, traits_of, unobserved
from oomguard.split.trace import MAX_ELEMENTS, is_real

# These combine the values along some dimensions of their first argument, or all of its values.
_REDUCING = {"sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"}
_REDUCING |= {"max", "min", "amax", "amin", "aminmax", "median", "nanmedian", "logsumexp", "dot"}
_ARRANGING = {"sort", "topk", "kthvalue", "cumsum", "bincount", "histc", "unique2", "flip", "roll"}
_COMBINING = _REDUCING | _ARRANGING | {"softmax", "log_softmax"}
# With the position of the left matrix. Which of them a linear layer calls can depend on the number of rows.
_PRODUCTS = {"mm": 0, "mv": 0, "bmm": 0, "addmm": 1, "addmv": 1, "baddbmm": 1}
_ADDING = ("sum", "mean", "add")
# A number that has gone to Python is recognised as an argument of these.
_TAKING_NUMBERS = {"div", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"}
_LINEAR = {*_ADDING, *_PRODUCTS, "sub", "rsub", "neg", "mul", "div", "cat", "stack"}
_LINEAR |= {"clone", "copy", "to_copy", "unsafe_view"}

_Kind = tuple[str, int]  # An operator's name, and how many values it has combined into each result.


@dataclass(eq=False)
class _Operation:
    """One call of an operator that may combine the rows, or that takes what an earlier one has combined."""

    sources: list[_Operation]  # Those that its arguments come from.
    indices: list[_Operation]  # The same, for the arguments that are indices.
    kind: _Kind | None = None  # None if it cannot have combined the rows.
    may_be_a_count: bool = False  # It is one sum or mean of all its values.
    has_whole_numbers: bool = False  # As indices, those only say where a token goes, as to which expert.
    is_wide: bool = False  # It has more results than a trace follows, so only linear uses are joined right.
    bends_wide: bool = False  # It is not linear in such an argument, though a loose bound may seem so.


class Mixing(TorchFunctionMode):
    """An observer of one call on so many `rows`, which follows each tensor back to the combinations in it.

    Enter it as well. No operator shows that values go to NumPy or into a list, where a step may sort them.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self._operations = rows, list[_Operation]()
        self._kinds: set[_Kind] = set()  # Also of those that are not followed.
        self._last_written_by: WeakKeyDictionary[UntypedStorage, _Operation] = WeakKeyDictionary()
        self._sources_of_numbers: dict[float, list[_Operation]] = {}
        self._addends = WeakTensorKeyDictionary()  # How many each running total has, as in Python's `sum`.
        self._outside: list[_Operation] = []  # What NumPy or Python may have made of a value for each row.
        # Terms of the loss whose factor is 0. The graph shows when that ends, for a new check.
        self._switched_off: list[_Operation] = []
        self._results: list[_Operation] = []

    def note_results(self, results: Iterable[Tensor]) -> None:
        self._results = self._sources_of(results)

    def mixes_rows(self, pieces: Sequence[Mixing], knows_count: bool) -> bool:
        """Ask the call on all the rows. If the guard `knows_count`, `(losses / mask.sum()).sum()` is fine."""
        others, mixing = {kind for piece in pieces for kind in piece._kinds}, set[_Operation]()
        behind: dict[_Operation, set[_Operation]] = {}  # The combinations of the rows in each one's result.

        def behind_any(operations: Iterable[_Operation]) -> set[_Operation]:
            return set[_Operation]().union(*(behind[one] for one in operations))

        for one in self._operations:
            inner = behind_any(one.sources)
            inner |= {other for other in behind_any(one.indices) if not other.has_whole_numbers}
            behind[one] = inner
            if one.bends_wide and any(other.is_wide for other in inner):
                mixing.add(one)
            elif one.kind is None or one.kind in others:
                continue
            elif one.kind[0] == "add":  # A running total may begin or end with another term of the loss.
                inner = behind_any(one.sources[:1]) & behind_any(one.sources[1:])
            takes_counts = knows_count and one.kind is not None and one.kind[0] in _ADDING
            if any(not (takes_counts and other.may_be_a_count) for other in inner):
                mixing.add(one)
            behind[one].add(one)
        return not mixing.isdisjoint(behind_any(self._results) - behind_any(self._switched_off))

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        operation = self._operation_on(traits, args)
        result = run(op, args, kwargs)
        count, may_be_rows = self._count(traits, args, kwargs, result)
        self._kinds.add(kind := ("mm" if traits.name in _PRODUCTS else traits.name, count))
        if may_be_rows:
            operation.kind, operation.is_wide = kind, _has_wide([result]) and traits.name not in _ARRANGING
            operation.may_be_a_count = traits.name in _ADDING and result.numel() == 1
            operation.has_whole_numbers = _has_whole_numbers(traits, args[0])
        elif not (operation.sources or operation.indices):
            return result
        operation.bends_wide = not (traits.name in _LINEAR or traits.returns_view) and _has_wide(args)
        self._operations.append(operation)
        is_times_zero = traits.name == "mul" and isinstance(args[1], int | float) and args[1] == 0
        if is_times_zero and args[0].requires_grad and args[0].numel() == 1:
            self._switched_off.append(operation)
        if type(result) is float:
            self._sources_of_numbers[result] = [operation]
        self._last_written_by.update(dict.fromkeys(_storages_of([result]), operation))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_export = func is Tensor.numpy or func is Tensor.__array__ or func is Tensor.tolist
        if is_export and args[0].ndim == 1 and args[0].is_floating_point():
            self._kinds.add(kind := ("export", len(args[0])))
            if kind[1] == self._rows:
                self._operations.append(export := _Operation(self._sources_of(args[:1]), [], kind))
                self._outside.append(export)
        return func(*args, **(kwargs or {}))

    def _sources_of(self, tensors: Iterable[Tensor]) -> list[_Operation]:
        return list(filter(None, map(self._last_written_by.get, _storages_of(tensors))))

    def _operation_on(self, traits: Traits, args: Any) -> _Operation:
        operation, is_pointwise = _Operation([], []), torch.Tag.pointwise in traits.operator.tags
        if not self._operations or traits.name.endswith("_like") or traits.name.startswith("new_"):
            return operation  # Those read only a shape.
        for position, tensor in enumerate(tensors_in(args)):
            is_index = position and not (is_pointwise or tensor.is_floating_point())
            (operation.indices if is_index else operation.sources).extend(self._sources_of([tensor]))
        if traits.name in _TAKING_NUMBERS:
            for number in (one for one in args if type(one) is float):
                operation.sources += self._sources_of_numbers.get(number, self._outside)
        if traits.name == "lift_fresh":  # As `torch.tensor` ends.
            operation.sources += self._outside
        return operation

    def _count(self, traits: Traits, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[int, bool]:
        """How many values the operator combines into each result, and whether those may be the rows."""
        if traits.name in _PRODUCTS:  # Most are linear layers, which are not worth following.
            if (left := args[_PRODUCTS[traits.name]]).is_nested:
                return 0, False
            return left.size(-1), left.ndim == 2 and left.size(-1) == self._rows
        is_addition = traits.name == "add" and all(map(is_real, args[:2]))
        if is_addition and result.ndim < 2:  # Others still have the rows, as a vector may.
            count = self._addends[result] = 1 + max(self._addends.get(one, 1) for one in args[:2])
            return count, count == self._rows and result.shape != (self._rows,)
        if "reduction" in traits.defaults and "backward" not in traits.name:  # A loss, and 0 is "none".
            return args[0].numel(), bool(traits.named(args, kwargs)["reduction"])
        if traits.name not in _COMBINING or "other" in traits.defaults or not is_real(args[0]):
            return 0, False
        given, shape = traits.named(args, kwargs), args[0].shape or (1,)
        dims = given.get("dim", given.get("dims"))
        dims = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape)))]
        # A matrix may hold pairs of samples. Attention over a packed batch has more dimensions.
        return math.prod([shape[dim] for dim in dims]), 0 in dims or (len(shape) == 2 and shape[0] > 1)


def _has_whole_numbers(traits: Traits, tensor: Tensor) -> bool:
    """Lengths, and the numbers of experts, are often sorted or counted as floats. That costs a wait."""
    if not tensor.is_floating_point():
        return True
    if traits.name not in ("sort", "histc"):
        return False
    with unobserved():
        return not tensor.detach().frac().any()


def _has_wide(values: Iterable[Any]) -> bool:
    return any(one.numel() > MAX_ELEMENTS for one in tensors_in(values))


def _storages_of(values: Iterable[Any]) -> list[UntypedStorage]:
    return storages_in(one for one in tensors_in(values) if torch._C._has_storage(one))
