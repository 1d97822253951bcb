"""Measures, cuts and joins batches and outputs. Nothing here depends on training."""

from oomguard.batches.batch import Batch
from oomguard.batches.copies import cloned, detached, tensors, to_device
from oomguard.batches.join_values import number_like, weighted_mean
from oomguard.batches.joining import join, named_values
from oomguard.batches.leaves import CannotSplit
from oomguard.batches.stock import Hints

__all__ = [
    "Batch",
    "CannotSplit",
    "Hints",
    "cloned",
    "detached",
    "join",
    "named_values",
    "number_like",
    "tensors",
    "to_device",
    "weighted_mean",
]
