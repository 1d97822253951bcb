"""This package keeps a run's work through a stop or a kill, and resumes it. It imports no framework."""
