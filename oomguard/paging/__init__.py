"""The one way to the host: CUDA tensors that lie in pinned CPU memory, and the pager that moves them.

A storage is **away** while it lies in that pool. The pager **stands by** while it only waits for an OOM, and
from then on is in a **session**, in which it follows every storage. A **census** finds the storages that are
older than that, among all of Python's objects.
"""
