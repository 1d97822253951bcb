"""`OOMGuard` is the Lightning callback that recovers from out-of-memory errors."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from oomguard.caveats import Caveat
from oomguard.integrations.lightning.base import StoppingCallback
from oomguard.integrations.lightning.internals.launcher import has_workers
from oomguard.integrations.lightning.relay import Account, Relay
from oomguard.integrations.lightning.run import PlainRun, Run
from oomguard.integrations.runs import GuardOfRuns
from oomguard.log import logger
from oomguard.options import DEFAULT_REMEDIES, Options, Splitter
from oomguard.patching import weakly
from oomguard.reporting.places import LIGHTNING
from oomguard.reporting.report import summary
from oomguard.step.interface import Step

_UNGUARDED_TRAINING = (
    "oomguard: this module optimizes manually and does not use the guard, so only its evaluation is guarded. "
    "To guard training, take `guard = OOMGuard.of(self)` in `training_step`, and call "
    "`guard.backward(loss_fn, batch)` and `guard.step(optimizer)`."
)
_MISSING_WORKER = Caveat("worker_missing", "A worker ended without passing on what its guard had seen.")


class OOMGuard(GuardOfRuns[Run], StoppingCallback):
    """This callback lets `fit`, `validate`, `test` and `predict` survive running out of memory.

    Args:
        enabled: False turns the guard off. Its methods then make the plain calls.
        remedies: The names of what the guard may do to fit a batch. `docs/remedies.md` describes each.
        micro_batch_size: Never run more samples at once than this.
        min_micro_batch_size: Never split below this.
        grow: Return to larger micro-batches when they fit again.
        weighting: How the micro-batches' losses combine: "auto", "samples", "sum", or a function from a
            batch to its loss's denominator.
        split: An object with `size(batch)` and `cut(batch, start, stop)`, for batches of any layout.
        blocks: Class names or module paths of the blocks to checkpoint. Found automatically if None.
        batch_dim: The dimension of the samples: one for all fields, or one for each.
        strict: By default the guard stops sooner than choose anything that changes the result. False only
            warns. True also stops for the split that `micro_batch_size` asks for, and "verified" also when
            the result would be unchecked.
        wait: Seconds to wait for memory that another process is seen to hold.
        host_limit: The host memory that the run may fill: "auto" for what the system allows, a size, or
            None to leave it unwatched.
        on_failure: "raise", or "skip" to drop a batch that cannot fit.
        checkpoint_dir: Where a checkpoint goes when the run must stop. By default, the Trainer's
            checkpoint directory. False writes none.
    """

    _plain_run: PlainRun | None = None

    def __init__(
        self,
        *,
        enabled: bool = True,
        remedies: Sequence[str] | str = DEFAULT_REMEDIES,
        micro_batch_size: int | None = None,
        min_micro_batch_size: int = 1,
        grow: bool = True,
        weighting: Literal["auto", "samples", "sum"] | Callable[[Any], Any] = "auto",
        split: Splitter | None = None,
        blocks: Sequence[str] | str | None = None,
        batch_dim: int | Sequence[Any] | Mapping[str, Any] = 0,
        strict: bool | Literal["auto", "verified"] = "auto",
        wait: float = 120,
        host_limit: int | str | None = "auto",
        on_failure: Literal["raise", "skip"] = "raise",
        checkpoint_dir: str | os.PathLike[str] | Literal[False] | None = None,
    ) -> None:
        # The options are spelled out because LightningCLI reads them from this signature.
        given = {name: value for name, value in locals().items() if name != "self"}
        self._prepare(Options.parse(given))
        self._should_warn_unguarded = False
        self._relay = Relay(weakly(self._take_over))

    def __getstate__(self) -> dict[str, Any]:
        kept = {"_learned": self._remedies_state(), "_relay": self._relay.address}
        return super().__getstate__() | {"_run": None, "_plain_run": None, "_core": None} | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _relay=Relay(weakly(self._take_over), state.get("_relay")))

    # For a module with manual optimization.

    @classmethod
    def of(cls, module: Any) -> OOMGuard:
        """Return the guard of the Trainer that is running `module`."""
        for callback in module.trainer.callbacks:
            if isinstance(callback, cls):
                return callback
        raise ValueError("This module's Trainer has no guard. Add `OOMGuard()` to its callbacks.")

    def backward(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Use this in place of the forward pass and `manual_backward`. `fn(batch)` returns the loss."""
        run = self._running()
        if run.trainer.lightning_module.automatic_optimization:
            raise ValueError("`backward` is for manual optimization. Return the loss from `training_step`.")
        self._should_warn_unguarded = False
        return run.train(Step(fn), batch)

    def step(self, optimizer: Optimizer | None = None, closure: Callable[[], Any] | None = None) -> Any:
        """Use this in place of `optimizer.step()`, for one of `self.optimizers()`."""
        run = self._running()
        optimizer = self._one_optimizer(optimizer)
        with run.core().stepping(getattr(optimizer, "optimizer", optimizer), None):
            return optimizer.step(closure)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, optimizer: Optimizer | None = None
    ) -> Tensor:
        """Use this in place of `self.clip_gradients`. It does not unscale, and returns the norm."""
        run = self._running()
        parameters = list(run.trainer.precision_plugin.main_params(self._one_optimizer(optimizer)))
        return run.core().clip_grad_norm_(parameters, max_norm, norm_type)

    def run(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Return `fn(batch)`, computed without gradients, in micro-batches if need be."""
        return self._running().infer(fn, batch)

    # Lightning's hooks.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not self._options.enabled:
            self._plain_run = PlainRun(trainer)
            return
        self._end_run(reports=False)  # Lightning may have left the last run without calling `teardown`.
        self._run = Run(trainer, self)
        super().setup(trainer, pl_module, stage)
        self._run.adapter = self._shared_adapter(trainer)
        self._run.adapter.journal = self._journal
        is_paged = trainer.strategy.root_device.type == "cuda" and "offload" in self._options.remedies
        self._should_warn_unguarded = stage == "fit" and not (pl_module.automatic_optimization or is_paged)
        self._relay.send_at_exit(trainer, partial(self._account, trainer.global_rank))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._tell_if_training_is_unguarded()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.core().leaks.epoch_ended()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._plain_run = None
        self._end_run(reports=trainer.is_global_zero)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._plain_run = None
        if not self._options.enabled:
            return
        # Lightning calls this instead of `teardown`. Under `ddp_spawn` it does so only in the parent.
        if has_workers(trainer):
            self._relay.collect(trainer.num_devices)
        if self._run is not None and trainer.training:
            self._tell_if_training_is_unguarded()
        stop = None if self._run is None else self._run.stop_behind(exception)
        if self._run is None and not has_workers(trainer):
            stop = self._stop_without_run(exception, pl_module, trainer.global_step, LIGHTNING)
        self._journal.died(stop or exception)
        super().on_exception(trainer, pl_module, exception)
        self._end_run(reports=trainer.is_global_zero)
        if stop is not None:
            raise stop from exception

    def _account(self, rank: int) -> Account:
        return Account(rank, self._journal, self._remedies_state(), self._other_ranks)

    def _take_over(self, accounts: list[Account], is_complete: bool) -> None:
        if accounts:
            affected = [one for one in accounts if one.journal.revision > self._journal.revision]
            summaries = {one.rank: summary(one.journal) for one in affected}
            self._learned, self._other_ranks = accounts[0].learned, {**accounts[0].other_ranks, **summaries}
            self._journal.take_over([one.journal for one in accounts])
        if not is_complete:
            self._journal.add(_MISSING_WORKER)

    def _running(self) -> Run | PlainRun:
        if (run := self._run or self._plain_run) is None:
            raise RuntimeError("The guard is not in a run. Use it from within the Trainer's steps.")
        return run

    def _one_optimizer(self, optimizer: Optimizer | None) -> Optimizer:
        chosen = optimizer or self._running().trainer.lightning_module.optimizers()
        if isinstance(chosen, list):
            raise ValueError(f"The module has {len(chosen)} optimizers. Say which one, as `optimizer=`.")
        return chosen

    def _tell_if_training_is_unguarded(self) -> None:
        if self._should_warn_unguarded:
            self._should_warn_unguarded = False
            logger.warning(_UNGUARDED_TRAINING)
