"""Measure, cut and join batches and outputs. Nothing here knows of training."""

from oomguard.batches.batch import Batch
from oomguard.batches.copies import cloned, detached, tensors, to_device
from oomguard.batches.joining import join
from oomguard.batches.leaves import CannotSplit
from oomguard.batches.scalars import weighted_mean

__all__ = ["Batch", "CannotSplit", "cloned", "detached", "join", "tensors", "to_device", "weighted_mean"]
