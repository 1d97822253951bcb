"""Tell what torch draws once for a batch, as for LayerDrop, from what it draws for each sample.

If a device's generators draw only for the batch, each micro-batch starts from the same state of theirs, and
gets the batch's draws. If they draw both ways, no state gives the same of one and fresh ones of the other.
Their states cannot tell which it is, since CUDA's advances alike for tensors of different sizes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import UntypedStorage

from oomguard.operators import Run, tensors_in, traits_of
from oomguard.split.trace import is_real

_SWITCHES = ("p", "dropout_p", "dropout", "train", "training")  # An operator draws nothing if one is 0.

_Kind = tuple[str, str, int]  # The type of device, the operator's name and the size of a draw.


class DrawCount:
    """An observer of one call, which counts the random `values` of each kind that it has used."""

    def __init__(self) -> None:
        self.values: Counter[_Kind] = Counter()
        self._uniform: WeakKeyDictionary[UntypedStorage, _Kind] = WeakKeyDictionary()

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits, result = traits_of(op), run(op, args, kwargs)
        is_use = self._uniform and args and not traits.returns_view and is_real(args[0])
        if is_use and (kind := self._uniform.get(args[0].untyped_storage())):
            # A LayerDrop of 0 draws too. That comparison takes the draw back, and any other use counts anew.
            is_idle = traits.name in ("lt", "le", "gt", "ge") and _is_zero(args[1])
            self.values[kind] += args[0].numel() * (-1 if is_idle else 1)
        if traits.is_random and _has_drawn(traits.name, traits.named(args, kwargs)):
            for drawn in tensors_in([result])[:1]:
                kind = drawn.device.type, traits.name, drawn.numel()
                self.values[kind] += drawn.numel()
                if traits.name == "rand" and is_real(drawn):
                    self._uniform[drawn.untyped_storage()] = kind
        return result


class Draws:
    """What the comparisons of one step have shown of its draws.

    Attributes:
        seeded: The types of device whose generators the step seeds, so that their numbers are not random.
        without_rows: The names of the operators in whose results the rows could not be found.
        repeated: By an operator's name, how many of the bounds on its repeats some call has passed.
        have_varied: Some draw has been given other stand-ins than a constant.
    """

    have_varied = False

    def __init__(self) -> None:
        self._for_batch, self._for_samples = set[str](), set[str]()  # Types of device.
        self.seeded, self.without_rows, self.repeated = set[str](), set[str](), Counter[str]()

    @property
    def shared(self) -> set[str]:
        """The types of device whose every draw is for the whole batch."""
        return self._for_batch - self._for_samples

    @property
    def go_both_ways(self) -> bool:
        return not self._for_batch.isdisjoint(self._for_samples)

    def note_compared(self, whole: DrawCount, pieces: Sequence[DrawCount]) -> None:
        """A draw for the batch has the same size in every call, so the pieces draw more than the whole."""
        surplus, in_all = Counter[tuple[str, str]](), +whole.values
        for call in (whole, *pieces):
            in_all &= call.values
            unequal = (call.values - whole.values) + (whole.values - call.values)
            self._for_samples |= {device for device, _, _ in unequal}
            for (device, name, _), count in call.values.items():
                surplus[device, name] += -count if call is whole else count
        self._for_batch |= {device for device, name, _ in in_all if surplus[device, name] > 0}


def _has_drawn(name: str, given: dict[str, Any]) -> bool:
    is_seed = name == "random" and given.get("to") is None  # As for the dropout in cuDNN's RNNs.
    return not (is_seed or any(_is_zero(given.get(switch)) for switch in _SWITCHES))


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and not value
