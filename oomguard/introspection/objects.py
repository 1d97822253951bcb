"""Tell what kind of Python object a value is, without importing the library that it comes from."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# Hooks, tables of members and the mode: torch's own attributes, as against those of a module's author.
TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_instance(value: object, module: str, name: str) -> bool:
    """No value comes from a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_instance(value, "numpy", "ndarray")


def is_metric(value: object) -> bool:
    return is_instance(value, "torchmetrics", "Metric")


def class_names(value: object) -> set[str]:
    """Those of its class and its bases. Each of Lightning's classes exists twice, once in each package."""
    return {base.__name__ for base in type(value).__mro__}


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


class Slots(MutableMapping[str, Any]):
    """What `vars` is for other objects. It also writes to a frozen dataclass."""

    def __init__(self, owner: object) -> None:
        self._owner, self._names = owner, slot_names(type(owner))

    def __getitem__(self, name: str) -> Any:
        if name not in self._names or not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._names if hasattr(self._owner, name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
