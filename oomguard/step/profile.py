"""What the guard has learned about one step function, from batch to batch."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomguard.backoff import Backoff
from oomguard.check.findings import Findings
from oomguard.check.output_check import OutputFindings
from oomguard.loss.weights import LossProfile
from oomguard.rollback.outside import OutsideSearch
from oomguard.step.placement import Needs


@dataclass
class StepProfile:
    """Training and evaluation have one each for the same function."""

    weigher: LossProfile = field(default_factory=LossProfile)
    findings: Findings = field(default_factory=Findings)
    outputs: OutputFindings = field(default_factory=OutputFindings)
    # Presumed until a part has come through unchanged.
    changes_batch: bool = True
    state_is_checked: bool = False
    watched_attributes: set[str] = field(default_factory=set)
    compared_outputs: set[str] = field(default_factory=set)
    batches_to_park: int = 0
    rewritten_weights: set[int] = field(default_factory=set)
    outside: OutsideSearch = field(default_factory=OutsideSearch)
    needs: Needs = field(default_factory=Needs)
    uses_cuda_graphs: bool = False
    thorough_check: Backoff = field(default_factory=Backoff)
