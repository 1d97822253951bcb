"""`FabricGuard` is the guard for a Lightning Fabric loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from oomguard.diagnostics.report import Feed
from oomguard.distributed import unwrapped
from oomguard.distributed.unsupported import refuse_unsupported_strategy
from oomguard.guard import Guard
from oomguard.integrations.fabric import internals
from oomguard.options import GivenOptions, Options
from oomguard.patching import route_while_alive, weakly

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class FabricGuard(Guard):
    """This guard replaces the forward pass, `fabric.backward`, `fabric.clip_gradients` and `step`.

    Args:
        fabric: The loop's `Fabric`, from `lightning.fabric` or `lightning_fabric`.
        model: The model as `fabric.setup` returned it, or a `ModuleList` of several.
        optimizer: The optimizer as `fabric.setup` returned it.
        **options: See `docs/reference.md`.
    """

    def __init__(
        self,
        fabric: Fabric,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        **options: Unpack[GivenOptions],
    ) -> None:
        if Options.enabled_in(options):
            refuse_unsupported_strategy(fabric.strategy)
        self._fabric = fabric
        self._wrappers = internals.module_wrappers(model) or _refuse_not_set_up("model")
        if self._wrappers[0] is unwrapped(model):
            model = internals.wrapped_module(self._wrappers[0])
        scaler = getattr(fabric.strategy.precision, "scaler", None)
        super().__init__(model, optimizer, scaler, **options)
        self._steps, self._feed = 0, Feed(self._journal)
        if self._options.enabled and optimizer is not None:
            route_while_alive(self, fabric, "log_dict", weakly(self._log_dict))

    def backward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        with internals.allowing_plain_backward(self._wrappers):
            return super().backward(fn, batch)

    def step(self, optimizer: Optimizer | None = None, closure: Callable[[], Any] | None = None) -> Any:
        result = super().step(optimizer, closure)
        if figures := self._feed.own_row(self._steps):
            for logger in self._fabric.loggers:
                logger.log_metrics(figures, step=self._steps)
        self._steps += 1
        return result

    def _log_dict(
        self, log: Callable[..., None], /, metrics: Mapping[str, Any], step: int | None = None
    ) -> None:
        log(self._feed.added_to(metrics), step)

    def _backpropagate(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        return optimizer.step(closure)

    def _inner(self, optimizer: Optimizer) -> Optimizer:
        return internals.wrapped_optimizer(optimizer) or _refuse_not_set_up("optimizer")

    def _mixed_precision(self) -> bool:
        return "mixed" in self._fabric.strategy.precision.precision


def _refuse_not_set_up(what: str) -> NoReturn:
    raise ValueError(
        f"This {what} is not set up, so it would miss Fabric's precision and strategy. Build the guard from "
        "what `fabric.setup(model, optimizer)` returns."
    )
