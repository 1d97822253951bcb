"""Watches host (CPU) memory. When that runs out, the process is killed without an exception."""

from oomguard.memory.host.block import watch_host_memory
from oomguard.memory.host.loaders import explain_loader_failure
from oomguard.memory.host.watch import HostWatch

__all__ = ["HostWatch", "explain_loader_failure", "watch_host_memory"]
