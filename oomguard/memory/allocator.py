"""Turns on the CUDA allocator's expandable segments, which end fragmentation and cost nothing."""

from __future__ import annotations

import re
from contextlib import suppress

import torch

from oomguard.log import logger
from oomguard.memory.recognise import figures, is_oom

_SETTING = "expandable_segments"


def settings() -> str | None:
    """The allocator's settings, as in PYTORCH_ALLOC_CONF. None unless it is torch's own, and has started."""
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        with suppress(RuntimeError):  # A pluggable allocator has none.
            return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])
    return None


def expandable_segments() -> bool | None:
    """Whether they are on. None if nobody has chosen."""
    chosen = re.findall(rf"{_SETTING}\s*:\s*(\w+)", settings() or "")
    return chosen[-1] == "True" if chosen else None


def defragment(error: BaseException) -> bool:
    """Turn them on if fragmentation has caused this OOM. False if that is no cure, or was done before."""
    oom = figures(error)
    if oom.gpu is None or not (oom.show_fragmentation and oom.show_a_shortage):
        return False
    if (earlier := settings()) is None or _SETTING in earlier:
        return False
    _set(earlier, True)
    torch.cuda.empty_cache()
    try:
        # A new stream has no segment yet.
        with torch.cuda.stream(torch.cuda.Stream(oom.gpu)), torch._C._DisableTorchDispatch():
            torch.empty(1, device=torch.device("cuda", oom.gpu))
    except RuntimeError as refusal:
        if not is_oom(refusal):  # Some virtual GPUs have no means for it.
            _set(earlier, False)
            return False
    torch.cuda.empty_cache()
    logger.warning(
        "oomguard: the GPU's memory is fragmented, so expandable segments are on from here. To have them "
        f"from the start, set PYTORCH_ALLOC_CONF={_SETTING}:True."
    )
    return True


def _set(earlier: str, is_on: bool) -> None:
    """A setting that is left out would return to its default."""
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [earlier, f"{_SETTING}:{is_on}"])))
