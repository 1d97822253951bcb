"""Calls `oomguard.cli.attach` once the script has imported torch, and again after each Trainer's module.

It imports nothing sooner, since a script may set environment variables first. Running at start-up also
reaches the processes that the script starts, such as Lightning's other ranks.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_AWAITED = ("torch", "oomguard", "transformers.trainer", "lightning.pytorch", "pytorch_lightning")


class _AfterImports:
    """An import hook that finds nothing itself. It acts when no awaited module is half imported."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._importing = request, threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _AWAITED:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is not None and (loader := spec.loader) is not None:
            vars(loader)["exec_module"] = lambda module: self._execute(loader, module)
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        state = vars(self._importing)
        is_outermost, state["is_busy"] = not state.get("is_busy"), True
        try:
            loader.exec_module(module)
            if is_outermost:
                import_module("oomguard.cli.attach").catch_up(self._request)
        finally:
            state["is_busy"] = not is_outermost


def _start() -> None:
    request = json.loads(os.environ.get("OOMGUARD_COMMAND", "{}"))
    if request.get("prefix") == sys.prefix:  # Another Python, which the script may start, has no oomguard.
        sys.meta_path.insert(0, _AfterImports(request))
    with suppress(ValueError):
        sys.path.remove(os.path.dirname(__file__))
    if PathFinder.find_spec(__name__):  # The one that this file hides.
        del sys.modules[__name__]
        import_module(__name__)


if __name__ == "sitecustomize":
    _start()
