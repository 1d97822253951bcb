"""Stop a run before the host's memory runs out: at a batch boundary, and on all ranks at the same one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import nn

from oomguard.batches import tensors
from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.memory.host import HostWatch
from oomguard.memory.reserve import release_reserve


class HostStop:
    """Raises `OutOfRemedies`, once `on_stop` has had it to write the last checkpoint.

    `limit` is a checked `host_limit`.
    """

    def __init__(
        self,
        limit: int | str,
        model: nn.Module,
        on_stop: Callable[[OutOfRemedies], None],
        loaders: Callable[[], Sequence[Any]] = tuple,
    ) -> None:
        self._watch = HostWatch(limit if isinstance(limit, int) else None, model)
        self._on_stop, self._loaders = on_stop, loaders
        self._found: Diagnosis | None = None
        self._checking = threading.Lock()

    def before_training(self, step: int, batch: Any, control_group: ControlGroup) -> None:
        """Stops every rank of `control_group` at once."""
        self._check(step, batch)
        if control_group.should_stop(self._found is not None):
            rank, diagnosis = next(
                (rank, one) for rank, one in enumerate(control_group.share(self._found)) if one
            )
            self._stop(step, diagnosis, rank if control_group.count > 1 else None)

    def before_evaluation(self, step: int, batch: Any, control_group: ControlGroup | None) -> None:
        """Ranks may evaluate different numbers of batches. Those that train agree at their next batch."""
        self._check(step, batch)
        if self._found is not None and (control_group is None or control_group.count == 1):
            self._stop(step, self._found, None)

    def _check(self, step: int, batch: Any) -> None:
        # Of several threads that evaluate, one is enough.
        if self._found is None and self._checking.acquire(blocking=False):
            try:
                self._found = self._watch.check(step, lambda: _bytes_of(batch), self._loaders)
            finally:
                self._checking.release()

    def _stop(self, step: int, diagnosis: Diagnosis, rank: int | None) -> NoReturn:
        self._found = None
        who, whose = ("stopped", "") if rank is None else ("every rank stopped", f" on rank {rank}")
        message = f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}"
        error = OutOfRemedies(message, diagnosis)
        self._on_stop(error)
        raise error


def _bytes_of(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(batch))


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
