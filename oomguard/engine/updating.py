"""`UpdateWatch` reports the OOMs outside a batch's passes: in clipping, in a step, and in logging."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from oomguard.diagnostics.device import release
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.neighbours import wait_for_neighbours
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.context import RunContext
from oomguard.engine.stopping import Stopper
from oomguard.errors import CannotRecover
from oomguard.model_index import built_for
from oomguard.patching import NO_CONTEXT


class UpdateWatch:
    """Surrounds clipping or an optimizer's step. It reports their OOMs, and stops the run if need be."""

    def __init__(self, context: RunContext, stopper: Stopper, step_number: Callable[[], int]) -> None:
        self._context, self._stopper, self._step_number = context, stopper, step_number
        self._failure: Failure | None = None
        self._has_waited = False

    def __enter__(self) -> None:
        self._has_waited = False

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.report()
        elif isinstance(error, CannotRecover):
            failure, self._failure = self._failure, None
            raise self._stopper.after_update(failure, error) from error.__cause__
        else:
            self._stopper.explainer.explain(error)

    def note_oom(self, error: BaseException) -> None:
        self._failure = self._count(error, "optimizer step")
        if self._failure.hook is None:
            self._context.journal.advice.note_optimizer_oom(self._context.model_index.optimizers)

    def wait(self) -> bool:
        """Wait for another process to free memory, once for each update. True if it has."""
        if self._has_waited or self._failure is None:
            return False
        self._has_waited = True
        return self._wait_after(self._failure)

    def report(self) -> None:
        if self._failure is not None:
            self._context.journal.update_recovered(self._failure)
            self._failure = None

    def bookkeeping(self) -> AbstractContextManager[object]:
        return NO_CONTEXT if built_for() is None else RetryEachCall(self._make_room_for_bookkeeping)

    def _make_room_for_bookkeeping(self, error: Exception, failures: int) -> AbstractContextManager[object]:
        failure = self._count(error, "logging or loss scaling")
        if failures == 1:
            self._context.offloader.move_results(self._context.model_index.metrics, training=True)
        if failures < 2:
            release(self._device_of(failure), collect=failures > 0)
        elif failures == 2 and self._context.offloader.can_page(self._device_of(failure)):
            return self._context.offloader.paging(failure.phase)
        elif failures > 3 or not self._wait_after(failure):
            raise self._stopper.after_bookkeeping(failure) from error
        return NO_CONTEXT

    def _count(self, error: BaseException, phase: str) -> Failure:
        failure = Failure.of(error, self._step_number(), phase, training=True)
        self._context.journal.oom(failure)
        return failure

    def _wait_after(self, failure: Failure) -> bool:
        return wait_for_neighbours(self._device_of(failure), self._context.options.wait, failure.error)

    def _device_of(self, failure: Failure) -> torch.device:
        return failure.device(self._context.model_index.device())


class RetryEachCall(TorchFunctionMode):
    """Repeats the one torch call that ran out of memory, so the code around it need not be repeatable.

    For calls that write nothing before they have allocated. `make_room` gets the error and the number of
    earlier failures of this call, and raises if nothing is left. The next try runs in what it returns.
    """

    def __init__(self, make_room: Callable[[Exception, int], AbstractContextManager[object]]) -> None:
        super().__init__()
        self._make_room = make_room

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        around: AbstractContextManager[object] = NO_CONTEXT
        for failures in itertools.count():
            try:
                with around:
                    return func(*args, **(kwargs or {}))
            except Exception as error:
                is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
                if is_collective or not is_oom(error):
                    raise
                around = self._make_room(error, failures)
