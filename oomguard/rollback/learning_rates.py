"""Notice a step that moves a learning rate each time it is called. A scheduler cannot be rolled back."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer

from oomguard.caveats import Caveat

MOVED_TWICE = Caveat(
    "inexact",
    "The step changes the learning rate each time it is called, and has been called again for one batch.",
    "Step the scheduler outside the step, or compute the rate from the loop's own count.",
)


class LearningRates:
    """Setting a rate is harmless, as long as a second call for the same batch sets the same."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._rates = self._read()
        self._changes = 0

    def observe(self) -> None:
        """Call between any two calls of the step."""
        before, self._rates = self._rates, self._read()
        self._changes += before != self._rates

    def have_moved_twice(self) -> bool:
        if self._changes:
            self.observe()
        return self._changes > 1

    def _read(self) -> list[float]:
        return [rate for group in self._groups if isinstance(rate := group.get("lr"), float)]
