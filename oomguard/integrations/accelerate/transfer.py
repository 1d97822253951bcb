"""A batch that does not fit on the device stays on the host, and is moved one micro-batch at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import data_loader

from oomguard.batches import to_device
from oomguard.core import Core
from oomguard.integrations.accelerate.internals import calling_loader
from oomguard.integrations.accelerate.loaders import comes_from, dispatches
from oomguard.memory.recognise import is_oom


@dataclass(eq=False)
class _Protection:
    """One guard's claim on the OOMs of its loaders."""

    loaders: Callable[[], Sequence[Any]]
    core: Callable[[], Core]


class _SendOrLeave:
    """Stands in for `send_to_device`, which a loader calls inside a generator that an OOM would end for good.

    All loaders share that function, so for one that no guard has claimed, this does just what it does.
    """

    def __init__(self, send: Callable[..., Any]) -> None:
        self.send = send

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.send(batch, *args, **kwargs)
        except Exception as error:
            if not is_oom(error) or (core := _core_for(calling_loader())) is None:
                raise
            core.left_on_host(error)
        return to_device(batch, "cpu")  # Some containers move in place, one field after another.


_protections: list[_Protection] = []  # The newest is last.
_lock = threading.RLock()  # A garbage collection may end a protection at any time.


def protect_transfers(loaders: Callable[[], Sequence[Any]], core: Callable[[], Core]) -> Callable[[], None]:
    """Catch the OOMs of these prepared loaders, until the function that this returns is called."""
    protection = _Protection(loaders, core)
    with _lock:
        _protections.append(protection)
        if not isinstance(data_loader.send_to_device, _SendOrLeave):
            data_loader.send_to_device = _SendOrLeave(data_loader.send_to_device)

    def end() -> None:
        with _lock:
            _protections.remove(protection)
            if not _protections and isinstance(data_loader.send_to_device, _SendOrLeave):
                data_loader.send_to_device = data_loader.send_to_device.send

    return end


def moved_or_left(move: Callable[[Any], Any], batch: Any, core: Callable[[], Core]) -> Any:
    """Return `move(batch)`, or the batch on the host if that runs out of memory."""
    try:
        return move(batch)
    except Exception as error:
        if not is_oom(error):
            raise
        core().left_on_host(error)
    return to_device(batch, "cpu")  # Some containers move in place, one field after another.


def _core_for(loader: Any) -> Core | None:
    # Ranks that share out the first rank's batches need them on the device for that.
    if loader is None or dispatches(loader):
        return None
    for protection in _protections[::-1]:
        if any(comes_from(loader, own) for own in protection.loaders()):
            return protection.core()
    return None
