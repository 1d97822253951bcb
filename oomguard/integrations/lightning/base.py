"""Both callbacks derive from this base, which either of Lightning's two namespaces accepts as its own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from oomguard.integrations.lightning.checkpoints import LightningAdapter
from oomguard.memory.host import explain_loader_failure
from oomguard.options import Options


def _installed_callbacks() -> tuple[type, ...]:
    names = [name for name in ("pytorch_lightning", "lightning.pytorch") if find_spec(name.partition(".")[0])]
    if not names:
        raise ImportError("This needs Lightning: install `lightning`, or oomguard's `lightning` extra.")
    # Importing a namespace sends both namespaces' messages to its own logger, past the user's settings.
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    users_logger = getattr(shared, "log", None) if sys.modules.keys() & names else None
    callbacks = tuple(import_module(name).Callback for name in names)
    if users_logger is not None:
        vars(shared)["log"] = users_logger
    return callbacks[::-1]


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _installed_callbacks(), {"__module__": __name__})


class StoppingCallback(Callback):
    """This callback passes Lightning's hooks to an adapter. Of several, the first acts for all."""

    _options: Options
    stops_early = False  # Whether its watch on host memory stops early.
    _adapter: LightningAdapter | None = None
    _entries_after_error: Mapping[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapter": None, "_entries_after_error": {}}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_adapter()  # Lightning may have left the last run without calling `teardown`.
        callbacks, self._entries_after_error = _all_of(trainer), {}
        if callbacks and callbacks[0] is self:
            options = [self._options, *(other._options for other in callbacks[1:])]
            limits = [one.host_limit for one in options if one.host_limit is not None]
            limit = min((size for size in limits if isinstance(size, int)), default=next(iter(limits), None))
            given = [one.checkpoint_dir for one in options if one.checkpoint_dir is not None]
            directory = next(filter(None, given), next(iter(given), None))
            self._adapter = LightningAdapter(
                trainer, directory, limit, any(one.stops_early for one in callbacks)
            )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._entries_after_error if self._adapter is None else self._adapter.entries())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._adapter is not None:
            self._adapter.load(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._adapter is not None:
            self._adapter.training_starts()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._adapter is not None:
            self._adapter.stops.before_evaluation(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_adapter()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning calls this instead of `teardown`, and before a `ModelCheckpoint` saves for the error.
        if self._options.enabled:
            explain_loader_failure(exception)
        saves = any(getattr(one, "save_on_exception", False) for one in trainer.checkpoint_callbacks)
        if self._adapter is not None and saves:
            self._entries_after_error = self._adapter.entries()
        self._close_adapter()

    def _shared_adapter(self, trainer: Any) -> LightningAdapter:
        adapter = _all_of(trainer)[0]._adapter
        assert adapter is not None
        return adapter

    def _close_adapter(self) -> None:
        adapter, self._adapter = self._adapter, None
        if adapter is not None:
            adapter.close()


def _all_of(trainer: Any) -> list[StoppingCallback]:
    return [one for one in trainer.callbacks if isinstance(one, StoppingCallback) and one._options.enabled]
