"""`FabricGuard`: the guard for a Lightning Fabric loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.distributed import unwrapped
from oomguard.distributed.unsupported import refuse
from oomguard.guard import Guard
from oomguard.patching import patched

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_UNSUPPORTED_STRATEGIES = {
    "DataParallelStrategy": "DataParallel",
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1 (FSDPStrategy)",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAFSDPStrategy": "XLA",
    "XLAStrategy": "XLA",
}
# Besides each change, the loggers get the figures at this interval, so that their curves go on.
_LOGGED_EVERY = 50


class FabricGuard(Guard):
    """Use it in place of the forward pass, `fabric.backward`, `fabric.clip_gradients` and `step`.

    Args:
        fabric: The loop's `Fabric`, from `lightning.fabric` or `lightning_fabric`.
        model: The model as `fabric.setup` returned it, or a `ModuleList` of several.
        optimizer: The optimizer as `fabric.setup` returned it.
        **options: See `docs/options.md`.
    """

    def __init__(
        self, fabric: Fabric, model: nn.Module, optimizer: Optimizer | None = None, **options: Any
    ) -> None:
        for name in _class_names(fabric.strategy) & _UNSUPPORTED_STRATEGIES.keys():
            refuse(_UNSUPPORTED_STRATEGIES[name])
        self._fabric, self._wrappers = fabric, _Wrappers(model)
        self._steps = 0
        self._logged: dict[str, int] = {}
        scaler = getattr(fabric.strategy.precision, "scaler", None)
        super().__init__(self._wrappers.inside, optimizer, scaler, **options)

    def backward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        with self._wrappers.allowing_plain_backward():
            return super().backward(fn, batch)

    def step(self, optimizer: Optimizer | None = None, closure: Callable[[], Any] | None = None) -> Any:
        result = super().step(optimizer, closure)
        figures = self._journal.figures()
        if figures != self._logged or self._steps % _LOGGED_EVERY == 0:
            self._logged = figures
            self._fabric.log_dict(figures, step=self._steps)
        self._steps += 1
        return result

    def _backpropagate(self, loss: Tensor) -> None:
        self._fabric.backward(loss)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        return optimizer.step(closure)

    def _inner(self, optimizer: Optimizer) -> Optimizer:
        if "_FabricOptimizer" not in _class_names(optimizer):
            _refuse_not_set_up("optimizer")
        inner: Optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        return inner

    def _mixed_precision(self) -> bool:
        return "mixed" in self._fabric.strategy.precision.precision


class _Wrappers:
    """Fabric's module wrappers, whose API is private. `tests/integrations/test_fabric.py` pins it."""

    def __init__(self, model: nn.Module) -> None:
        self._all: list[Any] = [m for m in model.modules() if "_FabricModule" in _class_names(m)]
        if not self._all:
            _refuse_not_set_up("model")
        first, outermost = self._all[0], cast(Any, unwrapped(model))
        # The DDP wrapper, where there is one.
        self.inside: nn.Module = first._forward_module if first is outermost else model

    @contextmanager
    def allowing_plain_backward(self) -> Iterator[None]:
        """Fabric raises at any backward pass but its own, and the guard's check of a loss runs unscaled."""
        with ExitStack() as patches:
            for wrapper in self._all:
                patches.enter_context(patched(wrapper, "_register_backward_hook", lambda tensor: tensor))
            yield


def _class_names(thing: object) -> set[str]:
    """Each of Fabric's classes exists twice, once in each package."""
    return {base.__name__ for base in type(thing).__mro__}


def _refuse_not_set_up(what: str) -> None:
    raise ValueError(
        f"This {what} is not set up, so it would miss Fabric's precision and strategy. Build the guard from "
        "what `fabric.setup(model, optimizer)` returns."
    )
