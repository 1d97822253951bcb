"""Runs in the script's own process for `oomguard check`: holds it at its first batches to rehearse."""

from __future__ import annotations

import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from oomguard.cli.loops import faster_way, is_in_guard
from oomguard.cli.rehearsal import CheckResult, Rehearsal, line_of, users_line
from oomguard.diagnostics.host_limits import why_host_cannot_help
from oomguard.engine.context import Backward, Outcome, Step
from oomguard.engine.core import Core
from oomguard.engine.optimizer_replay import is_replayable
from oomguard.operators import tensors_in
from oomguard.paging.page_table import page_table_of
from oomguard.paging.scope import current_pager
from oomguard.patching import replace_method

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
