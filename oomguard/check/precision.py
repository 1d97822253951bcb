"""Run a step in the precision of its weights, so that rounding hides as little as it can."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from oomguard.patching import patched

# These settings are the process's, so two threads must not change and restore them at once.
_LOCK = threading.RLock()


@contextmanager
def without_autocast(
    device_type: str, applies: Callable[[], bool], on_request: Callable[[], None]
) -> Iterator[None]:
    """Turn autocast off, and keep the step from turning it on wherever `applies()` holds.

    `on_request` is called if autocast would have been on.
    """
    with _LOCK:
        set_enabled: Callable[..., None] = torch.set_autocast_enabled

        def keep_off(*args: Any) -> None:
            *device, enabled = args
            if enabled and applies():
                on_request()
                enabled = False
            set_enabled(*device, enabled)

        was_enabled = torch.is_autocast_enabled(device_type)
        if was_enabled:
            on_request()
        set_enabled(device_type, False)
        try:
            with patched(torch, "set_autocast_enabled", keep_off):
                yield
        finally:
            set_enabled(device_type, was_enabled)


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch has old and new switches for this, and raises an error if it reads two that disagree."""
    cudnn = torch.backends.cudnn
    with _LOCK, ExitStack() as undo:
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:
            _set(torch.backends.cuda.matmul, "fp32_precision", "ieee", undo)
        else:
            if precision != "highest":
                undo.callback(setattr, *_MKLDNN, getattr(*_MKLDNN))  # The old switch sets this one too.
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        try:
            _set(cudnn, "allow_tf32", False, undo)
        except RuntimeError:
            _set(cudnn.conv, "fp32_precision", "ieee", undo)  # type: ignore[attr-defined]
            _set(cudnn.rnn, "fp32_precision", "ieee", undo)
        yield


_MKLDNN: tuple[Any, str] = (torch.backends.mkldnn.matmul, "fp32_precision")  # type: ignore[attr-defined]


def _set(owner: Any, name: str, value: object, undo: ExitStack) -> None:
    if (before := getattr(owner, name)) != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)
