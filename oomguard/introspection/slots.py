"""The attributes of an object that keeps them in `__slots__`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, MutableMapping
from typing import Any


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
