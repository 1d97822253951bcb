"""This module captures and restores the state of every RNG that a step or a loader draws from."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Sampler

from oomguard.objects import is_array
from oomguard.paging.host_tensors import host_copy
from oomguard.snapshot.rng import Handle, handle_of, python_generators, torch_generators

# The attributes that lead from a loader to whatever else may hold a generator.
_COMPONENTS = ("sampler", "batch_sampler", "dataset", "collate_fn")
_MAX_DEPTH = 6
_GLOBAL = ("torch", "cuda", "python", "numpy")
_SEEDS = ("seed", "initial_seed")  # Frameworks derive a sampler's seed from that of the process.

# Each generator's state, by its name.
States = dict[str, Any]


class Generators:
    """This is the set of the global generators, the device's, and those in the loaders' attributes."""

    def __init__(self, device: torch.device, loaders: Sequence[Any] = ()) -> None:
        held: dict[int, tuple[str, Handle]] = {}
        seeds: dict[str, Handle] = {}
        for path, component in components_of(loaders):
            for name, value in getattr(component, "__dict__", {}).items():
                if handle := handle_of(value):
                    held[id(value)] = f"{path}.{name}", handle
                elif name in _SEEDS and type(value) is int and isinstance(component, Sampler):
                    seeds[f"{path}.{name}"] = Handle.on(component, name)
        self._handles = torch_generators(device) | python_generators() | dict(held.values()) | seeds

    def capture(self) -> States:
        """This is cheap and makes no tensor on the host. Pass the result to `storable` to save it."""
        return {name: handle.get() for name, handle in self._handles.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name in self._handles.keys() & states.keys():
            self._handles[name].set(states[name])


def components_of(loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the loaders, with their samplers, datasets and collators."""
    level = [(f"loader{index}", loader) for index, loader in enumerate(loaders)]
    for _ in range(_MAX_DEPTH):
        if not level:
            return
        yield from level
        owners = [(path, getattr(component, "__dict__", {})) for path, component in level]
        level = [
            (f"{path}.{name}", held[name]) for path, held in owners for name in _COMPONENTS if name in held
        ]


def storable(state: Any) -> Any:
    """Convert RNG states to what `torch.load(weights_only=True)` accepts."""
    if isinstance(state, torch.Generator):
        return host_copy(state.get_state())
    if isinstance(state, dict):
        return {name: storable(value) for name, value in state.items()}
    return state.tolist() if is_array(state) and not isinstance(state, torch.Tensor) else state


def is_loadable(value: Any) -> bool:
    """Anything that is not plain data would make the whole checkpoint unsafe to load."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True, map_location="meta")
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def without_global_states(data: Any) -> Any:
    """Leave out the states of the process's own generators, wherever they are in this data."""
    if type(data) is dict:
        return {key: without_global_states(value) for key, value in data.items() if key not in _GLOBAL}
    return type(data)(map(without_global_states, data)) if type(data) in (list, tuple) else data
