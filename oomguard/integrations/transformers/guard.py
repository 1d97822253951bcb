"""`guard_trainer` routes a Transformers Trainer's `train`, `evaluate` and `predict` through the core."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import ProgressCallback, Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled
from typing_extensions import Unpack

from oomguard.diagnostics.diagnosis import TRAINER
from oomguard.diagnostics.report import next_row, status
from oomguard.distributed.unsupported import refuse, refuse_unsupported_accelerator
from oomguard.engine.stopping import ErrorExplainer
from oomguard.integrations.accelerate.guard import inner_optimizer
from oomguard.integrations.accelerate.loaders import protect_transfers
from oomguard.integrations.runs import BaseRun, GuardOfRuns, size_of
from oomguard.integrations.transformers.checkpoints import TrainerAdapter, is_users_hook
from oomguard.integrations.transformers.internals import TrainerInternals
from oomguard.integrations.transformers.steps import PredictionStep, TrainingStep, collecting_for, refuse_step
from oomguard.options import GivenOptions, Options, is_url
from oomguard.patching import patched, route
from oomguard.resume.files import local_folder

GUARDED_METHODS = ("train", "evaluate", "predict")
_TRL_OFFLOADING_IS_OFF = (
    "TRL's `activation_offloading` is off while the guard runs, because a step cannot be repeated under it. "
    'The guard\'s own remedies, of which "offload" does the same job, come on when memory runs short.'
)


def guard_trainer(trainer: Trainer, **options: Unpack[GivenOptions]) -> TrainerGuard:
    """Let this Trainer's `train`, `evaluate` and `predict` survive running out of memory.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass.
        **options: See `docs/reference.md`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"`guard_trainer` takes a transformers.Trainer, and got a {type(trainer).__name__}. For "
            "Lightning's Trainer, add `oomguard.OOMGuard()` to its callbacks."
        )
    if has_guard(trainer):
        raise ValueError("This Trainer has a guard already. Call `guard_trainer` once for each Trainer.")
    guard = TrainerGuard(trainer, Options.parse(options))
    for name in GUARDED_METHODS:
        setattr(trainer, name, guard.guarded(name, getattr(trainer, name)))
    return guard


def has_guard(trainer: Trainer) -> bool:
    return isinstance(getattr(getattr(trainer.train, "func", None), "__self__", None), TrainerGuard)


class TrainerRun(BaseRun):
    """This routes one call of `train`, `evaluate` or `predict` through the core."""

    _FRAMEWORK = TRAINER
    adapter: TrainerAdapter

    def __init__(self, trainer: Any, guard: GuardOfRuns[TrainerRun], training: bool) -> None:
        _refuse_unsupported(trainer)
        super().__init__(guard, trainer.args.device, trainer.accelerator.mixed_precision != "no")
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self.adapter = TrainerAdapter(trainer, guard, self._journal, self._options, training)
        self._prediction = PredictionStep(trainer, self.core, self.paged_if_risky)
        self._optimizer: Any = None
        self._status = ""  # What the progress bar shows.
        self._batch_size = (1, 1)  # Of the last batch: its elements, and the most in one row.
        self._route(trainer, "prediction_step", self._prediction_step)
        self._patches.enter_context(collecting_for(self.core))
        if self._device.type == "cuda":
            self._page_what_runs_once()
        self._patches.callback(protect_transfers(self.adapter.loaders, self.core))
        self._patches.enter_context(self._internals.counting_items_within(self._bookkeeping))
        if training:
            self._patch_training()

    def _page_what_runs_once(self) -> None:
        trainer, enter = self._trainer, self._patches.enter_context
        enter(self._internals.loading_through(partial(self._call_paged, "the loading of the model")))
        self._route(trainer.callback_handler, "call_event", self._event)
        if trainer.compute_metrics is not None:
            paged = partial(self._call_paged, "`compute_metrics`", trainer.compute_metrics)
            enter(patched(trainer, "compute_metrics", paged))
        if (preprocess := trainer.preprocess_logits_for_metrics) is not None:
            enter(patched(trainer, "preprocess_logits_for_metrics", partial(self._preprocess, preprocess)))

    def _event(self, call: Callable[..., Any], event: str, /, *args: Any, **kwargs: Any) -> Any:
        hooks = (getattr(callback, event, None) for callback in self._trainer.callback_handler.callbacks)
        if not any(map(is_users_hook, hooks)):
            return call(event, *args, **kwargs)
        place, is_frequent = f"`{event}`", "step" in event or event == "on_log"
        with self.paged_for_size(place, *self._batch_size) if is_frequent else self.paged(place):
            return call(event, *args, **kwargs)

    def _preprocess(self, preprocess: Callable[..., Any], logits: Any, labels: Any) -> Any:
        with self.paged_if_risky("`preprocess_logits_for_metrics`", logits):
            return preprocess(logits, labels)

    def _patch_training(self) -> None:
        self._patches.enter_context(self.adapter.following())
        self._patches.enter_context(TrainingStep(self._trainer, self.core, self.paged_if_risky).installed())
        self._route(self._trainer, "training_step", self._training_step)
        self._route(self._trainer, "log", self._log)
        self._route(self._trainer.accelerator, "clip_grad_norm_", self._clip)
        if self._internals.trl_offloads_activations():
            self._patches.enter_context(self._internals.without_trl_offloading())
            self._journal.warn_once(_TRL_OFFLOADING_IS_OFF)

    def _prediction_step(
        self, step: Callable[..., Any], /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.adapter.check_host_in_evaluation(inputs)
        return self._prediction.run(step, model, inputs, *args, **kwargs)

    def _training_step(
        self, outermost: Callable[..., Tensor], /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        trainer, core = self._trainer, self.core()
        self.adapter.before_training(inputs)
        if self._device.type == "cuda":
            self._batch_size = size_of(inputs)[:2]
        if trainer.optimizer is not self._optimizer:
            self._optimizer = trainer.optimizer
            core.model_index.optimizers = [inner_optimizer(trainer.optimizer)]
            self._route(trainer.optimizer, "step", self._optimizer_step)
        loss = outermost(model, inputs, *args, **kwargs)
        if core.batches_trained == 0 and self._has_gradients():
            refuse_step(type(trainer), "runs its backward pass out of the guard's sight")
        if (words := status(self._journal)) != self._status:
            self._show_on_bar(words)
        return loss

    def _show_on_bar(self, words: str) -> None:
        self._status = words
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.set_postfix_str(words and f"oomguard: {words}", refresh=False)

    def _optimizer_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scaler = self._trainer.accelerator.scaler
        if scaler is not None and not self._has_gradients():
            return None  # The window was skipped, and the scaler would raise at having nothing to check.
        return self.core().step(inner_optimizer(self._optimizer), scaler, partial(step, *args, **kwargs))

    def _clip(
        self, clip: Callable[..., Any], parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        core, accelerator, parameters = self.core(), self._trainer.accelerator, list(parameters)
        trained = any(one.grad is not None for one in parameters)
        is_sharded = set(map(type, parameters)) != {nn.Parameter} and any(
            type(one) is not nn.Parameter and one.grad is not None for one in parameters
        )
        # Accelerate has its own ways to only measure the norm, and to take it over shards.
        if trained and (max_norm == math.inf or is_sharded):
            return core.in_place(partial(clip, parameters, max_norm, norm_type))
        if trained and accelerator.scaler is not None:
            core.step(inner_optimizer(self._optimizer), accelerator.scaler, accelerator.unscale_gradients)
        return core.clip_grad_norm_(parameters, max_norm, norm_type)

    def _log(self, log: Callable[..., None], /, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(next_row(self._journal))
        log(logs, *args, **kwargs)

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.core().model_index.parameters())


class TrainerGuard(GuardOfRuns[TrainerRun]):
    """This is what `guard_trainer` returns. It wraps three methods, and patches more only while they run."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        if options.enabled:
            _refuse_unsupported(trainer)
        self._trainer = trainer
        self._prepare(options)

    def guarded(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap one of the Trainer's `GUARDED_METHODS`."""
        is_training = name == "train" and self._options.enabled
        return route(method, self._train) if is_training else route(method, self._call, False)

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The Trainer resumes only from a local folder, so it gets a copy of a checkpoint at a URL."""
        checkpoint = args[0] if args else kwargs.get("resume_from_checkpoint")
        if not isinstance(checkpoint, str) or not is_url(checkpoint):
            return self._call(True, train, *args, **kwargs)
        kwargs.pop("resume_from_checkpoint", None)
        with local_folder(checkpoint) as folder:
            resume = partial(self._resume_from, checkpoint, train)
            return self._call(True, resume, folder, *args[1:], **kwargs)

    def _resume_from(self, url: str, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self._run is not None
        self._run.adapter.resumed_from = url  # Its local copy does not outlast the run.
        return train(*args, **kwargs)

    def _call(self, training: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._run is not None or not self._options.enabled:  # The first is an evaluation during training.
            return method(*args, **kwargs)
        run = self._run = TrainerRun(self._trainer, self, training)
        try:
            with ErrorExplainer(run.stop_behind):
                return method(*args, **kwargs)
        except BaseException as error:
            self._journal.died(error)
            raise
        finally:
            self._end_run(reports=self._trainer.is_world_process_zero())


def _refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled:
        refuse("DeepSpeed")
    refuse_unsupported_accelerator(trainer.accelerator)
    if args.n_gpu > 1:
        refuse("DataParallel (the Trainer's default with several GPUs, unless `torchrun` starts it)")
    if is_sagemaker_mp_enabled():
        refuse("SageMaker's model parallelism")
    if args.optim in ("lomo", "adalomo"):
        refuse("LOMO, which steps during the backward pass")
    if args.auto_find_batch_size:
        raise ValueError(
            "auto_find_batch_size=True restarts training with a smaller batch, which changes the result. "
            "The guard does its job without that, so turn it off."
        )
