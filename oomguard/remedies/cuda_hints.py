"""Use CUDA's allocator statistics to choose sizes. Nothing here waits for the GPU or resets a figure."""

from __future__ import annotations

import torch

from oomguard.memory.device import allocation_retries, known_room

WINDOW = 16  # Batches between two looks at the allocator's statistics, which are slow to gather.
THRASHING_WINDOWS = 2
MOST_SHRINKS = 2  # If these did not end the retries, the micro-batch size is not their cause.
MOST_SKIPPED_PROBES = 8  # A probe may fit with no more free memory, since fragmentation changes too.
MORE_ROOM = 1.02


class CudaHints:
    """Tells when a probe is pointless, and when the allocator keeps emptying its cache to get by."""

    def __init__(self) -> None:
        self._batches = self._bad_windows = self._shrinks = self._skipped = 0
        self._retries: int | None = None
        self._room: int | None = None

    def note_failure(self, *, was_probe: bool) -> None:
        self._retries = None  # A failed allocation counts as a retry too.
        if not was_probe:
            self._room = None

    def probe_is_pointless(self, device: torch.device) -> bool:
        """Whether there is no more room than at the last probe."""
        room = known_room(device) or 0
        if self._room is not None and room <= self._room * MORE_ROOM and self._skipped < MOST_SKIPPED_PROBES:
            self._skipped += 1
            return True
        self._room, self._skipped = room, 0
        return False

    def thrashes(self, device: torch.device) -> bool:
        """Call after each batch that fitted. True when smaller micro-batches are called for."""
        self._batches += 1
        if self._batches % WINDOW:
            return False
        before, self._retries = self._retries, allocation_retries(device)
        if before is None:
            return False
        if self._retries - before < WINDOW // 2:
            self._bad_windows = self._shrinks = 0
            return False
        self._bad_windows += 1
        if self._bad_windows < THRASHING_WINDOWS or self._shrinks == MOST_SHRINKS:
            return False
        self._bad_windows, self._shrinks, self._room = 0, self._shrinks + 1, known_room(device)
        return True
