"""The places where a run can keep things from one step to the next, each with the name its user knows."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any, cast

from torch import Tensor, nn

from oomguard.introspection.objects import TORCHS_ATTRIBUTES, is_metric
from oomguard.introspection.sources import OWN_FOLDER, is_users

Named = Iterator[tuple[str, Any]]

_MAX_NESTING = 3  # Objects inside objects; a model's own modules may nest to any depth.
_SETTINGS = frozenset((int, float, bool, str, tuple, type(None)))
_CONTAINERS = (Tensor, list, dict, tuple, set, deque, UserDict, UserList)


def holders(model: nn.Module) -> Named:
    """The attributes and metrics of the model, and then the variables of the user's code that called us."""
    seen: set[int] = set()
    for name, value, where in _roots(model):
        for path, held in _inside(name, value, seen, _MAX_NESTING):
            yield path + where, held


def names_a_metric(name: str) -> bool:
    return " metric)" in name


def trainer_of(model: Any) -> Any:
    """The Lightning Trainer that runs this model, if one does."""
    try:
        return getattr(model, "trainer", None)
    except RuntimeError:  # A LightningModule outside a Trainer.
        return None


def is_record(value: object) -> bool:
    """Whether this is plain data with attributes. A library's other objects lead into its machinery."""
    kind: type = type(value)
    return _is_record_class(kind)


def _roots(model: nn.Module) -> Iterator[tuple[str, object, str]]:
    kind = type(model)
    yield kind.__name__, model, ""
    yield from ((f"{kind.__name__}.{name}", value, "") for name, value in _public(vars(kind)))
    yield from ((type(each).__name__, each, "") for each in getattr(trainer_of(model), "callbacks", ()))
    scopes = {kind.__module__: getattr(sys.modules.get(kind.__module__), "__dict__", {})}
    for frame in _user_frames():
        scopes[frame.f_globals.get("__name__", "")] = frame.f_globals
        yield from ((*local, f" (in {frame.f_code.co_name}())") for local in _locals(frame).items())
    for module, variables in scopes.items():
        if is_users(variables.get("__file__") or ""):
            yield from ((*variable, f" (a global of {module})") for variable in _public(variables))


def _public(variables: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(variables.items()) if not name.startswith("__")]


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
    if is_metric(module):
        yield f"{path} (a {type(module).__name__} metric)", cast(Any, module).metric_state
        return
    attributes = vars(module)
    for name in sorted(attributes.keys() - TORCHS_ATTRIBUTES):
        if type(attributes[name]) not in _SETTINGS:
            yield from _inside(f"{path}.{name}", attributes[name], seen, nesting - 1)
    for name, buffer in module._buffers.items():
        yield f"{path}.{name}", buffer


def _user_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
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
    return is_users(file) or (hasattr(kind, "__dataclass_fields__") and not file.startswith(OWN_FOLDER))
