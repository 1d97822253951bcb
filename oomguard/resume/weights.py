"""The weights are too large to copy for each restart point, so they are only watched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oomguard.diagnostics.host_limits import host_budget
from oomguard.host_copies import has_same_values, host_copy
from oomguard.model_index import Layers
from oomguard.resume.buffers import checksums_of
from oomguard.snapshot.tensors import overwrite
from oomguard.snapshot.values import FlatCopy, OnOOM, samples_of
from oomguard.tensors import is_dense, is_plain
from oomguard.writes import versions_of

_SAMPLED_VALUES, _SAMPLED_TRAINED, _SAMPLED_FROZEN = 16, 4, 2
_ROUNDING = 16  # In units of the last place, of a swap that is computed and then undone.
_NOT_UNDONE = (
    "code that had run before the stop has run again, and CPU memory had no room for a copy of the weights, "
    "so its changes to them may count twice."
)


class Writes(NamedTuple):
    """These are the writes between two marks, by each parameter's id."""

    counts: Mapping[int, int] = {}  # Of those whose version has moved.
    changed: frozenset[int] = frozenset()  # Some of their sampled values are others.
    rewritten: frozenset[int] = frozenset()  # Most are.


class WeightsMark:
    """This notices a change to the weights.

    Versions show every write in place. One through `.data` moves no version, and shows only in the few values
    that are kept of the `sampled` parameters.
    """

    _checksums: Sequence[Tensor] = ()

    def __init__(
        self, layers: Layers, parameters: Sequence[Tensor], sampled: Sequence[Tensor], on_oom: OnOOM
    ) -> None:
        self._layers = layers
        self._parameters, self.sampled, self._versions = parameters, sampled, versions_of(parameters)
        views = samples_of(sampled, _SAMPLED_VALUES)
        # On a CPU, reading them is quicker than a copy.
        self._samples = (
            FlatCopy(views, False, on_oom) if views and not views[0].is_cpu else _numbers_in(views)
        )

    def again(self) -> WeightsMark:
        """Mark the same parameters as they are now."""
        return WeightsMark(self._layers, self._parameters, self.sampled, lambda _: None)

    def values(self) -> list[list[float]]:
        """Return those that are kept of each sampled parameter."""
        return _numbers_in(self._samples.values()) if isinstance(self._samples, FlatCopy) else self._samples

    def read_all(self, on_oom: OnOOM) -> None:
        """Go by all their values, so that a change that has been undone, such as a swap, does not count."""
        if all(map(is_plain, self._parameters)) and not self.has_changed():
            self._checksums = checksums_of(self._parameters, on_oom)

    def has_changed(self) -> bool:
        if self._layers.replaced():
            return True
        if self._checksums and (now := checksums_of(self._parameters, lambda _: None)):
            return not all(map(has_same_values, now, self._checksums))
        return any(self.writes_until(self.again()))

    def writes_until(self, later: WeightsMark) -> Writes:
        versions = dict(zip(map(id, later._parameters), later._versions, strict=True))
        earlier = zip(map(id, self._parameters), self._versions, strict=True)
        counts = {key: versions[key] - then for key, then in earlier if versions.get(key, then) != then}
        values, changed, rewritten = dict(zip(map(id, later.sampled), later.values(), strict=True)), [], []
        for key, then in zip(map(id, self.sampled), self.values(), strict=True):
            pairs = zip_longest(then, values.get(key, then))
            if others := sum(repr(old) != repr(new) for old, new in pairs):  # As text, NaN equals NaN.
                changed.append(key)
            if 2 * others > len(then):
                rewritten.append(key)
        return Writes(counts, frozenset(changed), frozenset(rewritten))

    def are_replaced(self, model: nn.Module) -> bool:
        """Whether the model has other layers or parameters in the place of the trained ones."""
        now, marked = set(map(id, model.parameters())), set(map(id, self._parameters))
        has_lost_one = any(one.requires_grad and id(one) not in now for one in self._parameters)
        return bool(self._layers.replaced()) or (has_lost_one and not now <= marked)

    def are_back(self, model: nn.Module, is_rounded: bool) -> bool:
        """Whether they are unchanged but for a swap, which writes to each equally often, and its undoing."""
        if self._layers.replaced() or (self._checksums and not is_rounded):
            return not self.has_changed()
        now = self.again()
        names = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
        counts = {key: count for key, count in self.writes_until(now).counts.items() if names[key] < 2}
        if len(set(counts.values())) > 1 or (counts and counts.keys().isdisjoint(map(id, self.sampled))):
            return False
        for one, then, values in zip(self.sampled, self.values(), now.values(), strict=True):
            margin = is_rounded * _ROUNDING * torch.finfo(one.dtype).eps * max(map(abs, then), default=0)
            if any(abs(old - new) > margin for old, new in zip(then, values, strict=False)):
                return False
        return True

    @staticmethod
    def worth_sampling(parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return some from all over the trained parameters, and from the frozen, such as a teacher's."""
        plain = [one for one in parameters if type(one) is nn.Parameter and one.is_floating_point()]
        plain = [one for one in plain if one.device == plain[0].device and is_dense(one) and not one.is_meta]
        trained, frozen = ([one for one in plain if one.requires_grad == wanted] for wanted in (True, False))
        return [*_spread(trained, _SAMPLED_TRAINED), *_spread(frozen, _SAMPLED_FROZEN)]


def _spread(parameters: Sequence[Tensor], count: int) -> list[Tensor]:
    """Return up to so many at even distances, from the first to the last."""
    indices = {at * (len(parameters) - 1) // (count - 1) for at in range(count)} if parameters else ()
    return [parameters[index] for index in sorted(indices)]


def _numbers_in(views: Sequence[Tensor]) -> list[list[float]]:
    return list(map(Tensor.tolist, views))


def sampled_values(tensor: Tensor) -> list[float]:
    """Return the values that a mark would keep of it. This works on a full device."""
    return FlatCopy(samples_of([tensor], _SAMPLED_VALUES), on_host=True).values()[0].tolist()


def weights_restorer(model: nn.Module, warn_inexact: Callable[[str], None]) -> Callable[[], None]:
    """Return a function that sets the weights and buffers back to these.

    Those for which the host has no room are only watched, since few hooks change any.
    """
    state = {name: one for name, one in model.state_dict().items() if type(one) is Tensor and is_dense(one)}
    before = {name: host_copy(one) for name, one in state.items() if host_budget.take(one.nbytes)}
    others = [name for name in state if name not in before]
    checksums = checksums_of(map(state.__getitem__, others), lambda _: None)

    def restore() -> None:
        now = model.state_dict()
        for name in before.keys() & now.keys():
            if before[name].shape == now[name].shape:
                overwrite(now[name], before[name])  # It moves no version, since a graph may hold the tensor.
        later = checksums_of((now[name] for name in others if name in now), lambda _: None)
        if not (len(others) == len(checksums) == len(later) and all(map(has_same_values, later, checksums))):
            warn_inexact(_NOT_UNDONE)

    return restore
