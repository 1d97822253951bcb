"""Keeps the little that changes between two optimizer steps, and notices if the weights change too."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from oomguard.introspection.tensors import is_dense, version
from oomguard.memory.host_tensors import has_same_values, host_copy, host_zeros
from oomguard.memory.recognise import is_oom

_SMALL_BYTES = 2**20
_SAMPLED_VALUES = 16
_version, _shape = attrgetter("_version"), attrgetter("shape")


class Allocator:
    """Gives memory for copies. That is seldom needed, since a point takes over an earlier one's."""

    def __init__(self, on_oom: Callable[[BaseException], None]) -> None:
        self._on_oom = on_oom

    def __call__(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """It is on the host if the device is full."""
        if device.type != "cpu":
            try:
                with torch.inference_mode(False):
                    return torch.empty(count, dtype=dtype, device=device)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                self._on_oom(error)
        return host_zeros([count], dtype)


class Layout:
    """Sorts tensors into groups that one kernel can copy, and the large or unusual ones, which none does."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self.shapes = tensors, list(map(_shape, tensors))
        self.groups: defaultdict[Any, list[int]] = defaultdict(list)
        for index, one in enumerate(tensors):
            is_usual = type(one) is Tensor and is_dense(one) and not (one.is_meta or one.is_quantized)
            self.groups[(one.dtype, one.device) if is_usual and one.nbytes <= _SMALL_BYTES else None].append(
                index
            )
        self.large = self.groups.pop(None, [])

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        is_same = len(tensors) == len(self._tensors) and all(map(is_, tensors, self._tensors))
        return is_same and list(map(_shape, tensors)) == self.shapes


class Copies:
    """The values that some tensors have now. Taking them does not wait for the device.

    A large tensor is only referred to, since most never change, and is stale once it has been written to.
    """

    def __init__(
        self, tensors: Sequence[Tensor], layout: Layout, spare: Copies | None, allocate: Allocator
    ) -> None:
        self._groups, self._shapes = layout.groups, layout.shapes
        self._large = {index: (tensors[index], version(tensors[index])) for index in layout.large}
        self._small: list[list[Tensor]]
        if spare is not None and spare._has_room_for(layout):
            self._small = spare._small
        else:
            self._small = [self._room(kind, allocate) for kind in self._groups]
        for copies, group in zip(self._small, self._groups.values(), strict=True):
            with torch.no_grad():
                torch._foreach_copy_(copies, [tensors[index] for index in group])

    def is_stale(self) -> bool:
        return any(version(tensor) != then for tensor, then in self._large.values())

    def values(self) -> list[Tensor]:
        """In their order. The small ones are on the host, and the large ones are the tensors themselves."""
        found = {index: tensor for index, (tensor, _) in self._large.items()}
        for group, copies in zip(self._groups.values(), self._small, strict=True):
            found.update(zip(group, map(host_copy, copies), strict=True))
        return [found[index] for index in sorted(found)]

    def _has_room_for(self, layout: Layout) -> bool:
        is_alike = self._shapes == layout.shapes and list(self._groups.items()) == list(layout.groups.items())
        return is_alike and [one[0].device for one in self._small] == [device for _, device in self._groups]

    def _room(self, kind: tuple[torch.dtype, torch.device], allocate: Allocator) -> list[Tensor]:
        shapes = [self._shapes[index] for index in self._groups[kind]]
        sizes = [shape.numel() for shape in shapes]
        with torch.inference_mode(False):
            return list(map(Tensor.view, allocate(sum(sizes), *kind).split(sizes), shapes))


class WeightsMark:
    """Every parameter's version, and a few values of those `sampled`, since `.data` moves no version."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sampled: Sequence[Tensor],
        spare: WeightsMark | None,
        allocate: Allocator,
    ) -> None:
        self._parameters, self._sampled = parameters, sampled
        self._versions = list(map(_version, parameters))
        self._values: Tensor | None = None
        with suppress(RuntimeError), torch.no_grad():  # The device may be full. The versions must do then.
            if samples := list(map(_spread, sampled)):
                values = spare._values if spare is not None and spare._sampled is sampled else None
                if values is None:
                    values = allocate(sum(map(len, samples)), samples[0].dtype, samples[0].device)
                self._values = torch.cat(samples, out=values)

    def has_changed(self) -> bool:
        if list(map(_version, self._parameters)) != self._versions:
            return True
        if self._values is None:
            return False
        # One value at a time, since copying a strided view would allocate on a device that may be full.
        then, values = (
            host_copy(self._values),
            [one for tensor in self._sampled for one in _spread(tensor.detach())],
        )
        now = host_zeros([len(values)], then.dtype)
        for target, value in zip(now, values, strict=True):
            target.copy_(host_copy(value))
        return not has_same_values(now, then)


def worth_sampling(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Those at both ends of the trained parameters, and of the frozen ones, such as a teacher's."""
    plain = [one for one in parameters if type(one) is nn.Parameter and one.is_floating_point()]
    plain = [one for one in plain if one.device == plain[0].device and is_dense(one) and not one.is_meta]
    trained, frozen = ([one for one in plain if one.requires_grad == wanted] for wanted in (True, False))
    return list({id(one): one for one in (*trained[:2], *trained[-2:], *frozen[:1], *frozen[-1:])}.values())


def _spread(tensor: Tensor) -> Tensor:
    """A view of a few values from all over the tensor."""
    step = tensor.numel() // _SAMPLED_VALUES | 1
    return tensor.as_strided((tensor.numel() // step,), (step,))


def holds_tensors(state: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(state))


def reloader(owners: Sequence[Any], optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    """Return a function that sets the `owners`' states, and the optimizers' settings, back to these."""
    states = [copy.deepcopy(tree_map_only(Tensor, Tensor.cpu, one.state_dict())) for one in owners]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [{key: group[key] for key in group.keys() - {"params"}} for group in groups]

    def reload() -> None:
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(copy.deepcopy(state))
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)

    return reload
