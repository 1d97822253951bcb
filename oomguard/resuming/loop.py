"""Host watching and the last checkpoint for a loop that the user writes, on top of one `Core`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.amp import GradScaler

from oomguard import state
from oomguard.core import Core
from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import OutOfRemedies
from oomguard.memory.reserve import keep_reserve
from oomguard.patching import weakly
from oomguard.resuming.checkpoint import make_record, publish, save
from oomguard.resuming.gradients import whole
from oomguard.resuming.randomness import Generators, storable
from oomguard.resuming.stop_handler import HostStop, Written, forgo_checkpoint, write_checkpoint
from oomguard.stopping import NO_AGREEMENT, explaining


class LoopStopHandler:
    """Gives a `Core` its `host_limit` and `checkpoint_dir`. Surround each call of the core with a method.

    A framework with a checkpoint format of its own overrides `write`.

    Args:
        model: With its DDP wrapper, if it has one.
    """

    ending = ".pt"

    def __init__(self, core: Core, model: nn.Module, scaler: GradScaler | None = None) -> None:
        self.core, self._model, self._scaler = core, model, scaler
        self.directory = core.options.checkpoint_dir
        limit = core.options.host_limit
        self._host = (
            None if limit is None else HostStop(limit, core.model_index.model, weakly(self._on_host_stop))
        )
        # Set by `write`, if going on from what it wrote is not exact.
        self.caveat: str | None = None
        self._has_trained = False
        self._depth = 0
        core.stopper.on_stop = weakly(self._on_stop)
        if self.directory is not None:
            keep_reserve()

    @property
    def is_busy(self) -> bool:
        return self._depth > 0

    @cached_property
    def control_group(self) -> ControlGroup:
        return ControlGroup(self._model)

    @contextmanager
    def training(self, batch: Any, at_boundary: bool = True) -> Iterator[None]:
        """Surrounds a batch's forward and backward passes. Stops the run first, if the host calls for it."""
        self._has_trained = True
        at_boundary &= not self.is_busy
        with self.busy():
            if self._host is not None and at_boundary:
                with explaining(self.core.stopper.from_other_rank):
                    self._host.before_training(self.core.step_number(), batch, self.control_group)
            yield

    def before_evaluation(self, batch: Any) -> None:
        if self._host is not None and not self.is_busy:
            control_group = self.control_group if self._has_trained else None
            self._host.before_evaluation(self.core.step_number(), batch, control_group)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """There is no batch boundary in here, as in an optimizer's step with a closure."""
        self._depth += 1
        try:
            yield
        except BaseException as error:
            self.core.journal.died(error)
            raise
        finally:
            self._depth -= 1

    def write(self, path: Path) -> None:
        """All ranks call this, to make a file or a folder at `path`."""
        model_index = self.core.model_index
        contents = make_record(
            model_index.model,
            model_index.optimizers,
            self.control_group,
            lambda: {"random": storable(Generators(model_index.device()).capture())},
            unstepped=self.core.unstepped,
        )
        contents |= {
            "model": whole(model_index.model.state_dict()),
            "optimizers": [whole(optimizer.state_dict()) for optimizer in model_index.optimizers],
            "scaler": None if self._scaler is None else self._scaler.state_dict(),
            "guard": self.guard_state(),
            "batches_trained": self.core.batches_trained,
        }
        if self.control_group.rank == 0:
            save(contents, path)

    def guard_state(self) -> dict[str, Any]:
        return state.pack(self.core.journal.state_dict(), self.core.remedies_state())

    def _on_host_stop(self, error: OutOfRemedies) -> None:
        alone = self.core.ranks.count > 1 and not self._has_trained  # As a rank that only evaluates is.
        self._on_stop(error, NO_AGREEMENT if alone else None)

    def _on_stop(self, error: OutOfRemedies, obstacle: str | None) -> None:
        self.core.journal.died(error)
        if self.directory is not None and obstacle is None:
            write_checkpoint(error, partial(self._publish, self.directory))
        elif self.directory is not None or self._has_trained:
            forgo_checkpoint(error, obstacle or "the guard has no checkpoint_dir")

    def _publish(self, directory: str) -> Written:
        path = publish(directory, self.core.step_number(), self.ending, self.write, self.control_group)
        return Written(path, self.caveat)
