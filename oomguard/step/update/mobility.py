"""Whether an optimizer's tensors may wait on the host in the middle of its step.

torch's operators get them back first. A kernel that an extension launches by itself would find them gone.
"""

from __future__ import annotations

from torch.optim import Optimizer

from oomguard.log import logger
from oomguard.step.update.operators import Call

# Their optimizers launch kernels of their own, and some compute with torch's operators too.
_PACKAGES_WITH_KERNELS = ("apex", "deepspeed", "transformer_engine")


class Mobility:
    """Another library's optimizer must be seen to compute with torch's operators. Other actions do."""

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        packages = set() if optimizer is None else _packages(optimizer)
        self._has_kernels = not packages.isdisjoint(_PACKAGES_WITH_KERNELS)
        self._uses_torch = packages <= {"torch", "builtins"}
        # One that has its state already is trusted until a step has been seen. Optimizers with their own
        # kernels allocate little but that state.
        self._is_trusted = optimizer is not None and any(optimizer.state.values())
        if self._has_kernels:
            logger.warning(
                f"oomguard: {type(optimizer).__name__} has kernels of its own, so the guard cannot make room "
                "for its step by moving tensors to the host. If that step does not fit, the run stops."
            )

    @property
    def allowed(self) -> bool:
        return not self._has_kernels and (self._uses_torch or self._is_trusted)

    def observe(self, call: Call) -> None:
        self._uses_torch = self._uses_torch or self._has_kernels or call.computes()

    def step_ended(self) -> None:
        self._is_trusted = False


def _packages(optimizer: Optimizer) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(optimizer).__mro__}
