"""The host's memory. It runs out with a kill and no exception, so it has to be watched."""

from oomguard.memory.host.block import watch_host_memory
from oomguard.memory.host.loaders import explain_loader_failure
from oomguard.memory.host.watch import HostWatch

__all__ = ["HostWatch", "explain_loader_failure", "watch_host_memory"]
