"""Make the optimizer step, clipping and loss scaling happen exactly once, whichever allocation fails."""

from oomguard.step.update.updates import Updates

__all__ = ["Updates"]
