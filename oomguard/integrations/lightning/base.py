"""Both callbacks derive from this base, which either of Lightning's two namespaces accepts as its own."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from oomguard.integrations.lightning.stop_handler import LightningStopHandler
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
    """This callback passes Lightning's hooks to a stop handler. Of several, the first acts for all."""

    _options: Options
    _stop_handler: LightningStopHandler | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stop_handler": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_stop_handler()  # Lightning may have left the last run without calling `teardown`.
        first, *others = _all_of(trainer)
        if first is self:
            options = [self._options, *(other._options for other in others)]
            limits = [one.host_limit for one in options if one.host_limit is not None]
            limit = min((size for size in limits if isinstance(size, int)), default=next(iter(limits), None))
            directory = next((one.checkpoint_dir for one in options if one.checkpoint_dir), None)
            self._stop_handler = LightningStopHandler(trainer, limit, directory)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._stop_handler is not None:
            checkpoint.update(self._stop_handler.lineage.entry())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._stop_handler is not None:
            self._stop_handler.load(checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stop_handler is not None:
            self._stop_handler.fit_starts()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stop_handler is not None:
            self._stop_handler.position.training_starts()
            self._stop_handler.mark()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._stop_handler is not None:
            self._stop_handler.before_training(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._stop_handler is not None:
            self._stop_handler.position.batch_ended()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stop_handler is not None:
            self._stop_handler.before_evaluation(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close_stop_handler()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning calls this instead of `teardown`.
        explain_loader_failure(exception)
        self._close_stop_handler()

    def _shared_stop_handler(self, trainer: Any) -> LightningStopHandler:
        handler = _all_of(trainer)[0]._stop_handler
        assert handler is not None
        return handler

    def _close_stop_handler(self) -> None:
        handler, self._stop_handler = self._stop_handler, None
        if handler is not None:
            handler.close()


def _all_of(trainer: Any) -> list[StoppingCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, StoppingCallback)]
