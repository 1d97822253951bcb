"""What has changed in the attributes of one module."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from oomguard.batches import tensors
from oomguard.introspection.tensors import is_plain
from oomguard.step.undo.buffers import SMALL_BYTES
from oomguard.step.undo.contents import ABSENT, LONGEST_COPIED, Change, Contents, Entries, Version

NUMBERS = (bool, int, float)


class Witness:
    """Stands in for an attribute that is too large to keep alive through a step, such as an attention map."""

    def __init__(self, large: Tensor) -> None:
        self._large = weakref.ref(large)

    def knows(self, value: object) -> bool:
        return any(tensor is self._large() for tensor in large_tensors_in(value))


def large_tensors_in(value: Any) -> list[Tensor]:
    """The value, or its items."""
    is_container = isinstance(value, list | tuple | dict) and len(value) <= LONGEST_COPIED
    items = (value,) if not is_container else list(value.values()) if isinstance(value, dict) else value
    return [one for one in items if type(one) is Tensor and is_plain(one) and one.nbytes > SMALL_BYTES]


class Changed(NamedTuple):
    attributes: Entries
    replaced: dict[str, Change]
    in_place: list[tuple[str, Contents]]

    @classmethod
    def since(
        cls, now: dict[str, Any], before: dict[str, Any], held: Iterable[tuple[str, Contents]]
    ) -> Changed:
        attributes = Entries(now, before)
        replaced = {name: pair for name, pair in attributes.by_key().items() if _is_a_change(name, *pair)}
        return cls(attributes, replaced, [(name, contents) for name, contents in held if contents.changes()])

    @property
    def lost(self) -> list[str]:
        """The names of those that cannot go back."""
        return [name for name, (old, _) in self.replaced.items() if isinstance(old, Witness)]

    @property
    def flags(self) -> list[str]:
        return [name for name, (_, new) in self.replaced.items() if type(new) is bool]

    @property
    def numbers(self) -> list[str]:
        return [name for name, (_, new) in self.replaced.items() if type(new) in NUMBERS]

    def with_tensors(self) -> set[str]:
        replaced = {name for name, change in self.replaced.items() if _holds_tensors([change])}
        return replaced | {name for name, contents in self.in_place if _holds_tensors(contents.changes())}

    def new_values(self) -> dict[str, list[Any]]:
        """By name, what was assigned to an attribute or put into its container."""
        values = {name: [new] for name, (_, new) in self.replaced.items()}
        for name, contents in self.in_place:
            values.setdefault(name, []).extend(new for old, new in contents.changes() if new is not old)
        return values

    def written(self) -> list[str]:
        """The names of the attributes that are or hold a tensor that was written to in place."""
        return list(dict.fromkeys(name for name, contents in self.in_place if isinstance(contents, Version)))

    def restore(self, names: Iterable[str]) -> None:
        names = set(names)
        self.attributes.restore(names & self.replaced.keys())
        for name, contents in self.in_place:
            if name in names:
                contents.restore()

    def names(self) -> set[str]:
        return {*self.replaced, *dict(self.in_place)}


def _is_a_change(name: str, old: Any, new: Any) -> bool:
    if isinstance(old, Witness):
        return not old.knows(new)
    if type(old) in NUMBERS and type(new) in NUMBERS:
        return name != "training" and bool(old != new)  # `Snapshot` has the modes.
    return not callable(new) or _holds_tensors([(old, new)])  # A shadowed method may be the guard's doing.


def _holds_tensors(changes: Iterable[Change]) -> bool:
    values = [value for change in changes for value in change if value is not ABSENT]
    return next(tensors(values), None) is not None
