"""Replace torch's random numbers in a check, so that a sample has the same ones together and apart.

A fixed seed would not do: it gives a sample other noise once the sample has another position. Nor would one
constant. It hides samples that affect each other through their noise, and makes every mask empty or full. So
a number depends on where it lies in the draw for all the compared rows. That needs the dimension of the rows,
which the shapes show, and the rows in their first order. Otherwise the constant is the best that is left.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, cycle
from typing import Any

import torch
from torch import Tensor

from oomguard.operators import Run, Traits, tensors_in
from oomguard.snapshot.rng import hash_of_state
from oomguard.split.calls import Span
from oomguard.split.draws import Draws

# The first number of a uniform draw. The others switch on what is rare, as behind `rand() < 0.1`. With those,
# a draw is alike along its first dimension. That shows samples that meet only then, as in a timestep's entry.
QUANTILES = (0.5, 0.01, 0.99)
# Fused attention and recurrent kernels take their dropout as an argument, in the backward pass too.
FUSED_DROPOUT = frozenset(("dropout_p", "dropout"))
_STRIDES = [math.sqrt(prime) for prime in (2, 3, 5, 7, 11, 13)]  # Irrational, so that no two places tie.
# A loop that draws until it likes the result would never end. After so many draws of one shape in a call, an
# operator gets the usual constant, and after the second number it is left alone.
_MOST_REPEATS = (256, 4096)
_PICKING = frozenset(("index", "index_select", "gather", "select", "unbind", "flip"))

_Draw = tuple[str, tuple[int, ...]]  # An operator's name, and the shape of its result.


class StandIns:
    """The random numbers of one comparison, which adds to what is `known` of the step's draws.

    Attributes:
        shared: The types of device that draw only for the batch. Their numbers are left as they are.
        still_random: An operator has drawn numbers that could not be replaced.
        permuted: The lengths of the permutations that the present call has drawn.
    """

    def __init__(self, known: Draws, quantile: float = QUANTILES[0], varies: bool = True) -> None:
        self._known, self._quantile, self._varies = known, quantile, varies
        self.shared = known.shared if quantile == QUANTILES[0] else set()
        self._repeats = Counter[_Draw]()  # In the present call.
        self.still_random = self.has_drawn_uniformly = False
        self.permuted: set[int] = set()
        self._last_drawn: Callable[[], Tensor | None] = lambda: None
        self.begin_comparison((0, 0))

    def begin_comparison(self, rows: Span) -> None:
        """The first call will take all these rows, and later ones may take pieces of them."""
        self._rows = self._span = rows
        self._together, self._matched = set[_Draw](), set[_Draw]()
        self._unmatched, self._seeded = set[str](), set[str]()
        self._first_to_draw_from: dict[int, Span] = {}  # By the hash of an RNG state.
        self._has_picked_rows = self._has_repeated = False

    def begin_call(self, span: Span) -> None:
        self._span = span
        self.permuted.clear()
        self._repeats.clear()

    def learn(self) -> bool:
        """Call after the pieces. True if their numbers were not the whole's, and a repeat will mend that."""
        names = self._unmatched | {name for name, _ in self._together - self._matched}
        self._known.without_rows |= names
        self._known.seeded |= self._seeded
        return bool(names or self._seeded or self._has_repeated)

    def observe(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        """Call for each operator that does not draw."""
        if traits.name in ("sort", "argsort") and id(args[0]) == id(self._last_drawn()):
            self.permuted.add(args[0].numel())  # As in `rand(n).argsort()`.
        # Once a step has picked out rows, as to sort or group them, a position may be another sample's.
        if traits.name in _PICKING and self._span == self._rows and not self._has_picked_rows:
            has_rows = not args[0].is_nested and args[0].shape[:1] == (_length(self._rows),)
            self._has_picked_rows = has_rows and traits.named(args, kwargs).get("dim", 0) == 0

    def draw(self, run: Run, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        op, given, name = traits.operator, traits.named(args, kwargs), traits.name.removesuffix("_like")
        if name == "cudnn_init_dropout_state":  # It rejects a dropout of 0, and the layer will not use it.
            return run(op, args, kwargs)
        if fused := FUSED_DROPOUT.intersection(given):
            positional = [0.0 if key in fused else value for key, value in zip(given, args, strict=False)]
            return run(op, positional, kwargs | dict.fromkeys(fused.intersection(kwargs), 0.0))
        device = given.get("device") or next((one.device for one in tensors_in(args)), torch.device("cpu"))
        is_left = device.type in self.shared or device.type in self._known.seeded
        is_watched = not is_left and self._span != self._rows
        with self._noticing_seeds(given.get("generator"), device) if is_watched else nullcontext():
            result = run(op, args, kwargs)
        if name in ("rand", "uniform"):
            self.has_drawn_uniformly, self._last_drawn = True, weakref.ref(result)
        elif name == "randperm":
            self.permuted.add(len(result))
        if is_left:
            return result
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            del result
            return args[0] / (1 - given["p"]), torch.ones_like(args[0], dtype=torch.bool)
        if self._is_drawn_endlessly(name, result) or not self._overwrite(name, given, result):
            self.still_random |= traits.is_random
        return result

    def _is_drawn_endlessly(self, name: str, result: Any) -> bool:
        passed = self._known.repeated[name]
        if passed < len(_MOST_REPEATS) and isinstance(result, Tensor) and not result.is_nested:
            self._repeats[draw := (name, result.shape)] += 1
            if self._repeats[draw] > _MOST_REPEATS[passed]:
                self._known.repeated[name], self._has_repeated = passed + 1, True
        return self._known.repeated[name] == len(_MOST_REPEATS)

    @contextmanager
    def _noticing_seeds(self, generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
        """A piece goes on where the last one has ended, so no two draw from one state unless it was set."""
        before = hash_of_state(generator, device)
        yield
        has_drawn = before != hash_of_state(generator, device)
        if has_drawn and self._first_to_draw_from.setdefault(before, self._span) != self._span:
            self._seeded.add(device.type)

    def _overwrite(self, name: str, given: dict[str, Any], result: Any) -> bool:
        """False for an operator that is not known."""
        values: Tensor | float
        if name in ("rand", "uniform"):
            low, high = given.get("from", 0.0), given.get("to", 1.0)
            values = low + (high - low) * self._uniform(name, result)
        elif name in ("randint", "random"):
            low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to")) or 2
            steps = (high - low) * self._uniform(name, result)
            values = low + (steps.long() if isinstance(steps, Tensor) else int(steps))
        elif name in ("randn", "normal"):
            values = given.get("mean", 0.0) + given.get("std", 1.0) * (3 * self._uniform(name, result) - 1)
        elif name == "bernoulli":
            chance = given.get("p", 0.5 if result is given["self"] else given["self"])
            if isinstance(chance, Tensor) or chance < 0.5:
                values = self._uniform(name, result) < chance
            else:  # This is how a CPU draws dropout's masks, which are many and large.
                values = True
        elif name == "randperm":
            values = torch.arange(len(result), device=result.device)
        elif name == "multinomial":
            values = given["self"].argmax(-1, keepdim=True)
        elif name in ("exponential", "standard_gamma", "sample_dirichlet"):
            values = 0.5
        else:
            return False
        result.copy_(values) if isinstance(values, Tensor) else result.fill_(values)
        return True

    def _uniform(self, name: str, like: Tensor) -> Tensor | float:
        """Numbers between 0 and 1, far enough from both that half precision does not round to them."""
        if self._known.repeated[name]:
            return QUANTILES[0]
        if not self._varies or name in self._known.without_rows or type(like) is not Tensor or like.is_nested:
            return self._quantile
        self._known.have_varied = True
        places = torch.zeros((), dtype=torch.float32, device=like.device)
        strides = chain([] if self._quantile == QUANTILES[0] else [0.0], cycle(_STRIDES))
        for size, start, stride in zip(like.shape, self._starts(name, like.shape), strides, strict=False):
            own = torch.arange(start, start + size, dtype=torch.float64, device="cpu").mul_(stride).frac_()
            places = places[..., None] + own.float().to(like.device)
        # The square scatters them. Evenly spread, they would mask equally many tokens in every row.
        return places.frac_().square_().mul_(997).add_(self._quantile).frac_().sub_(0.5).mul_(0.99).add_(0.5)

    def _starts(self, name: str, shape: tuple[int, ...]) -> list[int]:
        """Where this draw begins, in each dimension of the draw for all the rows."""
        starts, shape = [0] * len(shape), tuple(shape)
        if self._span == self._rows:
            self._together.add((name, shape))
            if self._has_picked_rows:
                self._unmatched.add(name)
            return starts
        wholes: dict[int | None, tuple[int, ...]] = {None: shape}  # By the dimension of the rows.
        for dim in (dim for dim, size in enumerate(shape) if size == _length(self._span)):
            wholes[dim] = (*shape[:dim], _length(self._rows), *shape[dim + 1 :])
        found = [dim for dim, whole in wholes.items() if (name, whole) in self._together]
        if len(found) != 1:
            self._unmatched.add(name)
            return starts
        self._matched.add((name, wholes[found[0]]))
        if found[0] is not None:
            starts[found[0]] = self._span[0] - self._rows[0]
        return starts


def _length(span: Span) -> int:
    return span[1] - span[0]
