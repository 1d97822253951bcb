"""The host pool's part in the figures of torch's allocator, which takes it for the GPU's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Pooled:
    """The bytes of one GPU's pool: all of them, and those that hold tensors."""

    reserved: int = 0
    in_use: int = 0
    # The memory fraction that the user has asked for, and the one that was set to leave room for the pool.
    fraction: float = 1.0
    raised_fraction: float = 1.0
    # While the allocator may free some of its segments by itself: the function that finds out which.
    recount: Callable[[], None] | None = None
    frees_seen: int = 0


pooled: defaultdict[int, Pooled] = defaultdict(Pooled)  # By the GPU's index.
