"""Looks into the running script: which of its lines is running, and which guard its loop could have."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from oomguard.engine import disabled
from oomguard.objects import is_users

# By the module that a loop's backward pass goes through.
_GUARDS = {
    "accelerate.accelerator": "AccelerateGuard(accelerator, model, optimizer)",
    "lightning.fabric.fabric": "FabricGuard(fabric, model, optimizer)",
    "lightning_fabric.fabric": "FabricGuard(fabric, model, optimizer)",
    "lightning.pytorch.core.module": "OOMGuard.of(self)",
    "pytorch_lightning.core.module": "OOMGuard.of(self)",
}


def faster_way() -> str:
    """Say how the loop could get a guard. Call this from within its backward pass."""
    guard = next(filter(None, map(_GUARDS.get, _running_modules())), "Guard(model, optimizer)")
    return (
        f"With `guard = oomguard.{guard}`, these two lines give it the faster remedies:\n"
        "    loss = guard.backward(lambda batch: YOUR_LOSS, batch)  # was: the forward and backward pass\n"
        "    guard.step(optimizer)  # was: optimizer.step()"
    )


def is_in_guard() -> bool:
    """Whether the caller runs within the call of an enabled guard, or of a Trainer that has one."""
    modules = [name for name in _running_modules() if not name.startswith(f"{__package__}.")]
    return any(name.startswith("oomguard.") for name in modules) and disabled.__name__ not in modules


def _running_modules() -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None)]


def users_line() -> str:
    """Return the innermost line of the user's own code that is running, such as "train.py:27"."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((_location(file, line) for file, line in lines if _is_source(file)), "the script")


def line_of(function: object) -> str | None:
    """Return where the user has defined this function, or None if it is a library's."""
    code = getattr(function, "__code__", None)
    return _location(code.co_filename, code.co_firstlineno) if code and _is_source(code.co_filename) else None


def _location(file: str, line: int) -> str:
    return f"{min(file, os.path.relpath(file), key=len)}:{line}"


def replace_method(owner: Any, name: str, through: Callable[..., Any]) -> Callable[[], None]:
    """Turn a class's or a module's function into `through(the function, ...)`. The result undoes that."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return through(original, *args, **kwargs)

    setattr(owner, name, replacement)
    return partial(setattr, owner, name, original)


def _is_source(file: str) -> bool:
    return is_users(file) and os.path.isfile(file)
