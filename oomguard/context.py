"""Holds the state that outlives a batch, and the types with which code asks for another attempt."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from oomguard.introspection.model_index import ModelIndex
from oomguard.options import Options
from oomguard.paging.offloader import Offloader
from oomguard.ranks import Ranks
from oomguard.remedies import Planner
from oomguard.reporting.journal import Journal
from oomguard.snapshot.walk import ModelCache
from oomguard.split.subject import Attempter


@dataclass
class RunContext:
    """What all the training batches of a run have in common, or all its evaluation batches."""

    training: bool
    options: Options
    model_index: ModelIndex
    ranks: Ranks
    journal: Journal
    model_cache: ModelCache
    offloader: Offloader
    # Held around the planner and the journal, since several threads may evaluate.
    lock: threading.RLock
    planner: Planner  # Each kind has its own.


class Again(NamedTuple):
    """The result of an attempt that has learned something and ended early. The batch starts again.

    Attributes:
        reason: For the debug log.
        check: What the retry loop must run first, if anything.
    """

    reason: str
    check: Callable[[Attempter], None] | None = None
