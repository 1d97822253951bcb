"""Writes the last checkpoint atomically. It holds the framework's own state, and the guard's record.

The record is plain data with a format version: the gradients, and each rank's position in its epoch.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from oomguard.distributed.control_group import ControlGroup
from oomguard.log import logger
from oomguard.reporting.journal import Journal
from oomguard.resuming.gradients import PendingStep, collect_gradients, restore_gradients, trained

FORMAT = 1

HALF_DONE = (
    "the run stopped in the middle of a batch that had already run a backward pass or an optimizer step. "
    "That batch runs again from its start, without the gradients of its window."
)


class Written(NamedTuple):
    """This describes a checkpoint that has been written."""

    path: str
    caveat: str | None = None  # Why resuming from it will not lead to the same weights.


def make_record(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    control_group: ControlGroup,
    own: Callable[[], dict[str, Any]],
    *,
    with_gradients: bool = True,
    unstepped: Optimizer | None = None,
    caveat: str | None = None,
) -> dict[str, Any]:
    """Build the record. All ranks call this, and the first gets the whole of it.

    Args:
        own: Returns this rank's own data, such as its RNG state and its position.
        unstepped: The optimizer whose step is due with the gradients as they are.
        caveat: Why resuming from here will not be exact.
    """
    ranks = control_group.collect(control_group.together(own))
    return {
        "version": FORMAT,
        "ranks": ranks,
        "gradients": collect_gradients(trained(model, optimizers), control_group) if with_gradients else {},
        "unstepped": None if unstepped is None else list(optimizers).index(unstepped),
        "caveat": caveat,
    }


class Resumption:
    """Restores what a checkpoint's record holds. `journal` is the guard's, if there is a guard."""

    def __init__(self, record: Mapping[str, Any], rank: int, count: int, journal: Journal | None) -> None:
        if record.get("version") != FORMAT:
            raise ValueError(
                f"The checkpoint's place in its epoch has format version {record.get('version')!r}, and "
                f"this oomguard reads version {FORMAT}. Upgrade oomguard."
            )
        self._journal, self._unstepped = journal, record["unstepped"]
        self._gradients = dict(record["gradients"])
        ranks = record["ranks"]
        self.own: Mapping[str, Any] = ranks[rank % len(ranks)]
        self._caveats = [record["caveat"]]
        if len(ranks) != count:
            self._caveats.append(f"the run stopped with {len(ranks)} ranks, and goes on with {count}.")

    def warn_inexact(self, why: str) -> None:
        logger.warning(f"oomguard: the resumed run differs from one that never stopped: {why}")
        if self._journal is not None:
            self._journal.resumed_inexactly(why)

    def restore(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> PendingStep | None:
        """Restore the gradients, or return a `PendingStep` that will. Close that after its batch."""
        for caveat in filter(None, self._caveats):
            self.warn_inexact(caveat)
        parameters, gradients = trained(model, optimizers), self._gradients

        def restore_once() -> None:
            restore_gradients(parameters, gradients)
            gradients.clear()

        if self._unstepped is not None:
            return PendingStep(model, optimizers[self._unstepped], restore_once)
        restore_once()
        return None


def publish(
    directory: str, step: int, ending: str, write: Callable[[Path], str | None], group: ControlGroup
) -> Written:
    """Have every rank `write` its share under a hidden name, and then rename that to a name not yet taken.

    `write` makes a file or a folder, and returns the checkpoint's caveat, if it has one.
    """
    first = group.rank == 0
    path = group.share(group.together(lambda: _free_path(directory, step, ending) if first else Path()))[0]
    hidden = path.with_name(f".{path.name}.partial")
    try:
        group.together(lambda: _remove(hidden) if first else None)  # A killed process may have left one.
        caveat = group.together(lambda: write(hidden))
        group.together(lambda: _put_in_place(hidden, path) if first else None)
    finally:
        if first:
            _remove(hidden)
    return Written(str(path), caveat)


def file_name(step: int, ending: str, version: int = 0) -> str:
    return f"oomguard-step{step}{f'-v{version}' if version else ''}{ending}"


def save(contents: Any, path: Path) -> None:
    """Write with no copy in memory. A file object makes a full disk raise the system's own error."""
    with path.open("wb") as file:
        torch.save(contents, file)


def _free_path(directory: str, step: int, ending: str) -> Path:
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / file_name(step, ending, version) for version in count())
    return next(path for path in paths if not path.exists())


def _put_in_place(hidden: Path, path: Path) -> None:
    for written in filter(Path.is_file, [hidden, *hidden.rglob("*")]):
        with written.open("rb+") as file:
            os.fsync(file.fileno())  # Some file systems only report a full disk here.
    hidden.rename(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
