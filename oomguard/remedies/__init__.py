"""What to try next: smaller micro-batches, activation checkpointing, bf16."""

from oomguard.remedies.checkpointing.recompute import CannotCheckpoint
from oomguard.remedies.planner import Planner
from oomguard.remedies.plans import BatchSize, Plan

__all__ = ["BatchSize", "CannotCheckpoint", "Plan", "Planner"]
