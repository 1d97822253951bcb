"""The state of the global random generators: torch's, each device's, Python's and NumPy's."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

import torch

from oomguard.introspection.devices import gpus_in_use
from oomguard.introspection.generators import python_generators, torch_generators


class RandomState:
    """The generators' states at one moment."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        # The step may also draw on a GPU that holds none of the model's weights, in a teacher for one.
        everywhere = dict.fromkeys([*devices, *gpus_in_use()])
        self._torch = [(handle, handle.get()) for handle in torch_generators(*everywhere).values()]
        self._host = [(handle, handle.get()) for handle in python_generators().values()]

    def host_has_drawn(self) -> bool:
        """Whether Python's or NumPy's generator is known to have been used since."""
        # Pickled, because NumPy's state holds an array.
        return any(pickle.dumps(state) != pickle.dumps(handle.get()) for handle, state in self._host)

    def forget(self, torchs_too: bool) -> None:
        """Have `restore` leave Python's and NumPy's generators alone."""
        self._host, self._torch = [], [] if torchs_too else self._torch

    def restore(self) -> None:
        for handle, state in (*self._torch, *self._host):
            handle.set(state)
