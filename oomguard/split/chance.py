"""Notice when some rows may give the same together and apart only by chance.

A check compares numbers, so it cannot see a coupling of the samples that has no effect yet: class weights
that are all equal until some epoch, a term whose factor starts at 0, or a selection of the samples with the
smallest losses that still keeps them all. These observers go by the operators instead.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from oomguard.operators import Run, storages_in, tensors_in, traits_of
from oomguard.split.trace import Node, Trace, is_real

_MAX_NUMBERS = 256  # Of each kind, in one call. The latest are kept, since the loss comes last.
_DIGITS = 6  # A mean of equal values is rounded differently for each number of them.
# The arguments that switch a term off when they are 0.
_FACTORS = {
    "mul": ("self", "other"),
    "add": ("alpha",),
    "sub": ("alpha",),
    "addcmul": ("value",),
    "lerp": ("weight",),
    "pow": ("exponent",),
}
_RANKING = ("sort", "topk", "kthvalue")


class Coincidence(NamedTuple):
    """A "factor" of 0, or a total's kind and value. The value of a sum is the mean of its terms."""

    kind: str
    value: float


ZERO_FACTOR = Coincidence("factor", 0.0)


class Coincidences:
    """An observer, outside the `trace`, of the single numbers that may keep a coupling from showing.

    Attributes:
        follows_its_data: The call has selected values by a mask, or applied a total to many values.
    """

    follows_its_data = False

    def __init__(self, trace: Trace) -> None:
        self._trace: Trace | None = trace
        self._totals: deque[Node] = deque(maxlen=_MAX_NUMBERS)
        self._fed_back: set[Node] = set()  # The totals that have met many values, as in `w / w.mean()`.
        self._factors: deque[tuple[Node, bool]] = deque(maxlen=_MAX_NUMBERS)  # With whether they have too.

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits, trace = traits_of(op), self._trace
        assert trace is not None
        tensors = [one for one in args if isinstance(one, Tensor)]
        singles = [one for one in tensors if one.numel() == 1]
        has_many = len(singles) < len(tensors)
        if singles and has_many:
            nodes = (node for one in singles if trace.knows(one) for node in trace.node_of(one).walk())
            self._fed_back.update(node for node in nodes if node.kind)
        self.follows_its_data = self.follows_its_data or bool(self._fed_back) or _selects(traits.name, args)
        if traits.name in _FACTORS:
            given = traits.named(args, kwargs)
            for factor in (given.get(name, 1) for name in _FACTORS[traits.name]):
                if _is_zero(factor):
                    self._factors.append((Node(0.0), has_many))
                elif is_real(factor) and factor.numel() == 1 and not factor.requires_grad:
                    node = trace.node_of(factor) if trace.knows(factor) else Node(factor)
                    self._factors.append((node, has_many))
        result = run(op, args, kwargs)
        if trace.is_total(traits, result):
            self._totals.append(trace.node_of(result))
        return result

    def finish(self) -> list[Node]:
        """Call after the step. Returns the numbers that must be read before the methods below are called."""
        self._trace = None
        return [*self._totals, *(node for node, _ in self._factors)]

    def all(self) -> Counter[Coincidence]:
        zeros = [ZERO_FACTOR for node, _ in self._factors if node.number == 0]
        return Counter([*zeros, *map(_coincidence_of, self._totals)])

    def shared_with(self, pieces: Sequence[Coincidences]) -> Counter[Coincidence]:
        """Those that these calls on parts of its rows have had too, and that could hide a coupling."""
        # A total of as many values in a piece is not taken over the rows, but over weights, say.
        in_pieces = {(_coincidence_of(one), _count_of(one)) for piece in pieces for one in piece._totals}
        totals = {(_coincidence_of(one), _count_of(one)) for one in self._totals if one in self._fed_back}
        suspects = {coincidence for coincidence, _ in totals - in_pieces}
        # A factor on one term of the loss needs no trace, since the autograd graph shows it.
        if any(node.number == 0 and (has_many or self._fed_back) for node, has_many in self._factors):
            suspects.add(ZERO_FACTOR)
        shared = Counter({one: count for one, count in self.all().items() if one in suspects})
        for piece in pieces:
            shared &= piece.all()
        return shared


class Rankings:
    """An observer that follows what is computed from sorted or ranked values, with or without a gradient."""

    def __init__(self) -> None:
        self._given: set[int] = set()
        self._lengths: WeakKeyDictionary[UntypedStorage, frozenset[int]] = WeakKeyDictionary()

    def ignore(self, batch: Sequence[Tensor]) -> None:
        """A step may sort its samples by a field, such as their lengths, only to pack them."""
        self._given = set(map(id, _storages_of(batch)))

    def behind(self, *tensors: Any) -> frozenset[int]:
        """The lengths of the dimensions that were ranked on the way to these tensors."""
        storages = _storages_of(tensors) if self._lengths else ()
        return frozenset[int]().union(*(self._lengths.get(one, ()) for one in storages))

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits, result = traits_of(op), run(op, args, kwargs)
        is_switched_off = traits.name == "mul" and _is_zero(args[1])
        lengths = self.behind(*args) if not is_switched_off else frozenset()
        is_ranking = traits.name in _RANKING and is_real(args[0]) and args[0].is_floating_point()
        if is_ranking and args[0].ndim and id(args[0].untyped_storage()) not in self._given:
            lengths |= {args[0].shape[traits.named(args, kwargs)["dim"]]}
        if lengths:
            self._lengths.update(dict.fromkeys(_storages_of([result]), lengths))
        return result


def _storages_of(values: Sequence[Any]) -> list[UntypedStorage]:
    return storages_in(one for one in tensors_in(values) if torch._C._has_storage(one))


def _is_zero(factor: object) -> bool:
    return isinstance(factor, int | float) and factor == 0


def _count_of(total: Node) -> float:
    return 1.0 if total.count is None else total.count.number


def _coincidence_of(total: Node) -> Coincidence:
    value = total.number / max(_count_of(total), 1) if total.kind == "sum" else total.number
    return Coincidence(total.kind, float(f"{value:.{_DIGITS}g}"))


def _selects(name: str, args: Any) -> bool:
    if name == "index":
        return any(one is not None and one.dtype is torch.bool for one in args[1])
    return name.startswith(("unique", "nonzero", "masked_select"))
