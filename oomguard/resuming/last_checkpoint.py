"""Try to write a stopped run's last checkpoint, and put the outcome in its error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from oomguard.errors import CannotRecover, OutOfRemedies, append_line
from oomguard.memory.host_tensors import release_reserve


class Written(NamedTuple):
    path: str
    # Why going on from it does not lead to the same weights, if it does not.
    caveat: str | None = None


def write_checkpoint(error: OutOfRemedies, write: Callable[[], Written]) -> None:
    release_reserve()
    try:
        error.checkpoint, caveat = write()
    except CannotRecover as obstacle:
        forgo_checkpoint(error, str(obstacle))
    except Exception as failure:  # Whatever went wrong here must not hide why the run stopped.
        forgo_checkpoint(error, f"writing it failed ({failure!r})")
    else:
        append_line(error, f"The last consistent state is saved in {error.checkpoint}")
        if caveat is not None:
            append_line(error, f"Going on from it is not exact: {caveat}")


def forgo_checkpoint(error: OutOfRemedies, obstacle: str) -> None:
    append_line(error, f"No checkpoint was written, because {obstacle}.")
