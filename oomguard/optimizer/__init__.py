"""Makes the optimizer step, clipping and loss scaling happen exactly once, whichever allocation fails."""

from oomguard.optimizer.updates import GuardedUpdates

__all__ = ["GuardedUpdates"]
