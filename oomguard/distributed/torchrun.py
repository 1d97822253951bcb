"""Clears what would break the workers' next start from torchrun's store."""

from __future__ import annotations

import os
import re
from contextlib import suppress

import torch.distributed as dist

# A backend keeps its keys under its group's name and its device's, as in "1//cpu//0/1".
_BACKENDS_KEY = re.compile(r"(?:^|//)(?:cpu|cuda|xpu)//")


def forget_addresses() -> None:
    """Call this on one rank, once every group has connected.

    torchrun's store outlives its workers. A new worker that finds an old one's address there tries to
    connect to it, and the restart fails or hangs (https://github.com/pytorch/pytorch/issues/135712).
    """
    will_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if will_restart and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and dist.is_initialized():
        from oomguard.distributed import internals

        with suppress(RuntimeError, AttributeError):  # Not every store can list its keys.
            store = internals.store()
            for key in filter(_BACKENDS_KEY.search, store.list_keys()):
                store.delete_key(key)
