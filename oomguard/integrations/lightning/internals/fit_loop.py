"""This module holds the private API behind `fit`: its loader, its progress, and how it restarts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

from oomguard.integrations.lightning.internals.steps import module_of
from oomguard.patching import patched, routed

Edge = Literal["start", "end"]

_SUMS = ("value", "cumulated_batch_size")


class FitLoop:
    """This class reads and sets the progress of one Trainer's fit loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        # By epoch, the saved sums that `self.log` has not continued from yet.
        self._sums: dict[int, dict[str, Any]] = {}

    # Following the run.

    def reading_through(self, stand_in: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Have training read from `stand_in(combined_loader)`, below Lightning's own prefetching."""
        module, setup_data = module_of(self._trainer, "loops.fit_loop"), self._fit.setup_data
        select = module._select_data_fetcher

        def select_fetcher(*args: Any) -> Any:
            fetcher = select(*args)
            fetcher.setup = lambda loader: type(fetcher).setup(fetcher, stand_in(loader))
            return fetcher

        def set_up() -> None:
            # It builds the fetcher and starts the first epoch's iterator in one go.
            with patched(module, "_select_data_fetcher", select_fetcher):
                setup_data()

        return patched(self._fit, "setup_data", set_up)

    def before_validation(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `action` before each validation. Any hook would run after the loaders have drawn seeds."""
        run = self._epoch.val_loop.run

        def act_and_run() -> Any:
            action()
            return run()

        return patched(self._epoch.val_loop, "run", act_and_run)

    @contextmanager
    def before_epoch_hooks(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` before the hooks at each epoch's start and end, once `edge` says which it is."""

        def count_and_act(count: Callable[[], None]) -> None:
            count()
            action()

        epochs = self._fit.epoch_progress
        with (
            routed(epochs, "increment_ready", count_and_act),
            routed(epochs, "increment_processed", count_and_act),
        ):
            yield

    @staticmethod
    def may_prefetch(loader: Any) -> bool:
        return math.inf in loader.limits

    @property
    def step_fetches(self) -> bool:
        return not hasattr(self._fit._data_fetcher, "batches")

    @property
    def prefetched(self) -> int:
        return len(self._fit._data_fetcher.batches)

    @property
    def is_in_epoch(self) -> bool:
        """False in the hooks at an epoch's start and end."""
        epochs = self._fit.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    @property
    def edge(self) -> Edge | None:
        """Whether the hooks at an epoch's start are running, or those at its end."""
        epochs = self._fit.epoch_progress.total
        if epochs.ready > epochs.started:
            return "start"
        return "end" if epochs.processed > epochs.completed else None

    @property
    def batches(self) -> Any:
        """How many of this epoch's batches are `ready`, `started`, `processed` and `completed`."""
        return self._epoch.batch_progress.current

    @property
    def is_last_batch(self) -> bool:
        return bool(self._epoch.batch_progress.is_last_batch)

    @property
    def loaders(self) -> list[Any]:
        """The loaders of the loop that is running."""
        combined = self._trainer._active_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    # Saving.

    def leave_evaluation_mode(self) -> None:
        self._epoch.val_loop._on_evaluation_model_train()

    def dump(self, redo_batch: bool, batches_done: int) -> dict[str, Any]:
        """Return Lightning's checkpoint, with this many of the epoch's batches counted, and each wholly."""
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for stage in ("ready", "started", "processed", "completed"):
            excess = progress["current"][stage] - batches_done
            progress["current"][stage] -= excess
            progress["total"][stage] -= excess
        progress["is_last_batch"] &= not redo_batch
        for epochs in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            if self.edge is not None:  # It counts as under way, since its hooks must run again.
                epochs.update(started=epochs["ready"], processed=epochs["completed"])
        if self.edge == "start":  # The counts are still those of the epoch before.
            progress.update(current=dict.fromkeys(progress["current"], 0), is_last_batch=False)
        return checkpoint

    def unsaved(self, epoch_is_over: bool, may_sync: bool) -> dict[str, Any]:
        """Return the state that a schedule may depend on, and that Lightning's checkpoint leaves out.

        Computing the epoch's metrics may take collectives. Unless `may_sync`, the last batch's stand in.
        """
        results, validation = self._epoch._results, self._epoch.val_loop._combined_loader
        metrics = dict(self._trainer._logger_connector._callback_metrics)
        if epoch_is_over:
            with suppress(torch.OutOfMemoryError):  # Computing them may be what has stopped the run.
                metrics |= (
                    results.metrics(on_step=False)["callback"] if may_sync else self._last_logged_for_epoch()
                )
        sums = {
            key: {name: getattr(metric, name) for name in _SUMS if hasattr(metric, name)}
            for key, metric in results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        return {
            "loader_epoch": self._fit._last_train_dl_reload_epoch,
            "validation_workers": [
                getattr(loader, "_iterator", None) is not None
                for loader in (() if validation is None else validation.flattened)
            ],
            "metrics": metrics,
            "sums": sums | self._sums.get(self._trainer.current_epoch, {}),
        }

    def monitors_an_epoch_metric(self) -> bool:
        """Whether a scheduler or a callback goes by a value that training logs for the whole epoch."""
        watchers = (*self._trainer.lr_scheduler_configs, *self._trainer.callbacks)
        return any(getattr(one, "monitor", None) in list(self._last_logged_for_epoch()) for one in watchers)

    def _last_logged_for_epoch(self) -> dict[str, Any]:
        results = self._epoch._results
        return {
            name: metric._forward_cache
            for _, metric in results.valid_items()
            if metric.meta.on_epoch
            for name in results._forked_name(metric, on_step=False)
        }

    # Restarting.

    @staticmethod
    def drop_loader_states(checkpoint: dict[str, Any]) -> None:
        """The loaders' saved states are past the batch that failed, and Lightning would load them."""
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def reload(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the state of the schedulers and the callbacks again."""
        trainer = self._trainer
        for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(saved)
        module_of(trainer, "trainer.call")._call_callbacks_load_state_dict(trainer, checkpoint)

    @contextmanager
    def restarting(self, resume: Callable[[], None], edge: Edge | None) -> Iterator[None]:
        """Enter this from `on_train_start`. The epoch starts as any other, but keeps its progress.

        `resume` is called after the epoch's hooks, in place of opening the loader. Lightning's own restart
        skips those hooks, and the validation and plateau schedulers that are due.
        """
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()
        self._fit._resuming_from_checkpoint = True  # Or it would open the loader again.
        for epochs in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            epochs.ready -= 1
            epochs.started -= 1

        def start(fetcher: Any) -> None:
            once.close()
            resume()

        with ExitStack() as once:
            if edge != "start":
                once.enter_context(patched(self._epoch, "reset", lambda: None))
            once.enter_context(patched(self._epoch, "on_run_start", start))
            yield

    def open_loader(self, stand_in: Callable[[Any], Any], drop_first: bool) -> None:
        fetcher, loader = self._fit._data_fetcher, self._fit._combined_loader
        loader.reset()  # Setting the data up has started the workers.
        type(fetcher).setup(fetcher, stand_in(loader))
        iter(fetcher)
        if drop_first:
            next(fetcher)
            fetcher.fetched -= 1
        self._epoch.on_run_start(fetcher)

    def finish_batch(self) -> None:
        """Validate if that is due, and step the schedulers that wait for it."""
        self._epoch.on_advance_end(self._fit._data_fetcher)

    def restore(self, unsaved: Mapping[str, Any]) -> None:
        trainer, validation = self._trainer, self._epoch.val_loop
        self._fit._last_train_dl_reload_epoch = unsaved["loader_epoch"]
        device = trainer.strategy.root_device
        metrics = {name: value.to(device) for name, value in unsaved["metrics"].items() if value is not None}
        trainer._logger_connector._callback_metrics.update(metrics)
        if any(unsaved["validation_workers"]):
            trainer.validating = True
            validation.setup_data()
            trainer.training = True
            loaders = zip(validation._combined_loader.flattened, unsaved["validation_workers"], strict=False)
            for loader in (loader for loader, was_started in loaders if was_started):
                iter(loader)  # Persistent workers draw a seed only when they start.

    def continuing_sums(self, unsaved: Mapping[str, Any], hold_first: bool) -> AbstractContextManager[None]:
        """Have `self.log(on_epoch=True)` continue from the saved sums, which may hold the first batch."""
        results, update = self._epoch._results, self._epoch._results.update_metrics
        self._sums = {self._trainer.current_epoch: dict(unsaved["sums"])}

        def continue_sum(key: str, value: Any, batch_size: int) -> None:
            saved = self._sums.get(self._trainer.current_epoch, {}).pop(key, {})
            if hold_first:
                update(key, value, batch_size)
            for name, total in saved.items():
                setattr(results[key], name, total.to(value.device))
            if not hold_first:
                update(key, value, batch_size)

        return patched(results, "update_metrics", continue_sum)
