"""oomguard survives out-of-memory errors in training, and ends with the weights of a run without them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oomguard import testing
from oomguard.diagnostics.host_watch import watch_host_memory
from oomguard.diagnostics.journal import Stats
from oomguard.diagnostics.neighbours import freest_devices
from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import Diagnosis, OutOfRemedies
from oomguard.guard import Guard
from oomguard.options import Splitter
from oomguard.paging.scope import offload
from oomguard.resume.files import last_checkpoint

if TYPE_CHECKING:
    from oomguard.integrations.accelerate.guard import AccelerateGuard
    from oomguard.integrations.fabric.guard import FabricGuard
    from oomguard.integrations.lightning.callback import HostMemoryGuard, OOMGuard
    from oomguard.integrations.transformers.guard import TrainerGuard, guard_trainer

__version__ = "0.1.0"

__all__ = [
    "AccelerateGuard",
    "Diagnosis",
    "FabricGuard",
    "Guard",
    "HostMemoryGuard",
    "OOMGuard",
    "OutOfRemedies",
    "Splitter",
    "Stats",
    "TrainerGuard",
    "freest_devices",
    "guard_trainer",
    "is_oom",
    "last_checkpoint",
    "offload",
    "testing",
    "watch_host_memory",
]

# These are imported on first use, so that `import oomguard` loads no framework.
_ADAPTERS = {
    "AccelerateGuard": "accelerate.guard",
    "FabricGuard": "fabric.guard",
    "HostMemoryGuard": "lightning.callback",
    "OOMGuard": "lightning.callback",
    "TrainerGuard": "transformers.guard",
    "guard_trainer": "transformers.guard",
}


def __getattr__(name: str) -> Any:
    if name not in _ADAPTERS:
        raise AttributeError(f"module 'oomguard' has no attribute {name!r}")
    return getattr(import_module(f"oomguard.integrations.{_ADAPTERS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
