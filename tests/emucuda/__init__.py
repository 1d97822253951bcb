"""Controls for an emulated GPU, on which PyTorch's real CUDA build runs. See README.md here.

Start a program with `python -m tests.emucuda`. Outside the emulator, everything but `active` raises.
"""

import ctypes
import os
import sys
from contextlib import contextmanager

from tests.emucuda import cards

# These are in the order of `Counter` in runtime/state.h.
COUNTERS = (
    "syncs",
    "launches",
    "bytes_to_device",
    "bytes_to_host",
    "copies",
    "mallocs",
    "frees",
    "allocations",
    "refusals",
    "asserts",
    "bytes_read_in_place",
    "bytes_written_in_place",
)
_PROCESS = ctypes.CDLL(None)  # The runtime is preloaded, so its functions are among the process's own.


def active():
    """Whether this process runs under the emulator."""
    return cards.VARIABLE in os.environ


def use_own_cards():
    """Give this process and its future children new cards, which no other process shares."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        raise RuntimeError("Call `use_own_cards` before CUDA starts.")
    _call("emu_close_cards")
    cards.create()


def set_total(size, device=0):
    """Resize the card. Torch reads the size once, for memory fractions: to use those, call this first."""
    _call("emu_set_total", _checked(device), size)


def hold(size, device=0):
    """Let another process hold `size` bytes of the card from now on. 0 ends it."""
    _call("emu_hold", _checked(device), size)


@contextmanager
def capacity(free, device=0):
    """Empty the cache, and shrink the card until `free` more bytes can be reserved."""
    import torch  # The launcher imports this module, and should not wait for torch.

    torch.cuda.empty_cache()
    left, total = torch.cuda.mem_get_info(device)
    set_total(max(1, total - left + free), device)
    try:
        yield
    finally:
        set_total(total, device)


def set_tensor_limit(total_bytes, device=0):
    """Refuse any allocation that would take the tensors on the card past this. `None` lifts it."""
    _call("emu_set_tensor_limit", _checked(device), -1 if total_bytes is None else max(0, total_bytes))


def fail_in(n):
    """Refuse one allocation, the n-th from now (0 is the next). `None` disarms."""
    _call("emu_fail_in", -1 if n is None else n)


def set_smallest(size):
    """Hide allocations of fewer bytes from `fail_in`, the tensor limit and the `allocations` counter."""
    _call("emu_set_smallest", size)


def set_pin_limit(size):
    """Refuse to pin memory that would take `registered_bytes` past this. `None` lifts it."""
    _call("emu_set_pin_limit", -1 if size is None else size)


def registered_bytes():
    """The host memory that is pinned with `cudaHostRegister`."""
    return _call("emu_registered_bytes")


def pooled_bytes(device=0):
    """The part of `requested_bytes.all.current` that lies in the host's memory."""
    return _call("emu_add_to_pooled", _checked(device), 0)


def is_on_card(tensor):
    """False for a CUDA tensor that lies in the host's memory."""
    return bool(_call("emu_is_on_card", tensor.untyped_storage().data_ptr()) & 0xFF)


def clear_assert():
    """Make CUDA usable again after a device-side assert. On a GPU, only a new process can."""
    _call("emu_clear_assert")


def counters():
    """This process's totals so far."""
    return {name: _call("emu_counter", index) for index, name in enumerate(COUNTERS)}


@contextmanager
def counting():
    """Yield a dict that is filled, when the block ends, with what the block added to each counter."""
    added, before = {}, counters()
    try:
        yield added
    finally:
        added.update({name: value - before[name] for name, value in counters().items()})


def _checked(device):
    if not 0 <= device < _call("emu_device_count"):
        raise ValueError(f"There is no device {device}.")
    return device


def _call(name, *integers):
    """Call a function of runtime/controls.h."""
    if not active():
        raise RuntimeError("Start the program with `python -m tests.emucuda`.")
    function = getattr(_PROCESS, name)
    function.restype = ctypes.c_int64
    return function(*(ctypes.c_int64(int(integer)) for integer in integers))
