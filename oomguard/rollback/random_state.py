"""The state of the global random generators: torch's, each device's, Python's and NumPy's."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

import torch

from oomguard.introspection.devices import gpus_in_use
from oomguard.introspection.generators import Handle, python_generators, torch_generators


class RandomState:
    """The generators' states at one moment. `others` are those that a step has of its own."""

    def __init__(self, devices: Sequence[torch.device], others: Sequence[Handle] = ()) -> None:
        self.devices = devices
        # The step may also draw on a GPU that holds none of the model's weights, in a teacher for one.
        self._torch = [
            (handle, handle.get()) for handle in torch_generators(*devices, *gpus_in_use()).values()
        ]
        self._python = [(handle, handle.get()) for handle in (*python_generators().values(), *others)]

    def python_has_drawn(self) -> bool:
        """Whether a generator of Python's or NumPy's is known to have been used since."""
        # Pickled, because NumPy's state holds an array.
        states = ((handle, state) for handle, state in self._python if not isinstance(state, torch.Generator))
        return any(pickle.dumps(state) != pickle.dumps(handle.get()) for handle, state in states)

    def forget(self, torchs_too: bool) -> None:
        """Have `restore` leave Python's and NumPy's generators alone."""
        self._python, self._torch = [], [] if torchs_too else self._torch

    def restore(self) -> None:
        for handle, state in (*self._torch, *self._python):
            handle.set(state)
