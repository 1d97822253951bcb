"""Stop at a batch boundary, write the last checkpoint, and go on from it. Knows no framework."""
