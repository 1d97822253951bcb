"""What to try next: smaller micro-batches, activation checkpointing, bf16."""

from oomguard.remedies.planner import Planner
from oomguard.remedies.plans import BatchSize, Plan
from oomguard.remedies.recompute import CannotCheckpoint

__all__ = ["BatchSize", "CannotCheckpoint", "Plan", "Planner"]
