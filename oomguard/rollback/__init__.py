"""Save Python state and put it back, for retries, the split check and recomputed blocks."""
