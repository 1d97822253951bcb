"""Every use of Accelerate's private API is here. `tests/integrations/test_accelerate.py` pins it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from oomguard.patching import patched


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def without_loaders(accelerator: Any) -> AbstractContextManager[None]:
    """Have `save_state` and `load_state` leave the loaders out."""
    return patched(accelerator, "_dataloaders", [])


def drops_last(loader: Any) -> bool:
    return bool(loader._drop_last)
