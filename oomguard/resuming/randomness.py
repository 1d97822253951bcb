"""The state of every random generator that a step or a loader draws from, as plain data."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import Sampler

from oomguard.batches.leaves import is_array, is_instance
from oomguard.memory.parking import host_copy

# The attributes that lead from a loader to whatever else may hold a generator.
_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn")
_MAX_DEPTH = 6
_SEEDS = ("seed", "initial_seed")

# By the generator's name.
States = dict[str, Any]


class Generators:
    """The global generators, the device's, and those that the loaders hold in an attribute."""

    def __init__(self, device: torch.device, loaders: Sequence[Any] = ()) -> None:
        self._device = None if device.type in ("cpu", "meta") else device
        self._named: dict[str, Any] = {"torch": torch.default_generator, "python": random}
        if "numpy.random" in sys.modules:
            self._named["numpy"] = sys.modules["numpy.random"]
        found = {
            id(value): (f"{path}.{name}", value)
            for path, part in parts_of(loaders)
            for name, value in getattr(part, "__dict__", {}).items()
            if _is_generator(value)
        }
        self._named.update(found.values())
        for path, part in parts_of(loaders):
            for name in _SEEDS if isinstance(part, Sampler) else ():
                if type(getattr(part, "__dict__", {}).get(name)) is int:
                    self._named[f"{path}.{name}"] = _Seed(part, name)

    def capture(self) -> States:
        """Cheap enough for every batch, and makes no tensor on the host. `plain` makes it storable."""
        states = {name: _state_of(generator) for name, generator in self._named.items()}
        if self._device is not None:
            states[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return states

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._named.keys() & states.keys():
            _set_state(self._named[name], states[name])
        if self._device is not None and self._device.type in states:
            state = states[self._device.type].cpu()
            torch.get_device_module(self._device).set_rng_state(state, self._device)


class _Seed:
    """A sampler's seed, which frameworks take from that of the process."""

    def __init__(self, sampler: object, name: str) -> None:
        self.getstate = partial(getattr, sampler, name)
        self.setstate = partial(setattr, sampler, name)


def parts_of(loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The loaders, with their samplers, datasets and collators."""
    level = [(f"loader{index}", loader) for index, loader in enumerate(loaders)]
    for _ in range(_MAX_DEPTH):
        yield from level
        owners = [(path, getattr(part, "__dict__", {})) for path, part in level]
        level = [(f"{path}.{name}", held[name]) for path, held in owners for name in _PARTS if name in held]


def plain(state: Any) -> Any:
    """What `torch.load(weights_only=True)` takes."""
    if isinstance(state, torch.Generator):
        return host_copy(state.get_state())
    if isinstance(state, dict):
        return {name: plain(value) for name, value in state.items()}
    return state.tolist() if is_array(state) and not isinstance(state, torch.Tensor) else state


def _is_generator(value: object) -> bool:
    if isinstance(value, torch.Generator | random.Random):
        return not isinstance(value, random.SystemRandom)
    return any(is_instance(value, "numpy.random", name) for name in ("Generator", "RandomState"))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "bit_generator") and hasattr(generator, "integers"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.get_state() if isinstance(state, torch.Generator) else state.cpu())
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator") and hasattr(generator, "integers"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
