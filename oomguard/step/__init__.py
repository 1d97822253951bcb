"""Attempt a batch, undo a failed attempt, weight the parts, and step the optimizer."""
