"""Join all that the micro-batches have returned, logged and changed into what the whole batch would have."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple, NoReturn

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
from oomguard.objects import PLAIN_TYPES, is_array
from oomguard.snapshot.containers import ABSENT, is_table
from oomguard.split import formula as formulas
from oomguard.split.calls import LOGGED, LOSS, OUTPUT, STATE, StepCall
from oomguard.split.formula import SAME, CallValue, Reduction, Total, Undetermined
from oomguard.split.rules import Concatenated, NumberRule, OutputLayout, Rule, Rules, name_of
from oomguard.split.trace import Node, is_real
from oomguard.split.weights import loss_parts
from oomguard.tensors import is_dense

# One value as each call of the step has given it, and the ways to put those together.

LONG_LIST = 64  # A longer list of plain values that is the same in all calls is one constant.


_FALSY_WHEN_EMPTY = PLAIN_TYPES | {list, tuple, dict, set}
_LARGE_ARRAY = 2**16  # Elements. Such an array is not searched for a value other than 0.
_ITEM_ROUNDING = 2e-7  # Lightning logs a Python number in float32.


class Field(NamedTuple):
    path: Path
    rule_path: Path  # The same for all the items of a table, which share one rule.
    values: Sequence[Any]  # One for each call.
    whole: Any = ABSENT
    before: Any = ABSENT  # What the state held there before the batch.

    @property
    def had_value(self) -> bool:
        before = self.before
        if is_array(before):
            return element_count(before) > _LARGE_ARRAY or (is_numeric(before) and bool((before != 0).any()))
        return before is not ABSENT and (bool(before) if type(before) in _FALSY_WHEN_EMPTY else True)


def part_of(call: StepCall, field: Field, value: Any, read: tuple[int, bool] | None) -> CallValue:
    node, before = call.node_at(field.path, value), None
    if is_numeric(field.before) and (earlier := Node(field.before)).shape == node.shape:
        before = earlier.value
    if read is not None and not node.shape and -len(call.reads) <= read[0] < len(call.reads):
        (number, source), start = (
            call.reads[read[0]],
            float(before) if read[1] and before is not None else 0.0,
        )
        if math.isclose(
            node.number - start, number, rel_tol=_ITEM_ROUNDING, abs_tol=4 * node.epsilon * abs(start)
        ):
            node = source.plus(start, node) if read[1] else source
    return CallValue(node, call, before)


def find_read(numbers: Sequence[tuple[CallValue, Any]], field: Field) -> tuple[int, bool] | None:
    """Which of the values that each call has read into Python this number is, or has been added up from."""
    nodes = [part.node for part, _ in numbers]
    if any(node.op or node.kind or node.shape for node in nodes):
        return None
    count = min(len(part.call.reads) for part, _ in numbers)
    for is_added in (True, False) if numbers[0][0].before is not None else (False,):
        for index in (*range(-1, -count - 1, -1), *range(count)):
            linked = (part_of(part.call, field, value, (index, is_added)).node for part, value in numbers)
            if all(node.op or node.kind for node in linked):
                return index, is_added
    return None


def are_same_numbers(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return 0 < len(one) == len(other) and all(
        math.isclose(a, b, rel_tol=_ITEM_ROUNDING) or (a != a and b != b) for a, b in pairs
    )


def is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_real(value)
    return (
        value.dtype.kind in "biuf"
        if hasattr(value, "dtype") and (is_array(value) or is_number(value))
        else isinstance(value, int | float)
    )


def number_like(values: Sequence[Any], total: Tensor | float) -> Any:
    """Convert a total to the type, dtype and device of the micro-batches' values."""
    like = next((one for one in values if "float" in str(getattr(one, "dtype", type(one)))), None)
    total = torch.as_tensor(total, dtype=torch.float64, device="cpu")
    if like is None:
        like, total = next((one for one in values if is_array(one)), values[0]), total.nan_to_num().round()
    if isinstance(like, Tensor):
        return (
            torch.empty_like(like).copy_(total.reshape(like.shape))
            if total.ndim
            else torch.full_like(like, total.item())
        )
    if is_array(like):
        return total.numpy().astype(like.dtype).reshape(like.shape)
    return type(like)(total.item())


def is_code(value: Any) -> bool:
    """Whether it is a function or a hook's handle, which holds nothing of the batch to join."""
    return isinstance(value, FunctionType | MethodType | partial | RemovableHandle)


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
        return (
            is_dense(one)
            and is_dense(other)
            and one.shape == other.shape
            and torch.equal(one, other.to(one.device))
        )
    if is_array(one) or is_array(other):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return is_atom(one) and is_atom(other) and bool(one == other)


def chained(branches: Sequence[Branch], has_keys: bool) -> Any:
    builder = Builder()
    children = [builder.build(child) for branch in branches for child in branch.children]
    if not has_keys:
        if not all(branch.is_sequence for branch in branches):
            raise Undetermined("is of another type in some micro-batches")
        return branches[0].rebuild(children)
    merged = dict(zip((key for branch in branches for key in branch.keys), children, strict=True))
    if len(merged) < len(children):
        raise Undetermined("gets the same entry from several micro-batches")
    return merged


def by_layout(values: Sequence[Any], layout: OutputLayout) -> Tensor | None:
    have_rows = all(isinstance(value, Tensor) and value.ndim and is_dense(value) for value in values)
    return layout.join(values) if have_rows and layout.join is not None else None


def concatenated(rule: Concatenated, values: Sequence[Any], layout: OutputLayout) -> Any:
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
    if (
        not all(is_array(one) and is_dense(one) for one in values)
        or len({isinstance(one, Tensor) for one in values}) > 1
    ):
        raise Undetermined("is sparse, or is of another type in some micro-batches")
    arrays = [one for one in values if one.ndim == ndim or element_count(one)] or list(values[:1])
    arrays = [one[(*[slice(None)] * dim, None)] if one.ndim == ndim - 1 >= dim else one for one in arrays]
    shapes = list(dict.fromkeys((one.ndim, *one.shape[:dim], *one.shape[dim + 1 :]) for one in arrays))
    if len(shapes) > 1 or arrays[0].ndim <= dim:
        found = sorted(tuple(one.shape) for one in values)
        raise Undetermined(f"has shape {found[0]} in one micro-batch and {found[-1]} in another")
    return arrays


# The placeholder for an output that could not be joined, and that perhaps nothing reads.

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_USES = "getitem iter len contains bool int float index array neg abs invert eq ne lt le gt ge"


class _Unusable(CannotSplit, AttributeError):
    """It is an `AttributeError` too, for the frameworks that ask every output whether it has a `to`."""


class Unjoined:
    """Any use of this object raises the reason why the output could not be joined."""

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


Trust = Literal["rules", "certain", "guess"]
_MAX_REMEMBERED_NUMBERS = 64  # The numbers in the state that a later value is compared with.


class Joiner:
    """Joins the values of `calls` by the `rules`.

    `trust` is "rules" to insist on them, "certain" to go by what the values themselves show where there is no
    rule, and "guess" for a split that is known to differ anyway. `loss` is the whole batch's. `others` are
    calls on another cut of the same rows, which may show a number that these leave open.

    Attributes:
        failures: By path, why each value could not be joined. It holds an `Unjoined` in its place.
    """

    def __init__(
        self,
        rules: Rules,
        calls: Sequence[StepCall],
        layout: OutputLayout,
        trust: Trust = "rules",
        loss: float | None = None,
        others: Sequence[StepCall] = (),
    ) -> None:
        self._rules, self._calls, self._layout, self._trust = rules, calls, layout, trust
        self._loss, self._others = loss, others
        self.failures: dict[Path, str] = {}
        # The numbers so far that a later one may be a twin of: their value in each call, and their total.
        self._numbers: dict[Path, tuple[list[float], float | None]] = {}
        if any(call.loss is not None for call in calls):
            self._numbers[LOSS,] = [part.node.number for part in loss_parts(self._everyone())], loss

    def join(self) -> dict[str, Any]:
        """The whole batch's output, and by name its logged values and its state."""
        calls, align = self._calls, self._layout.align
        joined: dict[str, Any] = {}
        for key in (STATE, LOGGED):
            names = dict.fromkeys(name for call in self._everyone() for name in call.values[key])
            fields = [self._named_field(key, name) for name in names]
            # Plain numbers in the state come first, since a container may hold a twin of one.
            fields.sort(key=lambda one: key == STATE and not is_numeric(one.values[0]))
            joined[key] = {one.path[1]: self._join(one) for one in fields}
        returning = [call for call in calls if call.values[OUTPUT] is not None]
        if self._trust == "guess" and 0 < len(returning) < len(calls):  # The others have skipped their rows.
            calls = self._calls = returning
            self._numbers[LOSS,] = [part.node.number for part in loss_parts(calls)], self._loss
        outputs = [call.values[OUTPUT] for call in calls]
        trees = list(map(tree_of, outputs if align is None else align(outputs)))
        joined[OUTPUT] = self._join(Field((OUTPUT,), (OUTPUT,), trees, self._whole_of(OUTPUT)))
        return joined

    def _everyone(self) -> Sequence[StepCall]:
        return self._calls

    def _whole_of(self, key: str, name: Any = None, unchanged: Any = ABSENT) -> Any:
        return ABSENT

    def _named_field(self, key: str, name: Any) -> Field:
        before, unchanged, pattern = ABSENT, ABSENT, name
        if key == STATE:
            change = next(call.changes[name] for call in self._everyone() if name in call.changes)
            before, pattern = change.old, change.place.pattern
            unchanged = {"appended": [], "entries": {}}.get(change.kind, before)
        values = [tree_of(call.values[key].get(name, unchanged)) for call in self._calls]
        return Field((key, name), (key, pattern), values, self._whole_of(key, name, unchanged), before)

    def _join(self, field: Field) -> Any:
        if any(isinstance(value, Link) for value in (*field.values, field.whole)):
            whole, *values = (
                one.original if isinstance(one, Link) else one for one in (field.whole, *field.values)
            )
            field = field._replace(values=values, whole=whole)
        if field.path[0] == STATE and all(map(is_code, field.values)):
            return field.values[-1]  # Each call has made its own, and the last one's is in place.
        try:
            return self._apply(self._rule_for(field), field)
        except Undetermined as reason:
            self.failures[field.rule_path] = str(reason)
            return Unjoined(f"In a split batch, {name_of(field.path)} {reason}.")

    def _rule_for(self, field: Field) -> Rule:
        rule, path = self._rules.by_path.get(field.rule_path), field.rule_path
        if path in self._rules.wrong and self._trust != "guess":
            raise Undetermined(self._rules.wrong[path])
        if path in self._rules.began_empty and field.had_value and self._trust == "rules":
            raise Undetermined("had no earlier value in the check")
        if rule is None and self._trust == "rules" and not is_constant(field.values, empty_only=True):
            raise Undetermined("was not among the values that were compared")
        if rule is None or (rule == "constant" and path in self._rules.wrong):
            return self._guess(field)
        return rule

    def _apply(self, rule: Rule, field: Field) -> Any:
        values = field.values
        if isinstance(rule, NumberRule):
            return self._join_numbers(rule, field)
        if isinstance(rule, Concatenated):
            return concatenated(rule, values, self._layout)
        if rule == "constant":
            if not is_constant(values):
                raise Undetermined("differs between the micro-batches, and is neither a count nor a mean")
            return build(values[0])
        if rule == "library":
            if (library := libraries.of(values[0])) is None or len(set(map(type, values))) > 1:
                raise Undetermined("is of another type in some micro-batches")
            try:
                return library.join(values, next(iter(self._layout.dims), 0))
            except libraries.Unsplittable as reason:
                raise Undetermined(str(reason)) from None
        if not all(isinstance(value, Branch) for value in values):
            raise Undetermined("is of another type in some micro-batches")
        return self._join_members(field) if rule == "members" else chained(values, rule == "merged")

    def _join_members(self, field: Field) -> Any:
        members = [dict(zip(one.keys, one.children, strict=True)) for one in field.values]
        whole = (
            dict(zip(field.whole.keys, field.whole.children, strict=True))
            if isinstance(field.whole, Branch)
            else {}
        )
        before = field.before if isinstance(field.before, Mapping) else {}
        keys = dict.fromkeys(key for one in (whole, *members) for key in one)
        is_entries = field.path[0] == STATE and len(field.path) == 2 and field.values[0].type is dict
        if not is_entries and any(len(one) < len(keys) for one in members):
            raise Undetermined("has other entries in some micro-batches than in others")
        joined = []
        for key in keys:
            # An entry that a call has not changed is as it was. A new count began at 0.
            is_count = any(type(one.get(key)) in (int, float) for one in members)
            old = before.get(key, 0 if is_entries and is_count else ABSENT)
            values = [one[key] if key in one else tree_of(old) for one in members]
            own = whole.get(key, tree_of(old)) if field.whole is not ABSENT else ABSENT
            rule_path = (*field.rule_path, ... if is_entries and is_table(before, key) else key)
            joined.append(self._join(Field((*field.path, key), rule_path, values, own, old)))
        return dict(zip(keys, joined, strict=True)) if is_entries else field.values[0].rebuild(joined)

    # Numbers.

    def _join_numbers(self, rule: NumberRule, field: Field) -> Any:
        if not all(map(is_numeric, field.values)):
            raise Undetermined("is of another type in some micro-batches, or is missing there")
        parts = self._parts(field, rule.read)
        own = [part.node.number for part in self._parts(field, None)] if not parts[0].node.shape else []
        earlier, total = self._numbers.get(rule.same_as or (), ([], None))
        if total is not None and are_same_numbers(own, earlier):
            return number_like(field.values, total)
        if rule.formula is None or (rule.same_as == (LOSS,) and self._trust == "rules"):
            raise Undetermined(f"no longer equals {name_of(rule.same_as or (LOSS,))}")
        if (
            isinstance(rule.formula, Total)
            and rule.formula.reductions == (Reduction(SAME),)
            and is_constant(field.values)
        ):
            value = field.values[-1]
        else:
            value = number_like(field.values, self._evaluate(rule, field, parts))
        self._note_number(field, own, value)
        return value

    def _note_number(self, field: Field, own: list[float], total: Any) -> None:
        is_single = field.path[0] == STATE and field.path == field.rule_path
        if own and is_single and len(self._numbers) < _MAX_REMEMBERED_NUMBERS:
            self._numbers[field.path] = own, float(total)

    def _evaluate(self, rule: NumberRule, field: Field, parts: Sequence[CallValue]) -> Tensor:
        assert rule.formula is not None
        tolerance = None if self._trust == "guess" else self._rules.tolerance.value / 10
        try:
            return formulas.evaluate(rule.formula, parts, formulas.totals_of(rule.formula, parts, tolerance))
        except Undetermined:
            if self._trust == "guess":
                return formulas.totals_of(Total(()), self._parts(field, None), None).popitem()[1]
            if not self._others:
                raise
        other = Joiner(self._rules, self._others, self._layout, self._trust)
        with suppress(LookupError, TypeError):
            values = [_at(call.values, field.path) for call in self._others]
            return other._evaluate(
                rule, field := field._replace(values=values), other._parts(field, rule.read)
            )
        raise Undetermined("is missing in some micro-batches")

    def _parts(self, field: Field, read: tuple[int, bool] | None) -> list[CallValue]:
        return [
            part_of(call, field, value, read) for call, value in zip(self._calls, field.values, strict=True)
        ]

    # Where no rows could be run together.

    def _guess(self, field: Field) -> Rule:
        values, rows = field.values, [call.rows for call in self._calls]
        if all(isinstance(value, Branch) for value in values):
            lengths = [len(value.children) for value in values]
            may_hold_samples = values[0].is_sequence and not is_cache(values[0].type)
            are_samples = lengths == rows and (issubclass(values[0].type, list) or values[0].plain)
            has_rows_inside = any(getattr(one, "shape", ())[:1] == (rows[0],) for one in values[0].children)
            if may_hold_samples and (len(set(lengths)) > 1 or (are_samples and not has_rows_inside)):
                return "chained"
            return "constant" if is_constant(values, empty_only=lengths[0] <= LONG_LIST) else "members"
        if all(map(is_array, values)) and not all(map(is_number, values)):
            ndim = max(value.ndim for value in values)
            if self._layout.join is not None and by_layout(values, self._layout) is not None:
                return Concatenated(None, ndim)
            full = [
                (value.shape, size) for value, size in zip(values, rows, strict=True) if value.ndim == ndim
            ]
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
        parts = self._parts(field, None)
        own = [part.node.number for part in parts] if not parts[0].node.shape else []
        if are_same_numbers(own, self._numbers.get((LOSS,), ([], None))[0]):
            return NumberRule(None, (LOSS,))
        read = find_read([(part, value) for part, value in zip(parts, field.values, strict=True)], field)
        parts = self._parts(field, read)
        formula = formulas.guess(parts)
        # A Python number that has grown by the number of rows may count samples, or calls of one sample.
        grown = [] if parts[0].before is None or not own else [one - float(parts[0].before) for one in own]
        is_open = grown == [call.rows for call in self._calls] and not is_array(field.values[0])
        leaves = formulas.values_by_total(formula, parts)
        is_known = all(
            total.is_certain or parts[0].before is not None or total.reductions[0].name != formulas.MEAN
            for total, _ in leaves
        )
        if self._trust != "guess" and (is_open or not is_known):
            raise Undetermined("could not be compared, since two samples never fitted together")
        return NumberRule(formula, read=read)


def concatenate(batches: Sequence[Any], dims: Sequence[int]) -> Any:
    """Join batches of one row each into one batch."""
    calls = [StepCall((row, row + 1), lambda: None, None) for row in range(len(batches))]
    for call, batch in zip(calls, batches, strict=True):
        call.values[OUTPUT] = batch
    return Joiner(Rules(), calls, OutputLayout(dims), trust="guess").join()[OUTPUT]


def _at(values: Any, path: Path) -> Any:
    for key in path:
        values = values[key]
    return values
