"""The state of the global random generators: torch's, the device's, Python's and NumPy's."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import torch


class RandomState:
    """`on_host` includes Python's and NumPy's generators, whose state takes far longer to read."""

    def __init__(self, device: torch.device, on_host: bool = True) -> None:
        self.device = device
        self._torch = torch.default_generator.clone_state()  # Unlike `get_state`, makes no tensor.
        self._on_device = None
        if device.type not in ("cpu", "meta"):
            self._on_device = torch.get_device_module(device).get_rng_state(device)
        self._on_host = _host_state() if on_host else None

    def host_has_drawn(self) -> bool:
        """Whether Python's or NumPy's generator is known to have been used since."""
        if self._on_host is None:
            return False
        (python, numpy), (python_now, numpy_now) = self._on_host, _host_state()
        return python != python_now or pickle.dumps(numpy) != pickle.dumps(numpy_now)

    def restore(self) -> None:
        torch.set_rng_state(self._torch.get_state())
        if self._on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self._on_device, self.device)
        if self._on_host is not None:
            python, numpy = self._on_host
            random.setstate(python)
            if numpy is not None:
                sys.modules["numpy.random"].set_state(numpy)


def _host_state() -> tuple[Any, Any]:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and numpy.get_state(legacy=False)
