"""Runs in the script's own process: gives each Trainer a guard, and pages all other code."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from oomguard.cli.check import ScriptCheck
from oomguard.cli.loops import faster_way, is_in_guard
from oomguard.cli.rehearsal import users_line
from oomguard.diagnostics.figures import amounts
from oomguard.diagnostics.host_limits import host_budget
from oomguard.log import logger
from oomguard.objects import class_names
from oomguard.options import Options
from oomguard.paging.scope import current_pager, paging, paging_paused
from oomguard.patching import replace_method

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
