"""Measures, cuts and copies batches and outputs. Nothing here depends on training."""

from oomguard.batches.batch import Batch
from oomguard.batches.copies import bytes_of, cloned, detached, tensors, to_device
from oomguard.batches.leaves import CannotSplit
from oomguard.batches.stock import Hints

__all__ = ["Batch", "CannotSplit", "Hints", "bytes_of", "cloned", "detached", "tensors", "to_device"]
