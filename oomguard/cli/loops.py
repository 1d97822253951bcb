"""Tells from the call stack whether the script's loop has a guard, and which it could have."""

from __future__ import annotations

import traceback

from oomguard import patching
from oomguard.engine import disabled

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
    own = f"{__package__}.", patching.__name__  # The command calls its hooks through `replace_method`.
    modules = [name for name in _running_modules() if not name.startswith(own)]
    return any(name.startswith("oomguard.") for name in modules) and disabled.__name__ not in modules


def _running_modules() -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None)]
