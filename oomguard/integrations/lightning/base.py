"""A `Callback` that the Trainers of both namespaces take for one of their own."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING


def _installed_callbacks() -> tuple[type, ...]:
    names = [name for name in ("pytorch_lightning", "lightning.pytorch") if find_spec(name.partition(".")[0])]
    if not names:
        raise ImportError("This needs Lightning: install `lightning`, or oomguard's `lightning` extra.")
    # Importing a namespace sends both namespaces' messages to its own logger, past the user's settings.
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    users_logger = getattr(shared, "log", None) if sys.modules.keys() & names else None
    callbacks = tuple(import_module(name).Callback for name in names)
    if users_logger is not None:
        vars(shared)["log"] = users_logger
    return callbacks[::-1]


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _installed_callbacks(), {"__module__": __name__})

__all__ = ["Callback"]
