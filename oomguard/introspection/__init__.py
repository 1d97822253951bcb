"""Questions about Python's and torch's own objects. Nothing here knows of the guard."""
