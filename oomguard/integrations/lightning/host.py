"""`HostMemoryGuard` is the Lightning callback that only watches host memory."""

from __future__ import annotations

import os
from typing import Literal

from oomguard.integrations.lightning.base import StoppingCallback
from oomguard.options import Options, host_limit


class HostMemoryGuard(StoppingCallback):
    """This callback warns as host memory fills, and stops the run with a checkpoint before it is killed.

    Args:
        limit: Bytes, or a size such as "12GiB", for this process and its children. By default, the
            limits of the cgroup, the machine and Ray.
        checkpoint_dir: Where a stop's checkpoint goes. By default, the Trainer's checkpoint directory.
        enabled: False turns it off.
    """

    stops_early = True

    def __init__(
        self,
        limit: int | str | None = None,
        checkpoint_dir: str | os.PathLike[str] | Literal[False] | None = None,
        enabled: bool = True,
    ) -> None:
        given = {"host_limit": host_limit("limit", limit) or "auto", "checkpoint_dir": checkpoint_dir}
        self._options = Options.parse(given | {"enabled": enabled})
