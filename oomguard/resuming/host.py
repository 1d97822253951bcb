"""Stop a run before the host's memory runs out: at a batch boundary, and on all ranks at the same one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from oomguard.batches import tensors
from oomguard.distributed.alarm import Alarm
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.memory.host import HostWatch


class HostStop:
    """`limit` is a checked `host_limit`. The caller writes the checkpoint, and raises what it is given."""

    def __init__(
        self, limit: int | str, model: nn.Module, loaders: Callable[[], Sequence[Any]] = tuple
    ) -> None:
        self._watch = HostWatch(limit if isinstance(limit, int) else None, model)
        self._loaders = loaders
        self._found: Diagnosis | None = None
        self._checking = threading.Lock()

    def before_training(self, step: int, batch: Any, alarm: Alarm) -> OutOfRemedies | None:
        """The error to stop with, on every rank of `alarm` at once."""
        self._check(step, batch)
        if not alarm.rings(self._found is not None):
            return None
        found, self._found = alarm.share(self._found), None
        rank, diagnosis = next((rank, one) for rank, one in enumerate(found) if one is not None)
        return _error(step, diagnosis, rank if alarm.count > 1 else None)

    def before_evaluation(self, step: int, batch: Any, alarm: Alarm | None) -> OutOfRemedies | None:
        """Ranks may evaluate different numbers of batches. Those that train agree at their next batch."""
        self._check(step, batch)
        if self._found is None or (alarm is not None and alarm.count > 1):
            return None
        diagnosis, self._found = self._found, None
        return _error(step, diagnosis, None)

    def _check(self, step: int, batch: Any) -> None:
        # Of several threads that evaluate, one is enough.
        if self._found is None and self._checking.acquire(blocking=False):
            try:
                self._found = self._watch.check(step, lambda: _bytes_of(batch), self._loaders)
            finally:
                self._checking.release()


def _error(step: int, diagnosis: Diagnosis, rank: int | None) -> OutOfRemedies:
    who = "stopped" if rank is None else "every rank stopped"
    whose = "" if rank is None else f" on rank {rank}"
    return OutOfRemedies(
        f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}", diagnosis
    )


def _bytes_of(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(batch))
