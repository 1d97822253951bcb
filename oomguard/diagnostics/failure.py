"""Records an OOM and where it happened, without keeping the failed attempt's tensors alive."""

from __future__ import annotations

import os
import traceback
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from types import CodeType

import torch

from oomguard.diagnostics.figures import amounts, figures
from oomguard.objects import OWN_FOLDER

TORCH_AND_GUARD = (os.path.dirname(torch.__file__) + os.sep, OWN_FOLDER)
# Lightning calls these in the middle of a step or an update, whose own needs are then not the cause.
HOOKS_WITHIN = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


@dataclass(frozen=True)
class Failure:
    """This is one OOM, with the step and the phase in which it happened."""

    error: BaseException
    step: int
    phase: str
    training: bool
    batch: str
    origin: str  # The file and line, outside torch and the guard, that asked for the memory.
    hook: str | None = None  # The hook within a step or an update that asked for it.

    @classmethod
    def of(cls, error: BaseException, step: int, phase: str, training: bool, batch: str = "") -> Failure:
        """This removes the traceback from `error`, since its frames hold the failed attempt's tensors."""
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        outside = [f"{file}:{line}" for file, line in lines if not file.startswith(TORCH_AND_GUARD)]
        # An update's operators are retried where they fail, so their callers are not in the traceback yet.
        frames = chain(traceback.walk_tb(error.__traceback__), traceback.walk_stack(None))
        codes = (frame.f_code for frame, _ in frames)
        hook = next((name_of_code(code) for code in codes if code.co_name in HOOKS_WITHIN), None)
        drop_tracebacks(error)
        return cls(error, step, phase, training, batch, outside[-1] if outside else "", hook)

    def device(self, otherwise: torch.device) -> torch.device:
        """Return the GPU that the error names. With a model on several, that need not be the first."""
        index = figures(self.error).gpu
        return otherwise if index is None or not torch.cuda.is_initialized() else torch.device("cuda", index)

    def describe(self) -> str:
        phase = self.hook or (self.phase if self.training else "evaluation")
        details = "; ".join(filter(None, (self.batch and f"batch of {self.batch}", amounts(self.error))))
        elsewhere = f" on rank {self.error.rank}" if hasattr(self.error, "rank") else ""
        headline = f"out of memory{elsewhere} in {phase} at step {self.step}"
        return f"{headline} ({details})" if details else headline


def clear_frames(error: BaseException) -> None:
    """Free the variables of the finished calls in this error's traceback, which stays readable."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(RuntimeError):  # It is still running.
            frame.clear()
            frame.f_locals  # noqa: B018  A tracer has left a copy of them here, which reading it empties.


def drop_tracebacks(error: BaseException) -> None:
    """Remove the traceback from this error and from all that are chained to it."""
    for link in chained(error):
        link.__traceback__ = None


def chained(error: BaseException) -> list[BaseException]:
    """List this error, those that it wraps, and those that were being handled. The earliest come last."""
    links = [error]
    for link in links:
        for earlier in (link.__cause__, link.__context__, getattr(link, "inner_exception", None)):
            if isinstance(earlier, BaseException) and not any(earlier is known for known in links):
                links.append(earlier)
    return links


def name_of_code(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 knows no class name here.
    return f"`{name.rpartition('<locals>.')[2]}`"
