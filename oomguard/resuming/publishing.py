"""Puts a last checkpoint into its directory, so that it appears whole and replaces no other."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover
from oomguard.options import is_url
from oomguard.resuming.finding import LABELLED_FILES
from oomguard.resuming.labels import Label
from oomguard.resuming.storage import Directory

_ABANDONED_SECONDS = 3600


class Written(NamedTuple):
    """This describes a checkpoint that has been written."""

    path: str
    caveat: str | None = None  # Why resuming from it will not lead to the same weights.
    remark: str | None = None  # Anything else that the error should say.


def publish(
    directory: str, name: str, label: Label, write: Callable[[Path], str | None], group: ControlGroup
) -> Written:
    """Have every rank `write` its share into a hidden folder, and then move that to its place.

    `write` makes a file or a folder, and returns the checkpoint's caveat, if it has one.
    """
    parent = tempfile.gettempdir() if is_url(directory) else directory
    hidden = group.share(Path(parent, f".oomguard-{label.name}.partial").absolute())[0]
    # Where machines do not share a disk, one rank on each creates the folder, and looks after its contents.
    keeps = group.together(lambda: group.rank == 0 and _create(hidden))
    try:
        keeps |= group.together(lambda: _create(hidden))
        caveat = group.together(lambda: write(hidden / name))
        own = hidden / name if keeps and (hidden / name).exists() else None
        if not is_url(directory):
            return Written(_move(own, group), caveat)
        try:
            return Written(_upload(own, directory, unique_name(name, label), group), caveat)
        except CannotRecover as failure:
            remark = f"It could not go to {directory}, because {failure}. Copy it there before a restart."
            return Written(_move(own, group), caveat, remark)
    finally:
        if keeps:
            shutil.rmtree(hidden, ignore_errors=True)


def unique_name(name: str, label: Label) -> str:
    """An object store cannot reserve a name, so a checkpoint there gets one that no other job would use."""
    return _with_suffix(name, label.name)


def _with_suffix(name: str, suffix: str) -> str:
    stem, ending = os.path.splitext(name)
    return f"{stem}-{suffix}{ending}"


def _create(hidden: Path) -> bool:
    """Return whether this rank is the one that has created the folder."""
    hidden.parent.mkdir(parents=True, exist_ok=True)
    try:
        hidden.mkdir(mode=0o700)
    except FileExistsError:
        return False
    _remove_abandoned(hidden.parent)
    return True


def _remove_abandoned(directory: Path) -> None:
    """Remove what killed processes left half written. A recent folder may be another job's, and in use."""
    for hidden in directory.glob(".oomguard-*.partial"):
        with suppress(OSError):
            touched = max(path.stat().st_mtime for path in (hidden, *hidden.rglob("*")))
            if time.time() - touched > _ABANDONED_SECONDS:
                shutil.rmtree(hidden)


def _move(written: Path | None, group: ControlGroup) -> str:
    """Move the checkpoint out of its hidden folder, under a name that the first rank finds free."""
    group.together(lambda: None if written is None else _flush(written))
    path = group.share(group.together(lambda: _take_free_name(written) if group.rank == 0 else Path()))[0]
    group.together(lambda: written and group.rank > 0 and written.replace(path))
    return str(path)


def _flush(written: Path) -> None:
    for path in _files(written):
        with path.open("rb+") as file:
            os.fsync(file.fileno())  # Some file systems only report a full disk here.


def _take_free_name(written: Path | None) -> Path:
    if written is None:
        raise FileNotFoundError("the framework saved nothing on the first rank")
    names = (_with_suffix(written.name, f"v{number}") if number else written.name for number in count())
    return next(filter(partial(_takes, written), (written.parent.with_name(name) for name in names)))


def _takes(written: Path, path: Path) -> bool:
    """Move `written` to `path` if that is free. Of several jobs that try at once, one succeeds."""
    if os.path.lexists(path):
        return False
    try:
        if written.is_file():  # A folder cannot replace one that has contents, but a file can replace a file.
            path.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        written.replace(path)
    except OSError:
        if written.is_dir() and path.exists():
            return False
        raise
    return True


def _upload(written: Path | None, url: str, name: str, group: ControlGroup) -> str:
    """The file with the label goes last, so that a folder is found only once it is whole."""

    def send(labelled: bool) -> None:
        directory = Directory(url)
        for file in _files(written) if written else ():
            if written and (file.name in LABELLED_FILES) == labelled:
                directory.upload(file, (name / file.relative_to(written)).as_posix())

    group.together(partial(send, labelled=False))
    group.together(partial(send, labelled=True))
    return f"{url.rstrip('/')}/{name}"


def _files(written: Path) -> list[Path]:
    return list(filter(Path.is_file, [written, *written.rglob("*")]))
