"""The private API behind the values that `self.log` adds up over a training epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from oomguard.patching import routed

_SUMS = ("value", "cumulated_batch_size")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")


class EpochSums:
    """Saves them, which Lightning does not, and has a resumed epoch continue from them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._waiting: dict[str, Any] = {}  # Saved sums that `self.log` has not continued from yet.

    def describe(self) -> Callable[[], dict[str, Any]]:
        """Lightning replaces these tensors and never writes to them, so they need no copy."""
        logged = [
            (key, one.meta, one.is_tensor and (one.value, vars(one).get("cumulated_batch_size")))
            for key, one in self._results.items()
            if one.meta.on_epoch and not one.has_reset
        ]
        waiting = self._waiting.copy()
        return lambda: {key: _as_data(meta, sums or ()) for key, meta, sums in logged} | waiting

    @contextmanager
    def continuing(self, saved: Mapping[str, Any], holds_first: bool) -> Iterator[None]:
        """Enter this for the rest of the epoch. With `holds_first`, the sums hold its next batch already."""

        def update(original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
            if not holds_first:
                self._continue(key, value.device)
            original(key, value, batch_size)
            self._continue(key, value.device)

        self._waiting = dict(saved)
        with routed(self._results, "update_metrics", update):
            yield

    @contextmanager
    def with_those_not_logged_again(self) -> Iterator[None]:
        """Enter this for the epoch's end, so that it computes, logs and resets them too."""
        module, added = self._trainer.lightning_module, []
        modules = dict(module.named_modules())
        for key, saved in list(self._waiting.items()):
            options = dict(saved.get("options", {}))
            is_metric = "value" not in saved
            value = (
                modules.get(options.get("metric_attribute"))
                if is_metric
                else saved["value"].to(module.device)
            )
            if options and value is not None and key not in self._results:
                reduce = self._trainer.strategy.reduce
                self._results.log(value=value, on_epoch=True, batch_size=1, sync_dist_fn=reduce, **options)
                self._waiting[key] = saved
                self._continue(key, module.device)
                added.append(key)
        self._waiting = {}
        yield
        for key in added:  # The user's own call may have options that are not saved.
            del self._results[key]

    def _continue(self, key: str, device: torch.device) -> None:
        saved = self._waiting.pop(key, {})
        for name in saved.keys() & _SUMS:
            setattr(self._results[key], name, saved[name].to(device))


def logged_metrics(trainer: Any) -> set[int]:
    """The ids of the torchmetrics objects that the running loop will reset at its end."""
    return {id(one.value) for one in (trainer._results or {}).values() if not one.is_tensor}


def _as_data(meta: Any, sums: tuple[Any, ...]) -> dict[str, Any]:
    kinds = {"max": meta.is_max_reduction, "min": meta.is_min_reduction, "sum": meta.is_sum_reduction}
    reduction = next(filter(kinds.get, kinds), "mean")
    sync = {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    options = {name: getattr(meta, name) for name in _OPTIONS} | sync | {"reduce_fx": reduction}
    totals = {name: total.detach() for name, total in zip(_SUMS, sums, strict=False) if total is not None}
    return totals | {"options": options}
