"""Every use of Lightning's private API. A contract test fails when any of it changes."""

from oomguard.integrations.lightning.internals.fit_loop import FitLoop
from oomguard.integrations.lightning.internals.steps import (
    Internals,
    StepFunction,
    is_overridden,
    step_value,
    with_step_value,
)

__all__ = ["FitLoop", "Internals", "StepFunction", "is_overridden", "step_value", "with_step_value"]
