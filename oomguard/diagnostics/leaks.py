"""Finds the variable whose memory grows from step to step, and warns before it fills the device."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from oomguard.diagnostics.device import in_pool, in_use, room
from oomguard.log import logger
from oomguard.objects import OWN_FOLDER, TORCHS_ATTRIBUTES, is_metric, is_users
from oomguard.tensors import overrides_dispatch
from oomguard.units import format_bytes

# Finds the variables that outlive a step, and estimates how much memory each keeps alive.
#
# That takes a bounded time, allocates no tensor and runs no hook.

Named = Iterator[tuple[str, Any]]

_MAX_NESTING = 3  # Objects inside objects; a model's own modules may nest to any depth.
_SETTINGS = frozenset((int, float, bool, str, tuple, type(None)))
_CONTAINERS = (Tensor, list, dict, tuple, set, deque, UserDict, UserList)
_MAX_DEPTH = 6
_MAX_ITEMS = 256  # Of one container. The rest are taken to be like these.
_MAX_VISITS = 4096  # For one variable.
_MAX_CHAIN = 16384  # Autograd nodes in a row, as `total += loss` strings them.
_TENSOR_HOST_BYTES = 500  # Rough sizes of the C++ objects, which Python cannot see.
_NODE_HOST_BYTES = 500


@dataclass(frozen=True)
class HeldSize:
    """The memory that one variable keeps alive."""

    bytes: int = 0
    items: int = 0  # Exact where `bytes` is an estimate, so it tells growth from noise.
    graphs: bool = False  # Whether autograd graphs hold some of the bytes.


def storages(tensor: Tensor, device: torch.device) -> Iterator[tuple[int, int]]:
    """The identity and size of each storage that a tensor has on `device`."""
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, quantised and jagged tensors wrap plain ones.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from storages(inner, device)
    elif tensor.device.type != device.type or device.index not in (None, tensor.device.index or 0):
        return
    elif tensor.is_sparse:
        yield from itertools.chain(storages(tensor._values(), device), storages(tensor._indices(), device))
    elif not torch.nn.parameter.is_lazy(tensor) and not overrides_dispatch(tensor):
        try:
            storage = tensor.untyped_storage()
            yield storage._cdata, storage.nbytes()
        except RuntimeError:  # Compressed, oneDNN and vmapped tensors show no storage.
            return


class SizeEstimator:
    """Estimates the memory that objects keep alive, and counts what they share only once.

    With `python_objects` it adds the host memory of the objects themselves, not only of their arrays.
    """

    def __init__(self, device: torch.device, python_objects: bool = False) -> None:
        self.visits = 0
        self._device = device
        self._python_objects = python_objects
        self._addresses: set[int] = set()
        self._seen: dict[int, object] = {}  # Holds each object, so that its id is not reused.
        self._last_visit = self._items = 0
        self._graphs = False

    def measure(self, value: object) -> HeldSize:
        self._last_visit, self._items, self._graphs = self.visits + _MAX_VISITS, 0, False
        return HeldSize(self._bytes(value, _MAX_DEPTH), self._items, self._graphs)

    def _bytes(self, value: Any, depth: int) -> int:
        self.visits += 1
        kind = type(value)  # `isinstance` would load a lazy proxy by asking for its `__class__`.
        if kind in (float, int, str, bytes, bytearray):
            return sys.getsizeof(value) * self._python_objects
        if depth == 0 or not self._is_new(value):
            return 0
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if "numpy" in sys.modules and kind is sys.modules["numpy"].ndarray:
            return int(value.nbytes) if self._device.type == "cpu" else 0
        count, newest = _contents(value)
        self._items += count if depth >= _MAX_DEPTH - 1 else 0
        own = sys.getsizeof(value) * self._python_objects if count else 0
        return own + self._estimate(count, newest, lambda item: self._bytes(item, depth - 1))

    def _estimate(self, count: int, newest: Sequence[Any], measure: Callable[[Any], int]) -> int:
        sizes: list[int] = []
        for item in newest:
            if self.visits > self._last_visit:
                break
            sizes.append(measure(item))
        # The first items include the memory that all of them share, so they are not typical.
        typical = sizes[len(sizes) // 2 :]
        return sum(sizes) + (count - len(sizes)) * sum(typical) // max(len(typical), 1)

    def _tensor(self, tensor: Tensor) -> int:
        if isinstance(tensor, torch.nn.Parameter):
            return 0
        graph = 0 if tensor.grad_fn is None else self._graph(tensor.grad_fn)
        self._graphs |= graph > 0
        return self._storage(tensor) + graph + _TENSOR_HOST_BYTES * self._python_objects

    def _storage(self, tensor: Tensor) -> int:
        new = {at: size for at, size in storages(tensor, self._device) if at not in self._addresses}
        self._addresses.update(new)
        return sum(new.values())

    def _graph(self, root: Any) -> int:
        """Measure a graph like a list, since a running total is a chain with a step's graph on each link."""
        chain: list[Any] = []
        node = root
        while node is not None and len(chain) < _MAX_CHAIN and self._is_new(node):
            chain.append(node)
            node = min(_inputs(node), key=lambda earlier: earlier._sequence_nr(), default=None)
        size = self._estimate(len(chain), chain, self._branches)
        self.visits += len(chain)
        return size

    def _branches(self, link: Any) -> int:
        size, waiting = 0, [link]
        while waiting and self.visits <= self._last_visit + _MAX_VISITS:
            node = waiting.pop()
            self.visits += 1
            size += sum(map(self._storage, _saved(node))) + _NODE_HOST_BYTES * self._python_objects
            waiting += filter(self._is_new, _inputs(node))
        return size

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new


def _contents(value: Any) -> tuple[int, list[Any]]:
    """The length of a container, and its newest items. Runs no code of a subclass."""
    kind: type = type(value)
    if _is_record(kind):
        value = vars(value)
        kind = type(value)
    newest: Iterator[Any]
    if issubclass(kind, dict):
        count, newest = dict.__len__(value), reversed(dict.values(value))
    elif issubclass(kind, list):
        count, newest = list.__len__(value), list.__reversed__(value)
    elif issubclass(kind, tuple):
        count, newest = tuple.__len__(value), tuple.__iter__(value)
    elif kind is set or (kind is deque and value.maxlen is None):  # A deque with a `maxlen` cannot leak.
        count, newest = len(value), iter(value)
    else:
        return 0, []
    return count, list(itertools.islice(newest, _MAX_ITEMS))


def _inputs(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _saved(node: Any) -> Iterator[Tensor]:
    """The tensors that a node saved for backward. Unpacking them would rerun a checkpointed block."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
            held = [item.data for item in (saved if isinstance(saved, tuple) else (saved,))]
        except RuntimeError:  # Backward has freed them.
            continue
        yield from (item for item in held if isinstance(item, Tensor) and not _is_parameter(item))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def measure_variables(model: nn.Module, estimator: SizeEstimator) -> dict[str, HeldSize]:
    """Measure the model's attributes and metrics, and the variables of the code that calls the guard."""
    sizes, seen = {}, set[int]()
    # These are the user's objects, and one that cannot be read must not end a healthy run.
    with suppress(Exception):
        for root, value, where in _roots(model):
            for name, held in _inside(root, value, seen, _MAX_NESTING):
                with suppress(Exception):
                    sizes[name + where] = estimator.measure(held)
    return sizes


def names_a_metric(name: str) -> bool:
    return " metric)" in name


def trainer_of(model: Any) -> Any:
    """The Lightning Trainer that runs this model, if one does."""
    try:
        return getattr(model, "trainer", None)
    except RuntimeError:  # A LightningModule outside a Trainer.
        return None


def _roots(model: nn.Module) -> Iterator[tuple[str, object, str]]:
    kind = type(model)
    yield kind.__name__, model, ""
    yield from ((f"{kind.__name__}.{name}", value, "") for name, value in _public(vars(kind)))
    yield from ((type(each).__name__, each, "") for each in getattr(trainer_of(model), "callbacks", ()))
    scopes = {kind.__module__: getattr(sys.modules.get(kind.__module__), "__dict__", {})}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            scopes[frame.f_globals.get("__name__", "")] = frame.f_globals
            yield from ((*local, f" (in {frame.f_code.co_name}())") for local in locals_of(frame).items())
    for module, variables in scopes.items():
        if is_users(variables.get("__file__") or ""):
            yield from ((*variable, f" (a global of {module})") for variable in _public(variables))


def _public(variables: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(variables.items()) if not name.startswith("__")]


def _inside(path: str, value: Any, seen: set[int], nesting: int) -> Named:
    kind: Any = type(value)
    if issubclass(kind, _CONTAINERS):
        yield path, value
    elif nesting == 0 or id(value) in seen:
        return
    elif issubclass(kind, nn.Module):
        for name, module in value.named_modules(prefix=path):
            if id(module) not in seen:
                seen.add(id(module))
                yield from _of_module(name, module, seen, nesting)
    elif _is_record(cast(type, kind)):
        seen.add(id(value))
        for name, held in list(vars(value).items()):
            yield from _inside(f"{path}.{name}", held, seen, nesting - 1)


def _of_module(path: str, module: nn.Module, seen: set[int], nesting: int) -> Named:
    if is_metric(module):
        yield f"{path} (a {type(module).__name__} metric)", cast(Any, module).metric_state
        return
    attributes = vars(module)
    for name in sorted(attributes.keys() - TORCHS_ATTRIBUTES):
        if type(attributes[name]) not in _SETTINGS:
            yield from _inside(f"{path}.{name}", attributes[name], seen, nesting - 1)
    for name, buffer in module._buffers.items():
        yield f"{path}.{name}", buffer


def locals_of(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # A module's top level, whose variables are its globals.
    cached = frame.f_locals
    variables = dict(cached)
    # Before Python 3.13 the frame keeps this dict, which would keep the step's batch alive. Empty it,
    # unless someone holds it (as `locals()`) besides the frame, this function and `getrefcount`.
    if isinstance(cached, dict) and sys.getrefcount(cached) == 3:
        cached.clear()
    return variables


@functools.lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    """Whether the class is plain data with attributes. Other library classes lead into their internals."""
    if not kind.__dictoffset__ or issubclass(kind, nn.Module | Tensor | dict | list | tuple | type):
        return False
    if issubclass(kind, SimpleNamespace | UserDict | UserList):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ == "__main__"  # A notebook.
    return is_users(file) or (hasattr(kind, "__dataclass_fields__") and not file.startswith(OWN_FOLDER))


def held_by_last_traceback(model: nn.Module, device: torch.device) -> int:
    """The bytes that a notebook's last error keeps alive beside the model, through its frames."""
    estimator, frames = SizeEstimator(device), traceback.walk_tb(getattr(sys, "last_traceback", None))
    values = [value for frame, _ in frames for value in locals_of(frame).values()]
    for weight in model.parameters() if values else ():
        estimator.measure(weight.detach())
    return sum(
        estimator.measure(value).bytes for value in values if issubclass(type(value), (Tensor, *_CONTAINERS))
    )


# Tells a variable's steady growth from noise, and from being filled and cleared.

_RISES_WITH_NEW_ITEMS = 3
_RISES_OF_SIZE_ALONE = 6  # One tensor also grows when a longer batch comes by.
_SUDDEN_ITEMS = 8
_BEYOND_HIGH_WATER = 1.5


@dataclass
class Trend:
    """The growth of one variable since it was last cleared. Times are in steps."""

    base: HeldSize
    since: int
    high_water: int = 0  # The most bytes it held before being cleared.

    def __post_init__(self) -> None:
        self.top = self.first_rise = self.base
        self.first_rise_at = self.last_rise_at = self.since
        self.rises = self.largest_rise = 0
        self.epochs_grown = 0
        self._rises_at_epoch: int | None = None

    @property
    def grown(self) -> int:
        return self.top.bytes - self.base.bytes

    @property
    def rate(self) -> float:
        """Bytes a step. The first rise is left out if it can be: when it began is not known."""
        if self.last_rise_at > self.first_rise_at and self.top.bytes > self.first_rise.bytes:
            return (self.top.bytes - self.first_rise.bytes) / (self.last_rise_at - self.first_rise_at)
        return self.grown / max(self.last_rise_at - self.since, 1)

    @property
    def unexplained(self) -> bool:
        """Whether it has grown well past the largest size at which it was ever cleared."""
        return self.grown > 0 and self.top.bytes > _BEYOND_HIGH_WATER * self.high_water

    def steady(self, now: int) -> bool:
        age, new_items = self.last_rise_at - self.since, self.top.items - self.base.items
        stalled = now - self.last_rise_at > 4 * age and not self.epochs_grown
        if stalled or not self.unexplained:
            return False
        if new_items >= _RISES_WITH_NEW_ITEMS:
            # With few measurements, about one new item for each step is evidence too.
            return self.rises >= _RISES_WITH_NEW_ITEMS or _RISES_WITH_NEW_ITEMS <= age <= 2 * new_items
        return self.rises >= _RISES_OF_SIZE_ALONE and self.largest_rise <= self.grown / 2

    @property
    def sudden(self) -> bool:
        """Whether it gained many items at once, as a leak that began since the last measurement does."""
        new_items, age = self.top.items - self.base.items, self.last_rise_at - self.since
        return self.unexplained and min(new_items, age) >= _SUDDEN_ITEMS

    def after(self, size: HeldSize, now: int) -> Trend:
        """This trend with one more measurement, or a new one if the variable was cleared."""
        if self._gave_back(size):
            return Trend(size, now, max(self.high_water, self.top.bytes))
        if size.bytes > self.top.bytes or (size.items > self.top.items and size.bytes):
            self._rise(size, now)
        elif not self.rises:
            self.since = self.last_rise_at = now
        return self

    def epoch_began(self) -> None:
        if self._rises_at_epoch is not None:
            self.epochs_grown = self.epochs_grown + 1 if self.rises > self._rises_at_epoch else 0
        self._rises_at_epoch = self.rises

    def _gave_back(self, size: HeldSize) -> bool:
        if size.items == self.top.items:
            return size.bytes < self.base.bytes + self.grown / 2
        return size.items < self.top.items

    def _rise(self, size: HeldSize, now: int) -> None:
        if not self.rises:
            self.first_rise, self.first_rise_at = size, now
        self.largest_rise = max(self.largest_rise, size.bytes - self.top.bytes)
        self.top, self.last_rise_at = size, now
        self.rises += 1


class Trends:
    """The trends of all the variables in the latest measurement."""

    def __init__(self) -> None:
        self.by_name: dict[str, Trend] = {}

    def add(self, sizes: Mapping[str, HeldSize], now: int) -> None:
        known = self.by_name
        self.by_name = {
            name: known[name].after(size, now) if name in known else Trend(size, now)
            for name, size in sizes.items()
        }

    def steady(self, now: int) -> dict[str, Trend]:
        return {name: trend for name, trend in self.by_name.items() if trend.steady(now)}

    def fastest(self, now: int) -> tuple[str, float] | None:
        """The name of the variable that grows fastest, and its bytes a step."""
        rates = [(name, trend.rate) for name, trend in self.steady(now).items()]
        return max(rates, key=lambda named: named[1], default=None)


_UNNAMED = "something outside the model and the loop's variables"
_SMALLEST_LEAK = 32 * 2**10
_WORTH_FOLLOWING = 4 * 2**10
_LONGEST_GAP = 256  # Batches between measurements. Longer if one visits more objects than this.
# A variable may yet be cleared, so it is reported only once the room left is under this times its growth.
_ROOM_FACTOR = 2
_ROOM_FACTOR_AFTER_OOM = 5
_BATCHES_AFTER_OOM = 8
_EPOCH_MARGIN = 1.5  # It is not reported while the room, with this margin, lasts until the epoch ends.
# A variable that grew through whole epochs will not be cleared, so it is reported if it would ever matter.
_EPOCHS_UNCLEARED = 2
_LONGEST_RUN = 10_000_000
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class Leak:
    """A variable that keeps growing, with its size and growth in bytes."""

    name: str
    held: int
    grown: int
    rate: float  # Bytes a step, where a step is a batch of training or of evaluation.
    graphs: bool

    def __str__(self) -> str:
        return f"{self.name} grows by {format_bytes(self.rate)} a step and holds {format_bytes(self.held)}"

    @property
    def advice(self) -> str:
        if self.name == _UNNAMED:
            return "Look for tensors kept by hooks, closures or caches (see torch.cuda.memory._snapshot)."
        if names_a_metric(self.name):
            return "Call its reset() after every epoch, or use a form with a fixed size (thresholds=...)."
        if self.graphs:
            return "It keeps autograd graphs alive: store .detach() or .item(), and clear it every epoch."
        return "Clear it every epoch, or keep less in it (.item(), or .cpu() on a GPU)."


class LeakWatch:
    """Measures the variables of the model and the loop: often at first, then more and more rarely."""

    def __init__(self, model: nn.Module) -> None:
        self.batches = 0
        self._model = model
        self._device: torch.device | None = None
        self._trends = Trends()
        # Evaluation has its own count, since it may begin, and leak, long after training has settled.
        self._counts = {True: 0, False: 0}
        self._due = {True: 0, False: 0}
        self._new_epoch = self._new_oom = False
        self._wary_until = 0
        self._began: dict[str, tuple[bool, int]] = {}  # Each variable's first rise: (training, batch count).
        self._warned: set[str] = set()

    def observe(self, device: torch.device, training: bool, step: int) -> None:
        """Call after every batch."""
        self.batches += 1
        self._counts[training] += 1
        if self._counts[training] < self._due[training] and not (self._new_epoch or self._new_oom):
            return
        self._device = device
        visits = self._sample(device)
        if self._new_epoch:  # By now the user's end-of-epoch hooks have cleared what they clear.
            for trend in self._trends.by_name.values():
                trend.epoch_began()
        self._note_phases(training)
        self._warn(device, step)
        self._new_epoch = self._new_oom = False
        self._due[training] = self._counts[training] + self._gap(self._counts[training], visits)

    def epoch_ended(self) -> None:
        self._new_epoch = True

    def after_oom(self) -> None:
        """Measure again after this batch, and warn earlier than usual for the next few."""
        self._new_oom = True
        self._wary_until = self.batches + _BATCHES_AFTER_OOM

    def find(self) -> Leak | None:
        """The variable that has grown most without being cleared, even if it is small. Allocates nothing."""
        if self._device is None:
            return None
        # These are read before measuring again, since a failed step may have freed some of their memory.
        suspects = {name: _leak(name, trend) for name, trend in self._suspects()}
        self._sample(self._device)
        for name, trend in self._trends.by_name.items():
            fresh = trend.sudden and trend.last_rise_at == self.batches
            if (fresh or trend.steady(self.batches)) and trend.grown >= _SMALLEST_LEAK:
                suspects[name] = _leak(name, trend)
        return max(suspects.values(), key=lambda leak: leak.grown, default=None)

    def _sample(self, device: torch.device) -> int:
        estimator = SizeEstimator(device)
        sizes = measure_variables(self._model, estimator)
        if device.type != "cpu":  # Resident memory is too noisy to show a leak.
            sizes[_UNNAMED] = HeldSize(
                in_use(device) + in_pool(device) - sum(size.bytes for size in sizes.values())
            )
        self._trends.add(sizes, self.batches)
        return estimator.visits + len(sizes)

    def _gap(self, count: int, visits: int) -> int:
        """The batches until the next measurement. It doubles, or is a quarter of the age of any growth."""
        ages = [
            min(self.batches - trend.first_rise_at, count)
            for trend in self._trends.by_name.values()
            if trend.unexplained and trend.last_rise_at == self.batches and trend.grown >= _WORTH_FOLLOWING
        ]
        return max(1, min(count - 1, max(_LONGEST_GAP, visits), *(age // 4 for age in ages)))

    def _suspects(self) -> list[tuple[str, Trend]]:
        steady = self._trends.steady(self.batches).items()
        return [(name, trend) for name, trend in steady if trend.grown >= _SMALLEST_LEAK]

    def _note_phases(self, training: bool) -> None:
        began = {}
        for name, trend in self._trends.by_name.items():
            if trend.rises:
                fresh = (training, self._counts[training])
                began[name] = fresh if trend.first_rise_at == self.batches else self._began.get(name, fresh)
        self._began = began

    def _warn(self, device: torch.device, step: int) -> None:
        for name, trend in self._suspects():
            if name in self._warned or len(self._warned) >= _MAX_WARNINGS:
                continue
            safe = self._safe_room(name, trend)
            if (left := room(device, at_most=safe)) < safe:
                self._warned.add(name)
                leak = _leak(name, trend)
                logger.warning(
                    f"oomguard: possible memory leak at step {step}: {leak}. At this rate the "
                    f"{format_bytes(left)} left will be gone in about {int(left / leak.rate):,} steps. "
                    f"{leak.advice}"
                )

    def _safe_room(self, name: str, trend: Trend) -> int:
        """The free memory below which this variable is worth a warning."""
        safe = trend.grown * (_ROOM_FACTOR_AFTER_OOM if self.batches <= self._wary_until else _ROOM_FACTOR)
        if trend.epochs_grown >= _EPOCHS_UNCLEARED:
            # A metric that is never reset gives wrong values too, however small it is.
            return sys.maxsize if names_a_metric(name) else max(safe, int(trend.rate * _LONGEST_RUN))
        training, first = self._began[name]
        to_come = _loop_length(self._model, training) - (self._counts[training] - first + 1)
        return int(min(safe, _EPOCH_MARGIN * trend.rate * to_come)) if to_come >= 0 else safe


def _loop_length(model: nn.Module, training: bool) -> float:
    """The batches in an epoch of training or evaluation under Lightning, or 0 if that is unknown."""
    trainer = trainer_of(model)
    loops = ("training",) if training else ("val", "test", "predict")
    lengths = (getattr(trainer, f"num_{loop}_batches", 0) for loop in loops)
    return max(sum(length) if isinstance(length, list) else length for length in lengths)


def _leak(name: str, trend: Trend) -> Leak:
    held = trend.grown if name == _UNNAMED else trend.top.bytes
    return Leak(name, held, trend.grown, trend.rate, trend.top.graphs)
