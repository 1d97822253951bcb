"""An `Offloader` decides what one guard keeps in the host pool, when that comes back, and what is paged.

Kernels use offloaded tensors where they lie. A fused optimizer's state then crosses the bus once each way in
a step, and that of any other form several times.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from oomguard.diagnostics.device import known_room, usage
from oomguard.diagnostics.host_limits import host_budget, why_host_cannot_help
from oomguard.model_index import ModelIndex
from oomguard.options import Options
from oomguard.paging.page_table import Page, PageTable, page_table_of, page_tables
from oomguard.paging.pager import Pager
from oomguard.paging.pointers import cuda_storages
from oomguard.paging.pool import is_anything_offloaded, is_in_pool
from oomguard.paging.scope import paging
from oomguard.tensors import gradients_of

_LARGER = 1.05
_TIGHT = 0.8  # Of the memory that this process could take.
# The training batches between two probes, which bring some tensors back. A failed one costs one attempt.
_FIRST_GAP, _WIDEST_GAP = 4, 256
_BATCHES_BETWEEN_TRIMS = 16
_EIGHTHS = 8
_NOT_LISTED = 'With "offload" in `remedies`, the optimizer\'s state and the weights can live in CPU memory.'
SHARDED = (
    "under FSDP2 only activations are offloaded, since it frees and refills its parameters by itself. For "
    "the rest, give `fully_shard` `offload_policy=CPUOffloadPolicy()`"
)

Risk = Literal["new", "tight"]


class Caution:
    """This tells when code that runs for each batch, and cannot run twice, is worth the cost of the pager.

    That is for its first batch, for one that is larger than any before, and while the GPU is nearly full.
    """

    def __init__(self) -> None:
        self._elements = self._width = -1.0
        self._in_use: int | None = None  # Before the last batch.
        self._working = self._peak = 0

    def is_new(self, elements: int, width: int) -> bool:
        """Whether this batch is the first, or larger than any before, in all or for each sample."""
        return elements > self._elements or width > self._width

    def note(self, elements: int, width: int) -> None:
        self._elements = max(self._elements, elements * _LARGER)
        self._width = max(self._width, width * _LARGER)

    def is_tight(self, device: torch.device, extra: int = 0) -> bool:
        """Whether a batch that needs as much as any before, and `extra` bytes, would nearly fill the GPU."""
        in_use, reserved, capacity, peak = usage(device)
        is_short = is_anything_offloaded()
        if self._in_use is not None:
            # The peak counts only if it is new, and the cache may have been emptied.
            most = peak if peak != self._peak and not is_short else reserved
            self._working = max(self._working, min(most, capacity) - self._in_use)
        self._in_use, self._peak = in_use, peak
        return is_short or in_use + self._working + extra > _TIGHT * capacity

    def has_room_for(self, size: int, device: torch.device) -> bool:
        """Ask before a batch other than the first."""
        if self._in_use is None:  # The cache then shows what the earlier ones have needed.
            self._in_use, _, _, self._peak = usage(device)
        return not self.is_tight(device, size)

    def risk(self, elements: int, width: int, device: torch.device) -> Risk | None:
        is_tight = self.is_tight(device)
        if self.is_new(elements, width):
            self.note(elements, width)
            return "new"
        return "tight" if is_tight else None


class Collector(Protocol):
    """A collector gathers results from batch to batch, as the Trainer does with logits."""

    def collected(self) -> Iterable[Tensor]: ...


class Offloader:
    """This moves what a step reads at most once: optimizer state, earlier gradients and collected results.

    All of that is offloaded when memory is short. A probe then brings some back for one batch and its update.
    If they fit, the next brings back twice as much.

    Attributes:
        is_allowed: Whether "offload" may move the optimizer's state, and page a step.
        state_eighths: How much of the optimizers' state the last batch had on the host, but for any probe.
        is_paging: The last training batch was paged, and so will its update be.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        options: Options,
        is_sharded: bool = False,
        on_oom: Callable[[str, BaseException], None] = lambda place, error: None,
    ) -> None:
        self._model_index, self._options, self._is_sharded = model_index, options, is_sharded
        self._on_oom = on_oom
        host_budget.limit(self, options.host_limit)
        self.is_allowed = "offload" in options.remedies and not is_sharded
        self.collectors: weakref.WeakSet[Collector] = weakref.WeakSet()
        self.is_paging = self._state_leaves_first = False
        self.state_eighths = 0
        self._on_trial: list[Page] = []  # What the last probe has brought back.
        self._due_back: list[Page] = []  # What has left only for an evaluation.
        self._portion, self._gap, self._wait, self._batches = 0, _FIRST_GAP, _FIRST_GAP, 0

    @property
    def is_probing(self) -> bool:
        return bool(self._on_trial)

    @property
    def is_at_rest(self) -> bool:
        """Whether the pool is empty, and there is nothing to do before or after a batch."""
        is_busy = self._on_trial or self._state_leaves_first or self.state_eighths or self.is_paging
        return not (is_busy or _tables())

    def paging(self, place: str, at_once: bool = False) -> AbstractContextManager[Pager | None]:
        """Page the block, whatever the remedies are. `place` names it in messages."""
        return paging(partial(self._on_oom, place), at_once)

    def why_unavailable(self, device: torch.device, runs_test: bool = True) -> str | None:
        """Why nothing can be paged, as the end of a sentence. Whether it is allowed plays no part."""
        return why_host_cannot_help(device) or (
            SHARDED if self._is_sharded else page_table_of(device).pool.why_unavailable(runs_test)
        )

    def can_page(self, device: torch.device, runs_test: bool = True) -> bool:
        return self.is_allowed and self.why_unavailable(device, runs_test) is None

    def explain(self, device: torch.device) -> str | None:
        """For the diagnosis: sentences on why the host has not helped. None if nothing prevented it."""
        if reason := self.why_unavailable(device, runs_test=False):
            return f'"offload" cannot help, because {reason}.'
        return page_table_of(device).pool.shortfall if self.is_allowed else _NOT_LISTED

    def shortfall(self, device: torch.device) -> str | None:
        """As `explain`, but only for a user who has listed "offload" and has a GPU."""
        return self.explain(device) if device.type == "cuda" and "offload" in self._options.remedies else None

    # Offloading.

    def move(self, tensors: Iterable[Any], skip_scan: bool = False) -> list[Page]:
        """Offload these tensors, and return the pages that have gone. See `PageTable.offload`."""
        return _offload(cuda_storages(tensors), skip_scan)

    def move_state(self, training: bool) -> bool:
        gone = self.move(self._state()) if self.is_allowed else []
        if not training:
            self._due_back += gone
        elif gone:
            self._portion, self._wait = 0, self._gap
        return bool(gone)

    def move_results(self, metrics: Iterable[Any], training: bool, at_least: int = 1) -> bool:
        """They move only if they hold `at_least` so many bytes. In evaluation, gradients count too."""
        tensors = [*self._results(metrics), *([] if training else self._own_gradients())]
        on_gpu = sum(one.nbytes() for one in cuda_storages(tensors) if not is_in_pool(one))
        return on_gpu >= at_least and bool(self.move(tensors))

    def undo_probe_or_move_state(self, plan_is_probe: bool) -> bool:
        """Call this after an OOM in training. True if more has left, so that no remedy is needed yet."""
        tried, self._on_trial = self._on_trial, []
        if tried:
            self._gap = self._wait = min(2 * self._gap, _WIDEST_GAP)
            self._portion = 0
            if _offload([storage for page in tried if (storage := page.storage()) is not None]):
                return True
        return not plan_is_probe and self._offloaded_eighths() > 0 and self.move_state(training=True)

    # Bringing back.

    def before_training(self) -> None:
        """Probe, if that is due."""
        if not (is_anything_offloaded() or self._on_trial or self._state_leaves_first):
            return
        if self._state_leaves_first and any(optimizer.state for optimizer in self._model_index.optimizers):
            self._state_leaves_first = False
            self.move_state(training=True)
        if self._on_trial:  # They have lasted through a batch and its update.
            self._on_trial, self._portion, self._wait = [], 2 * self._portion, 0
        if self.is_paging or not is_anything_offloaded():
            return
        self._wait -= 1
        wanted, self._due_back = self._due_back, []
        if not wanted and self._wait <= 0 and self._options.grow:
            offloaded = [page for page in _offloaded_pages() if not page.is_immovable]
            self._portion = self._portion or sum(page.size for page in offloaded) // _EIGHTHS
            wanted, self._wait = list(_first_bytes(offloaded, self._portion)), self._gap
        self._on_trial = _bring_back(wanted)

    def bring_back_weights(self) -> bool:
        """Bring back what a step reads again and again, such as weights. False if that does not fit."""
        if not is_anything_offloaded():
            return True
        index = self._model_index
        buffers = (table.values() for table in index.buffer_tables)
        own = set(map(id, cuda_storages(chain(index.trained_parameters(), *buffers))))
        for table in _tables():
            offloaded = [page for page in table.offloaded() if not page.is_immovable]
            needed = [page for page in offloaded if page.is_reused or id(page.storage()) in own]
            if needed:
                idle = set(map(id, cuda_storages(chain(self._state(), self._own_gradients()))))
                needed = [page for page in needed if id(page.storage()) not in idle]
            size = sum(page.size for page in needed)
            if needed and size > (known_room(table.device) or 0):
                self.move_state(training=True)
                if size > (known_room(table.device) or 0):
                    return False
            table.bring_back(needed)
            if any(page.is_offloaded and not page.is_immovable for page in needed):
                return False
        return True

    def after_paged_update(self) -> None:
        """All comes back if it fits. If not, the state leaves, or it would take the next batch's room."""
        _bring_back(_offloaded_pages())
        if _offloaded_pages():
            self.move_state(training=True)

    def after_batch(self) -> None:
        """Give the host back what the last batches have not needed."""
        self._batches += 1
        if not self._state_leaves_first:
            self.state_eighths = self._offloaded_eighths()
        for table in _tables():
            table.pool.borrowers.add(self)
            if self._batches % _BATCHES_BETWEEN_TRIMS == 0:
                table.tidy_up(by_recent_peak=True)

    def close(self) -> None:
        for table in _tables():
            table.pool.borrowers.discard(self)
            table.tidy_up()

    def resume(self, state_eighths: int) -> None:
        self.state_eighths = state_eighths * self.is_allowed
        self._state_leaves_first = self.state_eighths > 0

    def _offloaded_eighths(self) -> int:
        if not (is_anything_offloaded() or self._on_trial):
            return 0
        storages, tried = cuda_storages(self._state()), {id(page.storage()) for page in self._on_trial}
        offloaded = sum(one.nbytes() for one in storages if id(one) in tried or is_in_pool(one))
        return math.ceil(_EIGHTHS * offloaded / max(sum(one.nbytes() for one in storages), 1))

    def _state(self) -> list[Any]:
        states = (state for optimizer in self._model_index.optimizers for state in optimizer.state.values())
        return [one for one in tree_leaves(list(states)) if isinstance(one, Tensor) and one.numel() > 1]

    def _own_gradients(self) -> list[Tensor]:
        """Not those that view a larger buffer, such as DDP's buckets."""
        return [one for one in gradients_of(self._model_index.trained_parameters()) if one._base is None]

    def _results(self, metrics: Iterable[Any]) -> Iterator[Any]:
        states = (state for metric in metrics for state in metric.metric_state.values())
        yield from (item for state in states if isinstance(state, list) for item in state)
        for collector in self.collectors:
            yield from collector.collected()


def _tables() -> list[PageTable]:
    """Those whose pool holds any of the host's memory."""
    return [table for table in list(page_tables.values()) if table.pool.counts.reserved]


def _offloaded_pages() -> list[Page]:
    return [page for table in _tables() for page in table.offloaded()]


def _offload(storages: list[UntypedStorage], skip_scan: bool = False) -> list[Page]:
    tables = map(page_table_of, {storage.device for storage in storages})
    return [page for table in tables for page in table.offload(storages, skip_scan)]


def _bring_back(pages: list[Page]) -> list[Page]:
    return [page for table in _tables() for page in table.bring_back(pages)]


def _first_bytes(pages: Iterable[Page], size: int) -> Iterator[Page]:
    for page in pages:
        yield page
        if (size := size - page.size) <= 0:
            return


def protect_compute(metrics: Iterable[Any], offloader: Offloader) -> None:
    """Page each torchmetrics object's `compute`, which may need many times the memory of its states.

    Copies and pickles of a metric leave the new `compute` out.
    """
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
