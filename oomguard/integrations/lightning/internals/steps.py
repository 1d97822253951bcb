"""The private API behind a step: the closure, the backward pass, clipping and logging."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from itertools import product
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oomguard.patching import patched

# The step, on a batch or a part of it.
StepFunction = Callable[[Any], Any]


class Internals:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._call = module_of(trainer, "trainer.call")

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
                output = run_batch(
                    lambda micro_batch: self._training_step(micro_batch, others), batch, optimizer, zero_grad
                )
                with bookkeeping():
                    return loop.output_result_cls.from_training_step_output(
                        output, self._trainer.accumulate_grad_batches
                    )

            closure._step_fn, closure._zero_grad_fn, closure._backward_fn = run, None, None
            return closure

        return patched(loop, "_make_closure", make_guarded_closure)

    def wrapping_clipping(self, wrap: Callable[[Callable[[], None]], None]) -> AbstractContextManager[None]:
        """Pass `on_before_optimizer_step` and clipping, as one action, to `wrap`."""
        plugin = self._trainer.precision_plugin
        after_closure = plugin._after_closure
        return patched(plugin, "_after_closure", lambda *args: wrap(lambda: after_closure(*args)))

    def backward_without_hooks(self, loss: Tensor, optimizer: Optimizer | None) -> None:
        """The precision plugin's backward pass, without `on_before_backward` and `on_after_backward`."""
        trainer, module = self._trainer, self._trainer.lightning_module
        with self.keeping_hook_name(), ExitStack() as muted:
            for owner, hook in product(
                (module, *trainer.callbacks), ("on_before_backward", "on_after_backward")
            ):
                if is_overridden(owner, hook):
                    muted.enter_context(patched(owner, hook, None))  # Lightning skips what is not callable.
            self._call._call_strategy_hook(trainer, "backward", loss, optimizer)

    @contextmanager
    def keeping_hook_name(self) -> Iterator[None]:
        """`self.log` goes by the running hook's name, which Lightning does not reset after an error."""
        module = self._trainer.lightning_module
        name = module._current_fx_name
        try:
            yield
        finally:
            vars(module)["_current_fx_name"] = name

    @property
    def results(self) -> Any:
        """What `self.log` calls `log` on, after checking its arguments. None while predicting."""
        return self._trainer._results

    @property
    def skips_backward(self) -> bool:
        """Weight averaging ends with an epoch that only updates BatchNorm's statistics."""
        return bool(self._trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward)

    @property
    def logger_step(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop._batches_that_stepped)

    @property
    def logs_this_step(self) -> bool:
        return bool(self._trainer._logger_connector.should_update_logs)

    def _training_step(self, micro_batch: Any, others: list[Any]) -> Any:
        trainer = self._trainer
        with self.keeping_hook_name():
            output = self._call._call_strategy_hook(trainer, "training_step", micro_batch, *others)
        trainer.strategy.post_training_step()
        if output is None and trainer.world_size > 1:
            raise RuntimeError("Lightning does not let `training_step` return None in distributed training.")
        return output


def module_of(trainer: Any, name: str) -> Any:
    """One of Lightning's modules, from the namespace that the Trainer comes from."""
    suffix = ".trainer.trainer"
    origin = next(base.__module__ for base in type(trainer).__mro__ if base.__module__.endswith(suffix))
    return import_module(f"{origin.removesuffix(suffix)}.{name}")


def step_value(metric: Any) -> Any:
    """What a torchmetrics object last returned, which is what Lightning logs for it on a step."""
    return metric._forward_cache


def with_step_value(metric: Any, value: Any) -> AbstractContextManager[None]:
    return patched(metric, "_forward_cache", value)


def is_overridden(owner: object, hook: str) -> bool:
    """Whether a module, data module or callback has its own version of one of Lightning's hooks."""
    origin = getattr(inspect.unwrap(getattr(owner, hook)), "__module__", None) or ""
    return not origin.endswith((".core.hooks", ".core.module", ".callbacks.callback"))
