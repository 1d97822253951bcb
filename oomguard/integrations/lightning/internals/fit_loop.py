"""This module holds the private API behind `fit`: its loader, its progress, and how it restarts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from oomguard.integrations.lightning.internals.steps import module_of
from oomguard.patching import patched, routed

_COUNTS = ("ready", "started", "processed", "completed")


class FitLoop:
    """This class reads and sets the progress of one Trainer's fit loop."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = self._fit.epoch_loop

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
        return routed(self._epoch.val_loop, "run", _act_first, action)

    def before_backward(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        return routed(self._trainer.strategy, "backward", _act_first, action)

    def on_epoch(self, count: str, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `action` when an epoch has become "ready", "started", "processed" or "completed"."""
        return routed(self._fit.epoch_progress, f"increment_{count}", _act_last, action)

    def on_batch(self, count: str, action: Callable[[], None]) -> AbstractContextManager[None]:
        """The same for a batch. It is "ready" before its first hook, and "processed" before its last."""
        return routed(self._epoch.batch_progress, f"increment_{count}", _act_last, action)

    def after_batch(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `action` after the validation and the schedulers that follow a batch."""
        return routed(self._epoch, "on_advance_end", _act_last, action)

    def seeing_outputs(self, see: Callable[[Any], None]) -> AbstractContextManager[None]:
        def run(original: Callable[..., Any], *args: Any) -> Any:
            see(outputs := original(*args))
            return outputs

        is_automatic = self._trainer.lightning_module.automatic_optimization
        return routed(
            self._epoch.automatic_optimization if is_automatic else self._epoch.manual_optimization,
            "run",
            run,
        )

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
    def fetched(self) -> int:
        """How many of this epoch's batches the loop has been handed."""
        return int(self._fit._data_fetcher.fetched) - self.prefetched

    @property
    def batches(self) -> Any:
        """How many of this epoch's batches are `ready`, `started`, `processed` and `completed`."""
        return self._epoch.batch_progress.current

    @property
    def is_last_batch(self) -> bool:
        return bool(self._epoch.batch_progress.is_last_batch)

    @property
    def has_had_all_batches(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def is_done(self) -> bool:
        return bool(self._fit.done)

    @property
    def loaders(self) -> list[Any]:
        """The loaders of the loop that is running."""
        combined = self._trainer._active_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    # Saving.

    def leave_evaluation_mode(self) -> None:
        self._epoch.val_loop._on_evaluation_model_train()

    def dump(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        return checkpoint

    def progress(self) -> dict[str, int]:
        """The epoch, and how many batches have been trained on, in it and in all."""
        batches = self._epoch.batch_progress
        return {
            "epoch": self._trainer.current_epoch,
            "current": batches.current.processed,
            "total": batches.total.processed,
            "is_last_batch": batches.is_last_batch,
        }

    @staticmethod
    def set_progress(checkpoint: dict[str, Any], progress: Mapping[str, int]) -> None:
        """Have the checkpoint count that epoch as under way, and those batches as wholly done."""
        loop, epoch = checkpoint["loops"]["fit_loop"], progress["epoch"]
        for counts in loop["epoch_progress"].values():
            counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
        batches = {kind: dict.fromkeys(_COUNTS, progress[kind]) for kind in ("current", "total")}
        loop["epoch_loop.batch_progress"].update(batches, is_last_batch=progress["is_last_batch"])

    def unsaved(self) -> dict[str, Any]:
        """Return the state that a schedule may depend on, and that Lightning's checkpoint leaves out."""
        validation = self._epoch.val_loop._combined_loader
        return {
            "loader_epoch": self._fit._last_train_dl_reload_epoch,
            "validation_workers": [
                getattr(loader, "_iterator", None) is not None
                for loader in (() if validation is None else validation.flattened)
            ],
            "metrics": dict(self._trainer._logger_connector._callback_metrics),
        }

    # Restarting.

    @staticmethod
    def drop_loader_states(checkpoint: dict[str, Any]) -> None:
        """The loaders' saved states are past the batch that failed, and Lightning would load them."""
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    @staticmethod
    def never_deleting(saver: Any, paths: Collection[str]) -> AbstractContextManager[None]:
        """Have this `ModelCheckpoint` leave these files alone when it has better ones."""
        return routed(saver, "_should_remove_checkpoint", _unless_among, paths)

    def reload(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the state of the schedulers and the callbacks again."""
        trainer = self._trainer
        for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(saved)
        module_of(trainer, "trainer.call")._call_callbacks_load_state_dict(trainer, checkpoint)

    @contextmanager
    def restarting(
        self, before_epoch: Callable[[], None], resume: Callable[[], None], is_new_epoch: bool
    ) -> Iterator[None]:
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
            if not is_new_epoch:
                once.enter_context(patched(self._epoch, "reset", lambda: None))
            once.enter_context(routed(self._fit, "on_advance_start", _act_first, before_epoch))
            once.enter_context(patched(self._epoch, "on_run_start", start))
            yield

    def open_loader(self, stand_in: Callable[[Any], Any], takes_first: bool) -> Any:
        """Return the first batch, if it is to be taken out."""
        fetcher, loader, first = self._fit._data_fetcher, self._fit._combined_loader, None
        loader.reset()  # Setting the data up has started the workers.
        type(fetcher).setup(fetcher, stand_in(loader))
        iter(fetcher)
        if takes_first and (fetched := next(fetcher, None)) is not None:
            first, fetcher.fetched = fetched[0], fetcher.fetched - 1
        self._epoch.on_run_start(fetcher)
        return first

    @contextmanager
    def using(self, batch: Any) -> Iterator[Any]:
        """Yield the batch on its device, for hooks that may log values of it."""
        trainer, logs = self._trainer, self._trainer._logger_connector
        batch = trainer.lightning_module._on_before_batch_transfer(
            trainer.precision_plugin.convert_input(batch)
        )
        logs.on_batch_start(batch := trainer.strategy.batch_to_device(batch))
        yield batch
        logs.on_batch_end()

    def finish_batch(self, validates: bool) -> None:
        """Validate if that is due, and step the schedulers that wait for it."""
        with nullcontext() if validates else patched(self._epoch, "_should_check_val_fx", lambda _: False):
            self._epoch.on_advance_end(self._fit._data_fetcher)

    def finish_epoch(self) -> None:
        """Step the schedulers that wait for the last epoch's end, which follows its checkpoint."""
        epochs = self._fit.epoch_progress.current
        with patched(epochs, "completed", epochs.completed - 1):
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)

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


def _act_first(action: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    action()
    return original(*args, **kwargs)


def _act_last(action: Callable[[], None], original: Callable[..., None], *args: Any) -> None:
    original(*args)
    action()


def _unless_among(paths: Collection[str], should_remove: Callable[..., bool], *args: Any) -> bool:
    return args[1] not in paths and should_remove(*args)
