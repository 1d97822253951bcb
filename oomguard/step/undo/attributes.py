"""What a step keeps in the model's own attributes, as in `self.outputs.append(predictions)`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from oomguard.batches import tensors
from oomguard.introspection.tensors import version

# A dictionary with more entries is a vocabulary or the like, and too dear to search on every step.
_MAX_LISTS = 100


class Attributes:
    """Tensors are outputs, and are taken back. A plain number may as well count attempts on purpose."""

    def __init__(self, model: nn.Module) -> None:
        self._now = vars(model)
        self._before = dict(self._now)
        self._lengths = {id(items): len(items) for _, items in self._lists()}
        self._versions = {name: version(v) for name, v in self._before.items() if isinstance(v, Tensor)}

    def restore(self) -> None:
        for name, before in self._before.items():
            now = self._now.get(name)
            if now is not before and isinstance(now, Tensor | tuple) and _holds_tensors(now):
                self._now[name] = before
        for _, items in self._lists():
            length = self._lengths.get(id(items), 0)
            if any(map(_holds_tensors, items[length:])):
                del items[length:]

    def left_changed(self) -> list[str]:
        """The names of those that `restore` has not put back."""
        numbers = (
            name
            for name, before in self._before.items()
            if type(before) in (int, float) and self._now.get(name) is not before
        )
        written = (name for name, before in self._versions.items() if version(self._before[name]) != before)
        longer = (name for name, items in self._lists() if len(items) > self._lengths.get(id(items), 0))
        return sorted({*numbers, *written, *longer})

    def _lists(self) -> Iterator[tuple[str, list[Any]]]:
        for name, value in self._now.items():
            if isinstance(value, list):
                yield name, value
            elif isinstance(value, dict) and 0 < len(value) <= _MAX_LISTS:
                yield from ((name, inner) for inner in value.values() if isinstance(inner, list))


def _holds_tensors(thing: object) -> bool:
    return next(tensors(thing), None) is not None
