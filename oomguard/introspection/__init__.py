"""Inspect models, tensors and Python objects. Nothing here depends on the rest of the guard."""
