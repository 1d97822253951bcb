"""Measure, cut and copy batches and outputs. Nothing here depends on training."""

from oomguard.batches.batch import Batch
from oomguard.batches.collators import Hints
from oomguard.batches.tree import CannotSplit, cloned, detached, tensors, to_device

__all__ = ["Batch", "CannotSplit", "Hints", "cloned", "detached", "tensors", "to_device"]
