"""`HostMemoryGuard`, and the hooks for stopping and resuming that it shares with `OOMGuard`."""

from __future__ import annotations

import os
from typing import Any

from oomguard.integrations.lightning.base import Callback
from oomguard.integrations.lightning.stops import Stops
from oomguard.memory.host import explain_loader_failure
from oomguard.options import Options, host_limit


class StoppingCallback(Callback):
    """Of several of these in one Trainer, the first acts for all."""

    _options: Options
    _stops: Stops | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stops": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_stops()  # A run that Lightning left without `teardown` or `on_exception`.
        first, *others = _all_of(trainer)
        if first is self:
            options = [one._options for one in (first, *others)]
            limits = [one.host_limit for one in options if one.host_limit is not None]
            limit = min((size for size in limits if isinstance(size, int)), default=next(iter(limits), None))
            directory = next((one.checkpoint_dir for one in options if one.checkpoint_dir), None)
            self._stops = Stops(trainer, limit, directory)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._stops is not None:
            self._stops.load(checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stops is not None:
            self._stops.fit_starts()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stops is not None:
            self._stops.place.training_starts()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._stops is not None:
            self._stops.before_training(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._stops is not None:
            self._stops.place.batch_ended()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stops is not None:
            self._stops.before_evaluation(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_stops()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning calls this instead of `teardown`.
        explain_loader_failure(exception)
        self._close_stops()

    def _shared_stops(self, trainer: Any) -> Stops:
        stops = _all_of(trainer)[0]._stops
        assert stops is not None
        return stops

    def _close_stops(self) -> None:
        stops, self._stops = self._stops, None
        if stops is not None:
            stops.close()


class HostMemoryGuard(StoppingCallback):
    """Warns as the host's memory fills, and stops the run with a checkpoint before it would be killed.

    Args:
        limit: Bytes, or a size such as "12GiB", for this process and its children. By default, the
            limits of the cgroup, the machine and Ray.
        checkpoint_dir: Where the last checkpoint goes. By default, the Trainer's checkpoint directory.
    """

    def __init__(
        self, limit: int | str | None = None, checkpoint_dir: str | os.PathLike[str] | None = None
    ) -> None:
        given = {"host_limit": host_limit("limit", limit) or "auto", "checkpoint_dir": checkpoint_dir}
        self._options = Options.parse(given)


def _all_of(trainer: Any) -> list[StoppingCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, StoppingCallback)]
