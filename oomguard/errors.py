"""This module defines the error that ends a guarded run, its diagnosis, and the internal exceptions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

Cause = Literal[
    "leak",
    "variable",
    "sample_too_large",
    "model_too_large",
    "outside_step",
    "other_process",
    "fragmentation",
    "unknown",
]


@dataclass(frozen=True)
class Diagnosis:
    """A diagnosis says why memory ran out: `cause` for programs, `text` for people."""

    cause: Cause = "unknown"
    text: str = ""


class OutOfRemedies(torch.OutOfMemoryError):
    """The guard cannot go on, or cannot without changing the result.

    Attributes:
        diagnosis: What held the memory, and what to change.
        checkpoint: The path of the last consistent state, if one was written.
    """

    def __init__(
        self, message: str, diagnosis: Diagnosis | None = None, checkpoint: str | None = None
    ) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis or Diagnosis()
        self.checkpoint = checkpoint


class CannotRecover(Exception):
    """The guard raises this internally when it cannot go on. The core turns this into `OutOfRemedies`.

    The message gives the reason and the way out. If `partly_updated`, the parameters or the optimizer hold
    half an update, so that no checkpoint may be written.
    """

    def __init__(self, reason: str, *, partly_updated: bool = False) -> None:
        super().__init__(reason)
        self.partly_updated = partly_updated


class RetryBatch(Exception):
    """Ends an attempt early, so that the batch starts again with no new remedy. The message says why."""


class StepExited(Exception):
    """The step has called `sys.exit` on a part of its batch, as it may for the NaN of rows with no targets.

    Like any error of the step, that may be due to the cut. If it is known not to be, the exit goes ahead.
    """

    def __init__(self, original: SystemExit) -> None:
        super().__init__(f"the step called sys.exit({original.code!r})")
        self.original = original


def append_line(error: BaseException, line: str) -> None:
    """Add a line to the error's message, where `str(error)` shows it."""
    first, *rest = error.args or ("",)
    error.args = (f"{first}\n{line}", *rest)


def describe_error(error: BaseException) -> str:
    """Its class, and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]
