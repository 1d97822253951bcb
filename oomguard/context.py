"""What every attempt has at hand."""

from __future__ import annotations

from dataclasses import dataclass

from oomguard.introspection.model_index import Inventory
from oomguard.options import Options
from oomguard.ranks import Ranks
from oomguard.remedies import Remedies
from oomguard.reporting.journal import Journal


@dataclass
class Setting:
    """What the batches of one kind, training or evaluation, have in common."""

    options: Options
    inventory: Inventory
    remedies: Remedies
    ranks: Ranks
    journal: Journal
