"""Recognises an OOM, reads the device and the host, explains a stop, and reports on the run."""
