"""Runs the same rows twice under the same conditions, and measures how far the results are apart."""
