"""This package stops a run, writes its last checkpoint and resumes from it. It imports no framework."""
