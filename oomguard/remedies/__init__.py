"""What to try next: smaller micro-batches, activation checkpointing, bf16."""

from oomguard.remedies.planner import Remedies
from oomguard.remedies.plans import Load, Plan
from oomguard.remedies.recompute import CannotCheckpoint

__all__ = ["CannotCheckpoint", "Load", "Plan", "Remedies"]
