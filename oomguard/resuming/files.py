"""Put a checkpoint in place whole or not at all, and never over an earlier one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from oomguard.distributed.control_group import ControlGroup


def publish(
    directory: str, step: int, ending: str, write: Callable[[Path], object], control_group: ControlGroup
) -> str:
    """Have every rank `write` its share of a file or folder under a hidden name, and then rename that."""
    first = control_group.rank == 0
    path = control_group.share(
        control_group.together(lambda: _free_path(directory, step, ending) if first else Path())
    )[0]
    hidden = path.with_name(f".{path.name}.partial")
    try:
        control_group.together(
            lambda: _remove(hidden) if first else None
        )  # Left by a process that was killed.
        control_group.together(lambda: write(hidden))
        control_group.together(lambda: _put_in_place(hidden, path) if first else None)
    finally:
        if first:
            _remove(hidden)
    return str(path)


def file_name(step: int, ending: str, version: int = 0) -> str:
    return f"oomguard-step{step}{f'-v{version}' if version else ''}{ending}"


def save(contents: Any, path: Path) -> None:
    """Straight to the disk, with no copy in memory. Through a file object, for the system's own errors."""
    with path.open("wb") as file:
        torch.save(contents, file)


def _free_path(directory: str, step: int, ending: str) -> Path:
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / file_name(step, ending, version) for version in count())
    return next(path for path in paths if not path.exists())


def _put_in_place(hidden: Path, path: Path) -> None:
    for written in filter(Path.is_file, [hidden, *hidden.rglob("*")]):
        with written.open("rb+") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk no sooner.
    hidden.rename(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
