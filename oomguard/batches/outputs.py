"""One field of the parts' outputs, as the joining rules see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from oomguard.batches.leaves import CannotSplit, Path, field_name
from oomguard.introspection.objects import is_array
from oomguard.introspection.tensors import is_dense
from oomguard.memory.readback import Scalars

MAX_COMPARED = 4096


@dataclass(frozen=True)
class Output:
    values: Sequence[Any]  # One from each part.
    sizes: Sequence[int]
    dims: Sequence[int]  # The dimensions that hold the samples in the batch's fields.
    on_doubt: Callable[[str], None]
    scalars: Scalars
    compared: set[str]  # The fields that have had their first look, in this batch or an earlier one.
    whole_values: Mapping[str, float]  # By name, the numbers whose value for the whole batch is known.
    path: Path = ()
    in_cache: bool = False  # Inside a key-value cache, where nothing is a count or a mean.

    @property
    def name(self) -> str:
        return field_name(self.path, root="output")

    @property
    def is_even(self) -> bool:
        """Parts of one size hide which lengths follow the number of samples."""
        return len(set(self.sizes)) == 1

    @property
    def is_constant(self) -> bool:
        shapes = {tuple(getattr(value, "shape", ())) for value in self.values}
        first, *others = self.numbers() if len(shapes) == 1 else self.values
        return all(_equal(first, other) for other in others)

    def is_first_look(self) -> bool:
        """A check that only warns is made once for a field, since it makes the host wait for the device."""
        is_first = self.name not in self.compared
        if len(self.compared) < MAX_COMPARED:
            self.compared.add(self.name)
        return is_first

    def numbers(self) -> list[Any]:
        """The values, with those that are tensors of one element read from the device."""
        return self.scalars.read_all(self.values)

    def member(self, key: Any, values: Sequence[Any]) -> Output:
        return replace(self, values=values, path=(*self.path, key))

    def doubt(self, choice: str) -> None:
        self.on_doubt(
            f"In the outputs of a split batch, {self.name} {choice}. If that is wrong, return a tensor "
            "with one row for each sample, and reduce or reshape it afterwards."
        )

    def refuse(self, reason: str, way_out: str = "Return a tensor with one row for each sample") -> NoReturn:
        raise CannotSplit(
            f"The outputs of a split batch cannot be joined: {self.name} {reason}. "
            f"{way_out}, or leave the field out."
        ) from None


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return is_dense(one) and is_dense(other) and one.device == other.device and torch.equal(one, other)
    if is_array(one) or is_array(other):
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return bool(one == other)
