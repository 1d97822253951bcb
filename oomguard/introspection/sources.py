"""Tell the user's own code from that of libraries, and find what a function can reach."""

from __future__ import annotations

import functools
import gc
import inspect
import os
import sysconfig
from pathlib import Path
from typing import Any

OWN_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_NOT_THE_USERS = (OWN_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen")


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not is_installed and not file.startswith(_NOT_THE_USERS)


def within_reach_of(function: Any) -> list[Any]:
    """Whatever a callable is bound to, closes over or names. Any other object reaches only itself."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *within_reach_of(function.func)]
    if inspect.ismethod(function):
        return [function.__self__, *within_reach_of(function.__func__)]
    if not inspect.isfunction(function):
        return [function]
    # Unlike `cell_contents`, this skips the variables that have no value yet.
    closed_over = gc.get_referents(*(function.__closure__ or ()))
    named = [namespace[name] for namespace, name in global_names(function)]
    return [*closed_over, *(function.__defaults__ or ()), *named]


def global_names(function: Any) -> list[tuple[dict[str, Any], str]]:
    """Each global that a function or its decorators name, with the namespace that holds it."""
    if not inspect.isfunction(function):
        return []
    functions = filter(inspect.isfunction, dict.fromkeys((function, inspect.unwrap(function))))
    return [(f.__globals__, name) for f in functions for name in f.__code__.co_names if name in f.__globals__]
