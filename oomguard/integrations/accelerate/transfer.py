"""A batch that does not fit on the device stays on the host, and is moved one micro-batch at a time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from oomguard.batches import to_device
from oomguard.core import Core
from oomguard.integrations.accelerate.loaders import dispatches
from oomguard.memory.recognise import is_oom

# For each guard in use, a function that returns its core. The newest guard is last.
_cores: weakref.WeakKeyDictionary[object, Callable[[Any], Core]] = weakref.WeakKeyDictionary()


def protect_transfers(owner: Any, core_of: Callable[[Any], Core]) -> None:
    """Catch the loaders' OOMs until `owner` is freed, or `end_protection`. `core_of(owner)` is its core."""
    _wrap_send_to_device()
    _cores[owner] = core_of


def end_protection(owner: object) -> None:
    _cores.pop(owner, None)


def moved_or_left(move: Callable[[Any], Any], batch: Any, core: Callable[[], Core]) -> Any:
    """Return `move(batch)`, or the batch on the host if that runs out of memory."""
    try:
        return move(batch)
    except Exception as error:
        if not is_oom(error):
            raise
        core().left_on_host(error)
    return to_device(batch, "cpu")  # Some containers move in place, one field after another.


@functools.cache
def _wrap_send_to_device() -> None:
    """A loader calls `send_to_device` inside a generator, which an OOM would end for good."""
    from accelerate import data_loader
    from accelerate.state import GradientState

    send = data_loader.send_to_device

    @functools.wraps(send)
    def send_or_leave(batch: Any, *args: Any, **kwargs: Any) -> Any:
        # Ranks that share out the first rank's batches need them on the device for that.
        if not _cores or dispatches(GradientState().active_dataloader):
            return send(batch, *args, **kwargs)
        owner, core_of = list(_cores.items())[-1]
        return moved_or_left(lambda data: send(data, *args, **kwargs), batch, lambda: core_of(owner))

    data_loader.send_to_device = send_or_leave
