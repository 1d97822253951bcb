"""Read and set the RNG states of torch, Python and NumPy: the global ones, and those of any generator."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from oomguard.model_index import gpus_in_use
from oomguard.objects import is_instance

_MT19937_BYTES = 4 * 624 + 4  # Its key, and its position in that.


class Handle(NamedTuple):
    """Two functions that read and set one piece of state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @classmethod
    def on(cls, owner: object, attribute: str) -> Handle:
        return cls(partial(getattr, owner, attribute), partial(setattr, owner, attribute))


def handle_of(value: Any) -> Handle | None:
    """The handle on a generator's RNG state, or None if the value is no generator or has no state."""
    if isinstance(value, torch.Generator):
        return Handle(value.clone_state, partial(_set_torch, value))  # `get_state` would allocate a tensor.
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Handle(value.getstate, value.setstate)
    if is_instance(value, "numpy.random", "RandomState"):
        return Handle(partial(value.get_state, legacy=False), value.set_state)
    if is_instance(value, "numpy.random", "Generator"):
        return Handle.on(value.bit_generator, "state")
    return None


@cache
def torch_generators(*devices: torch.device) -> dict[str, Handle]:
    """torch's global generators by name: "torch" for the CPU's, then such as "cuda" and "cuda:1"."""
    host = torch.default_generator
    handles = {"torch": Handle(host.clone_state, partial(_set_torch, host))}
    for device in dict.fromkeys(devices):
        if device.type not in ("cpu", "meta"):
            handles[str(device) if device.type in handles else device.type] = device_generator(device)
    return handles


def device_generator(device: torch.device) -> Handle:
    backend = torch.get_device_module(device)

    def get() -> Any:
        with torch._C._DisableFuncTorch():  # Inside `torch.func`, the state would be a tensor with no data.
            return backend.get_rng_state(device)

    def put(state: torch.Tensor) -> None:
        with torch._C._DisableFuncTorch():
            backend.set_rng_state(state.cpu(), device)

    return Handle(get, put)


def hash_of_state(generator: torch.Generator | None, device: torch.device) -> int:
    """That of this generator, or else of the device's global one."""
    *_, handle = torch_generators(device).values()
    return hash(tuple(_as_tensor(generator or handle.get()).tolist()))


def python_generators() -> dict[str, Handle]:
    """The global generators of Python and NumPy, whose states take far longer to read than torch's."""
    return _python_generators(sys.modules.get("numpy.random"))


@cache
def _python_generators(numpy_random: Any) -> dict[str, Handle]:
    own: Any = random.getstate.__self__  # type: ignore[attr-defined]
    fields = _fields_of(own, type(own).__base__)
    handles = {"python": _Memo(random.getstate, random.setstate, lambda: (bytes(fields), own.gauss_next))}
    if numpy_random is not None:
        numpys = numpy_random.mtrand._rand
        get_state = partial(numpys.get_state, legacy=False)
        handles["numpy"] = _Memo(get_state, numpy_random.set_state, _NumpyMemory(numpys).read)
    return {name: Handle(memo.get, memo.set) for name, memo in handles.items()}


class _Memo:
    """Reads or sets an RNG state only if the memory that holds it has changed, as it seldom has.

    Reading Python's and NumPy's states would take a tenth of all that the guard spends on a healthy batch.
    """

    def __init__(
        self, get: Callable[[], Any], put: Callable[[Any], object], read_memory: Callable[[], object]
    ) -> None:
        self._get, self._put, self._read_memory = get, put, read_memory
        self._last: tuple[object, Any] = None, None  # The memory, and the state that it holds.

    def get(self) -> Any:
        memory, (last_memory, state) = self._read_memory(), self._last
        if memory is None or memory != last_memory:
            state = self._get()
            self._last = memory if memory == self._read_memory() else None, state  # A thread may have drawn.
        return state

    def set(self, state: Any) -> None:
        last_memory, last_state = self._last
        if state is not last_state or last_memory is None or self._read_memory() != last_memory:
            self._put(state)


class _NumpyMemory:
    def __init__(self, generator: Any) -> None:
        self._generator, self._bits = generator, None
        self._views: list[Any] = []

    def read(self) -> list[bytes] | None:
        """None if the user has given NumPy another algorithm than its default."""
        if (bits := self._generator._bit_generator) is not self._bits:
            self._views, self._bits = [], bits
            if type(bits).__name__ == "MT19937":
                key = (ctypes.c_char * _MT19937_BYTES).from_address(bits.ctypes.state_address)
                # The generator's own fields hold the second of a pair of normal draws.
                self._views = [_fields_of(self._generator, type(self._generator)), key]
        return list(map(bytes, self._views)) or None


def _fields_of(generator: object, kind: Any) -> Any:
    """A view of the memory that this class, which is written in C, adds to Python's header."""
    header = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(generator) + header)


def _set_torch(generator: torch.Generator, state: torch.Generator | torch.Tensor) -> None:
    generator.set_state(_as_tensor(state))


def _as_tensor(state: torch.Generator | torch.Tensor) -> torch.Tensor:
    return state.get_state() if isinstance(state, torch.Generator) else state.cpu()


class RandomState:
    """The global RNG states at one moment, and those of `others`, which are a step's own generators."""

    def __init__(self, devices: Sequence[torch.device], others: Sequence[Handle] = ()) -> None:
        self._devices, self._others = devices, others
        # The step may also draw on a GPU that holds none of the model's parameters, such as a teacher's.
        self._torch = [(one, one.get()) for one in torch_generators(*devices, *gpus_in_use()).values()]
        self._python = [(one, one.get()) for one in python_generators().values()]
        for handle in others:
            state = handle.get()
            (self._torch if isinstance(state, torch.Generator) else self._python).append((handle, state))

    def now(self) -> RandomState:
        """The present state of the same generators."""
        return RandomState(self._devices, self._others)

    def has_same_python_state(self, other: RandomState) -> bool:
        """Compare the generators of Python and NumPy, by their pickles since NumPy's state holds an array."""
        others = dict(other._python)  # NumPy's may be missing from one, since it is imported on first use.
        pairs = ((state, others[handle]) for handle, state in self._python if handle in others)
        return all(own is theirs or pickle.dumps(own) == pickle.dumps(theirs) for own, theirs in pairs)

    def python_has_drawn(self) -> bool:
        return not self.has_same_python_state(self.now())

    def torch_has_drawn(self) -> bool:
        return not all(torch.equal(_as_tensor(one.get()), _as_tensor(state)) for one, state in self._torch)

    def forget(self, torchs_too: bool) -> None:
        """Make `restore` leave every generator alone except torch's, or those too."""
        self._python, self._torch = [], [] if torchs_too else self._torch

    def restore(self) -> None:
        self.restore_python()
        self.restore_torch()

    def restore_torch(self, only: Collection[str] | None = None) -> None:
        """`only` has types of device. The global generator of any but the CPU has a tensor for its state."""
        for handle, state in self._torch:
            is_on_cpu = isinstance(state, torch.Generator) and state.device.type == "cpu"
            if only is None or any((kind == "cpu") == is_on_cpu for kind in only):
                handle.set(state)

    def restore_python(self) -> None:
        for handle, state in self._python:
            handle.set(state)
