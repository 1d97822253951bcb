"""Recognises an OOM, releases memory, reads the device and the host, and finds leaks."""
