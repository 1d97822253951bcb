"""Whether an optimizer's tensors may wait on the host in the middle of its step.

torch's operators get them back first. A kernel that an extension launches by itself would find them gone.
"""

from __future__ import annotations

from torch.optim import Optimizer

from oomguard.log import logger
from oomguard.optimizer.operators import Call

# Their optimizers launch kernels of their own, and some compute with torch's operators too.
_PACKAGES_WITH_KERNELS = ("apex", "deepspeed", "transformer_engine")


class OffloadPolicy:
    """Allows it unless the optimizer is known to have such kernels, or has so far only created its state.

    Those optimizers do little else with torch's operators, and moving tensors cannot make state fit.
    """

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        packages = set() if optimizer is None else _packages(optimizer)
        self._has_kernels = not packages.isdisjoint(_PACKAGES_WITH_KERNELS)
        self.allowed = packages <= {"torch", "builtins"}
        if self._has_kernels:
            logger.warning(
                f"oomguard: {type(optimizer).__name__} has kernels of its own, so the guard cannot make room "
                "for its step by moving tensors to CPU memory. If that step does not fit, the run stops."
            )

    def observe(self, call: Call) -> None:
        if not self.allowed and not self._has_kernels:
            self.allowed = call.computes()


def _packages(optimizer: Optimizer) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(optimizer).__mro__}
