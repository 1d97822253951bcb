"""These keep the plain values that a repeated batch would change twice: counters, settings and freezing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import compress
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from oomguard.objects import TORCHS_ATTRIBUTES

_MAX_COUNTED_ITEMS = 64
_NUMBERS = frozenset({int, float, bool})
_COUNTED = _NUMBERS | {list, dict, defaultdict, Counter}
_requires_grad = attrgetter("requires_grad")
_tracks_statistics = attrgetter("track_running_stats")  # A norm layer's, which Lightning freezes too.


class Counters:
    """These are the numbers in some objects' attributes, such as a count that drives a schedule.

    A short list or dict of numbers counts too. Of any other list only the length is kept, in a tuple. An
    owner may itself be a dict, as a parameter group is.
    """

    def __init__(self, owners: Mapping[str, object]) -> None:
        self._owners, self._values = owners, dict[tuple[str, str], Any]()
        for key, owner in owners.items():
            table = _table_of(owner).copy()
            for name, value in compress(table.items(), map(_COUNTED.__contains__, map(type, table.values()))):
                if name in TORCHS_ATTRIBUTES:
                    continue
                if (kind := type(value)) in _NUMBERS:
                    self._values[key, name] = value
                elif _is_short_and_plain(value):
                    self._values[key, name] = value.copy() if kind is list else dict(value)
                elif kind is list:
                    self._values[key, name] = (len(value),)

    def since_changed(self) -> dict[tuple[str, str], Any]:
        """Return the recorded value of each that has another now."""
        now = Counters(self._owners)._values
        return {key: then for key, then in self._values.items() if now.get(key, then) != then}

    @staticmethod
    def restore(owners: Mapping[str, object], values: Mapping[tuple[str, str], Any]) -> None:
        """A container is refilled, since other objects may hold it too."""
        for (owner, name), then in values.items():
            table = _table_of(owners.get(owner))
            now = table.get(name)
            if type(then) in _NUMBERS:
                table[name] = then
            elif isinstance(now, dict) and type(then) is dict:
                now.clear()
                dict.update(now, then)
            elif isinstance(now, list) and type(then) is not dict:
                now[:] = now[: then[0]] if type(then) is tuple else then


def _table_of(owner: object) -> dict[str, Any]:
    return owner if type(owner) is dict else getattr(owner, "__dict__", {})


def _is_short_and_plain(container: Any) -> bool:
    """A dict's keys must be names, since a number may be an `id`, which means nothing in another process."""
    if len(container) > _MAX_COUNTED_ITEMS:
        return False
    if type(container) is list:
        return _NUMBERS.issuperset(map(type, container))
    return {str}.issuperset(map(type, container)) and _NUMBERS.issuperset(map(type, container.values()))


def schedules_of(schedulers: Sequence[Any], optimizers: Sequence[Optimizer]) -> dict[str, object]:
    """Return the owners of the `Counters` that a hand-written schedule changes."""
    chained = [inner for one in schedulers for inner in getattr(one, "_schedulers", ())]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {f"schedule{index}": one for index, one in enumerate([*schedulers, *chained, *groups])}


class Freezing:
    """This follows which parts of a model are frozen, which a callback may change and no checkpoint holds.

    Only changes since training began are saved, so a script that starts with other parts frozen keeps that.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._norms: dict[str, Any] = {
            name: one for name, one in model.named_modules() if "track_running_stats" in vars(one)
        }
        self._at_start = self._read()

    def changes(self) -> dict[str, bool]:
        if (now := self._read()) == self._at_start:
            return {}
        switches = zip([*self._parameters, *self._norms], now, self._at_start, strict=True)
        return {name: is_on for name, is_on, was_on in switches if is_on != was_on}

    def restore(self, changes: Mapping[str, bool]) -> None:
        for name in self._parameters.keys() & changes:
            self._parameters[name].requires_grad = changes[name]
        for name in self._norms.keys() & changes:
            self._norms[name].track_running_stats = changes[name]

    def _read(self) -> list[bool]:
        norms = map(_tracks_statistics, self._norms.values())
        return [*map(_requires_grad, self._parameters.values()), *norms]


def settings_of(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    """Return the learning rate and the other options of each parameter group."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [{key: group[key] for key in group.keys() - {"params"}} for group in groups]


def reloader(owners: Sequence[Any], optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    """Return a function that sets the `owners`' states, and the optimizers' settings, back to these."""
    states = [deepcopy(tree_map_only(Tensor, Tensor.cpu, one.state_dict())) for one in owners]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = settings_of(optimizers)

    def reload() -> None:
        for owner, state in zip(owners, states, strict=True):
            owner.load_state_dict(_placed_like(owner.state_dict(), deepcopy(state)))
        for group, setting in zip(groups, settings, strict=True):
            group.update(setting)

    return reload


def _placed_like(now: Any, saved: Any) -> Any:
    """Give each saved tensor the device of the one that it replaces, since an owner may keep it as it is."""
    (leaves, structure), (present, its_structure) = tree_flatten(saved), tree_flatten(now)
    if structure != its_structure:
        return saved
    pairs = zip(leaves, present, strict=True)
    return tree_unflatten([placed_on(getattr(like, "device", "cpu"), one) for one, like in pairs], structure)


def placed_on(device: Any, value: Any) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
