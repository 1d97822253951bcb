"""Measure and limit memory: a GPU's own where there is one, else the tests' CPU allocator's."""

import gc

import torch

from oomguard.testing import memory_limit
from tests import tinydevice

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def needed_by(action):
    """The most bytes that `action()` holds at once, above those in use before it."""
    if DEVICE.type == "cpu":
        return tinydevice.needed_by(action)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated() - before


def free(size):
    """Leave `size` more bytes to allocate."""
    return tinydevice.free(size) if DEVICE.type == "cpu" else memory_limit(size, DEVICE)


def synchronize():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
