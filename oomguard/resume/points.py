"""A run goes on from one kind of point: the start of the open accumulation window.

The weights have not changed since then, so a later checkpoint needs only what was noted there.
"""

from __future__ import annotations

import copy
import inspect
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import chain, compress
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import CannotRecover
from oomguard.model_index import ModelIndex
from oomguard.objects import TORCHS_ATTRIBUTES, is_instance, is_metric, is_users, locals_of
from oomguard.paging.host_tensors import has_same_values, host_copy, host_zeros
from oomguard.resume.randomness import is_loadable
from oomguard.tensors import is_dense, parameters_of, version

# Keeps the little that changes between two optimizer steps, and notices if the weights change too.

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


# Finds a run's torchmetrics objects, and saves and restores their states, which checkpoints leave out.

_MAX_NESTING = 3
_NUMBERS = (int, float, bool)
_MAX_ITEMS = 256  # A longer container holds data, and not metrics.


def find_metrics(owners: Mapping[str, object]) -> dict[str, Any]:
    """The metrics and trackers in these objects, each under a name that it has in every start of the job."""
    found: dict[int, tuple[str, Any]] = {}
    for name, owner in owners.items() if "torchmetrics" in sys.modules else ():
        with suppress(Exception):  # These are the user's objects, which must not end a healthy run.
            for path, metric in _metrics_in(name, owner, _MAX_NESTING, is_owner=True):
                found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def users_variables() -> dict[str, object]:
    """The variables of the user's functions that are running, and of their modules."""
    variables: dict[str, object] = {}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            variables |= frame.f_globals | locals_of(frame)  # The outermost one counts.
    return {f"`{name}`": variables[name] for name in sorted(variables) if not name.startswith("_")}


def _metrics_in(path: str, value: Any, nesting: int, is_owner: bool = False) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    held: Any = ()
    if issubclass(kind, nn.Module):
        yield from _modules_in(path, value)
        held = [(name, vars(value)[name]) for name in sorted(vars(value).keys() - TORCHS_ATTRIBUTES)]
    elif issubclass(kind, dict | list | tuple):
        held = (
            () if len(value) > _MAX_ITEMS else value.items() if isinstance(value, dict) else enumerate(value)
        )
    elif is_owner and not issubclass(kind, type | type(sys)):
        held = getattr(value, "__dict__", {}).items()
    for name, item in list(held) if nesting else ():
        yield from _metrics_in(f"{path}.{name}", item, nesting - 1)


def _modules_in(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    return (
        (name, one) for name, one in module.named_modules(prefix=path) if is_metric(one) or _is_tracker(one)
    )


def _is_tracker(value: object) -> bool:
    """It is no metric itself, but a list that gains a copy of one at each `increment`."""
    return is_instance(value, "torchmetrics", "MetricTracker")


def _with_tracked(metrics: Mapping[str, Any]) -> dict[str, Any]:
    trackers = ((name, one) for name, one in metrics.items() if _is_tracker(one))
    return {**metrics, **{path: one for named in trackers for path, one in _modules_in(*named)}}


@cache
def _settings_of(kind: type) -> frozenset[str]:
    """The attributes that every metric has, and those that are named after its arguments."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    names = [name for code in filter(None, codes) for name in inspect.getargs(code).args]
    return frozenset({*vars(sys.modules["torchmetrics"].CatMetric()), *names, *(f"_{one}" for one in names)})


def _undeclared(metric: Any) -> dict[str, Any]:
    """The numbers and tensors that it keeps beside its declared states, as `MinMaxMetric` its extremes."""
    kind: type = type(metric)
    held = vars(metric)
    keys = held.keys() - _settings_of(kind) - getattr(metric, "_defaults", {}).keys()
    return {key: held[key] for key in sorted(keys) if type(held[key]) in (*_NUMBERS, Tensor)}


class MetricStates:
    """The states that the metrics have now. A list only grows, so its length is enough."""

    def __init__(self, metrics: Mapping[str, Any], spare: MetricStates | None, allocate: Allocator) -> None:
        self._metrics = _with_tracked(metrics)
        self._counts: dict[str, int] = {}
        self._lengths: dict[tuple[str, str], int] = {}
        self._numbers: dict[tuple[str, str], Any] = {}
        tensors = {}
        for name, metric in self._metrics.items():
            held = _undeclared(metric)
            if _is_tracker(metric):
                self._counts[name] = metric.n_steps
            elif metric._update_count or is_instance(
                metric, "torchmetrics.wrappers.abstract", "WrapperMetric"
            ):
                self._counts[name] = metric._update_count  # A wrapper does not count there.
                held |= {key: getattr(metric, key) for key in metric._defaults}
            for key, state in held.items():
                if isinstance(state, Tensor):
                    tensors[name, key] = state
                elif type(state) in _NUMBERS:
                    self._numbers[name, key] = state
                else:
                    self._lengths[name, key] = len(state)
        self._keys, values = list(tensors), list(tensors.values())
        self.copies: Copies = Copies(values, Layout(values), spare.copies if spare else None, allocate)

    def as_data(self, left_out: Any = ()) -> dict[str, Any]:
        """`left_out` holds the ids of metrics that are about to be reset."""
        values = self._numbers | dict(zip(self._keys, self.copies.values(), strict=True))
        for (name, key), length in self._lengths.items():
            items = getattr(self._metrics[name], key)[:length]
            if all(type(item) is Tensor for item in items) or is_loadable(items):
                values[name, key] = items
        data: dict[str, Any] = {
            name: {
                "updates": self._counts.get(name, 0),
                "states": {},
                "others": {},
                "is_spent": id(one) in left_out,
            }
            for name, one in self._metrics.items()
        }
        for (name, key), value in values.items():
            if key not in getattr(self._metrics[name], "_defaults", ()):
                data[name]["others"][key] = value
            elif not data[name]["is_spent"]:
                data[name]["states"][key] = value
        return {name: one for name, one in data.items() if one["states"] or one["others"] or one["is_spent"]}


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


# Other ranks may be a few steps ahead on their GPUs, and Lightning notes five in a row at an epoch's end.
_KEPT_FOR_OTHER_RANKS = 7
_values = methodcaller("values")

NOT_BEGUN = "training had not begun"
_HALF_UPDATED = "the weights had been changed by a batch or a hook that did not finish"
_GRADIENTS = "the gradients that had been collected before the open window began are not saved."
_STALE = "a large buffer or metric state holds batches already that run again."


class Ending(IntEnum):
    """A place in the code at an epoch's end, in a loop that can run that code only from its beginning."""

    BEGINS = 0  # It is about to reset the metrics.
    GOES_ON = 1  # A run that stops here goes on from the beginning.
    IS_SAVED = 2  # The loop's own checkpoint goes on from here, but no later one does.


@dataclass
class Position:
    """A framework's description of a place between two batches.

    Attributes:
        tick: Grows as the run goes on, and is the same on all ranks.
        steps: How many optimizers have stepped since the last backward pass.
        describe: Returns what the framework needs to return here. It is called later, on any thread.
        spent_metrics: The ids of the metrics that the framework is about to reset.
    """

    tick: tuple[int, ...]
    steps: int
    describe: Callable[[], dict[str, Any]]
    spent_metrics: Collection[int] = ()
    caveat: str | None = None
    ending: Ending | None = None


class Counters:
    """The plain numbers in some objects' attributes, such as a count of batches that drives a schedule."""

    def __init__(self, owners: Mapping[str, object]) -> None:
        self._owners, self._then = owners, _numbers_in(owners)

    def since_changed(self) -> dict[tuple[str, str], Any]:
        now = _numbers_in(self._owners)
        changed = {key: then for key, then in self._then.items() if now.get(key, then) != then}
        return {key: then for key, then in changed.items() if key[1] not in TORCHS_ATTRIBUTES}

    @staticmethod
    def restore(owners: Mapping[str, object], numbers: Mapping[tuple[str, str], Any]) -> None:
        for (owner, name), number in numbers.items():
            if owner in owners:
                vars(owners[owner])[name] = number


def _numbers_in(owners: Mapping[str, object]) -> dict[tuple[str, str], Any]:
    return {
        (key, name): value
        for key, owner in owners.items()
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if type(value) in _NUMBERS
    }


@dataclass
class Point:
    """A position, with the state that the next batches will change."""

    position: Position
    has_gradients: bool  # Whether any were waiting for an optimizer's step.
    weights: WeightsMark
    buffer_names: list[str]
    buffers: Copies
    metrics: MetricStates
    counters: Counters
    is_computed: torch.cuda.Event | None
    metrics_before_reset: dict[str, Any] | None = None  # A reset empties the lists that `metrics` refers to.

    def is_stale(self) -> bool:
        return self.buffers.is_stale() or self.metrics.copies.is_stale()

    def as_data(self, model: nn.Module | None) -> dict[str, Any]:
        """This rank's part of the record. It leaves out the buffers that `model` still has."""
        now = {} if model is None else dict(model.named_buffers(remove_duplicate=False))
        with _beside_the_step(self.is_computed):
            pairs = zip(self.buffer_names, self.buffers.values(), strict=True)
            buffers = {name: then for name, then in pairs if not _is_same(now.get(name), then)}
            metrics = self.metrics_before_reset or self.metrics.as_data(self.position.spent_metrics)
            kept = {"buffers": buffers, "metrics": metrics, "counters": self.counters.since_changed()}
            return self.position.describe() | kept


class Choice(NamedTuple):
    """The point from which a checkpoint goes on."""

    point: Point
    caveat: str | None = None  # Why that is not exact.
    needs_gradients: bool = False


class Points:
    """One rank's latest point, and the starts of its last windows."""

    def __init__(self, model: nn.Module, is_alone: bool, allocate: Allocator) -> None:
        self._index, self.is_alone, self._allocate = ModelIndex(model), is_alone, allocate
        self._starts: deque[Point] = deque(maxlen=1 if is_alone else _KEPT_FOR_OTHER_RANKS)
        self.latest: Point | None = None
        self._is_latest_saved = False
        self._needless: list[Point] = []
        self._parameters: Sequence[Tensor] = []
        self._marked: Sequence[Tensor] = []
        self._sampled: Sequence[Tensor] = []
        self._layout, self._is_saved = Layout([]), list[bool]()
        self._all_buffers, self._names = Layout([]), list[str]()

    def note(
        self,
        position: Position,
        optimizers: Sequence[Optimizer],
        metrics: Mapping[str, Any],
        owners: Mapping[str, object],
    ) -> None:
        index = self._index
        index.refresh()
        self._list_parameters(optimizers)
        may_wait = position.steps < max(len(optimizers), 1)
        has_gradients = may_wait and any(one.grad is not None for one in self._parameters)
        buffers = self._saved_buffers()
        is_closed = bool(position.steps or not has_gradients)
        is_start = (is_closed and position.ending in (None, Ending.BEGINS)) or not self._starts
        self._is_latest_saved = is_closed and position.ending is Ending.IS_SAVED
        spare, allocate = self._drop_one(is_start), self._allocate
        self.latest = point = Point(
            position,
            has_gradients,
            WeightsMark(self._marked, self._sampled, spare.weights if spare else None, allocate),
            self._names,
            Copies(buffers, self._layout, spare.buffers if spare else None, allocate),
            MetricStates(metrics, spare.metrics if spare else None, allocate),
            Counters(owners),
            None if self.is_alone else _event_on(index.device()),
        )
        if is_start:
            self._starts.append(point)
        if position.ending is Ending.BEGINS and (start := self._starts[-1]).metrics_before_reset is None:
            start.metrics_before_reset = start.metrics.as_data()

    @property
    def start(self) -> Point | None:
        """That of the open window."""
        return self._starts[-1] if self._starts else None

    def start_at(self, tick: str) -> Point | None:
        return next((one for one in reversed(list(self._starts)) if repr(one.position.tick) == tick), None)

    def wait_for_the_last_step(self) -> None:
        """A rank whose last step still waits for another's gradients must not be the one that saves."""
        if self.start is not None and self.start.is_computed is not None:
            self.start.is_computed.synchronize()

    def choose(self, has_latest_gradients: bool) -> Choice:
        """Choose the start of the open window. Raises `CannotRecover` if no point will do.

        Where the window cannot be repeated, as after a momentum encoder's update, it is the latest point,
        with its gradients. That needs a single rank, and `.grad` as it was there.
        """
        start, latest = self.latest if self._is_latest_saved else self.start, self.latest
        if start is None or latest is None:
            raise CannotRecover(NOT_BEGUN)
        has_moved = start.weights.has_changed()
        if not (has_moved or start.has_gradients or start.is_stale()):
            return Choice(start, start.position.caveat)
        if self.is_alone and has_latest_gradients and not latest.weights.has_changed():
            return Choice(
                latest, _STALE if latest.is_stale() else latest.position.caveat, latest.has_gradients
            )
        if has_moved:
            raise CannotRecover(_HALF_UPDATED)
        return Choice(start, _STALE if start.is_stale() else _GRADIENTS)

    def _drop_one(self, is_start: bool) -> Point | None:
        """Return a point that the next one makes needless, for its memory."""
        if self.latest is not None and self.latest is not self.start:
            self._needless.append(self.latest)
        if is_start and len(self._starts) == self._starts.maxlen:
            self._needless.append(self._starts.popleft())
        for point in self._needless:
            point.position = Position((), 0, dict)  # It may hold a batch.
            point.metrics_before_reset = None
        return self._needless.pop() if self._needless else None

    def _list_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        self._index.optimizers = list(optimizers)
        if (parameters := self._index.trained_parameters()) is not self._parameters:
            trained = parameters_of(*optimizers)
            # FSDP2 swaps a module's parameters back and forth, and frees their memory.
            is_sharded = any(hasattr(one, "device_mesh") for one in (*trained, *parameters))
            marked = trained if is_sharded else parameters
            self._marked = [one for one in marked if not nn.parameter.is_lazy(one) and not one.is_inference()]
            self._parameters, self._sampled = parameters, worth_sampling(self._marked)

    def _saved_buffers(self) -> list[Tensor]:
        """Those that a `state_dict` holds."""
        tables = filter(None, self._index.buffer_tables)
        buffers = [one for one in chain.from_iterable(map(_values, tables)) if type(one) is Tensor]
        if not self._all_buffers.fits(buffers):
            named = [
                (
                    f"{self._index.path_of(module)}.{name}".removeprefix("."),
                    name not in module._non_persistent_buffers_set,
                )
                for module in self._index.modules
                for name, one in module._buffers.items()
                if type(one) is Tensor
            ]
            self._all_buffers, self._is_saved = Layout(buffers), [is_saved for _, is_saved in named]
            self._names = [name for name, is_saved in named if is_saved]
            self._layout = Layout(list(compress(buffers, self._is_saved)))
        return list(compress(buffers, self._is_saved))


def _event_on(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _is_same(now: Tensor | None, then: Tensor) -> bool:
    return now is then or (now is not None and now.dtype == then.dtype and has_same_values(now, then))


def _beside_the_step(event: torch.cuda.Event | None) -> AbstractContextManager[object]:
    """A stream that waits for the event alone. The step's own may wait in a collective that will not end."""
    if event is None:
        return nullcontext()
    stream = torch.cuda.Stream(event.device)
    stream.wait_event(event)
    return torch.cuda.stream(stream)
