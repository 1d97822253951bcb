"""Put the protection around an optimizer, a GradScaler, clipping and any other in-place action."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from oomguard.errors import CannotRecover
from oomguard.introspection.parameters import gradients_of
from oomguard.optimizer import builtin
from oomguard.optimizer.backup import Backup
from oomguard.optimizer.runner import Runner
from oomguard.optimizer.stepping import Stepping
from oomguard.patching import routed

T = TypeVar("T")


class GuardedUpdates:
    """Runs in-place actions exactly once, or raises `CannotRecover`.

    Where a method takes `optimizers`, their state, gradients and weights may wait on the host meanwhile.

    Args:
        on_oom: Told of the first OOM in each action.
        wait: Asked before giving up. True means that memory came back.
    """

    def __init__(
        self, on_oom: Callable[[BaseException], None], wait: Callable[[], bool] = lambda: False
    ) -> None:
        self._runner = Runner(on_oom, wait)
        self._steppings: WeakKeyDictionary[Optimizer, Stepping] = WeakKeyDictionary()
        self.unstepped: Optimizer | None = None

    @property
    def weights_in_transit(self) -> bool:
        """Whether a closure is running on weights that its optimizer has moved to try them, as LBFGS does."""
        return self._runner.weights_in_transit

    def run(self, action: Callable[[], T], optimizers: Sequence[Optimizer] = ()) -> T:
        """Run any action. Each torch call in it costs some tens of microseconds more."""
        return self._runner.rescued(action, optimizers, Backup())

    def clip_grad_norm_(
        self,
        parameters: Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        optimizers: Sequence[Optimizer] = (),
    ) -> Tensor:
        """Like torch's, and next to free. In two halves, or a replay would measure clipped gradients."""
        weights = list(parameters)
        gradients = gradients_of(weights)
        if not builtin.are_plain(gradients):
            return self.run(partial(clip_grad_norm_, weights, max_norm, norm_type), optimizers)
        norm = self._runner.bare_first(partial(get_total_norm, gradients, norm_type), (), optimizers)
        scale = partial(clip_grads_with_norm_, weights, max_norm, norm)
        self._runner.bare_first(scale, gradients, optimizers)
        return norm

    @contextmanager
    def protecting(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> Iterator[None]:
        """Protect `optimizer.step`, and the scaler's `unscale_`, `step` and `update`, whoever calls them."""
        with _routed_once(optimizer, "step", self._step):
            if scaler is None or not scaler.is_enabled():
                yield
                return
            with (
                _routed_once(scaler, "unscale_", self._scaler_unscale),
                _routed_once(scaler, "step", self._scaler_step),
                _routed_once(scaler, "update", self._scaler_update, optimizer),
            ):
                yield

    def _step(self, optimizer: Optimizer, step: Callable[..., T], /, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self._steppings:
            self._steppings[optimizer] = Stepping(self._runner, optimizer)
        try:
            return self._runner.hand_over(self._steppings[optimizer].step, optimizer, step, *args, **kwargs)
        except CannotRecover:
            self.unstepped = optimizer
            raise

    def _scaler_unscale(self, scaler: GradScaler, unscale: Callable[..., T], optimizer: Optimizer) -> T:
        return self._scale(
            partial(unscale, optimizer), optimizer, builtin.unscales_at_once(scaler, optimizer)
        )

    def _scaler_step(
        self, scaler: GradScaler, step: Callable[..., T], /, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> T:
        # Accelerate assigns its own `optimizer.step` just before it calls the scaler.
        with _routed_once(optimizer, "step", self._step):
            action = partial(step, optimizer, *args, **kwargs)
            return self._scale(action, optimizer, builtin.unscales_at_once(scaler, optimizer))

    def _scaler_update(
        self, scaler: GradScaler, optimizer: Optimizer, update: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> T:
        return self._scale(partial(update, *args, **kwargs), optimizer, builtin.is_stock_scaler(scaler))

    def _scale(self, action: Callable[[], T], optimizer: Optimizer, allocates_before_writing: bool) -> T:
        if allocates_before_writing:
            return self._runner.bare_first(action, (), [optimizer])
        return self.run(action, [optimizer])


def _routed_once(
    owner: object, name: str, through: Callable[..., Any], *extra: object
) -> AbstractContextManager[None]:
    method = getattr(owner, name)
    is_routed = isinstance(method, partial) and method.func == through
    return nullcontext() if is_routed else routed(owner, name, through, owner, *extra)
