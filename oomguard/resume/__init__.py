"""One restart point and one stop, and the readers of stored formats. It imports no framework."""
