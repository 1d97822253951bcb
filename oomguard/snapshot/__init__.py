"""The one way to save, compare and restore the state that a step changes."""
