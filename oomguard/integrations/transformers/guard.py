"""`guard_trainer`, and the guard that it returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from transformers import Trainer
from typing_extensions import Unpack

from oomguard.integrations.runs import GuardOfRuns
from oomguard.integrations.transformers.run import Run, refuse_unsupported
from oomguard.options import GivenOptions, Options
from oomguard.stopping import explaining


def guard_trainer(trainer: Trainer, **options: Unpack[GivenOptions]) -> TrainerGuard:
    """Let this Trainer's `train`, `evaluate` and `predict` survive running out of memory.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass.
        **options: See `docs/options.md`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"`guard_trainer` takes a transformers.Trainer, and got a {type(trainer).__name__}. For "
            "Lightning's Trainer, add `oomguard.OOMGuard()` to its callbacks."
        )
    if isinstance(getattr(getattr(trainer.train, "func", None), "__self__", None), TrainerGuard):
        raise ValueError("This Trainer has a guard already. Call `guard_trainer` once for each Trainer.")
    return TrainerGuard(trainer, Options.parse(options))


class TrainerGuard(GuardOfRuns[Run]):
    """Between calls of `train`, `evaluate` and `predict`, nothing else of the Trainer is patched."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        refuse_unsupported(trainer)
        self._trainer = trainer
        self._prepare(options)
        for name in ("train", "evaluate", "predict"):
            method = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(self._call, method, name == "train"), method))

    def _call(self, method: Callable[..., Any], training: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._run is not None:  # An evaluation during training.
            return method(*args, **kwargs)
        run = self._run = Run(self._trainer, self, training)
        try:
            with explaining(run.stop_behind):
                return method(*args, **kwargs)
        except BaseException as error:
            self._journal.died(error)
            raise
        finally:
            self._end_run(reports=self._trainer.is_world_process_zero())
