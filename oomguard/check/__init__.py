"""Check that splitting a batch keeps its result, by running the same rows together and apart."""
