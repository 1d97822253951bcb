"""The remedies, one module each, and the planner that decides which of them an attempt gets."""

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
