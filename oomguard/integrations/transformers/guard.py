"""`guard_trainer`, and the guard that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

from transformers import Trainer

from oomguard.errors import OutOfRemedies
from oomguard.guard import BaseGuard
from oomguard.integrations.transformers.run import Run, refuse_unsupported
from oomguard.log import logger
from oomguard.memory.host import explain_loader_failure
from oomguard.options import Options
from oomguard.reporting.journal import Journal


def guard_trainer(trainer: Trainer, **options: Any) -> TrainerGuard:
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


class TrainerGuard(BaseGuard):
    """Between calls of `train`, `evaluate` and `predict`, nothing else of the Trainer is patched."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        refuse_unsupported(trainer)
        self._trainer, self._options = trainer, options
        self._journal = Journal()
        self._learned: Mapping[str, Any] = {}
        self._summaries: Mapping[int, str] = {}
        self._run: Run | None = None
        for name in ("train", "evaluate", "predict"):
            method = getattr(trainer, name)
            setattr(trainer, name, update_wrapper(partial(self._call, method, name == "train"), method))

    def _call(self, method: Callable[..., Any], training: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._run is not None:  # An evaluation during training.
            return method(*args, **kwargs)
        ooms_at_start = self._journal.ooms_by_phase.total()
        run = self._run = Run(self._trainer, self._options, self._journal, self._learned, self, training)
        try:
            return method(*args, **kwargs)
        except OutOfRemedies:
            raise
        except Exception as error:
            explain_loader_failure(error)
            # The Trainer's own collectives are outside every guarded step.
            stop = run.core().stopper.from_other_rank(error) if run.started else None
            if stop is None:
                raise
            raise stop from error
        finally:
            self._close(run, ooms_at_start)

    def _close(self, run: Run, ooms_at_start: int) -> None:
        self._learned, self._summaries = run.learned, self._other_ranks()
        self._run = None
        run.close()
        had_ooms = self._journal.ooms_by_phase.total() > ooms_at_start or bool(self._summaries)
        if had_ooms and self._trainer.is_world_process_zero():
            logger.info(self.report())

    def _other_ranks(self) -> Mapping[int, str]:
        run = self._run
        return run.core().ranks.summaries() if run is not None and run.started else self._summaries

    def _remedies_state(self) -> Mapping[str, Any]:
        return self._learned if self._run is None else self._run.learned

    def _load_remedies_state(self, remedies: Mapping[str, Any]) -> None:
        self._learned = remedies
        if self._run is not None:
            self._run.learned = remedies
