"""Reads a GPU's memory through NVML, by its UUID. All NVML calls are here, and any of them may fail."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pynvml
import torch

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
