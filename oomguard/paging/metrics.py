"""Pages a torchmetrics object's `compute`, which may need many times the memory of its states."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import update_wrapper
from typing import Any

from oomguard.paging.offloader import Offloader
from oomguard.paging.scope import paging


def protect_compute(metrics: Iterable[Any], offloader: Offloader) -> None:
    """Copies and pickles of a metric leave the new `compute` out."""
    for metric in metrics:
        if isinstance(metric.compute, _Compute):
            metric.compute.offloader = weakref.ref(offloader)
        elif metric._defaults and metric.device.type == "cuda":
            metric.compute = _Compute(metric, offloader)


class _Compute:
    """Stands in for a metric's `compute`. It outlives the run, as the metric's states do."""

    def __init__(self, metric: Any, offloader: Offloader) -> None:
        update_wrapper(self, metric.compute)
        self._metric, self._compute, self.offloader = metric, metric.compute, weakref.ref(offloader)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        metric = self._metric
        # In `forward` it sees one batch alone, and an OOM is the step's to recover from.
        if not metric._should_unsync or metric._computed is not None or metric.device.type != "cuda":
            return self._compute(*args, **kwargs)
        offloader = self.offloader()
        with paging() if offloader is None else offloader.paging("a metric's `compute`"):
            return self._compute(*args, **kwargs)
