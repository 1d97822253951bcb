"""Where a forward pass may leave something, other than in its arguments and its own module."""

from __future__ import annotations

import functools
import gc
import inspect
from collections import deque
from typing import Any


def shared_containers(kind: type) -> list[Any]:
    """The lists and dicts that a module class holds, or that its methods name as globals."""
    return [namespace.get(name) for namespace, name in _shared_names(kind)]


def within_reach_of(hook: Any) -> list[Any]:
    """Whatever a hook is bound to, closes over or names."""
    if isinstance(hook, functools.partial):
        return [*hook.args, *hook.keywords.values(), *within_reach_of(hook.func)]
    if inspect.ismethod(hook):
        return [hook.__self__, *within_reach_of(hook.__func__)]
    if not inspect.isfunction(hook):
        return [hook]
    closed_over = gc.get_referents(*(hook.__closure__ or ()))  # Unlike `cell_contents`, skips empty cells.
    named = [namespace[name] for namespace, name in _global_names(hook)]
    return [*closed_over, *(hook.__defaults__ or ()), *named]


@functools.lru_cache(maxsize=1024)
def _shared_names(kind: type) -> list[tuple[Any, str]]:
    """Names and not values, since a user may start a new list for each step."""
    names: list[tuple[Any, str]] = []
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "builtins")):
            for name, member in vars(base).items():
                if not name.startswith("__"):
                    names += [(vars(base), name), *_global_names(member)]
    return [
        (namespace, name) for namespace, name in names if isinstance(namespace[name], dict | list | deque)
    ]


def _global_names(member: Any) -> list[tuple[Any, str]]:
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    if not inspect.isfunction(function):
        return []
    return [
        (function.__globals__, name) for name in function.__code__.co_names if name in function.__globals__
    ]
