"""Read and set the state of a random generator, whichever library it is from."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from oomguard.introspection.objects import is_instance


class Handle(NamedTuple):
    """Two functions that read and set one piece of state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @classmethod
    def on(cls, owner: object, attribute: str) -> Handle:
        return cls(partial(getattr, owner, attribute), partial(setattr, owner, attribute))


def handle_of(value: Any) -> Handle | None:
    """None for anything but a generator with a state."""
    if isinstance(value, torch.Generator):
        return Handle(value.clone_state, partial(_set_torch, value))  # Unlike `get_state`, makes no tensor.
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Handle(value.getstate, value.setstate)
    if is_instance(value, "numpy.random", "RandomState"):
        return _legacy_numpy(value)
    if is_instance(value, "numpy.random", "Generator"):
        return Handle.on(value.bit_generator, "state")
    return None


@cache
def torch_generators(*devices: torch.device) -> dict[str, Handle]:
    """The global ones: the host's, the first accelerator's under the name of its type, and the others'."""
    handles = {"torch": _TORCH}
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


def python_generators() -> dict[str, Handle]:
    """The global ones of Python and NumPy, whose states take far longer to read than torch's."""
    return _python_generators(sys.modules.get("numpy.random"))


@cache
def _python_generators(numpy_random: Any) -> dict[str, Handle]:
    handles = {"python": Handle(random.getstate, random.setstate)}
    if numpy_random is not None:
        handles["numpy"] = _legacy_numpy(numpy_random)
    return handles


def _legacy_numpy(generator: Any) -> Handle:
    return Handle(partial(generator.get_state, legacy=False), generator.set_state)


def _set_torch(generator: torch.Generator, state: torch.Generator | torch.Tensor) -> None:
    generator.set_state(state.get_state() if isinstance(state, torch.Generator) else state.cpu())


_TORCH = Handle(torch.default_generator.clone_state, partial(_set_torch, torch.default_generator))
