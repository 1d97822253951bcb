"""Recognise an OOM, release memory, read the device and the host, and find leaks."""
