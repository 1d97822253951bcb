"""Save state and restore it, for retries, the split check and checkpointed blocks."""
