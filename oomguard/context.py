"""What every attempt has at hand."""

from __future__ import annotations

from dataclasses import dataclass

from oomguard.introspection.model_index import ModelIndex
from oomguard.options import Options
from oomguard.ranks import Ranks
from oomguard.remedies import Planner
from oomguard.reporting.journal import Journal


@dataclass
class RunContext:
    """What the batches of one kind, training or evaluation, have in common."""

    options: Options
    model_index: ModelIndex
    remedies: Planner
    ranks: Ranks
    journal: Journal
