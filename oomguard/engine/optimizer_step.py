"""`GuardedUpdates` protects an optimizer step, a GradScaler, clipping or any other in-place action.

Code that is known to allow it runs unwatched, and is replayed after an OOM (`optimizer_replay.py`). That
costs next to nothing. All else runs under `OperatorRetry`, which costs some microseconds for each torch call:
other optimizers, step hooks, a step that creates state or is differentiable, DTensors, and devices other than
CPU and CUDA. Step hooks run once, in torch's order and with torch's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # Unlike the public one, it imports Dynamo only when called.
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from oomguard.diagnostics.recognise import is_oom
from oomguard.engine import optimizer_replay as replay
from oomguard.engine.optimizer_replay import Progress
from oomguard.engine.optimizer_retry import Backup, FirstStepBackup, OperatorRetry
from oomguard.model_index import CPU, accelerator_of
from oomguard.paging.offloader import Offloader
from oomguard.paging.pool import is_anything_offloaded
from oomguard.patching import NO_CONTEXT, patched
from oomguard.tensors import gradients_of, parameters_of
from oomguard.writes import counting_writes, versions_of

T = TypeVar("T")
Method = Callable[..., Any]

MAX_ONE_AT_A_TIME = 100  # The most steps made one parameter at a time before a normal step is tried again.


class _StepHistory:
    """Remembers how one optimizer's steps have gone, without keeping the optimizer alive.

    After an OOM, the next step is a normal one again. Only if that fails too are some steps made one
    parameter at a time, and four times as many after each further failure.
    """

    def __init__(self) -> None:
        self.one_at_a_time = 0  # For how many more steps.
        self.expects_oom = False  # Even one parameter at a time did not fit, so an unwatched run would fail.
        self._backoff = 0  # What `one_at_a_time` becomes when a normal step fails.

    def record(self, met_oom: bool) -> None:
        self.expects_oom = met_oom and self.one_at_a_time > 1
        if self.one_at_a_time:
            self.one_at_a_time -= 1
        elif met_oom:
            self.one_at_a_time, self._backoff = self._backoff, min(4 * self._backoff or 4, MAX_ONE_AT_A_TIME)
        else:
            self._backoff //= 2


class GuardedUpdates:
    """Runs in-place actions exactly once, or raises `CannotRecover`. Actions may nest.

    Actions are kept from Dynamo, since compiled code shows neither its operators nor each of its writes.

    Args:
        on_oom: Is called with the first OOM in each action.
        wait: Is called before giving up, and returns whether memory came back.
        offloader: Knows what is on the host.

    Attributes:
        parameters_have_moved: Whether a closure is running after its step has moved them (LBFGS).
    """

    def __init__(
        self, on_oom: Callable[[BaseException], None], wait: Callable[[], bool], offloader: Offloader
    ) -> None:
        self._offloader = offloader
        self.parameters_have_moved = False
        self._on_oom, self._wait = on_oom, wait
        self._histories: WeakKeyDictionary[Optimizer, _StepHistory] = WeakKeyDictionary()
        self._retry: OperatorRetry | None = None  # The one that the current code runs under.
        self._ooms = self._outside_calls = 0

    @_disable_dynamo
    def run(
        self, action: Callable[[], T], backup: Backup | None = None, replayed: Progress | None = None
    ) -> T:
        """Run any action under an `OperatorRetry`, which describes the other arguments."""
        if self._retry is not None:
            return action()
        is_paging, was_offloaded = self._offloader.is_paging, is_anything_offloaded()
        on_oom = self._report if replayed is None else lambda _: None  # The first run has reported one.
        retry = self._retry = OperatorRetry(on_oom, self._wait, backup or Backup(), replayed, is_paging)
        try:
            return retry.run(action)
        finally:
            self._retry = None
            if retry.met_oom and not is_paging and not was_offloaded:  # The shortage may have passed.
                self._offloader.after_paged_update()

    @_disable_dynamo
    def clip_grad_norm_(
        self,
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
    ) -> Tensor:
        """Clip as torch does. This is two actions, or a replay would measure clipped gradients."""
        parameters = list(parameters)
        gradients = gradients_of(parameters)
        if not replay.are_plain(gradients):
            return self.run(partial(clip_grad_norm_, parameters, max_norm, norm_type))
        norm = self._run_replayable(partial(get_total_norm, gradients, norm_type), Progress())
        clip = partial(clip_grads_with_norm_, parameters, max_norm, norm)
        self._run_replayable(clip, Progress(gradients), accelerator_of(gradients))
        return norm

    def protecting(
        self, optimizer: Optimizer, scaler: GradScaler | None = None
    ) -> AbstractContextManager[None]:
        """Protect `optimizer.step`, and the scaler's `unscale_`, `step` and `update`, whoever calls them."""
        if scaler is None or not scaler.is_enabled():
            return _routed(optimizer, "step", self._step)
        return self._protecting_with_scaler(optimizer, scaler)

    @contextmanager
    def _protecting_with_scaler(self, optimizer: Optimizer, scaler: GradScaler) -> Iterator[None]:
        with (
            _routed(optimizer, "step", self._step),
            _routed(scaler, "unscale_", self._unscale),
            _routed(scaler, "step", self._unscale),
            _routed(scaler, "update", self._rescale),
        ):
            yield

    @_disable_dynamo
    def _unscale(self, scaler: GradScaler, call: Method, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the scaler's `unscale_`, or its `step`, which unscales and then steps the optimizer."""
        action = partial(call, optimizer, *args, **kwargs)
        # Accelerate assigns its own `optimizer.step` just before it calls the scaler.
        with _routed(optimizer, "step", self._step):
            if replay.unscales_at_once(scaler, optimizer):
                return self._run_replayable(action, Progress())
            return self.run(action)

    @_disable_dynamo
    def _rescale(self, scaler: GradScaler, update: Method, /, *args: Any, **kwargs: Any) -> Any:
        action = partial(update, *args, **kwargs)
        return (
            self._run_replayable(action, Progress()) if type(scaler) in replay.SCALERS else self.run(action)
        )

    @_disable_dynamo
    def _step(self, optimizer: Optimizer, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        is_builtin = replay.is_replayable(optimizer) and not replay.has_hooks(optimizer)
        builtin_step = is_builtin and replay.with_update_routed(step, self._step_builtin)
        ooms, call = self._ooms, builtin_step or partial(self._step_retried, optimizer, step)
        result = self._call_outside(call, *args, **kwargs)
        if self._ooms > ooms and self._offloader.is_probing:
            self._offloader.undo_probe_or_move_state(plan_is_probe=True)
        return result

    def _step_retried(self, optimizer: Optimizer, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run a step that has other people's code in it: the optimizer's own, or only its hooks."""
        is_first = optimizer not in self._histories and not any(optimizer.state.values())
        # In a later step that code may have changed Python state, such as a counter, which nothing records.
        backup = FirstStepBackup(optimizer) if is_first else Backup(is_complete=False)
        self._history_of(optimizer)
        parameters = parameters_of(optimizer)
        versions = versions_of(parameters)

        def call_closure(closure: Callable[[], Any]) -> Any:
            self.parameters_have_moved = versions_of(parameters) != versions
            try:
                return self._call_outside(closure)
            finally:
                self.parameters_have_moved = False

        def between_hooks(update: replay.Update, /, stepped: Optimizer, closure: Any = None) -> Any:
            closure = None if closure is None else partial(call_closure, closure)
            if stepped is not optimizer:  # A pre-hook has replaced even `self`.
                return update(stepped, closure)
            return self._call_outside(self._step_builtin, update, optimizer, closure, backup)

        hooked_step = replay.with_update_routed(step, between_hooks)
        if hooked_step and replay.is_replayable(optimizer):
            return self.run(partial(hooked_step, *args, **kwargs), backup)
        if args and callable(args[0]):
            args = (partial(call_closure, args[0]), *args[1:])
        if kwargs.get("closure") is not None:
            kwargs["closure"] = partial(call_closure, kwargs["closure"])
        return self.run(partial(step, *args, **kwargs), backup)

    def _step_builtin(
        self,
        update: replay.Update,
        optimizer: Optimizer,
        closure: Any = None,
        backup: Backup | None = None,
    ) -> Any:
        """Stand in for `update`, a built-in optimizer's `step` without its hooks and other wrappers.

        `backup` is the one that the hooks run with, if there are any.
        """
        loss = None
        if closure is not None:  # `update` would begin with it. Called here, it is never replayed.
            with torch.enable_grad():
                loss = closure()
        history, ooms = self._history_of(optimizer), self._ooms
        # A fused step has no temporaries, and uses its tensors wherever they lie.
        is_paged = self._offloader.is_paging and not all(one.get("fused") for one in optimizer.param_groups)
        with replay.one_parameter_at_a_time(optimizer) if history.one_at_a_time or is_paged else NO_CONTEXT:
            parameters = parameters_of(optimizer)
            if isinstance(backup, FirstStepBackup) or replay.creates_state(optimizer):
                self.run(partial(update, optimizer), backup or FirstStepBackup(optimizer))
            elif history.expects_oom or is_paged or not replay.versions_show_progress(optimizer, parameters):
                self.run(partial(update, optimizer), backup)
            else:
                action, device = partial(update, optimizer), accelerator_of(parameters)
                self._run_replayable(action, Progress(optimizer=optimizer), device, backup)
        history.record(met_oom=self._ooms > ooms)
        return loss

    def _history_of(self, optimizer: Optimizer) -> _StepHistory:
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _StepHistory())

    def _run_replayable(
        self,
        action: Callable[[], T],
        progress: Progress,
        device: torch.device = CPU,
        backup: Backup | None = None,
    ) -> T:
        """Run an action unwatched, and replay it after an OOM. It writes on `device`, if at all."""
        if self._retry is not None or device.type not in replay.PROVED_DEVICES:
            return self.run(action, backup)
        outside_calls = self._outside_calls
        try:
            with counting_writes(device), progress.following():
                return action()
        except Exception as error:
            if not is_oom(error) or self._outside_calls != outside_calls:
                raise
            self._report(error)
            progress.count_writes()
        return self.run(action, backup or Backup(is_complete=not progress.writes_left), progress)

    def _call_outside(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call code that has its own protection, outside the current action. It is never replayed."""
        self._outside_calls += 1
        retry, self._retry = self._retry, None
        if retry is None:
            return function(*args, **kwargs)
        try:
            return retry.call_paused(partial(function, *args, **kwargs))
        finally:
            self._retry = retry

    def _report(self, error: BaseException) -> None:
        self._ooms += 1
        self._on_oom(error)


def _routed(owner: object, name: str, through: Method) -> AbstractContextManager[None]:
    """Turn `owner.name(...)` into `through(owner, the method, ...)`, unless it is so already."""
    method = getattr(owner, name)
    if isinstance(method, partial) and method.func == through:
        return NO_CONTEXT
    route = partial(through, owner, method)
    # LR schedulers look for their mark on `step`, and a GradScaler reads its signature.
    vars(route).update(getattr(method, "__dict__", ()), __wrapped__=method)
    return patched(owner, name, route)
