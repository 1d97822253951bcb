"""The private API behind `self.log`: the collection of results, and a metric's step value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from oomguard.patching import patched


def step_value(metric: Any) -> Any:
    """Return a torchmetrics object's last result, which is what Lightning logs for it on a step."""
    return metric._forward_cache


def with_step_value(metric: Any, value: Any) -> AbstractContextManager[None]:
    return patched(metric, "_forward_cache", value)


def empty_like(results: Any) -> Any:
    """Return a collection for the same batch that holds nothing yet."""
    empty = type(results)(results.training)
    vars(empty).update({name: getattr(results, name) for name in ("batch", "batch_size", "dataloader_idx")})
    return empty


@contextmanager
def passing_for_filled(results: Any) -> Iterator[None]:
    """Lightning reads no metrics from a collection that is empty, as it is until the first batch ends."""
    kind: type = type(results)
    results.__class__ = _always_true(kind)
    try:
        yield
    finally:
        results.__class__ = kind


@cache
def _always_true(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__bool__": lambda _: True})


def forget(trainer: Any, hook: str, name: str, keys: Sequence[str]) -> None:
    """Remove a logged name, whose last value Lightning would otherwise pass on again and again."""
    trainer._results.pop(f"{hook}.{name}", None)
    for metrics in (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics):
        for key in keys:
            metrics.pop(key, None)
