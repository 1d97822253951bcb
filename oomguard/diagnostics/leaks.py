"""Measures the memory that the user's variables keep alive, and names the one that grows.

Nothing here runs in a healthy batch. A measurement takes a bounded time, allocates no tensor and runs no
hook. It covers the model's attributes and metrics, Lightning's callbacks, and the local and global variables
of the code that calls the guard, unless that code is an installed package.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oomguard.batches.tree import attributes, opened
from oomguard.diagnostics.device import in_pool, in_use
from oomguard.diagnostics.journal import Journal
from oomguard.objects import PLAIN_TYPES, TORCHS_ATTRIBUTES, is_instance, is_metric, is_users, locals_of
from oomguard.tensors import overrides_dispatch, total_bytes
from oomguard.units import format_bytes

_COLLECTIONS = (dict, list, tuple, set, deque)
_HOLDERS = (Tensor, UserDict, UserList, *_COLLECTIONS)  # Each of these is measured as one variable.
_MAX_NESTING = 3  # Of objects inside objects, in a variable's name. A model's modules nest to any depth.
_MAX_DEPTH = 6  # Of containers inside one variable.
_MAX_ITEMS = 256  # Of one container. The rest are taken to be like these.
_MAX_VISITS = 4096  # Objects and autograd nodes, for one variable.
_MAX_CHAIN = 16384  # Autograd nodes in a row, as `total += loss` strings them.
_CPP_OBJECT_BYTES = 500  # Roughly what a tensor or an autograd node takes beyond what Python sees.


class HeldMemory(NamedTuple):
    """This is the memory that one variable keeps alive."""

    bytes: int = 0
    items: int = 0  # Exact where `bytes` is an estimate, so it tells growth from noise.
    has_graphs: bool = False  # Whether autograd graphs hold some of the bytes.


def storages(tensor: Tensor, device: torch.device) -> Iterator[tuple[int, int]]:
    """Yield the identity and the size of each storage that a tensor has on `device`."""
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, quantised and jagged tensors wrap plain ones.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from storages(inner, device)
    elif tensor.device.type != device.type or device.index not in (None, tensor.device.index or 0):
        return
    elif tensor.is_sparse:
        yield from storages(tensor._values(), device)
        yield from storages(tensor._indices(), device)
    elif not nn.parameter.is_lazy(tensor) and not overrides_dispatch(tensor):
        with suppress(RuntimeError):  # Compressed, oneDNN and vmapped tensors show no storage.
            storage = tensor.untyped_storage()
            yield storage._cdata, storage.nbytes()


class SizeEstimator:
    """Estimates the memory that objects keep alive on a device, and counts what they share only once.

    Args:
        ignored: Tensors whose storages do not count. Nor does a parameter's.
        python_objects: Whether to add the CPU memory of the objects themselves, beside that of their arrays.
    """

    def __init__(self, device: torch.device, ignored: Iterable[Tensor] = (), python_objects: bool = False):
        self._device, self._python_objects = device, python_objects
        self._storages = {identity for tensor in ignored for identity, _ in storages(tensor, device)}
        self._seen: dict[int, object] = {}  # Holds each object, so that its id is not reused.

    def measure(self, value: object) -> HeldMemory:
        self._visits, self._items, self._has_graphs = 0, 0, False
        return HeldMemory(self._bytes(value, 0), self._items, self._has_graphs)

    def _bytes(self, value: Any, depth: int) -> int:
        self._visits += 1
        kind = type(value)  # `isinstance` would load a lazy proxy by asking for its `__class__`.
        if kind in PLAIN_TYPES or kind is bytearray:
            return sys.getsizeof(value) * self._python_objects
        if depth == _MAX_DEPTH or issubclass(kind, nn.Parameter) or not self._is_new(value):
            return 0
        if issubclass(kind, Tensor):
            graph = 0 if value.grad_fn is None else self._graph(value.grad_fn)
            self._has_graphs |= graph > 0
            return self._storage(value) + graph + _CPP_OBJECT_BYTES * self._python_objects
        if kind.__module__ == "numpy" and is_instance(value, "numpy", "ndarray"):
            return int(value.nbytes) if self._device.type == "cpu" else 0
        count, sample = _sample_of(value)
        self._items += count if depth < 2 else 0
        own = sys.getsizeof(value) * self._python_objects if count else 0
        return own + self._extrapolate(count, sample, lambda item: self._bytes(item, depth + 1))

    def _extrapolate(self, count: int, sample: Sequence[Any], measure: Callable[[Any], int]) -> int:
        sizes = [measure(item) for item in sample if self._visits <= _MAX_VISITS]
        typical = sizes[len(sizes) // 2 :]  # The first items include the memory that all of them share.
        return sum(sizes) + (count - len(sizes)) * sum(typical) // max(len(typical), 1)

    def _storage(self, tensor: Tensor) -> int:
        new = {key: size for key, size in storages(tensor, self._device) if key not in self._storages}
        self._storages.update(new)
        return sum(new.values())

    def _graph(self, node: Any) -> int:
        """Measure a graph like a list, since a running total is a chain with a step's graph on each link."""
        chain: list[Any] = []
        while node is not None and len(chain) < _MAX_CHAIN and self._is_new(node):
            chain.append(node)
            node = min(_inputs_of(node), key=lambda earlier: earlier._sequence_nr(), default=None)
        self._items += sum(type(link).__name__ == "AddBackward0" for link in chain)  # The total's terms.
        return self._extrapolate(len(chain), chain, self._branches)

    def _branches(self, link: Any) -> int:
        size, waiting = 0, [link]
        while waiting and self._visits <= 2 * _MAX_VISITS:
            node = waiting.pop()
            self._visits += 1
            size += sum(map(self._storage, _saved_by(node))) + _CPP_OBJECT_BYTES * self._python_objects
            waiting += filter(self._is_new, _inputs_of(node))
        return size

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new


def _inputs_of(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _saved_by(node: Any) -> Iterator[Tensor]:
    """Yield the activations that a node saved for backward. Unpacking them would rerun a checkpoint."""
    kind: type = type(node)
    for name in _saved_names(kind):
        with suppress(RuntimeError):  # Backward has freed them.
            saved = getattr(node, name)
            for held in [item.data for item in (saved if isinstance(saved, tuple) else (saved,))]:
                if isinstance(held, Tensor) and nn.Parameter not in (type(held), type(held._base)):
                    yield held


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _sample_of(value: Any) -> tuple[int, list[Any]]:
    """Return how many items a value holds, and some of them.

    Reading all of a long list would copy the pages that it shares with forked DataLoader workers. The base
    class does the reading, since a subclass may load its items on demand.
    """
    if issubclass(type(value), UserDict | UserList):
        value = value.data
    base: Any = next((base for base in _COLLECTIONS if issubclass(type(value), base)), None)
    if base is None:
        base, value = dict, _fields_of(value)
    elif base is deque and value.maxlen is not None:  # It cannot leak.
        return 0, []
    items = dict.values(value) if base is dict else base.__iter__(value)
    return base.__len__(value), list(islice(items, _MAX_ITEMS))


def _fields_of(value: Any) -> dict[Any, Any]:
    """Return the attributes of a user's object or of a library's record, such as a dataclass."""
    kind = type(value)
    if issubclass(kind, nn.Module | type):
        return {}
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if is_users(file) if file else kind.__module__ == "__main__":  # A notebook has no file.
        return attributes(value)
    is_lazy = issubclass(kind, Mapping) or hasattr(kind, "__getattr__")
    branch = None if is_lazy else opened(value)
    return {} if branch is None else branch.members()


def measure_variables(model: nn.Module, estimator: SizeEstimator) -> dict[str, HeldMemory]:
    """Measure each variable, by the name that messages give it."""
    sizes, seen = {}, set[int]()
    for root, value, where in _roots(model):
        with suppress(Exception):  # These are the user's objects, and one may refuse to be read.
            for name, held in _variables_in(root, value, seen, _MAX_NESTING):
                with suppress(Exception):
                    sizes[name + where] = estimator.measure(held)
    return sizes


def _roots(model: nn.Module) -> Iterator[tuple[str, object, str]]:
    """Yield the name and the value of each place to start from, and the words that say where it is."""
    kind = type(model)
    yield kind.__name__, model, ""
    yield from ((f"{kind.__name__}.{name}", value, "") for name, value in _public(vars(kind)))
    with suppress(Exception):  # It is no LightningModule in a Trainer.
        yield from ((type(one).__name__, one, "") for one in model.trainer.callbacks)  # type: ignore[union-attr]
    scopes = {kind.__module__: getattr(sys.modules.get(kind.__module__), "__dict__", {})}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            scopes[frame.f_globals.get("__name__", "")] = frame.f_globals
            yield from ((*local, f" (in {frame.f_code.co_name}())") for local in locals_of(frame).items())
    for module, variables in scopes.items():
        if is_users(variables.get("__file__") or ""):
            yield from ((*variable, f" (a global of {module})") for variable in _public(variables))


def _public(variables: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(variables.items()) if not str(name).startswith("__")]


def _variables_in(path: str, value: Any, seen: set[int], nesting: int) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and collections that can be reached from a value through attributes alone."""
    if issubclass(type(value), _HOLDERS):
        yield path, value
        return
    if type(value) in PLAIN_TYPES or nesting == 0 or id(value) in seen:
        return
    seen.add(id(value))
    if not issubclass(type(value), nn.Module):
        fields = _fields_of(value)
    elif is_metric(value):
        yield f"{path} (a {type(value).__name__} metric)", value.metric_state
        return
    else:
        own = {name: held for name, held in vars(value).items() if name not in TORCHS_ATTRIBUTES}
        fields = own | dict(value._buffers.items())
        for name, child in value.named_children():
            yield from _variables_in(f"{path}.{name}", child, seen, nesting)
    for name, held in fields.items():
        yield from _variables_in(f"{path}.{name}", held, seen, nesting - 1)


def held_by_last_traceback(model: nn.Module, device: torch.device) -> int:
    """Return the bytes that a notebook's last error keeps alive beside the model, through its frames."""
    frames = traceback.walk_tb(getattr(sys, "last_traceback", None))
    values = [value for frame, _ in frames for value in locals_of(frame).values()]
    estimator = SizeEstimator(device, ignored=model.parameters() if values else ())
    return sum(estimator.measure(value).bytes for value in values if issubclass(type(value), _HOLDERS))


_UNNAMED = "something outside the model and the loop's variables"
_NEW_ITEMS = 3  # So many new items show a leak.
_RISES = 5  # So do so many rises in size alone. One tensor also grows when a longer batch comes by.
# A warning needs growth of this share of what the parameters and variables hold, and of this many bytes.
_WARNING_SHARE, _WARNING_BYTES = 0.05, 32 * 2**10
_PAGED_GROWTH = 1.25  # The factor by which paged memory grows from one measurement to the next.
_LONGEST_GAP = 64  # Batches from one measurement to the next, in a run whose OOMs never end.


def advice_for(name: str, held: HeldMemory) -> str:
    """Say how to keep this variable from growing."""
    if name == _UNNAMED:
        return "Look for tensors kept by hooks, closures or caches (see torch.cuda.memory._snapshot)."
    if " metric)" in name:
        return "Call its reset() after every epoch, or use a form with a fixed size (thresholds=...)."
    if held.has_graphs:
        return "It keeps autograd graphs alive: store .detach() or .item(), and clear it every epoch."
    return "Clear it every epoch, or keep less in it (.item(), or .cpu() on a GPU)."


@dataclass
class Growth:
    """Records how one variable has grown since it was last seen to shrink. Times count batches."""

    name: str
    first: HeldMemory
    first_at: int
    last: HeldMemory
    last_at: int
    rises: int = 0

    @property
    def bytes(self) -> int:
        return self.last.bytes - self.first.bytes

    @property
    def is_leak(self) -> bool:
        return self.rises >= _RISES or (self.rises > 0 and self.last.items - self.first.items >= _NEW_ITEMS)

    def __str__(self) -> str:
        rate = format_bytes(self.bytes / max(self.last_at - self.first_at, 1))
        return f"{self.name} grows by {rate} a step and holds {format_bytes(self.last.bytes)}"


class LeakWatch:
    """Measures the variables after OOMs and as paged memory grows, and warns of one that keeps growing."""

    def __init__(self, model: nn.Module, journal: Journal) -> None:
        self._model, self._journal = model, journal
        self._growth: dict[str, Growth] = {}
        self._batches_before, self._ooms = journal.batches_run, journal.stats.ooms
        self._paged = self._measurements = self._due = 0

    @property
    def batches(self) -> int:
        """How many batches this run has finished, in training and in evaluation."""
        return self._journal.batches_run - self._batches_before

    def observe(self, device: torch.device, step: int) -> None:
        """Call this after each batch, from the run's first OOM on."""
        ooms, paged = self._journal.stats.ooms, in_pool(device)
        if (ooms == self._ooms or self.batches < self._due) and paged <= _PAGED_GROWTH * self._paged:
            return
        self._ooms, self._paged = ooms, max(paged, self._paged)
        self._measurements += 1
        self._due = self.batches + min(self._measurements // 8, _LONGEST_GAP)
        if (leak := self.find(device)) is None:
            return
        total = total_bytes(self._model.parameters())
        total += sum(growth.last.bytes for growth in self._growth.values())
        # Growth that is small beside the request that failed has not caused the OOM.
        if leak.bytes >= max(_WARNING_SHARE * total, _WARNING_BYTES, self._journal.last_request / 2):
            message = f"possible memory leak at step {step}: {leak}. {advice_for(leak.name, leak.last)}"
            self._journal.warn_once(message, topic=leak.name)

    def find(self, device: torch.device) -> Growth | None:
        """Measure now, and return the leak that has grown most. This allocates nothing on the device."""
        sizes = measure_variables(self._model, SizeEstimator(device))
        if device.type != "cpu":  # Resident memory is too noisy to show a leak.
            named = sum(size.bytes for size in sizes.values())
            sizes[_UNNAMED] = HeldMemory(in_use(device) + in_pool(device) - named)
        self._growth = {name: self._continued(name, size) for name, size in sizes.items()}
        leaks = (growth for growth in self._growth.values() if growth.is_leak)
        return max(leaks, key=lambda growth: growth.bytes, default=None)

    def _continued(self, name: str, size: HeldMemory) -> Growth:
        growth, now = self._growth.get(name), self.batches
        if growth is None or size.items < growth.last.items or size.bytes <= growth.first.bytes:
            return Growth(name, size, now, size, now)
        if size.bytes > growth.last.bytes:
            growth.last, growth.last_at, growth.rises = size, now, growth.rises + 1
        elif size.bytes < growth.first.bytes + growth.bytes / 2:  # A failed step may have freed a little.
            return Growth(name, size, now, size, now)
        return growth
