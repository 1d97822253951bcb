"""The places where a run can keep things from one step to the next, each with the name its user knows."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

Named = Iterator[tuple[str, Any]]

_MAX_NESTING = 3  # Objects inside objects; a model's own modules may nest to any depth.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CONTAINERS = (Tensor, list, dict, tuple, set, deque, UserDict, UserList)
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def holders(model: nn.Module) -> Named:
    """The attributes and metrics of the model, and then the variables of the user's code that called us."""
    seen: set[int] = set()
    yield from _inside(type(model).__name__, model, seen, _MAX_NESTING)
    for name, value in list(vars(type(model)).items()):  # A list on the class is shared, and lives for good.
        if not name.startswith("_"):
            yield from _inside(f"{type(model).__name__}.{name}", value, seen, 1)
    scopes = {type(model).__module__: getattr(sys.modules.get(type(model).__module__), "__dict__", {})}
    for frame in _user_frames():
        scopes[frame.f_globals.get("__name__", "")] = frame.f_globals
        for name, value in _locals(frame).items():
            for path, held in _inside(name, value, seen, _MAX_NESTING):
                yield f"{path} (in {frame.f_code.co_name}())", held
    for module, variables in scopes.items():
        if _is_users(variables.get("__file__") or ""):
            for name, value in list(variables.items()):
                for path, held in () if name.startswith("__") else _inside(name, value, seen, _MAX_NESTING):
                    yield f"{path} (a global of {module})", held


def is_record(value: object) -> bool:
    """Whether this is plain data with attributes. A library's other objects lead into its machinery."""
    kind: type = type(value)
    return _is_record_class(kind)


def _inside(path: str, value: Any, seen: set[int], nesting: int) -> Named:
    kind: type = type(value)
    if issubclass(kind, _CONTAINERS):
        yield path, value
    elif nesting == 0 or id(value) in seen:
        return
    elif issubclass(kind, nn.Module):
        for name, module in value.named_modules(prefix=path):
            if id(module) not in seen:
                seen.add(id(module))
                yield from _of_module(name, module, seen, nesting)
    elif is_record(value):
        seen.add(id(value))
        for name, held in list(vars(value).items()):
            yield from _inside(f"{path}.{name}", held, seen, nesting - 1)


def _of_module(path: str, module: nn.Module, seen: set[int], nesting: int) -> Named:
    attributes = vars(module)
    if "_defaults" in attributes and "_update_count" in attributes:  # A torchmetrics metric, as a whole.
        yield (
            f"{path} (a {type(module).__name__} metric)",
            [attributes.get(s) for s in attributes["_defaults"]],
        )
        return
    for name in sorted(attributes.keys() - _MODULE_INTERNALS):
        if type(attributes[name]) not in (int, float, bool, str, tuple):
            yield from _inside(f"{path}.{name}", attributes[name], seen, nesting - 1)
    for name, buffer in module._buffers.items():
        yield f"{path}.{name}", buffer
    for callback in getattr(attributes.get("_trainer"), "callbacks", ()):  # Lightning's.
        yield from _inside(type(callback).__name__, callback, seen, nesting)


def _user_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if _is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _locals(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # A module's top level, whose variables are its globals.
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, which would keep the step's batch alive. Empty it,
    # unless someone holds it (as `locals()`) besides the frame, this function and `getrefcount`.
    if isinstance(snapshot, dict) and sys.getrefcount(snapshot) == 3:
        snapshot.clear()
    return variables


@functools.lru_cache(maxsize=1024)
def _is_record_class(kind: type) -> bool:
    if not kind.__dictoffset__ or issubclass(kind, nn.Module | Tensor | dict | list | tuple | type):
        return False
    if issubclass(kind, SimpleNamespace | UserDict | UserList):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ == "__main__"  # A notebook.
    return _is_users(file) or (hasattr(kind, "__dataclass_fields__") and not file.startswith(_LIBRARIES[1]))


@functools.lru_cache(maxsize=1024)
def _is_users(file: str) -> bool:
    return not (
        file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file or "dist-packages" in file
    )
