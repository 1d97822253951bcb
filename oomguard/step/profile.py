"""What the guard has learned about one step function, from batch to batch."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomguard.backoff import Backoff
from oomguard.check.findings import Findings
from oomguard.check.output_check import OutputFindings
from oomguard.loss.weights import LossProfile
from oomguard.rollback.outside import OutsideSearch
from oomguard.step.placement import HostInputs


@dataclass
class StepProfile:
    """Training and evaluation each have their own profile of the same function."""

    uses_cuda_graphs: bool = False
    loss: LossProfile = field(default_factory=LossProfile)
    findings: Findings = field(default_factory=Findings)
    outputs: OutputFindings = field(default_factory=OutputFindings)
    outside: OutsideSearch = field(default_factory=OutsideSearch)
    host_inputs: HostInputs = field(default_factory=HostInputs)
    # When a split batch that has not failed is next watched as closely as a retry is.
    thorough: Backoff = field(default_factory=Backoff)
    # The step writes into its batch, so it gets copies. Presumed until a micro-batch comes through unchanged.
    changes_batch: bool = True
    # For so many more batches, training offloads the window's earlier gradients, or evaluation its outputs.
    batches_to_offload: int = 0
    # The ids of the parameters that the step writes to.
    written_parameters: set[int] = field(default_factory=set)
    # The attributes whose lost tensors have been watched once, to see whether the step reads them.
    watched_attributes: set[str] = field(default_factory=set)
    # The fields of the output whose values `join` has compared once.
    compared_outputs: set[str] = field(default_factory=set)
