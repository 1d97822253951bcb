"""Sees what other processes hold on a GPU, waits for them to free it, and picks the freest GPUs."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pynvml
import torch

from oomguard.diagnostics import device as device_memory
from oomguard.diagnostics.recognise import Figures, figures
from oomguard.log import logger
from oomguard.model_index import indexed
from oomguard.units import format_bytes

# Reads a GPU's memory through NVML, by its UUID. All NVML calls are here, and any of them may fail.

_CUDA_START_SECONDS = 120
_PRINT_UUIDS = (
    "import torch\n"
    "for index in range(torch.cuda.device_count()): print(torch.cuda.get_device_properties(index).uuid)"
)


@dataclass(frozen=True)
class Card:
    """The memory of a GPU or MIG instance, in bytes. A process has `None` if the driver does not say."""

    total: int
    free: int
    processes: dict[int, int | None]


def read_card(uuid: str) -> Card | None:
    # CUDA gives a UUID without the prefix that tells NVML what it belongs to.
    names = [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]
    for name in names:
        with suppress(pynvml.NVMLError), _nvml():
            handle = pynvml.nvmlDeviceGetHandleByUUID(name.encode())  # Older bindings take only bytes.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return Card(memory.total, memory.free, _processes(handle))
    return None


def visible_uuids() -> list[str]:
    """The UUID of each CUDA index, or nothing without NVML. Does not start CUDA in this process."""
    entries = _listed()
    if torch.cuda.is_initialized() and not any(entry.startswith("MIG-") for entry in entries or ()):
        count = torch.cuda.device_count()
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    uuids, models = _installed()
    by_bus = uuids if entries is None else _select(entries, uuids)
    named = entries is not None and entries[0].startswith(("GPU-", "MIG-"))
    if named or len(models) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return by_bus
    # Unlike NVML, CUDA counts the fastest model first, and only CUDA knows which that is.
    return _ask_cuda_in_a_child() or by_bus


def has_visible_card() -> bool:
    uuids, entries = _installed()[0], _listed()
    return bool(uuids if entries is None else _select(entries, uuids))


def _listed() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [entry.strip() for entry in listed.split(",")]


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()  # Counted by the driver, so the shutdown leaves other users of NVML alone.
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _processes(handle: object) -> dict[int, int | None]:
    try:
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return {}
    return {process.pid: process.usedGpuMemory for process in running}


def _installed() -> tuple[list[str], set[str]]:
    """The UUIDs of the cards that this process may use, in the order of their buses, and their models."""
    uuids, models = [], set()
    with suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # NVML counts the cards that a cgroup hides; CUDA does not.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuids.append(os.fsdecode(pynvml.nvmlDeviceGetUUID(handle)))  # Older bindings give bytes.
                models.add(os.fsdecode(pynvml.nvmlDeviceGetName(handle)))
    return uuids, models


def _select(entries: list[str], uuids: list[str]) -> list[str]:
    """Apply `CUDA_VISIBLE_DEVICES` as CUDA does: a bad entry ends the list, and a repeat empties it."""
    chosen: list[str] = []
    for entry in entries:
        if entry.startswith("MIG-"):
            matches = [entry]
        elif number := re.match(r"\d+", entry):
            matches = uuids[int(number[0]) :][:1]
        else:
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _ask_cuda_in_a_child() -> list[str]:
    """Ask CUDA for the UUIDs in a child process, since a process that has asked can no longer fork."""
    command = [sys.executable, "-c", _PRINT_UUIDS]
    try:
        return subprocess.check_output(command, text=True, timeout=_CUDA_START_SECONDS).split()
    except subprocess.SubprocessError:
        return []


_POLL_SECONDS = 0.5
# Memory that is not counted as another process's: this one's CUDA context, the driver and a desktop.
_CONTEXT_BYTES = 2**30
_DRIVER_BYTES = 2**30
_SHARE_THAT_MATTERS = 0.05
_MAX_NAMED = 5


@dataclass(frozen=True)
class Neighbours:
    """The other processes on a GPU and the bytes that they hold. A container may hide their ids."""

    held: int
    processes: dict[int, int | None]
    card: Card

    @classmethod
    def on(cls, card: Card, reserved: int, is_integrated: bool) -> Neighbours:
        """`reserved` is what torch holds on this card, in this process.

        An integrated GPU shares the host's memory, so what is used but unlisted may be page cache.
        """
        others = dict(card.processes)
        own = others.pop(_own_pid(card, reserved), None) or reserved + _CONTEXT_BYTES
        listed = sum(size or 0 for size in others.values())
        unexplained = 0 if is_integrated else card.total - card.free - own - _DRIVER_BYTES
        return cls(max(listed, unexplained), others, card)

    def matter(self, oom: Figures) -> bool:
        """Whether they hold a real share of the card, and the failed request would fit without them."""
        would_fit = not oom.is_over_fraction and self.held + self.card.free >= (oom.asked or 0)
        return would_fit and self.held >= _SHARE_THAT_MATTERS * self.card.total

    def __str__(self) -> str:
        largest = sorted(self.processes.items(), key=lambda process: -(process[1] or 0))[:_MAX_NAMED]
        named = [f"pid {pid}: {format_bytes(size) if size else 'size unknown'}" for pid, size in largest]
        who = ", ".join(named) or "their ids are hidden from this process"
        return f"{format_bytes(self.held)} of {format_bytes(self.card.total)} ({who})"


def freest_devices(n: int) -> list[int]:
    """The `n` CUDA indices with the most free memory, freest first, for `Trainer(devices=...)`.

    Starts CUDA on none of them. With fewer than `n` GPUs it warns and returns those there are.
    """
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"n={n!r} is not allowed. Give a whole number of devices, 1 or more.")
    cards = [read_card(uuid) for uuid in visible_uuids()] or [None] * torch.cuda.device_count()
    free = [-1 if card is None else card.free for card in cards]
    if unread := [index for index, card in enumerate(cards) if card is None]:
        logger.warning(f"oomguard: NVML cannot read the memory of CUDA devices {unread}; they come last.")
    if len(cards) < n:
        logger.warning(f"oomguard: freest_devices({n}) found only {len(cards)} visible CUDA devices.")
    return sorted(range(len(cards)), key=lambda index: -free[index])[:n]


def neighbours(device: torch.device, oom: Figures) -> Neighbours | None:
    """The other processes as NVML shows them now, or as the OOM's message did if they held more then."""
    seen = [found for found in (_now(device), _at_the_time_of(oom, device)) if found is not None]
    return max(seen, key=lambda found: found.held, default=None)


def wait_for_neighbours(device: torch.device, seconds: float, error: BaseException | None) -> bool:
    """Wait up to `seconds` for memory that other processes are seen to hold. True if some came back."""
    if seconds <= 0 or _now(device) is None:
        return False
    oom = Figures() if error is None else figures(error)
    before = neighbours(device, oom)
    if before is None or not before.matter(oom):
        return False
    logger.warning(
        f"oomguard: out of memory on {device}, where other processes hold {before}. "
        f"Waiting up to {seconds:.0f} s for them to free it."
    )
    enough = min(before.held / 2, max(oom.asked or 0, _SHARE_THAT_MATTERS * before.card.total))
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(_POLL_SECONDS, left))
        now = _now(device)
        if now is not None and before.held - now.held >= enough:
            return True
    return False


def _now(device: torch.device) -> Neighbours | None:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    index, uuids = indexed(device).index, visible_uuids()
    card = read_card(uuids[index]) if index < len(uuids) else None
    return (
        None if card is None else Neighbours.on(card, device_memory.reserved(device), _is_integrated(device))
    )


def _at_the_time_of(oom: Figures, device: torch.device) -> Neighbours | None:
    if oom.capacity is None or oom.free is None or oom.allocated is None:
        return None
    own = {} if oom.own is None else {os.getpid(): oom.own}
    card = Card(oom.capacity, oom.free, {**oom.processes, **own})
    return Neighbours.on(card, oom.allocated + (oom.cached or 0), _is_integrated(device))


def _is_integrated(device: torch.device) -> bool:
    is_started = device.type == "cuda" and torch.cuda.is_initialized()
    return is_started and bool(torch.cuda.get_device_properties(device).is_integrated)


def _own_pid(card: Card, reserved: int) -> int:
    """This process's id in NVML. In a container, guess the smallest process that covers `reserved`."""
    if os.getpid() in card.processes:
        return os.getpid()
    if len(card.processes) == 1 and None in card.processes.values():
        return next(iter(card.processes))
    large_enough = {pid: size for pid, size in card.processes.items() if size and size >= reserved}
    # There is no upper bound, since NVML also counts what NCCL and other libraries hold outside torch.
    return min(large_enough, key=large_enough.__getitem__, default=os.getpid())
