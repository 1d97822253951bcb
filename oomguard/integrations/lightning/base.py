"""A `Callback` that the Trainers of both namespaces take for one of their own."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    _NAMESPACES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    _BASES = tuple(
        import_module(name).Callback for package, name in _NAMESPACES.items() if find_spec(package)
    )
    if not _BASES:
        raise ImportError("This needs Lightning: install `lightning`, or oomguard's `lightning` extra.")
    Callback = type("Callback", _BASES, {"__module__": __name__})

__all__ = ["Callback"]
