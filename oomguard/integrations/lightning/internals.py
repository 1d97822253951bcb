"""Every use of Lightning's private API is here. `tests/integrations/test_lightning_contract.py` pins it."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.diagnostics.failure import HOOKS_WITHIN
from oomguard.objects import class_names, locals_of
from oomguard.patching import patched, routed
from oomguard.resume.cursor import open_once, was_opened

# It runs the step on a batch or a micro-batch.
StepFunction = Callable[[Any], Any]

_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
_get_hooks = attrgetter(*HOOKS_WITHIN)


class StepInternals:
    """This class reaches into one Trainer's closure, backward pass and logging, for one run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module, self._strategy = trainer, trainer.lightning_module, trainer.strategy
        self._call = module_of(trainer, "trainer.call")
        self._hooks: list[Any] = []
        self._overriders: dict[str, list[object]] = {}

    def overriders(self) -> dict[str, list[object]]:
        """Return the module and callbacks that override each hook around the backward pass and the step."""
        owners = [self._module, *self._trainer.callbacks]
        # Comparing the methods is cheap, and notices a callback or a hook that is added in mid-run.
        if (hooks := list(map(_get_hooks, owners))) != self._hooks:
            self._hooks = hooks
            self._overriders = {
                hook: [one for one in owners if is_overridden(one, hook)] for hook in HOOKS_WITHIN
            }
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
        overriders = self._overriders  # As of this batch's start.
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
        """This is the collection to which `self.log` passes its arguments. It is None while predicting."""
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


# Calling the hooks of a module and of its callbacks.

# Gets a hook's name, the objects that it is called on, and its arguments.
Around = Callable[[str, Sequence[object], Sequence[Any]], AbstractContextManager[object]]

_OWNERS: dict[str, Callable[[Any], Sequence[object]]] = {
    "_call_callback_hooks": lambda trainer: trainer.callbacks,
    "_call_lightning_module_hook": lambda trainer: [trainer.lightning_module],
}
NOT_THE_USERS = ("lightning.", "pytorch_lightning.", "oomguard.")
_AVERAGERS = ("stochastic_weight_avg", "weight_averaging")  # These keep a second model.

# By the Trainer's id, each with the module that is patched for it.
_arounds: dict[int, tuple[Any, Around]] = {}
_lock = threading.Lock()


@contextmanager
def hooks_within(trainer: Any, around: Around) -> Iterator[None]:
    """Call this Trainer's hooks inside `around`. All Trainers share the functions that this patches."""
    call = module_of(trainer, "trainer.call")
    with _lock:
        if not any(patched is call for patched, _ in _arounds.values()):
            vars(call).update(
                {name: partial(_call_hook, getattr(call, name), _OWNERS[name]) for name in _OWNERS}
            )
        _arounds[id(trainer)] = call, around
    try:
        yield
    finally:
        with _lock:
            _arounds.pop(id(trainer), None)
            if not any(patched is call for patched, _ in _arounds.values()):
                vars(call).update({name: getattr(call, name).args[0] for name in _OWNERS})


class RunningHook(NamedTuple):
    """This is a hook that Lightning is calling on a callback or on the module."""

    name: str
    args: Sequence[Any]
    reached: Sequence[Any]  # Those on which it has been called so far. The last has not returned.


def running_hook(trainer: Any, frames: Iterable[FrameType]) -> RunningHook | None:
    """Find the first such call among these frames. That costs a healthy batch nothing."""
    call = vars(module_of(trainer, "trainer.call"))
    for frame in frames:
        if frame.f_globals is call and frame.f_code.co_name in _OWNERS:
            known = locals_of(frame)
            if known["trainer"] is trainer and (name := known["hook_name"]).startswith("on_"):
                owners, owner = owners_of(trainer, name), known.get("callback", trainer.lightning_module)
                last = next(index for index, one in enumerate(owners) if one is owner)
                return RunningHook(name, known["args"], owners[: last + 1])
    return None


def owners_of(trainer: Any, hook: str) -> list[Any]:
    """Return the callbacks and the module, in the order in which Lightning calls this hook on them."""
    late = [one for one in trainer.callbacks if hook == "on_train_epoch_end" and monitors(one)]
    return [*(one for one in trainer.callbacks if one not in late), trainer.lightning_module, *late]


def monitors(owner: object) -> bool:
    return not class_names(owner).isdisjoint({"Checkpoint", "EarlyStopping"})


def key_of(owner: Any) -> str:
    """Return a name for a callback or the module that is the same in every start of a job."""
    return "module" if isinstance(owner, nn.Module) else str(owner.state_key)


@contextmanager
def muted(trainer: Any, hook: str, keys: Collection[str]) -> Iterator[None]:
    """Leave the hook out for these owners, and for a progress bar, which has not seen the stage begin."""
    with ExitStack() as stack:
        for owner in owners_of(trainer, hook):
            if key_of(owner) in keys or "ProgressBar" in class_names(owner):
                stack.enter_context(patched(owner, hook, lambda *_, **__: None))
        yield


def call_hook(trainer: Any, hook: str, *args: Any) -> None:
    for function in _OWNERS:
        getattr(module_of(trainer, "trainer.call"), function)(trainer, hook, *args)


def may_allocate(hook: Any) -> bool:
    """This is False for Lightning's empty hooks, and for its progress bars and the like."""
    origin = getattr(hook, "__module__", None) or ""
    return callable(hook) and (not origin.startswith(NOT_THE_USERS) or origin.endswith(_AVERAGERS))


def _call_hook(
    original: Callable[..., Any], owners: Any, trainer: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    if (entry := _arounds.get(id(trainer))) is None:
        return original(trainer, name, *args, **kwargs)
    with entry[1](name, owners(trainer), args):
        return original(trainer, name, *args, **kwargs)


# The results to which `self.log` writes, and a metric's step value.


def step_value(metric: Any) -> Any:
    """Return a torchmetrics object's last result, which is what Lightning logs for it on a step."""
    return metric._forward_cache


def with_step_value(metric: Any, value: Any) -> AbstractContextManager[None]:
    return patched(metric, "_forward_cache", value)


def empty_like(results: Any) -> Any:
    """Return a collection for the same batch that holds nothing yet."""
    empty = type(results)(results.training)
    vars(empty).update({name: getattr(results, name) for name in ("batch", "batch_size", "dataloader_idx")})
    return empty


@contextmanager
def passing_for_filled(results: Any) -> Iterator[None]:
    """Lightning reads no metrics from a collection that is empty, as it is until the first batch ends."""
    kind: type = type(results)
    results.__class__ = _always_true(kind)
    try:
        yield
    finally:
        results.__class__ = kind


@cache
def _always_true(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__bool__": lambda _: True})


def forget(trainer: Any, hook: str, name: str, keys: Sequence[str]) -> None:
    """Remove a logged name, whose last value Lightning would otherwise pass on again and again."""
    trainer._results.pop(f"{hook}.{name}", None)
    for metrics in (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics):
        for key in keys:
            metrics.pop(key, None)


# The values that `self.log` adds up over a training epoch.

_SUMS = ("value", "cumulated_batch_size")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")


class EpochSums:
    """This saves those values, which Lightning does not, and has a resumed epoch continue from them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._waiting: dict[str, Any] = {}  # Saved sums that `self.log` has not continued from yet.

    def describe(self) -> Callable[[], dict[str, Any]]:
        """Lightning replaces these tensors and never writes to them, so they need no copy."""
        logged = [
            (key, one.meta, one.is_tensor and (one.value, vars(one).get("cumulated_batch_size")))
            for key, one in self._results.items()
            if one.meta.on_epoch and not one.has_reset
        ]
        waiting = self._waiting.copy()
        return lambda: {key: _as_data(meta, sums or ()) for key, meta, sums in logged} | waiting

    @contextmanager
    def continuing(self, saved: Mapping[str, Any], holds_first: bool) -> Iterator[None]:
        """Enter this for the rest of the epoch. With `holds_first`, the sums hold its next batch already."""

        def update(original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
            if not holds_first:
                self._continue(key, value.device)
            original(key, value, batch_size)
            self._continue(key, value.device)

        self._waiting = dict(saved)
        with routed(self._results, "update_metrics", update):
            yield

    @contextmanager
    def with_those_not_logged_again(self) -> Iterator[None]:
        """Enter this for the epoch's end, so that it computes, logs and resets them too."""
        module, added = self._trainer.lightning_module, []
        modules = dict(module.named_modules())
        for key, saved in list(self._waiting.items()):
            options = dict(saved.get("options", {}))
            is_metric = "value" not in saved
            value = (
                modules.get(options.get("metric_attribute"))
                if is_metric
                else saved["value"].to(module.device)
            )
            if options and value is not None and key not in self._results:
                reduce = self._trainer.strategy.reduce
                self._results.log(value=value, on_epoch=True, batch_size=1, sync_dist_fn=reduce, **options)
                self._waiting[key] = saved
                self._continue(key, module.device)
                added.append(key)
        self._waiting = {}
        yield
        for key in added:  # The user's own call may have options that are not saved.
            del self._results[key]

    def _continue(self, key: str, device: torch.device) -> None:
        saved = self._waiting.pop(key, {})
        for name in saved.keys() & _SUMS:
            setattr(self._results[key], name, saved[name].to(device))


def logged_metrics(trainer: Any) -> set[int]:
    """Return the ids of the torchmetrics objects that the running loop will reset at its end."""
    return {id(one.value) for one in (trainer._results or {}).values() if not one.is_tensor}


def _as_data(meta: Any, sums: tuple[Any, ...]) -> dict[str, Any]:
    kinds = {"max": meta.is_max_reduction, "min": meta.is_min_reduction, "sum": meta.is_sum_reduction}
    reduction = next(filter(kinds.get, kinds), "mean")
    sync = {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    options = {name: getattr(meta, name) for name in _OPTIONS} | sync | {"reduce_fx": reduction}
    totals = {name: total.detach() for name, total in zip(_SUMS, sums, strict=False) if total is not None}
    return totals | {"options": options}


# The loop of `fit`: its loader, its progress, and how it restarts.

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
        """Do the same for a batch. It is "ready" before its first hook and "completed" after its last."""
        return routed(self._epoch.batch_progress, f"increment_{count}", _act_last, action)

    def after_schedulers(self, action: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `action` once the schedulers that wait for no metric have stepped, as after each batch."""

        def update(original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
            original(interval, update_plateau_schedulers)
            if not update_plateau_schedulers and (interval == "epoch" or not self.has_had_all_batches):
                action()

        return routed(self._epoch, "update_lr_schedulers", update)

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
        """This counts the batches that the loop has been handed in this epoch."""
        return int(self._fit._data_fetcher.fetched) - self.prefetched

    @property
    def batches(self) -> Any:
        """This counts the epoch's batches that are `ready`, `started`, `processed` and `completed`."""
        return self._epoch.batch_progress.current

    @property
    def batches_processed(self) -> int:
        """This counts those of all epochs."""
        return int(self._epoch.batch_progress.total.processed)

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
        """These are the loaders of the loop that is running."""
        combined = self._trainer._active_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    # Saving.

    def leave_evaluation_mode(self) -> None:
        self._epoch.val_loop._on_evaluation_model_train()

    def dump(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._trainer._checkpoint_connector.dump_checkpoint(False)
        return checkpoint

    def progress(self) -> dict[str, int]:
        """Return the epoch, and how many batches have been trained on, in it and in all."""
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
            "validation_workers": [] if validation is None else list(map(was_opened, validation.flattened)),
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
                open_once(loader, device)


def _act_first(action: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    action()
    return original(*args, **kwargs)


def _act_last(action: Callable[[], None], original: Callable[..., None], *args: Any) -> None:
    original(*args)
    action()


def _unless_among(paths: Collection[str], should_remove: Callable[..., bool], *args: Any) -> bool:
    return args[1] not in paths and should_remove(*args)


# The launcher behind `ddp_spawn`, `ddp_fork` and `ddp_notebook`.


def has_workers(trainer: Any) -> bool:
    """Whether the Trainer runs copies of itself, and waits for them in the process that called it."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def add_to_results(trainer: Any, value: object) -> None:
    """Call this in a worker. The parent unpickles the first worker's `value` once all have ended well."""
    launcher = trainer.strategy.launcher
    results = launcher.get_extra_results
    launcher.get_extra_results = lambda trainer: results(trainer) | {"oomguard": value}
