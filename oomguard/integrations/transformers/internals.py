"""Every use of the Trainer's private API is here. `test_transformers_contract.py` pins it."""

from __future__ import annotations

import copy
import inspect
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from oomguard.diagnostics.recognise import is_oom
from oomguard.host_copies import host_copy
from oomguard.integrations.accelerate.internals import as_main_process
from oomguard.patching import patched, routed
from oomguard.resume.files import TRAINERS_STATE_FILE

_TRL_OFFLOADING = "maybe_activation_offload_context"
_LOADERS = (
    "_move_model_to_device",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
)
_ABOUT_THE_START = ("resume_from_checkpoint", "num_update_steps_per_epoch")

Progress = tuple[int, int]  # An epoch, and how many of its optimizer steps have been made.
Paged = Callable[[str, Any], AbstractContextManager[object]]  # Surrounds code that runs once for a batch.


class TrainerInternals:
    """This class calls and patches the private methods of one Transformers Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def prepare(self, inputs: Any, move: Callable[[Callable[[Any], Any], Any], Any], paged: Paged) -> Any:
        """Run `_prepare_inputs`, as `training_step` does first. Subclasses may generate samples there.

        It runs once, on the whole batch. `move(own, data)` takes data to the device, where `own` is the
        Trainer's function for that.
        """
        trainer, own = self._trainer, self._trainer._prepare_input

        def move_whole(data: Any) -> Any:
            with patched(trainer, "_prepare_input", own):  # It calls itself for each field.
                return move(own, data)

        around = paged("the preparation of a batch", inputs) if self._generates_inputs() else nullcontext()
        with around, patched(trainer, "_prepare_input", move_whole):
            return trainer._prepare_inputs(inputs)

    def already_prepared(self, micro_batch: Any) -> AbstractContextManager[None]:
        prepare = self._trainer._prepare_inputs
        return patched(
            self._trainer, "_prepare_inputs", lambda data: data if data is micro_batch else prepare(data)
        )

    def beams(self) -> int:
        """Return the number of beams with which a `Seq2SeqTrainer` generates."""
        given = getattr(self._trainer, "_gen_kwargs", {}).get("num_beams")
        return int(given or self._trainer.model.generation_config.num_beams or 1)

    def trl_offloads_activations(self) -> bool:
        context = getattr(self._trainer, _TRL_OFFLOADING, None)
        return context is not None and not isinstance(context, nullcontext)

    def without_trl_offloading(self) -> AbstractContextManager[None]:
        """Its hooks keep a failed attempt's tensors, and hand each back only once, and only in backward."""
        return patched(self._trainer, _TRL_OFFLOADING, nullcontext())

    def count_items(self, inputs: Any) -> Any:
        """Return an evaluation batch's `num_items_in_batch`, or None. This may run a collective."""
        return self._trainer._get_num_items_in_batch([inputs], self._trainer.args.device)

    def counting_items_within(
        self, context: Callable[[], AbstractContextManager[object]]
    ) -> AbstractContextManager[None]:
        def count(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with context():
                return own(*args, **kwargs)

        return routed(self._trainer, "_get_num_items_in_batch", count)

    def counting_items_as(self, count: Any) -> AbstractContextManager[None]:
        return patched(self._trainer, "_get_num_items_in_batch", lambda batches, device: count)

    @contextmanager
    def loading_through(self, through: Callable[..., Any]) -> Iterator[None]:
        """Route the methods that put weights or optimizer state on the device."""
        with ExitStack() as stack:
            for name in _LOADERS:
                stack.enter_context(routed(self._trainer, name, through))
            stack.enter_context(routed(self._trainer.accelerator, "prepare_model", through))
            yield

    def _generates_inputs(self) -> bool:
        """Whether a subclass does more to a batch than move it, as GRPO's Trainer generates there."""
        return not type(self._trainer)._prepare_inputs.__module__.startswith("transformers.")

    def saving_through(self, through: Callable[..., None]) -> AbstractContextManager[None]:
        """Route the saving of each checkpoint. `through` gets the method and its arguments."""
        return routed(self._trainer, "_save_checkpoint", through)

    def loading_renamed_weights(self, on_failure: Callable[[str], None]) -> AbstractContextManager[None]:
        """Load the weights that a model saves under its older names, as mixtures of experts do.

        The Trainer's resume only warns that they are missing, and trains on from their first values.
        """
        trainer = self._trainer

        def complete(checkpoint: str, warn: Callable[[Any], None], result: Any) -> None:
            if result.missing_keys and result.unexpected_keys and isinstance(trainer.model, PreTrainedModel):
                try:
                    result = _load_by_conversion(trainer.model, checkpoint, result)
                except Exception as error:  # Its class may be the user's, and take other arguments.
                    on_failure(f"{result.missing_keys[0]} and other weights could not be loaded ({error!r}).")
            warn(result)

        def load(original: Callable[..., None], checkpoint: str, *args: Any, **kwargs: Any) -> None:
            with routed(trainer, "_issue_warnings_after_load", complete, checkpoint):
                original(checkpoint, *args, **kwargs)

        return routed(trainer, "_load_from_checkpoint", load)

    def after_loading(self, action: Callable[[str], None]) -> AbstractContextManager[None]:
        """Report the directory of the checkpoint that the run resumes from, which no callback sees."""

        def load(original: Callable[..., None], checkpoint: str | None) -> None:
            original(checkpoint)
            if checkpoint is not None:
                action(checkpoint)

        return routed(self._trainer, "_load_optimizer_and_scheduler", load)

    def starting_at(
        self, choose: Callable[[str | None, int, Progress], Progress]
    ) -> AbstractContextManager[None]:
        """The run starts at `choose(checkpoint, steps in an epoch, the Trainer's choice)`.

        Older versions make that choice in the middle of their loop, and keep it.
        """
        trainer = self._trainer

        def initialize(original: Callable[..., Progress], *args: Any, **kwargs: Any) -> Progress:
            given = inspect.signature(type(trainer)._init_training_state).bind(trainer, *args, **kwargs)
            (epoch, batches), window = original(*args, **kwargs), trainer.args.gradient_accumulation_steps
            checkpoint, length = (given.arguments[name] for name in _ABOUT_THE_START)
            epoch, steps = choose(checkpoint, length, (epoch, batches // window))
            return epoch, steps * window

        is_there = hasattr(trainer, "_init_training_state")
        return routed(trainer, "_init_training_state", initialize) if is_there else nullcontext()

    def without_next_evaluation(self) -> AbstractContextManager[object]:
        once = ExitStack()
        once.enter_context(patched(self._trainer, "_evaluate", lambda *_, **__: once.close()))
        return once

    def persistent_loaders(self) -> dict[str, Any]:
        """Return torch's loaders inside those that the Trainer keeps, if their workers outlast a pass."""
        kept = {f"eval {key}": one for key, one in getattr(self._trainer, "_eval_dataloaders", {}).items()}
        kept["train"] = self._trainer.callback_handler.train_dataloader
        return {
            name: getattr(one, "base_dataloader", one)
            for name, one in kept.items()
            if getattr(one, "persistent_workers", False)
        }

    def loading_rng_state_through(self, through: Callable[..., None]) -> AbstractContextManager[None]:
        return routed(self._trainer, "_load_rng_state", through)

    def reporting_through(self, through: Callable[..., None]) -> AbstractContextManager[None]:
        """Route the call that logs, evaluates and saves after each step and epoch, as `control` says."""
        return routed(self._trainer, "_maybe_log_save_evaluate", through)

    def without_epochs(self) -> AbstractContextManager[None]:
        """Older versions have no such method, and find each epoch empty instead."""
        return patched(self._trainer, "_run_epoch", lambda *_, **__: None)

    @staticmethod
    def figures_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a call that `reporting_through` routes will log beside the loss."""
        return {"grad_norm": args[1], "learning_rate": kwargs.get("learning_rate")}

    def report(self, epoch: int, grad_norm: Any = None, learning_rate: float | None = None) -> None:
        trainer = self._trainer
        loss = getattr(trainer, "_tr_loss", torch.zeros((), device=trainer.args.device))
        trainer._maybe_log_save_evaluate(
            loss, grad_norm, trainer.model_wrapped, trainer._trial, epoch, None, time.time(), learning_rate
        )

    def unlogged_loss(self, on_oom: Callable[[BaseException], None]) -> tuple[Tensor, int] | None:
        """Return the sum of the losses since the last log, and that log's step. Version 5.0 hides the sum."""
        if (total := getattr(self._trainer, "_tr_loss", None)) is None:
            return None
        try:
            copy = total.clone()
        except RuntimeError as error:
            if not is_oom(error):
                raise
            on_oom(error)
            copy = host_copy(total)
        return copy, self._trainer._globalstep_last_logged

    def restore_unlogged_loss(self, total: Tensor, since: int) -> None:
        trainer = self._trainer
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.copy_(total)
            trainer._globalstep_last_logged = since
            trainer._total_loss_scalar -= float(total)  # `train_loss` is divided by this start's steps.

    @contextmanager
    def saving_alone(self) -> Iterator[None]:
        """Have this rank write a whole checkpoint, as only the first would."""
        with (
            as_main_process(self._trainer.accelerator),
            patched(dist, "get_rank", lambda group=None: 0),  # `save_pretrained` asks for itself.
            patched(self._trainer, "store_flos", lambda: None),  # It takes a collective.
        ):
            yield

    def output_directory(self) -> str:
        return str(self._trainer._get_output_dir(self._trainer._trial))

    def save_checkpoint(self, directory: str) -> str:
        """Write one of the Trainer's usual checkpoints, with all that resuming needs. Returns its path."""
        trainer, state = self._trainer, self._trainer.state
        path, best = os.path.join(directory, f"checkpoint-{state.global_step}"), state.best_model_checkpoint
        with (
            patched(trainer, "_get_output_dir", lambda trial: directory),
            patched(trainer.args, "save_only_model", False),
            patched(trainer.args, "push_to_hub", False),  # The upload would outlast the folder.
        ):
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        if state.best_model_checkpoint != best:  # It names this copy now, which is about to be moved.
            state.best_model_checkpoint = best
            if trainer.args.should_save:
                state.save_to_json(os.path.join(path, TRAINERS_STATE_FILE))
        return path


def _load_by_conversion(model: Any, checkpoint: str, result: Any) -> Any:
    """Load the weights that `result` says are missing, and return what is left of it."""
    options = {"config": copy.deepcopy(model.config), "dtype": model.dtype, "output_loading_info": True}
    converted, report = type(model).from_pretrained(checkpoint, **options)
    found = set(result.missing_keys) - set(report["missing_keys"])
    model.load_state_dict({name: one for name, one in converted.state_dict().items() if name in found}, False)
    return result._replace(
        missing_keys=list(report["missing_keys"]), unexpected_keys=list(report["unexpected_keys"])
    )
