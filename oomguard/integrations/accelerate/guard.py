"""`AccelerateGuard` is the guard for a Hugging Face Accelerate loop."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from oomguard.diagnostics.report import Feed
from oomguard.distributed.unsupported import refuse_unsupported_accelerator
from oomguard.engine.core import Core
from oomguard.engine.disabled import NoAdapter
from oomguard.guard import Guard
from oomguard.integrations.accelerate.checkpoints import (
    AccelerateAdapter,
    resume_without_guard,
    skip_taken_numbers,
)
from oomguard.integrations.accelerate.internals import prepared_loaders
from oomguard.integrations.accelerate.loaders import RestOfEpoch, protect_transfers
from oomguard.options import GivenOptions, Options
from oomguard.patching import route_while_alive, weakly
from oomguard.resume.files import local_folder

if TYPE_CHECKING:
    from accelerate import Accelerator


class AccelerateGuard(Guard):
    """This guard replaces the forward pass, `backward` and `step` inside `accelerator.accumulate`.

    Args:
        accelerator: The loop's `Accelerator`.
        model: The model as `accelerator.prepare` returned it.
        optimizer: The optimizer as `accelerator.prepare` returned it.
        **options: See `docs/reference.md`.
    """

    _adapter: AccelerateAdapter | NoAdapter

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        **options: Unpack[GivenOptions],
    ) -> None:
        if Options.enabled_in(options):
            refuse_unsupported_accelerator(accelerator)
        if optimizer is not None and inner_optimizer(optimizer) is optimizer:
            raise ValueError(
                "This optimizer is not prepared, so it would step in the middle of a window. Build the "
                "guard from what `accelerator.prepare(model, optimizer)` returns."
            )
        self._accelerator = accelerator
        self._steps = 0
        super().__init__(model, optimizer, accelerator.scaler, **options)
        self._feed = Feed(self._journal)
        if isinstance(self._adapter, NoAdapter):
            return
        self._page_calls_of(accelerator, "load_state")
        if optimizer is not None:  # A second guard, as for a teacher, has no place in the epoch to add.
            route_while_alive(self, accelerator, "save_state", weakly(self._adapter.save_state))
            route_while_alive(self, accelerator, "log", weakly(self._log))
        # Held weakly, since the accelerator may hold this guard, which could then never be freed.
        weakref.finalize(self, protect_transfers(weakly(self._loaders), weakly(self._own_core)))

    def backward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        output = super().backward(fn, batch)
        self._adapter.after_backward()
        return output

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, optimizer: Optimizer | None = None
    ) -> Tensor | None:
        """Clip when the window ends, and return the norm. Before that, do nothing and return None."""
        if not self._accelerator.sync_gradients:
            return None
        return super().clip_grad_norm_(max_norm, norm_type, optimizer)

    def step(self, optimizer: Optimizer | None = None, closure: Callable[[], Any] | None = None) -> Any:
        """Step when the window ends, as the prepared optimizer does."""
        result = super().step(optimizer, closure)
        if self._accelerator.sync_gradients:
            self._track()
            self._steps += 1
        return result

    def resume(self, path: str | os.PathLike[str] | None, loader: Any) -> RestOfEpoch:
        """Restore the run from a stop or from `save_state`, and return the rest of its epoch.

        `loader` is the prepared training loader. The result's `epoch` is that epoch's number. With a
        `path` of None, which `last_checkpoint` gives at a job's first start, it is the whole of epoch 0.

        With `enabled=False` this is `load_state` and `skip_first_batches`, so the order may differ.
        """
        if self._options.enabled or path is not None:
            skip_taken_numbers(self._accelerator)
        if path is None:
            return RestOfEpoch(loader, 0, 0, loader.__iter__)
        with local_folder(os.fspath(path)) as folder:
            if isinstance(self._adapter, NoAdapter):
                return resume_without_guard(self._accelerator, Path(folder), loader)
            rest = self._adapter.resume(Path(folder), loader, self.load_state_dict)
        self._adapter.resumed_from = os.fspath(path)
        self._steps = self._core.batches_trained // self._accelerator.gradient_accumulation_steps
        return rest

    def _make_adapter(self, model: nn.Module) -> AccelerateAdapter:
        return AccelerateAdapter(self._core, model, self._accelerator)

    def _backpropagate(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        return optimizer.step(closure)

    def _inner(self, optimizer: Optimizer) -> Optimizer:
        return inner_optimizer(optimizer)

    def _mixed_precision(self) -> bool:
        return bool(self._accelerator.mixed_precision != "no")

    def _loaders(self) -> list[Any]:
        return prepared_loaders(self._accelerator)

    def _own_core(self) -> Core:
        return self._core

    def _log(self, log: Callable[..., None], /, values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        log(self._feed.added_to(values), *args, **kwargs)

    def _track(self) -> None:
        trackers = self._accelerator.trackers
        figures = trackers and self._feed.own_row(self._steps)
        if not figures or not self._accelerator.is_main_process:
            return
        for tracker in trackers:
            if tracker.name == "wandb":
                # wandb drops what is logged for an earlier step, so the user's next call commits these.
                tracker.log(figures, commit=False)
            else:
                tracker.log(figures, step=self._steps)


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    from accelerate.optimizer import AcceleratedOptimizer

    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
