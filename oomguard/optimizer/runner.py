"""The two ways to run an action exactly once: under a rescue, or bare with a replay after an OOM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch._compile import _disable_dynamo  # Unlike the public one, it imports Dynamo only when called.
from torch.optim import Optimizer

from oomguard.introspection.devices import accelerator_of
from oomguard.introspection.tensors import versions_of
from oomguard.introspection.writes import counting_writes
from oomguard.memory.recognise import is_oom
from oomguard.optimizer.backup import Backup, NoBackup
from oomguard.optimizer.mobility import OffloadPolicy
from oomguard.optimizer.operator_retry import OperatorRetry
from oomguard.optimizer.replay import PROVED_DEVICES, CompletedWrites

T = TypeVar("T")


class Runner:
    """Runs actions, which may nest. `ooms` counts those that ran out of memory."""

    def __init__(self, on_oom: Callable[[BaseException], None], wait: Callable[[], bool]) -> None:
        self.ooms = 0
        self.weights_in_transit = False
        self._on_oom, self._wait = on_oom, wait
        self._rescue: OperatorRetry | None = None
        self._handovers = 0

    def rescued(
        self,
        action: Callable[[], T],
        optimizers: Sequence[Optimizer],
        undo: Backup,
        mobility: OffloadPolicy | None = None,
    ) -> T:
        """Right for any action, at some tens of microseconds for each torch call in it."""
        if self._rescue is not None:
            return action()
        return self._run(OperatorRetry(optimizers, undo, self._report, self._wait, mobility=mobility), action)

    @_disable_dynamo  # Compiled, the writes would not be counted one by one.
    def bare_first(
        self, action: Callable[[], T], writes: Sequence[Tensor], optimizers: Sequence[Optimizer]
    ) -> T:
        """Next to free, for an action that meets the terms in `replay.py`."""
        if self._rescue is not None:
            return action()
        device = accelerator_of(writes)
        if device.type not in PROVED_DEVICES:
            return self.rescued(action, optimizers, Backup())
        versions, handovers = versions_of(writes), self._handovers
        try:
            with counting_writes(device):
                return action()
        except Exception as error:
            if not is_oom(error) or self._handovers != handovers:
                raise
            self._report(error)
        progress = CompletedWrites(writes, versions)
        undo = NoBackup() if progress.writes_left else Backup()
        return self._run(OperatorRetry(optimizers, undo, lambda _: None, self._wait, progress), action)

    def hand_over(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call code that is guarded by itself, outside the current action. It is never replayed."""
        self._handovers += 1
        rescue, self._rescue = self._rescue, None
        if rescue is None:
            return function(*args, **kwargs)
        try:
            with rescue.paused():
                return function(*args, **kwargs)
        finally:
            self._rescue = rescue

    @_disable_dynamo
    def _run(self, rescue: OperatorRetry, action: Callable[[], T]) -> T:
        self._rescue = rescue
        try:
            return rescue.run(action)
        finally:
            self._rescue = None

    def _report(self, error: BaseException) -> None:
        self.ooms += 1
        self._on_oom(error)
