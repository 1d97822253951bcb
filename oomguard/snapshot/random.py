"""Save and restore the states of random generators."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

import torch

from oomguard.introspection.devices import gpus_in_use
from oomguard.introspection.generators import Handle, python_generators, torch_generators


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
        return all(pickle.dumps(own) == pickle.dumps(theirs) for own, theirs in pairs)

    def python_has_drawn(self) -> bool:
        return not self.has_same_python_state(self.now())

    def forget(self, torchs_too: bool) -> None:
        """Make `restore` leave every generator alone except torch's, or those too."""
        self._python, self._torch = [], [] if torchs_too else self._torch

    def restore(self) -> None:
        self.restore_python()
        for handle, state in self._torch:
            handle.set(state)

    def restore_python(self) -> None:
        for handle, state in self._python:
            handle.set(state)
