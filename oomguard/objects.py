"""Helpers for Python objects: their kind, their attributes, and whose code they are."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import os
import sys
import sysconfig
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

OWN_FOLDER = f"{Path(__file__).parent}{os.sep}"
_NOT_THE_USERS = (OWN_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen")


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not is_installed and not file.startswith(_NOT_THE_USERS)


def runs_users_code(function: Any) -> bool:
    while isinstance(function, (functools.partial, MethodType)):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return any(is_users(one.__code__.co_filename) for one in functions_in(function))


def functions_in(value: Any) -> list[FunctionType]:
    """The function that a method or a property runs, and the one inside its decorators."""
    if isinstance(value, (staticmethod, classmethod, property)):
        value = value.fget if isinstance(value, property) else value.__func__
    if type(value) is not FunctionType:
        return []
    return [one for one in dict.fromkeys((value, inspect.unwrap(value))) if type(one) is FunctionType]


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's local variables, and leave nothing behind that keeps them alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # A module's top level, whose variables are its globals.
    cached = frame.f_locals
    variables = dict(cached)
    # Before Python 3.13 the frame keeps this dict, which would keep the step's batch alive. Empty it,
    # unless someone holds it (as `locals()`) besides the frame, this function and `getrefcount`.
    if isinstance(cached, dict) and sys.getrefcount(cached) == 3:
        cached.clear()
    return variables


PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# The attributes that every `nn.Module` has: its hooks, `_parameters`, `training` and so on.
TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class given by name. It is false if the library has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_instance(value, "numpy", "ndarray")


def is_metric(value: object) -> bool:
    return is_instance(value, "torchmetrics", "Metric")


def class_names(value: object) -> set[str]:
    """The names of its class and bases. Lightning's classes exist in two packages, so compare names."""
    return {base.__name__ for base in type(value).__mro__}


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


class Slots(MutableMapping[str, Any]):
    """An object's `__slots__` or named attributes as a mapping. It can also write to a frozen dataclass."""

    def __init__(self, owner: object, *names: str) -> None:
        self._owner, self._names = owner, names or slot_names(type(owner))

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


# Lists what some dicts and lists hold, several times as fast as a loop. Keys that are strings are left out.
contents_of = gc.get_referents


def are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether they hold the very same objects. `==` would compare tensors' values."""
    return first is second or (len(first) == len(second) and all(map(operator.is_, first, second)))


def forget_oldest(table: dict[Any, Any], most: int) -> None:
    """Call this after each addition, to keep the table to so many entries."""
    if len(table) > most:
        del table[next(iter(table))]
