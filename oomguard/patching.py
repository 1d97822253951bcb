"""These helpers attach the guard to other objects, either temporarily or without keeping it alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper, wraps
from typing import Any

from oomguard.objects import runs_users_code

NO_CONTEXT = nullcontext()  # Shared, since a healthy step would otherwise make several.
_ABSENT = object()


class patched:
    """This context manager replaces `owner.name` on one instance, and then restores its `__dict__`.

    It is a class and not a generator, because every step enters several.
    """

    __slots__ = ("_attributes", "_before", "_name", "_replacement")

    def __init__(self, owner: object, name: str, replacement: object) -> None:
        self._attributes, self._name, self._replacement = vars(owner), name, replacement

    def __enter__(self) -> None:
        self._before = self._attributes.get(self._name, _ABSENT)
        self._attributes[self._name] = self._replacement

    def __exit__(self, *_: object) -> None:
        if self._before is _ABSENT:
            self._attributes.pop(self._name, None)
        else:
            self._attributes[self._name] = self._before


def replace_method(owner: Any, name: str, through: Callable[..., Any]) -> Callable[[], None]:
    """Turn a class's or a module's function into `through(the function, ...)`. The result undoes that."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return through(original, *args, **kwargs)

    setattr(owner, name, replacement)
    return partial(setattr, owner, name, original)


class Route(partial[Any]):
    """Stands in for a framework's own method. It holds none of the user's state, so a snapshot skips it."""


def route(method: Callable[..., Any], through: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """Turn `method(...)` into `through(*first, method, ...)`."""
    kind = partial if runs_users_code(method) else Route
    # LR schedulers look for their mark on `step`, and a GradScaler reads its signature.
    return update_wrapper(kind(through, *first, method), method)


def routed(owner: object, name: str, through: Callable[..., Any], *first: object) -> patched:
    """Put the `route` of `owner.name` in its place. A copy that is made of `owner` has the plain method."""
    stand_in = route(method := getattr(owner, name), through, *first)
    vars(stand_in)["__reduce_ex__"] = lambda protocol: (partial, (method,))
    return patched(owner, name, stand_in)


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method in a weak reference, so that its object can hand it to something that it owns.

    The method itself would make a cycle, which keeps the model alive until a garbage collection.
    """
    reference: Any = weakref.WeakMethod(method)
    return lambda *args, **kwargs: reference()(*args, **kwargs)


def route_while_alive(holder: object, owner: object, name: str, through: Callable[..., Any]) -> None:
    """As `routed`, for as long as `holder` lives. A method that the user has put on `owner` is left alone."""
    if isinstance(vars(owner).get(name), _RoutedMethod | None):  # That of an earlier holder.
        method = vars(owner)[name] = _RoutedMethod(owner, name, through)
        weakref.finalize(holder, method.remove)


class _RoutedMethod:
    """It holds its owner weakly, or that would be in a cycle, and keep its memory for too long."""

    def __init__(self, owner: object, name: str, through: Callable[..., Any]) -> None:
        self._owner, self._name, self._through = weakref.ref(owner), name, through

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._own_method(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied owner has its own method."""
        return partial, (self._own_method().func, self._owner())

    def remove(self) -> None:
        if (owner := self._owner()) is not None and vars(owner).get(self._name) is self:
            del vars(owner)[self._name]

    def _own_method(self) -> partial[Any]:
        return partial(getattr(type(owner := self._owner()), self._name), owner)
