"""Run one batch: its first attempt, its micro-batches, and the retry loop."""
