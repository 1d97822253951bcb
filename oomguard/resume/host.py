"""Ends a run at a batch boundary before host memory runs out, on all ranks at once."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import Any

import psutil

from oomguard.batches import bytes_of
from oomguard.distributed import unwrapped
from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.log import logger
from oomguard.memory.host import HostWatch
from oomguard.resume.adapter import Adapter

# A stop waits for the end of the open window, whose batches would run again, for at most so many of them.
_MOST_BATCHES_WAITED = 3

_NO_AGREEMENT = (
    "oomguard: host memory is about to run out, but the ranks did not come to one batch at which to stop, as "
    "when their numbers of batches differ. The run goes on, and may be killed."
)


class HostCheck:
    """One rank's watch on host memory.

    Args:
        limit: The checked `host_limit` option.
        is_eager: Whether the user has asked for a watch, and so for one that stops early. A size does too.
    """

    def __init__(self, adapter: Adapter, limit: int | str, is_eager: bool) -> None:
        self._adapter, self._size = adapter, limit if isinstance(limit, int) else None
        self._is_eager = is_eager or self._size is not None
        self._diagnosis: Diagnosis | None = None  # Why this rank wants to stop.
        self._checking = threading.Lock()
        self._is_on = True
        self._window: object = None
        self._into_window = self._ahead = self._waited = 0  # In batches.

    def stop_alone(self, batch: Any, may_stop: bool) -> OutOfRemedies | None:
        self._check(batch)
        return self._error(self._diagnosis, None) if self._diagnosis and may_stop else None

    def stop_together(
        self, batch: Any, group: ControlGroup, place: object, window: object
    ) -> OutOfRemedies | None:
        self._into_window = self._into_window + 1 if window is not None and window == self._window else 0
        self._window, self._ahead = window, min(max(self._ahead, self._into_window), _MOST_BATCHES_WAITED)
        self._check(batch)
        may_wait = _MOST_BATCHES_WAITED if self._into_window else 0
        if group.count == 1:
            self._waited += self._diagnosis is not None
            return self._error(self._diagnosis, None) if self._diagnosis and self._waited > may_wait else None
        if group.vote.should_stop(self._diagnosis is not None, place, may_wait):
            diagnoses = enumerate(group.share(self._diagnosis))
            return next(self._error(one, rank) for rank, one in diagnoses if one)
        if self._diagnosis is not None and group.vote.has_failed:
            self._diagnosis, self._is_on = None, False
            logger.warning(_NO_AGREEMENT)
        return None

    @cached_property
    def _watch(self) -> HostWatch:
        reserve = None if self._is_eager else self._adapter.bytes_to_save()
        return HostWatch(self._size, unwrapped(self._adapter.model()), reserve)

    def _check(self, batch: Any) -> None:
        # When several threads evaluate, it is enough that one of them checks.
        if self._is_on and self._diagnosis is None and self._checking.acquire(blocking=False):
            try:
                step = self._adapter.step_number()
                self._diagnosis = self._watch.check(
                    step, lambda: bytes_of(batch), self._adapter.loaders, self._ahead
                )
            except (OSError, psutil.Error) as error:
                self._is_on = False
                logger.warning(f"oomguard: host memory cannot be read ({error}), so it is not watched.")
            finally:
                self._checking.release()

    def _error(self, diagnosis: Diagnosis, rank: int | None) -> OutOfRemedies:
        self._diagnosis, self._waited, step = None, 0, self._adapter.step_number()
        who, whose = ("stopped", "") if rank is None else ("every rank stopped", f" on rank {rank}")
        message = f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}"
        return OutOfRemedies(message, diagnosis)
