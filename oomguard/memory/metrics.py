"""Lets a torchmetrics object keep its list states on the host, and compute there when it must."""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import update_wrapper
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from oomguard.introspection.devices import CPU
from oomguard.memory.host.budget import HostBudget, why_host_cannot_help
from oomguard.memory.recognise import figures, is_oom
from oomguard.memory.results import Results
from oomguard.patching import patched


def protect_compute(metrics: Iterable[Any], results: Results) -> None:
    """Give each metric a `compute` that can run on the host. Copies and pickles of a metric leave it out."""
    for metric in metrics:
        if isinstance(metric.compute, _Compute):
            metric.compute.results = weakref.ref(results)
        elif metric._defaults and not metric.compute_on_cpu and why_host_cannot_help(metric.device) is None:
            metric.compute = _Compute(metric, results)


class ListStates:
    """The `Holder` of metrics' list states. One tensor may be in several lists, and is moved once."""

    def __init__(self, lists: Iterable[tuple[Any, list[Any]]]) -> None:
        self._lists = [items for metric, items in lists if isinstance(metric.compute, _Compute)]

    @classmethod
    def of(cls, metrics: Iterable[Any]) -> ListStates:
        states = ((metric, state) for metric in metrics for state in metric.metric_state.values())
        return cls(pair for pair in states if isinstance(pair[1], list))

    def bytes_on_device(self) -> int:
        return sum(tensor.nbytes for tensor in self._movable().values())

    def move_to_host(self, budget: HostBudget) -> bool:
        if not budget.take(self.bytes_on_device()):
            return False
        moved = {key: tensor.cpu() for key, tensor in self._movable().items()}
        for items in self._lists:
            items[:] = [moved.get(id(item), item) for item in items]
        return True

    def _movable(self) -> dict[int, Tensor]:
        tensors = (item for items in self._lists for item in items if isinstance(item, Tensor))
        return {id(tensor): tensor for tensor in tensors if not tensor.is_cpu and not tensor.requires_grad}


class _Compute:
    """Stands in for a metric's `compute`. It outlives the run, since so may states on the host."""

    def __init__(self, metric: Any, results: Results) -> None:
        update_wrapper(self, metric.compute)
        self._metric, self._on_device, self.results = metric, metric.compute, weakref.ref(results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        metric = self._metric
        # In `forward` it sees one batch alone, and an OOM is the step's to recover from.
        if not metric._should_unsync or metric._computed is not None or metric.device.type == "cpu":
            return self._on_device(*args, **kwargs)
        gathers = _Gathers(metric)
        if not any(tensor.is_cpu for tensor in self._list_items()):
            before = dict(vars(metric))
            try:
                with patched(metric, "dist_sync_fn", gathers):
                    return self._on_device(*args, **kwargs)
            except Exception as error:
                vars(metric).update(before)  # It was left with the states of all ranks.
                if not is_oom(error) or gathers.was_interrupted or not self._host_has_room(error):
                    raise
                if (results := self.results()) is not None:
                    results.note_oom(error)
                    results.note_move()
        return self._on_host(gathers.again(), args, kwargs)

    def _on_host(self, gather: Callable[..., list[Tensor]], args: Any, kwargs: Any) -> Any:
        metric, twin = self._metric, _twin_on_host(self._metric)
        twin.dist_sync_fn = gather
        before = dict(vars(twin))
        value = twin.compute(*args, **kwargs)
        # It may also leave results in attributes, and caches its value in one.
        left = {name: one for name, one in vars(twin).items() if name not in twin._defaults}
        left = {name: one for name, one in left.items() if one is not before.get(name, before)}
        value, left = tree_map_only(Tensor, lambda tensor: tensor.to(metric.device), (value, left))
        vars(metric).update(left)
        return value

    def _list_items(self) -> Iterator[Tensor]:
        lists = (state for state in self._metric.metric_state.values() if isinstance(state, list))
        return (item for items in lists for item in items if isinstance(item, Tensor))

    def _host_has_room(self, error: Exception) -> bool:
        """For a copy of the states and their concatenation, and for the request that failed."""
        held = tree_leaves((self._metric.metric_state, [*self._metric.parameters()]))
        states = [one for one in held if isinstance(one, Tensor)]
        budget = HostBudget() if (results := self.results()) is None else results.budget
        return budget.take(2 * sum(one.nbytes for one in states) + (figures(error).asked or 0))


def _twin_on_host(module: Any) -> Any:
    """A copy with tensors of its own. So are its submodules, since a `compute` may run a network."""
    twin = copy.copy(module)
    own = vars(twin)
    plain = [name for name, value in own.items() if isinstance(value, Tensor)]
    for name in (*own.get("_defaults", ()), *plain, "_buffers"):
        own[name] = tree_map_only(Tensor, Tensor.cpu, own[name])
    own["_parameters"] = tree_map_only(Tensor, lambda one: one.detach().cpu(), own["_parameters"])
    own["_modules"] = {
        name: one if one is None else _twin_on_host(one) for name, one in twin._modules.items()
    }
    if "_device" in own:
        own["_device"] = CPU
    return twin


class _Gathers:
    """A metric's `dist_sync_fn` that can start again, and then repeats no collective that it has made.

    The other ranks may have had room, and make each collective only once.
    """

    def __init__(self, metric: Any) -> None:
        default = sys.modules["torchmetrics.utilities.distributed"].gather_all_tensors
        self._gather, self._is_default = metric.dist_sync_fn or default, metric.dist_sync_fn is None
        self._device, self._calls = metric.device, 0
        self._results: list[list[Tensor]] = []
        self.was_interrupted = False

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if self._calls == len(self._results):
            # Gloo gathers on the host anyway, where no OOM can interrupt it. NCCL needs the device.
            is_gloo = self._is_default and dist.get_backend(group) == "gloo"
            sent = tensor.to(CPU if is_gloo else self._device)
            self.was_interrupted = True
            self._results.append(self._gather(sent, group=group))
            self.was_interrupted = False
        self._calls += 1
        return [one.to(tensor.device) for one in self._results[self._calls - 1]]

    def again(self) -> _Gathers:
        self._results, self._calls = [[one.cpu() for one in result] for result in self._results], 0
        return self
