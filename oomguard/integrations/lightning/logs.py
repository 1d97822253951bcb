"""`self.log` calls are held back until a batch has succeeded, and then made once for the whole batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.engine.context import Outcome
from oomguard.integrations.lightning import internals
from oomguard.patching import patched

Key = tuple[str, int]  # A logged name, and how often the same call of the step has logged it before.


class _LogCall(NamedTuple):
    """This holds the arguments of one `self.log` call."""

    hook: str
    name: str
    # A scalar, or a torchmetrics object with the value that it had for this step.
    value: Any
    step_value: Any
    options: dict[str, Any]


class HeldLogs:
    """This collects one step method's `self.log` calls, and makes those of the attempt that succeeds."""

    def __init__(self) -> None:
        self._calls: list[_LogCall] = []  # Of the last call of the step.
        self._seen: dict[Key, _LogCall] = {}  # The latest of each, in any call on this batch.
        self._last_synced: list[_LogCall] | None = None
        self._synced_vary = False
        self._left_out: dict[str, int] = {}  # The last epoch in which each name has missed a batch.

    def begin_batch(self) -> None:
        self._calls, self._seen = [], {}

    def call_step(self, results: Any, step: Callable[[Any], Any], micro_batch: Any) -> Any:
        """Return `step(micro_batch)`, and keep what it logs from reaching Lightning's `results`."""
        self._calls = []
        if results is None:
            return step(micro_batch)
        with patched(results, "log", self._hold), patched(results, "metrics", partial(self._read, results)):
            if results:
                return step(micro_batch)
            with internals.passing_for_filled(results):
                return step(micro_batch)

    def latest(self) -> dict[Key, dict[str, Any]]:
        """Return what the last call has logged. A metric has its own state, and adds its step value."""
        turns, found = Counter[str](), {}
        for call in self._calls:
            turns[call.name] += 1
            self._seen[key := (call.name, turns[call.name])] = call
            is_used = isinstance(call.value, Tensor) or call.options["on_step"]
            found[key] = {
                "value": call.step_value if is_used else None,
                "batch_size": call.options["batch_size"],
            }
        return found

    def is_synced(self, key: Key) -> bool:
        return bool(self._seen[key].options["sync_dist"])

    def release(self, trainer: Any, results: Any, outcome: Outcome) -> None:
        calls, epoch = self._calls, trainer.current_epoch
        if len(outcome.sizes) > 1:
            joined = (self._joined(trainer, self._seen[key], one) for key, one in outcome.logged.items())
            calls = list(filter(None, joined))
        self.begin_batch()
        synced = [call for call in calls if call.options["sync_dist"]]
        if self._last_synced is not None and (synced or self._last_synced):
            self._synced_vary |= [call.name for call in synced] != [call.name for call in self._last_synced]
        self._last_synced = synced
        for call in calls:
            # A mean over the other batches would pass for the epoch's.
            if not (self._left_out.get(call.name) == epoch and call.options["on_epoch"]):
                _log(results, call)

    def repeat_synced(self, results: Any) -> bool:
        """For a skipped batch, repeat the last one's synced logs, for which the other ranks are waiting."""
        if self._last_synced is None or self._synced_vary:
            return False
        for call in self._last_synced:
            _log(results, call._replace(options=call.options | {"batch_size": 0}))
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hold(self, hook: str, name: str, value: Any, **options: Any) -> None:
        own = value if isinstance(value, Tensor) else internals.step_value(value)
        self._calls.append(
            _LogCall(hook, name, value, own.detach() if isinstance(own, Tensor) else own, options)
        )

    def _read(self, results: Any, on_step: bool) -> Any:
        """Show a step that reads `trainer.callback_metrics` what it has logged so far."""
        held = internals.empty_like(results)
        for call in self._calls:
            _log(held, call)
        found = type(results).metrics(results, on_step)
        for kind, values in held.metrics(on_step).items():
            found[kind].update(values)
        return found

    def _joined(self, trainer: Any, call: _LogCall, whole: dict[str, Any] | None) -> _LogCall | None:
        is_metric = not isinstance(call.value, Tensor)
        if whole is None and not is_metric:
            self._left_out[call.name] = trainer.current_epoch
            internals.forget(trainer, call.hook, call.name, names_for(call.name))
            return None
        if whole is None:  # Its state is right, and so is its value for the epoch.
            return call._replace(step_value=None)
        options = call.options | {"batch_size": whole["batch_size"]}
        return _LogCall(
            call.hook, call.name, call.value if is_metric else whole["value"], whole["value"], options
        )


def names_for(logged: str) -> list[str]:
    """Return the names under which callbacks and loggers may get a logged value."""
    return [logged, f"{logged}_step", f"{logged}_epoch"]


def _log(results: Any, call: _LogCall) -> None:
    if isinstance(call.value, Tensor):
        results.log(call.hook, call.name, call.value, **call.options)
    else:
        with internals.with_step_value(call.value, call.step_value):
            results.log(call.hook, call.name, call.value, **call.options)
