"""Measure, cut and copy batches and outputs. Nothing here depends on training."""

from oomguard.batches.batch import Batch
from oomguard.batches.collators import Hints
from oomguard.batches.copies import cloned, detached, to_device
from oomguard.batches.tree import CannotSplit, tensors

__all__ = ["Batch", "CannotSplit", "Hints", "cloned", "detached", "tensors", "to_device"]
