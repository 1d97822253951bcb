"""This module holds the private API behind a step: the closure, the backward pass, clipping and logging."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oomguard.patching import patched, routed

# It runs the step on a batch or a micro-batch.
StepFunction = Callable[[Any], Any]

_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
_HOOKS = (*_BACKWARD_HOOKS, "on_before_zero_grad", "on_before_optimizer_step")
_get_hooks = attrgetter(*_HOOKS)


class Internals:
    """This class reaches into one Trainer's closure, backward pass and logging, for one run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module, self._strategy = trainer, trainer.lightning_module, trainer.strategy
        self._call = module_of(trainer, "trainer.call")
        self._hooks: list[Any] = []
        self._overriders: dict[str, list[object]] = {}

    def overriders(self) -> dict[str, list[object]]:
        """For each hook around the backward pass and the step, the module and callbacks that override it."""
        owners = [self._module, *self._trainer.callbacks]
        # Comparing the methods is cheap, and notices a callback or a hook that is added in mid-run.
        if (hooks := list(map(_get_hooks, owners))) != self._hooks:
            self._hooks = hooks
            self._overriders = {hook: [one for one in owners if is_overridden(one, hook)] for hook in _HOOKS}
        return self._overriders

    def reads_outputs(self, step: str) -> bool:
        """Whether anything but Lightning's own callbacks is given what this step method returns."""
        if step == "predict_step":
            return True
        hook = f"on_{step.removesuffix('step').replace('training', 'train')}batch_end"
        methods = (getattr(owner, hook) for owner in (self._module, *self._trainer.callbacks))
        packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods}
        return not packages <= {"lightning", "pytorch_lightning", "oomguard"}

    def replacing_closure(
        self,
        run_batch: Callable[[StepFunction, Any, Optimizer, Callable[[], None] | None], Any],
        bookkeeping: Callable[[], AbstractContextManager[object]],
    ) -> AbstractContextManager[None]:
        """Have `run_batch(training_step, batch, optimizer, zero_grad)` do the work of Lightning's closure.

        That closure is `training_step`, `zero_grad` and `backward`, and runs inside `optimizer.step`. No
        hook surrounds it. `run_batch` returns what `training_step` would have for the whole batch, and
        `bookkeeping()` surrounds what Lightning then computes from that.
        """
        loop = self._trainer.fit_loop.epoch_loop.automatic_optimization
        make_closure = loop._make_closure

        def make_guarded_closure(arguments: dict[str, Any], optimizer: Optimizer, batch_idx: int) -> Any:
            closure = make_closure(arguments, optimizer, batch_idx)
            batch, *others = arguments.values()
            zero_grad = closure._zero_grad_fn

            def run() -> Any:
                output = run_batch(partial(self._training_step, others), batch, optimizer, zero_grad)
                with bookkeeping():
                    return loop.output_result_cls.from_training_step_output(
                        output, self._trainer.accumulate_grad_batches
                    )

            closure._step_fn, closure._zero_grad_fn, closure._backward_fn = run, None, None
            return closure

        return patched(loop, "_make_closure", make_guarded_closure)

    def running_stage_through(self, through: Callable[..., Any]) -> AbstractContextManager[None]:
        """Route the call that holds all the loops of `fit`, `validate`, `test` or `predict`."""
        return routed(self._trainer, "_run_stage", through)

    def wrapping_clipping(self, wrap: Callable[[Callable[[], None]], None]) -> AbstractContextManager[None]:
        """Pass `on_before_optimizer_step` and clipping, as one action, to `wrap`."""
        plugin = self._trainer.precision_plugin
        after_closure = plugin._after_closure
        return patched(plugin, "_after_closure", lambda *args: wrap(partial(after_closure, *args)))

    def backward_without_hooks(self, optimizer: Optimizer | None, window: int, loss: Tensor) -> None:
        """Run the precision plugin's backward pass, without `on_before_backward` and `on_after_backward`."""
        overriders = self.overriders()
        if not any(map(overriders.get, _BACKWARD_HOOKS)):
            self._call_strategy("backward", loss / window, optimizer)
            return
        with ExitStack() as muted:
            for hook in _BACKWARD_HOOKS:
                for owner in overriders[hook]:
                    muted.enter_context(patched(owner, hook, None))  # Lightning skips what is not callable.
            self._call_strategy("backward", loss / window, optimizer)

    @property
    def results(self) -> Any:
        """The collection to which `self.log` passes its checked arguments. None while predicting."""
        return self._trainer._results

    @property
    def skips_backward(self) -> bool:
        """Weight averaging ends with an epoch that only updates BatchNorm's statistics."""
        return bool(self._trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward)

    def adding_to_rows(self, figures: Callable[[bool], Mapping[str, float]]) -> AbstractContextManager[None]:
        """Add `figures(is_empty)` to each row that the loggers get at the run's step."""
        connector = self._trainer._logger_connector

        def log_metrics(
            original: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None
        ) -> None:
            # With a `step`, it is a batch of an evaluation, which counts its own steps.
            added, trainer = figures(not metrics) if step is None else {}, self._trainer
            if not metrics:  # Lightning would add the epoch to a row that the run itself does not have.
                for logger in trainer.loggers if added else ():
                    logger.log_metrics(dict(added), step=trainer.fit_loop.epoch_loop._batches_that_stepped)
                return
            original({**metrics, **added}, step)
            for name in added:  # `trainer.logged_metrics` stays as it would be without a guard.
                connector._logged_metrics.pop(name, None)

        return routed(connector, "log_metrics", log_metrics)

    def _call_strategy(self, hook: str, *args: Any) -> Any:
        # `self.log` goes by the running hook's name, which Lightning does not reset after an error.
        name = self._module._current_fx_name
        try:
            return self._call._call_strategy_hook(self._trainer, hook, *args)
        finally:
            vars(self._module)["_current_fx_name"] = name

    def _training_step(self, others: list[Any], micro_batch: Any) -> Any:
        output = self._call_strategy("training_step", micro_batch, *others)
        self._strategy.post_training_step()
        if output is None and self._trainer.world_size > 1:
            raise RuntimeError("Lightning does not let `training_step` return None in distributed training.")
        return output


def module_of(trainer: Any, name: str) -> Any:
    """Import one of Lightning's modules from the namespace that the Trainer comes from."""
    suffix = ".trainer.trainer"
    origin = next(base.__module__ for base in type(trainer).__mro__ if base.__module__.endswith(suffix))
    return import_module(f"{origin.removesuffix(suffix)}.{name}")


def is_overridden(owner: object, hook: str) -> bool:
    """Whether a module, data module or callback has its own version of one of Lightning's hooks."""
    method = getattr(owner, hook)
    origin = (
        getattr(inspect.unwrap(method) if hasattr(method, "__wrapped__") else method, "__module__", None)
        or ""
    )
    return not origin.endswith((".core.hooks", ".core.module", ".callbacks.callback"))
