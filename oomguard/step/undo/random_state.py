"""The state of the global random generators: torch's, the device's, Python's and NumPy's."""

from __future__ import annotations

import pickle
import random
import sys

import torch


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.default_generator.clone_state()  # Unlike `get_state`, makes no tensor.
        self._on_device = None
        if device.type not in ("cpu", "meta"):
            self._on_device = torch.get_device_module(device).get_rng_state(device)
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy.get_state(legacy=False) if numpy else None

    def host_has_drawn(self) -> bool:
        """Whether Python's or NumPy's generator has been used since."""
        numpy = sys.modules.get("numpy.random")
        numpy_drew = numpy is not None and pickle.dumps(numpy.get_state(legacy=False)) != pickle.dumps(
            self._numpy
        )
        return numpy_drew or random.getstate() != self._python

    def restore(self) -> None:
        torch.set_rng_state(self._torch.get_state())
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
