"""The split check: run the same rows together and apart, and compare the results."""
