"""Tell from its operators that a step mixes its rows, even while that changes no number.

A comparison cannot see a coupling that has no effect on the compared rows: class weights that are equal until
some epoch, a factor that starts at 0, a ranking that still keeps all samples, or labels that all differ.
Each of these combines the rows twice on the way to the loss. An ordinary loss does so once, at its end.

No operator says which of its dimensions holds the rows. One that combines them takes in more values for the
rows together than it does for any piece of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from oomguard.operators import Run, Traits, storages_in, tensors_in, traits_of, unobserved
from oomguard.split.trace import is_real

# These combine the values along some dimensions of their first argument, or all of its values.
_REDUCING = {"sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"}
_REDUCING |= {"max", "min", "amax", "amin", "aminmax", "median", "nanmedian", "logsumexp", "dot"}
_ARRANGING = {"sort", "topk", "kthvalue", "cumsum", "bincount", "histc", "unique2", "flip", "roll"}
_COMBINING = _REDUCING | _ARRANGING | {"softmax", "log_softmax"}
# With the position of the left matrix. Which of them a linear layer calls can depend on the number of rows.
_PRODUCTS = {"mm": 0, "mv": 0, "bmm": 0, "addmm": 1, "addmv": 1, "baddbmm": 1}
_ADDING = ("sum", "mean")
# A number that has gone to Python is recognised as an argument of these.
_TAKING_NUMBERS = {"div", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"}
_MAX_COMBINATIONS = 4096  # In one call. Later ones are not followed.


class _Combination(NamedTuple):
    """One call of such an operator. A set of them is a bit mask, by their positions in the step."""

    kind: tuple[str, int]  # The operator's name, and how many values it has combined into each result.
    earlier: int  # The combinations that its arguments come from.
    may_be_a_count: bool  # It is one sum or mean of all its values.


class Mixing(TorchFunctionMode):
    """An observer of one call on so many `rows`, which follows each tensor back to the combinations in it.

    Enter it as well. No operator shows that values go to NumPy or into a list, where a step may sort them.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self._combinations = rows, list[_Combination]()
        self._kinds: set[tuple[str, int]] = set()  # Also of those that are not followed.
        self._behind: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._behind_numbers: dict[float, int] = {}
        # Those of whole numbers. As indices they only say where a token goes, as in a mixture of experts.
        self._of_whole_numbers = 0
        self._outside = 0  # Those that NumPy or Python may have made, of a value for each row.
        # Those in a term of the loss whose factor is 0. The graph shows when that ends, for a new check.
        self._switched_off = 0
        self._in_results = 0

    def note_results(self, results: Iterable[Tensor]) -> None:
        for tensor in results:
            self._in_results |= self._behind_tensor(tensor)

    def mixes_rows(self, pieces: Sequence[Mixing], knows_count: bool) -> bool:
        """Ask the call on all the rows. If the guard `knows_count`, `(losses / mask.sum()).sum()` is fine."""
        others = {kind for piece in pieces for kind in piece._kinds}
        over_rows = sum(1 << at for at, one in enumerate(self._combinations) if one.kind not in others)
        return any(
            not (knows_count and inner.may_be_a_count and outer.kind[0] in _ADDING)
            for outer in self._among(self._in_results & over_rows & ~self._switched_off)
            for inner in self._among(outer.earlier & over_rows)
        )

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        reads_values = not (traits.name.endswith("_like") or traits.name.startswith("new_"))
        behind = self._behind_arguments(traits, args) if self._combinations and reads_values else 0
        result = run(op, args, kwargs)
        count, may_be_rows = self._count(traits, args, kwargs)
        self._kinds.add(kind := ("mm" if traits.name in _PRODUCTS else traits.name, count))
        if may_be_rows and len(self._combinations) < _MAX_COMBINATIONS:
            bit = self._add(kind, behind, traits.name in _ADDING and result.numel() == 1)
            behind |= bit
            self._of_whole_numbers |= bit if _has_whole_numbers(traits, args[0]) else 0
        is_times_zero = traits.name == "mul" and isinstance(args[1], int | float) and args[1] == 0
        if is_times_zero and args[0].requires_grad and args[0].numel() == 1:
            self._switched_off |= behind
        if behind and type(result) is float:
            self._behind_numbers[result] = behind
        elif behind:
            self._behind.update(dict.fromkeys(_storages_of([result]), behind))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_export = func is Tensor.numpy or func is Tensor.__array__ or func is Tensor.tolist
        if is_export and args[0].ndim == 1 and args[0].is_floating_point():
            self._kinds.add(kind := ("export", len(args[0])))
            self._outside |= self._add(kind, self._behind_tensor(args[0])) if kind[1] == self._rows else 0
        return func(*args, **(kwargs or {}))

    def _add(self, kind: tuple[str, int], earlier: int, may_be_a_count: bool = False) -> int:
        self._combinations.append(_Combination(kind, earlier, may_be_a_count))
        return 1 << (len(self._combinations) - 1)

    def _among(self, mask: int) -> Iterator[_Combination]:
        return (one for at, one in enumerate(self._combinations) if mask >> at & 1)

    def _behind_tensor(self, tensor: Tensor) -> int:
        return sum(self._behind.get(storage, 0) for storage in _storages_of([tensor]))

    def _behind_arguments(self, traits: Traits, args: Any) -> int:
        behind, is_pointwise = 0, torch.Tag.pointwise in traits.operator.tags
        for position, tensor in enumerate(tensors_in(args)):
            is_index = position and not (is_pointwise or tensor.is_floating_point())
            behind |= self._behind_tensor(tensor) & (~self._of_whole_numbers if is_index else -1)
        if traits.name in _TAKING_NUMBERS:
            for number in (one for one in args if type(one) is float):
                behind |= self._behind_numbers.get(number, self._outside)
        return behind | self._outside if traits.name == "lift_fresh" else behind  # As `torch.tensor` ends.

    def _count(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[int, bool]:
        """How many values the operator combines into each result, and whether those may be the rows."""
        if traits.name in _PRODUCTS:  # Most are linear layers, which are not worth following.
            if (left := args[_PRODUCTS[traits.name]]).is_nested:
                return 0, False
            return left.size(-1), left.ndim == 2 and left.size(-1) == self._rows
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


def _storages_of(values: Sequence[Any]) -> list[UntypedStorage]:
    return storages_in(one for one in tensors_in(values) if torch._C._has_storage(one))
