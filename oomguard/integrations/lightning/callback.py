"""`OOMGuard` is the Lightning callback that recovers from OOMs, and `HostMemoryGuard` only watches the host.

Together they share one watch on host memory, in which the lower limit counts. Either resumes the other's
checkpoint.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.caveats import Caveat
from oomguard.diagnostics.diagnosis import LIGHTNING
from oomguard.diagnostics.report import summary
from oomguard.diagnostics.workers import explain_loader_failure
from oomguard.distributed.spawn import Mailbox, WorkerReport
from oomguard.engine.context import Step
from oomguard.integrations.lightning import internals
from oomguard.integrations.lightning.checkpoints import LightningAdapter
from oomguard.integrations.lightning.run import LightningRun, PlainRun
from oomguard.integrations.runs import GuardOfRuns
from oomguard.log import logger
from oomguard.options import DEFAULT_REMEDIES, Options, Splitter, host_limit
from oomguard.patching import weakly

_UNGUARDED_TRAINING = (
    "oomguard: this module optimizes manually and does not use the guard, so only its evaluation is guarded. "
    "To guard training, take `guard = OOMGuard.of(self)` in `training_step`, and call "
    "`guard.backward(loss_fn, batch)` and `guard.step(optimizer)`."
)
_MISSING_WORKER = Caveat("worker_missing", "A worker ended without passing on what its guard had seen.")


def _installed_callbacks() -> tuple[type, ...]:
    """Return `Callback` from each of Lightning's two namespaces, so that either accepts the guard."""
    names = [name for name in ("pytorch_lightning", "lightning.pytorch") if find_spec(name.partition(".")[0])]
    if not names:
        raise ImportError("This needs Lightning: install `lightning`, or oomguard's `lightning` extra.")
    # Importing a namespace sends both namespaces' messages to its own logger, past the user's settings.
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    users_logger = getattr(shared, "log", None) if sys.modules.keys() & names else None
    callbacks = tuple(import_module(name).Callback for name in names)
    if users_logger is not None:
        vars(shared)["log"] = users_logger
    return callbacks[::-1]


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _installed_callbacks(), {"__module__": __name__})


class StoppingCallback(Callback):
    """This callback passes Lightning's hooks to an adapter. Of several, the first acts for all."""

    _options: Options
    stops_early = False  # Whether its watch on host memory stops early.
    _adapter: LightningAdapter | None = None
    _entries_after_error: Mapping[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapter": None, "_entries_after_error": {}}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_adapter()  # Lightning may have left the last run without calling `teardown`.
        callbacks, self._entries_after_error = _all_of(trainer), {}
        if callbacks and callbacks[0] is self:
            options = [self._options, *(other._options for other in callbacks[1:])]
            limits = [one.host_limit for one in options if one.host_limit is not None]
            limit = min((size for size in limits if isinstance(size, int)), default=next(iter(limits), None))
            given = [one.checkpoint_dir for one in options if one.checkpoint_dir is not None]
            directory = next(filter(None, given), next(iter(given), None))
            stops_early = any(one.stops_early for one in callbacks)
            self._adapter = LightningAdapter(trainer, directory, limit, stops_early)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._entries_after_error if self._adapter is None else self._adapter.entries())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._adapter is not None:
            self._adapter.load(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._adapter is not None:
            self._adapter.training_starts()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._adapter is not None:
            self._adapter.check_host_in_evaluation(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_adapter()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning calls this instead of `teardown`, and before a `ModelCheckpoint` saves for the error.
        if self._options.enabled:
            explain_loader_failure(exception)
        saves = any(getattr(one, "save_on_exception", False) for one in trainer.checkpoint_callbacks)
        if self._adapter is not None and saves:
            self._entries_after_error = self._adapter.entries()
        self._close_adapter()

    def _shared_adapter(self, trainer: Any) -> LightningAdapter:
        adapter = _all_of(trainer)[0]._adapter
        assert adapter is not None
        return adapter

    def _close_adapter(self) -> None:
        adapter, self._adapter = self._adapter, None
        if adapter is not None:
            adapter.close()


def _all_of(trainer: Any) -> list[StoppingCallback]:
    return [one for one in trainer.callbacks if isinstance(one, StoppingCallback) and one._options.enabled]


class OOMGuard(GuardOfRuns[LightningRun], StoppingCallback):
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
        self._mailbox = Mailbox(weakly(self._take_over))

    def __getstate__(self) -> dict[str, Any]:
        kept = {"_learned": self._remedies_state(), "_mailbox": self._mailbox.address}
        return super().__getstate__() | {"_run": None, "_plain_run": None, "_core": None} | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mailbox=Mailbox(weakly(self._take_over), state.get("_mailbox")))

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
        inner = getattr(optimizer, "optimizer", optimizer)
        return run.core().step(inner, None, lambda: optimizer.step(closure))

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, optimizer: Optimizer | None = None
    ) -> Tensor:
        """Use this in place of `self.clip_gradients`. It does not unscale, and returns the norm."""
        run = self._running()
        parameters = list(run.trainer.precision_plugin.main_params(self._one_optimizer(optimizer)))
        return run.core().clip_grad_norm_(parameters, max_norm, norm_type)

    def run(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """Return `fn(batch)`, computed without gradients, in micro-batches if need be."""
        with torch.no_grad():
            outcome = self._running().core().evaluate(Step(fn), batch)
        return None if outcome is None else outcome.output

    # Lightning's hooks.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not self._options.enabled:
            self._plain_run = PlainRun(trainer)
            return
        self._end_run(reports=False)  # Lightning may have left the last run without calling `teardown`.
        self._run = LightningRun(trainer, self)
        super().setup(trainer, pl_module, stage)
        self._run.adapter = self._shared_adapter(trainer)
        self._run.adapter.journal = self._journal
        is_paged = trainer.strategy.root_device.type == "cuda" and "offload" in self._options.remedies
        self._should_warn_unguarded = stage == "fit" and not (pl_module.automatic_optimization or is_paged)
        if internals.has_workers(trainer):
            report = partial(self._report_of_worker, trainer.global_rank)
            internals.add_to_results(trainer, self._mailbox.send_at_exit(report, trainer.num_devices))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._tell_if_training_is_unguarded()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._plain_run = None
        self._end_run(reports=trainer.is_global_zero)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._plain_run = None
        if not self._options.enabled:
            return
        # Lightning calls this instead of `teardown`. Under `ddp_spawn` it does so only in the parent.
        if internals.has_workers(trainer):
            self._mailbox.collect(trainer.num_devices)
        if self._run is not None and trainer.training:
            self._tell_if_training_is_unguarded()
        stop = None if self._run is None else self._run.stop_behind(exception)
        if self._run is None and not internals.has_workers(trainer):
            stop = self._stop_without_run(exception, pl_module, trainer.global_step, LIGHTNING)
        self._journal.died(stop or exception)
        super().on_exception(trainer, pl_module, exception)
        self._end_run(reports=trainer.is_global_zero)
        if stop is not None:
            raise stop from exception

    def _report_of_worker(self, rank: int) -> WorkerReport:
        return WorkerReport(rank, self._journal, self._remedies_state(), self._other_ranks)

    def _take_over(self, reports: list[WorkerReport], is_complete: bool) -> None:
        if reports:
            affected = [one for one in reports if one.journal.revision > self._journal.revision]
            summaries = {one.rank: summary(one.journal) for one in affected}
            self._learned, self._other_ranks = reports[0].learned, {**reports[0].other_ranks, **summaries}
            self._journal.take_over([one.journal for one in reports])
        if not is_complete:
            self._journal.add(_MISSING_WORKER)

    def _running(self) -> LightningRun | PlainRun:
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


class HostMemoryGuard(StoppingCallback):
    """This callback warns as host memory fills, and stops the run with a checkpoint before it is killed.

    Args:
        limit: Bytes, or a size such as "12GiB", for this process and its children. By default, the
            limits of the cgroup, the machine and Ray.
        checkpoint_dir: Where a stop's checkpoint goes. By default, the Trainer's checkpoint directory.
        enabled: False turns it off.
    """

    stops_early = True

    def __init__(
        self,
        limit: int | str | None = None,
        checkpoint_dir: str | os.PathLike[str] | Literal[False] | None = None,
        enabled: bool = True,
    ) -> None:
        given = {"host_limit": host_limit("limit", limit) or "auto", "checkpoint_dir": checkpoint_dir}
        self._options = Options.parse(given | {"enabled": enabled})
