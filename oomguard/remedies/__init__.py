"""This package has a module for each remedy, and the planner that chooses among them."""

from oomguard.remedies.base import Plan, RemedyFailed, RemedyScope, remedy_class
from oomguard.remedies.planner import BatchSize, Planner, Request, SplitLimits

__all__ = [
    "BatchSize",
    "Plan",
    "Planner",
    "RemedyFailed",
    "RemedyScope",
    "Request",
    "SplitLimits",
    "remedy_class",
]
