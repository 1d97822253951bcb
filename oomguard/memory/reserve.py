"""A few KiB of the host's memory, kept for the last checkpoint.

Reading torch's random state makes a tensor. On a CPU that comes out of the very memory that has run out.
"""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

_kept: list[Tensor] = []


def keep_reserve() -> None:
    if not _kept:
        with suppress(RuntimeError):  # A run that is this short of memory may still fit without it.
            _kept.append(torch.get_rng_state())


def release_reserve() -> None:
    _kept.clear()
