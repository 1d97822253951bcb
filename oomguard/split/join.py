"""Join all that the micro-batches have returned, logged and changed into what the whole batch would have."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from oomguard.batches import libraries
from oomguard.batches.tree import (
    Branch,
    Builder,
    CannotSplit,
    Link,
    Path,
    build,
    element_count,
    is_atom,
    is_cache,
    is_number,
    leaves,
    tree_of,
)
from oomguard.caveats import Verdict
from oomguard.objects import PLAIN_TYPES, is_array
from oomguard.snapshot.containers import ABSENT, is_table
from oomguard.split.calls import LOGGED, LOSS, OUTPUT, STATE, StepCall
from oomguard.split.formula import (
    MEAN,
    SAME,
    CallValue,
    Formula,
    Reduction,
    Total,
    Undetermined,
    guess,
    value_of,
    values_by_total,
)
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Read, Rule, Rules, name_of
from oomguard.split.trace import Node, is_real
from oomguard.split.weights import loss_parts
from oomguard.tensors import is_dense

LONG_LIST = 64  # A longer list of plain values that is the same in all calls is one constant.
_FALSY_WHEN_EMPTY = PLAIN_TYPES | {list, tuple, dict, set}
_LARGE_ARRAY = 2**16  # Elements. Such an array is not searched for a value other than 0.
_ITEM_ROUNDING = 2e-7  # Lightning logs a Python number in float32.
_MAX_REMEMBERED_NUMBERS = 64  # Those in the state that a later value is compared with.
_CODE = (FunctionType, MethodType, partial, RemovableHandle)  # These hold nothing of the batch to join.
_OTHER_TYPE = "is of another type in some micro-batches"


class Field(NamedTuple):
    """One place in the output, the logs or the state, with the tree of what each call has left there."""

    path: Path
    rule_path: Path  # The same for all the items of a table, which share one rule.
    calls: Sequence[StepCall]
    values: Sequence[Any]
    before: Any = ABSENT  # What the state held there before the batch.

    @property
    def had_value(self) -> bool:
        before = self.before
        if is_array(before):
            return element_count(before) > _LARGE_ARRAY or (is_numeric(before) and bool((before != 0).any()))
        return before is not ABSENT and (bool(before) if type(before) in _FALSY_WHEN_EMPTY else True)

    def numbers(self, read: Read | None = None) -> list[CallValue]:
        """Its values, which must be numeric. With `read`, each gets the formula that it had as a tensor."""
        earlier, found = Node(self.before) if is_numeric(self.before) else None, []
        for call, value in zip(self.calls, self.values, strict=True):
            node = call.node_at(self.path, value)
            part = CallValue(node, call, earlier.value if earlier and earlier.shape == node.shape else None)
            found.append(part if read is None else _traced_back(part, read))
        return found


def find_read(parts: Sequence[CallValue]) -> Read | None:
    """Which of the values that each call has read into Python this number is, or has been added up from."""
    if any(part.node.op or part.node.kind or part.node.shape for part in parts):
        return None
    count = min(len(part.call.reads) for part in parts)
    for is_added in (True, False) if parts[0].before is not None else (False,):
        for position in (*range(-1, -count - 1, -1), *range(count)):
            nodes = (_traced_back(part, Read(position, is_added)).node for part in parts)
            if all(node.op or node.kind for node in nodes):
                return Read(position, is_added)
    return None


def _traced_back(part: CallValue, read: Read) -> CallValue:
    """The same value with the formula of this read, if it does equal that."""
    node, reads = part.node, part.call.reads
    if node.shape or not -len(reads) <= read.position < len(reads):
        return part
    number, source = reads[read.position]
    start = float(part.before) if read.is_added and part.before is not None else 0.0
    rounding = 4 * node.epsilon * abs(start)
    if not math.isclose(node.number - start, number, rel_tol=_ITEM_ROUNDING, abs_tol=rounding):
        return part
    return part._replace(node=source.plus(start, node) if read.is_added else source)


def as_floats(parts: Sequence[CallValue]) -> list[float]:
    """It is empty unless they are single numbers."""
    return [] if any(part.node.shape for part in parts) else [part.node.number for part in parts]


def are_same_numbers(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return 0 < len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=_ITEM_ROUNDING) or (a != a and b != b) for a, b in pairs
    )


def is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_real(value)
    is_numpys = hasattr(value, "dtype") and (is_array(value) or is_number(value))
    return value.dtype.kind in "biuf" if is_numpys else isinstance(value, int | float)


def _number_like(values: Sequence[Any], total: Tensor | float) -> Any:
    """Convert a total to the type, dtype and device of the micro-batches' values."""
    like = next((one for one in values if "float" in str(getattr(one, "dtype", type(one)))), None)
    total = torch.as_tensor(total, dtype=torch.float64, device="cpu")
    if like is None:
        like, total = next((one for one in values if is_array(one)), values[0]), total.nan_to_num().round()
    if isinstance(like, Tensor):
        if not total.ndim:  # A copy would make the host wait for the device.
            return torch.full_like(like, total.item())
        return torch.empty_like(like).copy_(total.reshape(like.shape))
    if is_array(like):
        return total.numpy().astype(like.dtype).reshape(like.shape)
    return type(like)(total.item())


def is_empty(value: Any) -> bool:
    return isinstance(value, Branch) and not value.children


def is_constant(values: Sequence[Any], empty_only: bool = False) -> bool:
    if empty_only:
        return all(is_empty(value) or value is None for value in values) and len(set(map(type, values))) == 1
    return all(are_equal(values[0], other) for other in values[1:])


def are_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Branch) and isinstance(other, Branch):
        is_alike = list(one.keys) == list(other.keys)
        return is_alike and all(map(are_equal, one.children, other.children))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        is_alike = is_dense(one) and is_dense(other) and one.shape == other.shape
        return is_alike and torch.equal(one, other.to(one.device))
    if is_array(one) or is_array(other):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return is_atom(one) and is_atom(other) and bool(one == other)


def _chained(branches: Sequence[Branch], has_keys: bool) -> Any:
    builder = Builder()
    children = [builder.build(child) for branch in branches for child in branch.children]
    if not has_keys:
        if not all(branch.is_sequence for branch in branches):
            raise Undetermined(_OTHER_TYPE)
        return branches[0].rebuild(children)
    merged = dict(zip((key for branch in branches for key in branch.keys), children, strict=True))
    if len(merged) < len(children):
        raise Undetermined("gets the same entry from several micro-batches")
    return merged


def by_layout(values: Sequence[Any], layout: OutputLayout) -> Tensor | None:
    """Join tensors as the batch's stock layout says. None if it has none, or they do not follow it."""
    have_rows = all(isinstance(value, Tensor) and value.ndim and is_dense(value) for value in values)
    return layout.join(values) if have_rows and layout.join is not None else None


def _concatenated(rule: Concatenated, values: Sequence[Any], layout: OutputLayout) -> Any:
    if rule.dim is None:
        if (joined := by_layout(values, layout)) is None:
            raise Undetermined("does not follow the layout of this batch")
        return joined
    arrays = with_rows(rule, values)
    if isinstance(arrays[0], Tensor):
        return torch.cat(arrays, rule.dim)
    return sys.modules["numpy"].concatenate(arrays, rule.dim)


def with_rows(rule: Concatenated, values: Sequence[Any]) -> list[Any]:
    """Restore a dimension that `squeeze()` has taken from one sample, and drop shapeless empty arrays."""
    dim, ndim = rule.dim or 0, rule.ndim
    are_dense = all(is_array(one) and is_dense(one) for one in values)
    if not are_dense or len({isinstance(one, Tensor) for one in values}) > 1:
        raise Undetermined(f"is sparse, or {_OTHER_TYPE}")
    arrays = [one for one in values if one.ndim == ndim or element_count(one)] or list(values[:1])
    arrays = [one[(*[slice(None)] * dim, None)] if one.ndim == ndim - 1 >= dim else one for one in arrays]
    shapes = list(dict.fromkeys((one.ndim, *one.shape[:dim], *one.shape[dim + 1 :]) for one in arrays))
    if len(shapes) > 1 or arrays[0].ndim <= dim:
        found = sorted(tuple(one.shape) for one in values)
        raise Undetermined(f"has shape {found[0]} in one micro-batch and {found[-1]} in another")
    return arrays


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_USES = "getitem iter len contains bool int float index array neg abs invert eq ne lt le gt ge"


class _Unusable(CannotSplit, AttributeError):
    """It is an `AttributeError` too, for the frameworks that ask every output whether it has a `to`."""


class Unjoined:
    """Stands in for a value that could not be joined, and that perhaps nothing reads. Any use raises why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<{vars(self).get('_reason')}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise _Unusable(vars(self).get("_reason", name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(one for one in tree_leaves((args, kwargs)) if isinstance(one, cls))._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotSplit(self._reason)


for _use in (*_OTHER_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())):
    setattr(Unjoined, f"__{_use}__", Unjoined._refuse)


def without_unjoined(value: Any) -> Any:
    """Drop the items and entries that hold a value that could not be joined."""

    def is_joined(item: Any) -> bool:
        return not any(isinstance(leaf, Unjoined) for _, leaf in leaves(tree_of(item)))

    if isinstance(value, dict):
        return {key: item for key, item in value.items() if is_joined(item)}
    return list(filter(is_joined, value)) if isinstance(value, list) else None


class Joiner:
    """Joins the values of `calls` by the `rules`.

    The split's `verdict` says how far it may go beyond them. An exact one insists on them, an unchecked one
    goes by what the values themselves show where there is no rule, and an inexact one guesses. `loss` is the
    whole batch's. `others` are calls on another cut of the same rows, which may show a number that these
    leave open.

    Attributes:
        failures: By path, why each value could not be joined. It holds an `Unjoined` in its place.
    """

    def __init__(
        self,
        rules: Rules,
        calls: Sequence[StepCall],
        layout: OutputLayout,
        verdict: Verdict = "exact",
        loss: float | None = None,
        others: Sequence[StepCall] = (),
    ) -> None:
        self._rules, self._calls, self._layout, self._verdict = rules, calls, layout, verdict
        self._loss, self._others = loss, others
        self.failures: dict[Path, str] = {}
        # The numbers so far that a later one may be the same as: their value in each call, and their total.
        self._numbers: dict[Path, tuple[list[float], float | None]] = {}
        if any(call.loss is not None for call in calls):
            self._numbers[LOSS,] = as_floats(loss_parts(calls)), loss

    def join(self) -> dict[str, Any]:
        """The whole batch's output, and by name its logged values and its state."""
        calls, joined = self._calls, dict[str, Any]()
        for key in (STATE, LOGGED):
            names = dict.fromkeys([name for call in calls for name in call.values[key]])
            fields = [self._named_field(key, name) for name in names]
            if key == STATE:  # Plain numbers come first, since a container may hold one of them again.
                fields.sort(key=lambda one: not is_numeric(one.values[0]))
            joined[key] = {one.path[1]: self._join(one) for one in fields}
        returning = [call for call in calls if call.values[OUTPUT] is not None]
        if self._verdict == "inexact" and 0 < len(returning) < len(calls):
            calls = returning  # The others have skipped their rows.
            self._numbers[LOSS,] = as_floats(loss_parts(calls)), self._loss
        outputs = self._aligned([call.values[OUTPUT] for call in calls])
        joined[OUTPUT] = self._join(Field((OUTPUT,), (OUTPUT,), calls, list(map(tree_of, outputs))))
        return joined

    def _aligned(self, outputs: Sequence[Any]) -> Sequence[Any]:
        return outputs if self._layout.align is None else self._layout.align(outputs)

    def _named_field(self, key: str, name: Any) -> Field:
        before, unchanged, pattern = ABSENT, ABSENT, name
        if key == STATE:
            change = next(call.changes[name] for call in self._calls if name in call.changes)
            before, pattern = change.old, change.place.pattern
            unchanged = {"appended": [], "entries": {}}.get(change.kind, before)
        values = [tree_of(call.values[key].get(name, unchanged)) for call in self._calls]
        return Field((key, name), (key, pattern), self._calls, values, before)

    def _join(self, field: Field) -> Any:
        if Link in map(type, field.values):
            field = field._replace(
                values=[one.original if type(one) is Link else one for one in field.values]
            )
        if field.path[0] == STATE and all(isinstance(one, _CODE) for one in field.values):
            return field.values[-1]  # Each call has made its own, and the last one's is in place.
        try:
            return self._apply(self._rule_for(field), field)
        except Undetermined as reason:
            self.failures[field.rule_path] = str(reason)
            return Unjoined(f"In a split batch, {name_of(field.path)} {reason}.")

    def _rule_for(self, field: Field) -> Rule:
        rule, path = self._rules.by_path.get(field.rule_path), field.rule_path
        if path in self._rules.wrong and self._verdict != "inexact":
            raise Undetermined(self._rules.wrong[path])
        if path in self._rules.began_empty and field.had_value and self._verdict == "exact":
            raise Undetermined("had no earlier value in the check")
        if rule is None and self._verdict == "exact" and not is_constant(field.values, empty_only=True):
            raise Undetermined("was not among the values that were compared")
        if rule is None or (rule == "constant" and path in self._rules.wrong):
            return self._guess(field)
        return rule

    def _apply(self, rule: Rule, field: Field) -> Any:
        values = field.values
        if isinstance(rule, NumberRule):
            return self._join_numbers(rule, field)
        if isinstance(rule, Concatenated):
            return _concatenated(rule, values, self._layout)
        if rule == "constant":
            if not is_constant(values):
                raise Undetermined("differs between the micro-batches, and is neither a count nor a mean")
            return build(values[0])
        if rule == "library":
            if (library := libraries.of(values[0])) is None or len(set(map(type, values))) > 1:
                raise Undetermined(_OTHER_TYPE)
            try:
                return library.join(values, next(iter(self._layout.dims), 0))
            except libraries.Unsplittable as reason:
                raise Undetermined(str(reason)) from None
        if not all(isinstance(value, Branch) for value in values):
            raise Undetermined(_OTHER_TYPE)
        return self._join_members(field) if rule == "members" else _chained(values, rule == "merged")

    def _join_members(self, field: Field) -> Any:
        members = [one.members() for one in field.values]
        keys = dict.fromkeys(key for one in members for key in one)
        # Of a dict in the state, a call holds only the entries that it has changed.
        is_entries = field.path[0] == STATE and len(field.path) == 2 and field.values[0].type is dict
        if not is_entries and any(len(one) < len(keys) for one in members):
            raise Undetermined("has other entries in some micro-batches than in others")
        before, joined = field.before if isinstance(field.before, Mapping) else {}, []
        for key in keys:
            is_count = is_entries and any(type(one.get(key)) in (int, float) for one in members)
            old = before.get(key, 0 if is_count else ABSENT)  # A new count began at 0.
            values = [one[key] if key in one else tree_of(old) for one in members]
            rule_path = (*field.rule_path, ... if is_entries and is_table(before, key) else key)
            joined.append(self._join(Field((*field.path, key), rule_path, field.calls, values, old)))
        return dict(zip(keys, joined, strict=True)) if is_entries else field.values[0].rebuild(joined)

    # Numbers.

    def _join_numbers(self, rule: NumberRule, field: Field) -> Any:
        if not all(map(is_numeric, field.values)):
            raise Undetermined(f"{_OTHER_TYPE}, or is missing there")
        own = as_floats(field.numbers())
        if (total := self._total_if_same(rule.same_as, own)) is not None:
            return _number_like(field.values, total)
        if rule.formula is None or (rule.same_as == (LOSS,) and self._verdict == "exact"):
            raise Undetermined(f"no longer equals {name_of(rule.same_as or (LOSS,))}")
        is_same = isinstance(rule.formula, Total) and rule.formula.reductions == (Reduction(SAME),)
        if is_same and is_constant(field.values):
            value = field.values[-1]
        else:
            value = _number_like(field.values, self._evaluate(rule.formula, rule.read, field))
        self._remember(field, own, value)
        return value

    def _total_if_same(self, path: Path | None, own: Sequence[float]) -> float | None:
        """The total of the earlier number at `path`, if that has had these same values."""
        earlier, total = self._numbers.get(path or (), ([], None))
        return total if are_same_numbers(own, earlier) else None

    def _remember(self, field: Field, own: list[float], total: Any) -> None:
        is_outside_tables = field.path[0] == STATE and field.path == field.rule_path
        if own and is_outside_tables and len(self._numbers) < _MAX_REMEMBERED_NUMBERS:
            self._numbers[field.path] = own, float(total)

    def _evaluate(self, formula: Formula, read: Read | None, field: Field) -> Tensor:
        tolerance = None if self._verdict == "inexact" else self._rules.tolerance.value / 10
        try:
            return value_of(formula, field.numbers(read), tolerance)
        except Undetermined:
            if self._verdict == "inexact":
                return value_of(Total(()), field.numbers(), None)
            if not self._others:
                raise
        with suppress(LookupError, TypeError):
            values = [reduce(getitem, field.path, call.values) for call in self._others]
            return value_of(
                formula, field._replace(calls=self._others, values=values).numbers(read), tolerance
            )
        raise Undetermined("is missing in some micro-batches")

    # Where no rows could be run together.

    def _guess(self, field: Field) -> Rule:
        values, rows = field.values, [call.rows for call in field.calls]
        if all(isinstance(value, Branch) for value in values):
            first, lengths = values[0], [len(value.children) for value in values]
            may_hold_samples = first.is_sequence and not is_cache(first.type)
            are_samples = lengths == rows and (issubclass(first.type, list) or first.plain)
            has_rows_inside = any(getattr(one, "shape", ())[:1] == (rows[0],) for one in first.children)
            if may_hold_samples and (len(set(lengths)) > 1 or (are_samples and not has_rows_inside)):
                return "chained"
            return "constant" if is_constant(values, empty_only=lengths[0] <= LONG_LIST) else "members"
        if all(map(is_array, values)) and not all(map(is_number, values)):
            ndim = max(value.ndim for value in values)
            if by_layout(values, self._layout) is not None:
                return Concatenated(None, ndim)
            full = [(one.shape, size) for one, size in zip(values, rows, strict=True) if one.ndim == ndim]
            dims = [dim % ndim for dim in (*self._layout.dims, *range(ndim)) if -ndim <= dim < ndim]
            following = [dim for dim in dims if all(shape[dim] == size for shape, size in full)]
            varying = [dim for dim in dims if len({shape[dim] for shape, _ in full}) > 1]
            is_state = is_array(field.before) and field.before.shape == values[0].shape
            if not is_state and (following or varying or not is_constant(values)):
                return Concatenated((following or varying or [0])[0], ndim)
        if not all(map(is_numeric, values)):
            return "constant" if libraries.of(values[0]) is None else "library"
        return self._guess_number(field)

    def _guess_number(self, field: Field) -> NumberRule:
        own = as_floats(parts := field.numbers())
        if are_same_numbers(own, self._numbers.get((LOSS,), ([], None))[0]):
            return NumberRule(None, (LOSS,))
        parts = field.numbers(read := find_read(parts))
        formula, before = guess(parts), parts[0].before
        # A Python number that has grown by the number of rows may count samples, or calls of one sample.
        grown = [] if before is None else [one - float(before) for one in own]
        may_count_calls = grown == [call.rows for call in field.calls] and not is_array(field.values[0])
        totals = (total for total, _ in values_by_total(formula, parts))
        may_be_no_mean = before is None and any(
            not one.is_certain and one.reductions[0].name == MEAN for one in totals
        )
        if self._verdict != "inexact" and (may_count_calls or may_be_no_mean):
            raise Undetermined("could not be compared, since two samples never fitted together")
        return NumberRule(formula, read=read)


def concatenate(batches: Sequence[Any], dims: Sequence[int]) -> Any:
    """Join batches of one row each into one batch."""
    calls = [StepCall((row, row + 1), lambda: None, None) for row in range(len(batches))]
    for call, batch in zip(calls, batches, strict=True):
        call.values[OUTPUT] = batch
    return Joiner(Rules(), calls, OutputLayout(dims), verdict="inexact").join()[OUTPUT]
