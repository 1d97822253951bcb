"""Finds the variables that outlive a step, and estimates how much memory each keeps alive.

That takes a bounded time, allocates no tensor and runs no hook.
"""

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

from oomguard.introspection.objects import OWN_FOLDER, TORCHS_ATTRIBUTES, is_metric, is_users
from oomguard.introspection.tensors import overrides_dispatch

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
