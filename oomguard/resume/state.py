"""These classes record what an accumulation window may change, other than the weights.

That is buffers, torchmetrics states, counters, and which layers are frozen. The weights are too large to
copy, so they are only watched. All of this runs for every batch, and so seldom waits for the device.
"""

from __future__ import annotations

import inspect
import sys
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from oomguard.backoff import Backoff
from oomguard.diagnostics.host_limits import host_budget
from oomguard.diagnostics.recognise import is_oom
from oomguard.host_copies import has_same_values, host_copy
from oomguard.model_index import Layers
from oomguard.objects import TORCHS_ATTRIBUTES, are_same, is_instance, is_metric, is_users, locals_of
from oomguard.resume.formats import is_loadable
from oomguard.snapshot.tensors import SMALL_BYTES, overwrite
from oomguard.snapshot.values import FlatCopy, OnOOM, samples_of
from oomguard.tensors import is_dense, is_freed, is_plain
from oomguard.writes import checksums_by_position, version, versions_of

_MOST_COPIED_BYTES = 2**20
_SAMPLED_VALUES = 16
_MAX_NESTING = 3  # Of the containers in which metrics are looked for.
_MAX_ITEMS = 256  # A longer container holds data, and not metrics.
_MAX_COUNTED_ITEMS = 64
_NOT_UNDONE = (
    "code that had run before the stop has run again, and CPU memory had no room for a copy of the weights, "
    "so its changes to them may count twice."
)
_NUMBERS = frozenset({int, float, bool})
_COUNTED = _NUMBERS | {list, dict, defaultdict, Counter}
_requires_grad = attrgetter("requires_grad")
_tracks_statistics = attrgetter("track_running_stats")  # A norm layer's, which Lightning freezes too.


class Checksums:
    """These show which buffers, of those that are not small, change. Masks and quantized weights never do.

    Attributes:
        quiet: By name, the checksum of each that has not changed from one review to the next.
        changing: The names of those that have.
    """

    def __init__(self) -> None:
        self.quiet: dict[str, Tensor] = {}
        self.changing: set[str] = set()
        self._latest: dict[str, Tensor] = {}
        self._reviews = Backoff(skipped=3)

    def review_if_due(self, names: Sequence[str], tensors: Sequence[Tensor], on_oom: OnOOM) -> bool:
        """Return whether it has made a review, which waits for the device."""
        if not self._reviews.due():
            return False
        pairs = zip(names, tensors, strict=True)
        named = {name: one for name, one in pairs if _size_of(one) > SMALL_BYTES and one.is_contiguous()}
        now = dict(zip(named, _checksums_of(named.values(), on_oom), strict=False))
        compared = now.keys() & self._latest
        self.changing |= {name for name in compared if not has_same_values(now[name], self._latest[name])}
        self._latest, self.quiet = now, {name: now[name] for name in compared - self.changing}
        return bool(named)


def _size_of(tensor: Tensor) -> int:
    """Its bytes, or -1 if it is of an unusual kind."""
    is_usual = type(tensor) is Tensor and is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized)
    return tensor.nbytes if is_usual and not is_freed(tensor) else -1


def _checksums_of(tensors: Iterable[Tensor], on_oom: OnOOM) -> list[Tensor]:
    """There are none if the device is full, or a library has freed the memory of one."""
    try:
        return list(map(checksums_by_position, tensors))
    except RuntimeError as error:
        if is_oom(error):
            on_oom(error)
        return []


class TensorGroups:
    """This sorts tensors into groups that one kernel can copy, and those that are only referred to.

    Args:
        quiet: By index, the checksums of the tensors that need no copy, since they never change.
        changing: The indices of those that are known to change.
    """

    def __init__(
        self, tensors: Sequence[Tensor], quiet: Mapping[int, Tensor] = {}, changing: Collection[int] = ()
    ) -> None:
        self._references = list(map(weakref.ref, tensors))
        groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for index, one in enumerate(tensors):
            is_copied = 0 <= _size_of(one) <= _MOST_COPIED_BYTES and index not in quiet
            groups[(one.dtype, one.device) if is_copied else None][index] = one
        self.large, self.quiet = {index: self._references[index] for index in groups.pop(None, {})}, quiet
        self.changing = [index for index in changing if index in self.large]
        self.small = [(list(group), list(group.values())) for group in groups.values()]

    def are_of(self, tensors: Sequence[Tensor]) -> bool:
        return are_same(tensors, list(map(weakref.ref.__call__, self._references)))

    def large_tensors(self) -> dict[int, Tensor]:
        """By index, those that still exist."""
        return {index: one for index, reference in self.large.items() if (one := reference()) is not None}


class Copies:
    """These are the values that some tensors have now.

    A large tensor is only referred to, since most never change, and is stale once it has been written to.
    """

    def __init__(self, groups: TensorGroups, on_oom: OnOOM) -> None:
        self._groups, large = groups, groups.large_tensors() if groups.large else {}
        self._versions = {index: version(one) for index, one in large.items()}
        self._held = large  # The window may replace one, and then its values are needed.
        # A write through `.data` moves no version.
        sums = _checksums_of(map(large.__getitem__, groups.changing), on_oom) if groups.changing else ()
        self._checksums = dict(zip(groups.changing, sums, strict=False))
        # Where the CPU is the device, a copy need not take a batch's room.
        self._copies = [FlatCopy(tensors, tensors[0].is_cpu, on_oom) for _, tensors in groups.small]

    def let_go(self) -> None:
        """Stop keeping the quiet tensors alive."""
        self._held = {index: self._held[index] for index in self._held.keys() - self._groups.quiet.keys()}

    def is_stale(self, has_trained: bool) -> bool:
        """A quiet tensor's checksum is older than this object, so a difference may be too."""
        large, quiet = self._groups.large_tensors(), self._groups.quiet
        if len(large) < len(self._versions):
            return True
        moved = {index for index, one in large.items() if version(one) != self._versions[index]}
        then = self._checksums | {index: quiet[index] for index in quiet if has_trained or index in moved}
        now = _checksums_of(map(large.__getitem__, then), lambda _: None)
        # DDP's broadcast moves the version of a buffer that stays as it is.
        return bool(moved - quiet.keys()) or not all(map(has_same_values, now, then.values()))

    def values(self) -> dict[int, Tensor]:
        """Return them by index: the small ones on the host, and the large ones as they are."""
        found = self._groups.large_tensors()
        for (indices, _), copy in zip(self._groups.small, self._copies, strict=True):
            found.update(zip(indices, copy.values(), strict=True))
        return found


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
        self._parameters, self._sampled, self._versions = parameters, sampled, versions_of(parameters)
        views = samples_of(sampled, _SAMPLED_VALUES)
        self._samples = (
            FlatCopy(views, False, on_oom) if views and not views[0].is_cpu else _numbers_in(views)
        )

    def read_all(self, on_oom: OnOOM) -> None:
        """Go by all their values, so that a change that has been undone, such as a swap, does not count."""
        if all(map(is_plain, self._parameters)) and not self.has_changed():
            self._checksums = _checksums_of(self._parameters, on_oom)

    def has_changed(self) -> bool:
        if self._layers.replaced():
            return True
        if self._checksums and (now := _checksums_of(self._parameters, lambda _: None)):
            return not all(map(has_same_values, now, self._checksums))
        if versions_of(self._parameters) != self._versions:
            return True
        now = samples_of(self._sampled, _SAMPLED_VALUES)
        if isinstance(self._samples, FlatCopy):
            return bool(self._samples.differences(now, lambda _: None))
        return repr(_numbers_in(now)) != repr(self._samples)  # As text, NaN equals NaN.

    @staticmethod
    def worth_sampling(parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return those at both ends of the trained parameters, and of the frozen, such as a teacher's."""
        plain = [one for one in parameters if type(one) is nn.Parameter and one.is_floating_point()]
        plain = [one for one in plain if one.device == plain[0].device and is_dense(one) and not one.is_meta]
        trained, frozen = ([one for one in plain if one.requires_grad == wanted] for wanted in (True, False))
        ends = (*trained[:2], *trained[-2:], *frozen[:1], *frozen[-1:])
        return list({id(one): one for one in ends}.values())


def _numbers_in(views: Sequence[Tensor]) -> list[list[float]]:
    """On a CPU this is quicker than a copy."""
    return list(map(Tensor.tolist, views))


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
    return tree_unflatten([_on(getattr(like, "device", "cpu"), one) for one, like in pairs], structure)


def weights_restorer(model: nn.Module, warn_inexact: Callable[[str], None]) -> Callable[[], None]:
    """Return a function that sets the weights and buffers back to these.

    Those for which the host has no room are only watched, since few hooks change any.
    """
    state = {name: one for name, one in model.state_dict().items() if type(one) is Tensor and is_dense(one)}
    before = {name: host_copy(one) for name, one in state.items() if host_budget.take(one.nbytes)}
    others = [name for name in state if name not in before]
    checksums = _checksums_of(map(state.__getitem__, others), lambda _: None)

    def restore() -> None:
        now = model.state_dict()
        for name in before.keys() & now.keys():
            if before[name].shape == now[name].shape:
                overwrite(now[name], before[name])  # It moves no version, since a graph may hold the tensor.
        later = _checksums_of((now[name] for name in others if name in now), lambda _: None)
        if not (len(others) == len(checksums) == len(later) and all(map(has_same_values, later, checksums))):
            warn_inexact(_NOT_UNDONE)

    return restore


def find_metrics(owners: Mapping[str, object]) -> dict[str, Any]:
    """Return the metrics and trackers in these objects, under names that are the same in every start."""
    found: dict[int, tuple[str, Any]] = {}
    for name, owner in owners.items() if "torchmetrics" in sys.modules else ():
        with suppress(Exception):  # These are the user's objects, which must not end a healthy run.
            for path, metric in _metrics_in(name, owner):
                found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def users_variables() -> dict[str, object]:
    """Return the variables of the user's functions that are running, and of their modules."""
    variables: dict[str, object] = {}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            variables |= frame.f_globals | locals_of(frame)  # The outermost one counts.
    return {f"`{name}`": variables[name] for name in sorted(variables) if not name.startswith("_")}


def _metrics_in(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    held: Any = ()
    if issubclass(kind, nn.Module):
        yield from _metrics_among(path, value)
        held = [(name, vars(value)[name]) for name in sorted(vars(value).keys() - TORCHS_ATTRIBUTES)]
    elif issubclass(kind, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            held = value.items() if isinstance(value, dict) else enumerate(value)
    elif depth == 0 and not issubclass(kind, type | type(sys)):
        held = getattr(value, "__dict__", {}).items()
    for name, item in list(held) if depth < _MAX_NESTING else ():
        yield from _metrics_in(f"{path}.{name}", item, depth + 1)


def _metrics_among(path: str, module: nn.Module) -> list[tuple[str, Any]]:
    modules = module.named_modules(prefix=path)
    return [(name, one) for name, one in modules if is_metric(one) or _is_tracker(one)]


def _is_tracker(value: object) -> bool:
    """A tracker is no metric itself, but a list that gains a copy of one at each `increment`."""
    return is_instance(value, "torchmetrics", "MetricTracker")


def _with_tracked(metrics: Mapping[str, Any]) -> dict[str, Any]:
    trackers = ((name, one) for name, one in metrics.items() if _is_tracker(one))
    return {**metrics, **{path: one for named in trackers for path, one in _metrics_among(*named)}}


@cache
def _option_names(kind: type) -> frozenset[str]:
    """Return the attributes that every metric has, and those that are named after its arguments."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    names = [name for code in filter(None, codes) for name in inspect.getargs(code).args]
    return frozenset({*vars(sys.modules["torchmetrics"].CatMetric()), *names, *(f"_{one}" for one in names)})


def _undeclared(metric: Any) -> dict[str, Any]:
    """Return the numbers and tensors beside its declared states, such as `MinMaxMetric`'s extremes."""
    kind: type = type(metric)
    held = vars(metric)
    keys = held.keys() - _option_names(kind) - getattr(metric, "_defaults", {}).keys()
    return {key: held[key] for key in sorted(keys) if type(held[key]) in (*_NUMBERS, Tensor)}


class MetricStates:
    """These are the states that some metrics have now. A list only grows, so its length is enough.

    A framework's checkpoint leaves them out, so that an epoch's metrics would begin anew.
    """

    def __init__(self, metrics: Mapping[str, Any], on_oom: OnOOM) -> None:
        self._metrics = _with_tracked(metrics)
        self._counts: dict[str, int] = {}
        self._lengths: dict[tuple[str, str], int] = {}
        self._numbers: dict[tuple[str, str], Any] = {}
        tensors = {}
        for name, metric in self._metrics.items():
            held = _undeclared(metric)
            is_wrapper = is_instance(metric, "torchmetrics.wrappers.abstract", "WrapperMetric")
            if _is_tracker(metric):
                self._counts[name] = metric.n_steps
            elif metric._update_count or is_wrapper:  # A wrapper does not count its updates.
                self._counts[name] = metric._update_count
                held |= {key: getattr(metric, key) for key in metric._defaults}
            for key, state in held.items():
                if isinstance(state, Tensor):
                    tensors[name, key] = state
                elif type(state) in _NUMBERS:
                    self._numbers[name, key] = state
                else:
                    self._lengths[name, key] = len(state)
        self._keys, self.copies = list(tensors), Copies(TensorGroups(list(tensors.values())), on_oom)

    def as_data(self, spent: Collection[int] = ()) -> dict[str, Any]:
        """`spent` holds the ids of metrics that are about to be reset."""
        values = self._numbers | {
            self._keys[index]: one for index, one in sorted(self.copies.values().items())
        }
        for (name, key), length in self._lengths.items():
            items = getattr(self._metrics[name], key)[:length]
            if all(type(item) is Tensor for item in items) or is_loadable(items):
                values[name, key] = items
        data: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            own = {key: value for (owner, key), value in values.items() if owner == name}
            declared, is_spent = getattr(metric, "_defaults", ()), id(metric) in spent
            if own or is_spent:
                data[name] = {
                    "updates": self._counts.get(name, 0),
                    "states": {key: own[key] for key in own if key in declared and not is_spent},
                    "others": {key: own[key] for key in own if key not in declared},
                    "is_spent": is_spent,
                }
        return data


def restore_metrics(metrics: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """A metric that is not saved had had no update. One that has other states now is another metric."""
    for name in filter(saved.__contains__, metrics):
        if _is_tracker(tracker := metrics[name]):
            while tracker.n_steps < saved[name]["updates"]:
                tracker.increment()
            while tracker.n_steps > saved[name]["updates"]:
                delattr(tracker, str(tracker.n_steps))  # `del` would rename the metric that it copies.
    metrics = _with_tracked(metrics)
    for metric in filter(is_metric, metrics.values()):  # First, since a wrapper resets what it wraps.
        metric.reset()
    known = [(metric, saved[name]) for name, metric in metrics.items() if name in saved]
    for metric, own in known:
        if own["states"]:
            if own["states"].keys() != getattr(metric, "_defaults", {}).keys():
                continue
            _set_states(metric, own["states"])
            metric._update_count = own["updates"]
        for key, value in own.get("others", {}).items():
            like = now if isinstance(now := vars(metric).get(key), Tensor) else metric
            setattr(metric, key, _on(getattr(like, "device", "cpu"), value))
    for metric, own in known:
        if own.get("is_spent"):  # What it wraps is reset with it, and some of its own outlasts that.
            metric.reset()


def _set_states(metric: Any, states: Mapping[str, Any]) -> None:
    in_lists = "cpu" if metric.compute_on_cpu else metric.device
    for key, state in states.items():
        is_list = isinstance(state, list)
        setattr(metric, key, [_on(in_lists, one) for one in state] if is_list else _on(metric.device, state))


def _on(device: Any, value: Any) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
