"""Runs in the script's own process: gives each Trainer a guard, and pages all other code.

For `oomguard check`, it also holds the script at its first batches, to rehearse.
"""

from __future__ import annotations

import atexit
import inspect
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from oomguard.cli.rehearsal import CheckResult, Rehearsal, line_of, users_line
from oomguard.diagnostics.host_limits import host_budget, why_host_cannot_help
from oomguard.diagnostics.recognise import amounts
from oomguard.engine import disabled
from oomguard.engine.context import Backward, Outcome, Step
from oomguard.engine.core import Core
from oomguard.engine.optimizer_replay import is_replayable
from oomguard.log import logger
from oomguard.objects import class_names
from oomguard.operators import tensors_in
from oomguard.options import Options
from oomguard.paging.page_table import page_table_of
from oomguard.paging.scope import current_pager, paging, paging_paused

T = TypeVar("T")

_LIGHTNING_METHODS = ("fit", "validate", "test", "predict")
_ATTRIBUTE = "_oomguard"  # Of a Trainer: its `id`, and the guard that the command has given it.
_attachment: Attachment | None = None


def catch_up(request: Mapping[str, Any]) -> None:
    """The import hook calls this whenever torch or a Trainer has been imported."""
    global _attachment
    _attachment = _attachment or Attachment(request["options"], request["results"])
    _attachment.patch_trainers()


class Attachment:
    """Patches the Trainers for the life of the process. `results` is a check's folder, and None in a run."""

    def __init__(self, flags: Mapping[str, Any], results: str | None) -> None:
        self._flags, self._options = flags, Options.parse(flags)
        self._check = None if results is None else ScriptCheck(results)
        self._patched: set[type] = set()
        self._said: set[str] = set()
        if self._options.enabled and "offload" in self._options.remedies:
            host_budget.limit(self, self._options.host_limit)
            scope = ExitStack()
            scope.enter_context(paging(self._note_oom))
            atexit.register(scope.close)
        if self._check is None:
            self._restore_backward = replace_method(torch.autograd, "backward", self._first_backward)

    def patch_trainers(self) -> None:
        for module in ("lightning.pytorch", "pytorch_lightning"):
            for name in _LIGHTNING_METHODS if (kind := self._new_trainer_in(module)) else ():
                replace_method(kind, name, self._lightning_call)
        if kind := self._new_trainer_in("transformers.trainer"):
            from oomguard.integrations.transformers.guard import GUARDED_METHODS

            for name in GUARDED_METHODS:
                replace_method(kind, name, partial(self._transformers_call, name))

    def _new_trainer_in(self, module: str) -> type | None:
        kind: type | None = getattr(sys.modules.get(module), "Trainer", None)
        if kind is None or kind in self._patched:
            return None
        self._patched.add(kind)
        return kind

    def _lightning_call(self, method: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        from oomguard.integrations.lightning.callback import OOMGuard

        own = next((one for one in trainer.callbacks if isinstance(one, OOMGuard)), None)
        # The Tuner's search needs its OOMs, and puts the weights back afterwards.
        is_search = any(
            "BatchSizeFinder" in class_names(one) and vars(one).get("_early_exit")
            for one in trainer.callbacks
        )
        with ExitStack() as stack:
            if own is None and not (is_search and self._check is None):
                guard = _guard_of(trainer, lambda: OOMGuard(**self._flags))
                stack.enter_context(_among_callbacks(trainer, guard))
                self._say_who_guards(True, trainer.is_global_zero)
            elif own is not None and own is not vars(trainer).get(_ATTRIBUTE, (None, None))[1]:
                self._say_who_guards(False, trainer.is_global_zero)
            if self._check is not None:
                self._check.prepare_lightning(trainer)
            with paging_paused():
                return method(trainer, *args, **kwargs)

    def _transformers_call(
        self, name: str, method: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        from oomguard.integrations.transformers.guard import TrainerGuard, has_guard

        call: Callable[..., Any] = partial(method, trainer)
        if not has_guard(trainer):
            call = _guard_of(trainer, lambda: TrainerGuard(trainer, self._options)).guarded(name, call)
        self._say_who_guards(not has_guard(trainer), trainer.is_world_process_zero())
        if self._check is not None and name == "train":
            self._check.prepare_transformers(trainer)
        with paging_paused():
            return call(*args, **kwargs)

    def _say_who_guards(self, is_added: bool, is_main_process: bool) -> None:
        if is_added and self._check is not None:
            self._check.note_need_of_command()
        if is_main_process and is_added and self._options.enabled:
            self._say_once("the Trainer has been given a guard.")
        elif is_main_process and self._flags and not is_added:
            self._say_once("the Trainer has a guard already, so the command's options do not apply to it.")

    def _first_backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._restore_backward()
        if not is_in_guard():
            is_paged = current_pager() is not None and torch.cuda.is_initialized()
            state = "is protected by paging alone, which is slow" if is_paged else "cannot be paged here"
            self._say_once(f"the loop at {users_line()} has no guard, and {state}. {faster_way()}")
        backward(*args, **kwargs)

    def _note_oom(self, error: BaseException) -> None:
        if self._check is not None:
            self._check.note_need_of_command()
        logger.warning(
            f"oomguard: out of memory at {users_line()} ({amounts(error)}). Paging tensors to CPU memory, "
            "which leaves the result unchanged."
        )

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.info(f"oomguard: {text}")


def _guard_of(trainer: Any, make: Callable[[], T]) -> T:
    """One guard serves all calls of a Trainer. A copy of the Trainer gets its own."""
    if vars(trainer).get(_ATTRIBUTE, (None, None))[0] != id(trainer):
        vars(trainer)[_ATTRIBUTE] = id(trainer), make()
    guard: T = vars(trainer)[_ATTRIBUTE][1]
    return guard


@contextmanager
def _among_callbacks(trainer: Any, guard: Any) -> Iterator[None]:
    """Add the guard only for the call, since the script may take its callbacks by their index.

    Checkpoint callbacks stay last. If `configure_callbacks` returns a guard, Lightning uses that one instead.
    """
    trainer.callbacks.insert(len(trainer.callbacks) - len(trainer.checkpoint_callbacks), guard)
    try:
        yield
    finally:
        trainer.callbacks[:] = [one for one in trainer.callbacks if one is not guard]


# `oomguard check`.

RESULT_FILE, NEEDS_COMMAND_FILE = "result.json", "needs-command"
_SECONDS_TO_BE_ENDED = 60  # After these, the command must be gone, and the script ends by itself.
_VALIDATION_ENDS = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")


class _HasEvaluated(BaseException):
    """Ends an evaluation that the check itself has begun."""


class ScriptCheck:
    """Takes the place of `Core.train` and `Core.evaluate`, and ends the script before anything trains."""

    def __init__(self, folder: str) -> None:
        self._file, self._result = Path(folder, RESULT_FILE), CheckResult()
        self._has_evaluated = self._is_in_step = self._evaluates_itself = False
        replace_method(Core, "train", self._train)
        replace_method(Core, "evaluate", self._evaluate)
        for name in ("backward", "grad"):
            replace_method(torch.autograd, name, self._differentiate)

    def note_need_of_command(self) -> None:
        """Note that only the command protects the job. Another process may be the one that rehearses."""
        self._file.with_name(NEEDS_COMMAND_FILE).touch()

    def prepare_lightning(self, trainer: Any) -> None:
        trainer.num_sanity_val_steps = 1

    def prepare_transformers(self, trainer: Any) -> None:
        from transformers import TrainerCallback

        def on_train_begin(*_: Any, **__: Any) -> None:
            self._evaluates_itself = True
            with suppress(_HasEvaluated):
                trainer.evaluate()

        if trainer.eval_dataset is not None and not self._has_evaluated:
            trainer.add_callback(
                type("EvaluateFirst", (TrainerCallback,), {"on_train_begin": on_train_begin})
            )

    def _evaluate(self, evaluate: Callable[..., Outcome | None], core: Core, step: Step, batch: Any) -> Any:
        if self._is_in_step:
            return Outcome(step.forward(batch), [1])
        self._is_in_step = True
        try:
            if not self._has_evaluated:
                self._has_evaluated = True
                Rehearsal(core, step, batch, None).add_to(self._result)
                self._write()
            _mute_end_of_sanity_check(core.model_index.model)
            if self._evaluates_itself:
                self._evaluates_itself = False
                raise _HasEvaluated
            return evaluate(core, step, batch)
        finally:
            self._is_in_step = False

    def _train(self, _: object, core: Core, step: Step, batch: Any, backward: Backward) -> NoReturn:
        self._is_in_step, result = True, self._result
        Rehearsal(core, step, batch, backward).add_to(result)
        for optimizer in (one for one in core.model_index.optimizers if not is_replayable(one)):
            where = line_of(inspect.unwrap(type(optimizer).step)) or users_line()
            result.notes.append(
                f"{where}: {type(optimizer).__name__} is not one of torch's own optimizers, so the guard "
                "watches each operator of its step. That step may take two to four times as long."
            )
        result.unchecked += [] if self._has_evaluated else ["evaluation, since none came before training"]
        result.unchecked.append("the optimizer's step and the memory of its state; callbacks; later batches")
        self._finish()

    def _differentiate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Outside a guarded step, the script has begun to train in a loop that has no guard."""
        if self._is_in_step:
            return function(*args, **kwargs)
        result, device = self._result, next(iter(tensors_in([args, kwargs])), torch.empty(0)).device
        why_not = why_host_cannot_help(device) or page_table_of(device).pool.why_unavailable()
        if not why_not and current_pager() is None:
            why_not = 'the guard is off, or "offload" is not among the remedies'
        state = f"cannot be paged, because {why_not}" if why_not else "is paged under `oomguard run`"
        result.notes += f"{users_line()}: this loop has no guard, and {state}. {faster_way()}".splitlines()
        result.unchecked.append("a retry and the remedies, which need a guard around the step")
        if not is_in_guard():
            self.note_need_of_command()
        result.dangers += ["an OOM in its loop would end it"] if why_not else []
        self._finish()

    def _write(self) -> None:
        draft = self._file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(asdict(self._result)))
        draft.replace(self._file)

    def _finish(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if dist.is_available() and dist.is_initialized():
            with suppress(RuntimeError):  # A rank that has passed the barrier may have been ended already.
                dist.barrier()
        self._result.is_final = True
        self._write()
        time.sleep(_SECONDS_TO_BE_ENDED)
        os._exit(1)


def _mute_end_of_sanity_check(module: Any) -> None:
    """Lightning's hooks there may save the untrained model as the best, or need what training logs."""
    with suppress(AttributeError, RuntimeError):  # Lightning's error for a module that has no Trainer.
        for owner in (module, *module.trainer.callbacks) if module.trainer.sanity_checking else ():
            vars(owner).update(dict.fromkeys(_VALIDATION_ENDS, lambda *_, **__: None))


# Whether the running loop has a guard, and which it could have.

# By the module that a loop's backward pass goes through.
_GUARDS = {
    "accelerate.accelerator": "AccelerateGuard(accelerator, model, optimizer)",
    "lightning.fabric.fabric": "FabricGuard(fabric, model, optimizer)",
    "lightning_fabric.fabric": "FabricGuard(fabric, model, optimizer)",
    "lightning.pytorch.core.module": "OOMGuard.of(self)",
    "pytorch_lightning.core.module": "OOMGuard.of(self)",
}


def faster_way() -> str:
    """Say how the loop could get a guard. Call this from within its backward pass."""
    guard = next(filter(None, map(_GUARDS.get, _running_modules())), "Guard(model, optimizer)")
    return (
        f"With `guard = oomguard.{guard}`, these two lines give it the faster remedies:\n"
        "    loss = guard.backward(lambda batch: YOUR_LOSS, batch)  # was: the forward and backward pass\n"
        "    guard.step(optimizer)  # was: optimizer.step()"
    )


def is_in_guard() -> bool:
    """Whether the caller runs within the call of an enabled guard, or of a Trainer that has one."""
    modules = [name for name in _running_modules() if not name.startswith(f"{__package__}.")]
    return any(name.startswith("oomguard.") for name in modules) and disabled.__name__ not in modules


def _running_modules() -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None)]


def replace_method(owner: Any, name: str, through: Callable[..., Any]) -> Callable[[], None]:
    """Turn a class's or a module's function into `through(the function, ...)`. The result undoes that."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return through(original, *args, **kwargs)

    setattr(owner, name, replacement)
    return partial(setattr, owner, name, original)
