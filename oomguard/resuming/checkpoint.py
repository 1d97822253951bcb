"""The last checkpoint holds the framework's own state, and the guard's record, which is built and read here.

The record is plain data with a format version: the gradients, and each rank's position in its epoch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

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

    def warn_of_caveats(self) -> None:
        for caveat in filter(None, self._caveats):
            self.warn_inexact(caveat)

    def restore(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> PendingStep | None:
        """Restore the gradients, or return a `PendingStep` that will. Close that after its batch."""
        self.warn_of_caveats()
        parameters, gradients = trained(model, optimizers), self._gradients

        def restore_once() -> None:
            restore_gradients(parameters, gradients)
            gradients.clear()

        if self._unstepped is not None:
            return PendingStep(model, optimizers[self._unstepped], restore_once)
        restore_once()
        return None


def file_name(step: int, ending: str) -> str:
    return f"oomguard-step{step}{ending}"


def save(contents: Any, path: Path) -> None:
    """Write with no copy in memory. A file object makes a full disk raise the system's own error."""
    with path.open("wb") as file:
        torch.save(contents, file)
