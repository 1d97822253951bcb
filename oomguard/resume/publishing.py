"""Puts a stop's checkpoint into its directory, so that it appears whole and replaces no other."""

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
from oomguard.resume.finding import LABELLED_FILES
from oomguard.resume.labels import Label
from oomguard.resume.storage import Directory

_ABANDONED_SECONDS = 3600
_IS_ONLY_COPY = "keep"  # A file of this name keeps a hidden folder from being removed.


class Written(NamedTuple):
    """This describes a checkpoint that has been written."""

    path: str
    remark: str | None = None  # Anything else that the error should say.


def publish(
    directory: str, name: str, label: Label, write: Callable[[Path], object], group: ControlGroup
) -> Written:
    """Have every rank `write` its share into a hidden folder, and then move that to its place."""
    parent = tempfile.gettempdir() if is_url(directory) else directory
    hidden = group.share(Path(parent, f".oomguard-{label.name}.partial").absolute())[0]
    # Where machines do not share a disk, one rank on each creates the folder, and looks after its contents.
    keeps = group.together(lambda: group.rank == 0 and _create(hidden))
    try:
        keeps |= group.together(lambda: _create(hidden))
        group.together(lambda: write(hidden / name))
        own = hidden / name if keeps and (hidden / name).exists() else None
        group.together(partial(_flush, own, is_expected=group.rank == 0))
        move, copy = (
            partial(_move, own, group),
            partial(_copy, own, directory, unique_name(name, label), group),
        )
        try:
            return Written(copy() if is_url(directory) else move())
        except CannotRecover as failure:
            remark = f"It could not go to {directory}, because {failure}. Copy it there before a restart."
        with suppress(CannotRecover):  # A mounted bucket cannot rename.
            return Written(move(), remark) if is_url(directory) else Written(copy())
        keeps = False
        with suppress(OSError):
            (hidden / _IS_ONLY_COPY).touch()
        return Written(str(hidden / name), remark)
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
            if time.time() - touched > _ABANDONED_SECONDS and not (hidden / _IS_ONLY_COPY).exists():
                shutil.rmtree(hidden)


def _move(written: Path | None, group: ControlGroup) -> str:
    """Move the checkpoint out of its hidden folder, under a name that the first rank finds free."""
    path = group.share(
        group.together(lambda: _take_free_name(written) if written and group.rank == 0 else Path())
    )[0]
    group.together(lambda: written and group.rank > 0 and written.replace(path))
    return str(path)


def _flush(written: Path | None, is_expected: bool) -> None:
    if written is None and is_expected:
        raise FileNotFoundError("the framework saved nothing on the first rank")
    for path in _files(written) if written else ():
        with suppress(PermissionError), path.open("rb+") as file:  # A mounted bucket opens no file twice.
            os.fsync(file.fileno())  # Some file systems only report a full disk here.


def _take_free_name(written: Path) -> Path:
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
        path.unlink(missing_ok=True)
        raise
    return True


def _copy(written: Path | None, location: str, name: str, group: ControlGroup) -> str:
    """The file with the label goes last, so that a folder is found only once it is whole."""

    def send(labelled: bool) -> None:
        directory = Directory(location)
        for file in _files(written) if written else ():
            if written and (file.name in LABELLED_FILES) == labelled:
                directory.upload(file, (name / file.relative_to(written)).as_posix())

    group.together(partial(send, labelled=False))
    group.together(partial(send, labelled=True))
    return Directory(location).path(name)


def _files(written: Path) -> list[Path]:
    return list(filter(Path.is_file, [written, *written.rglob("*")]))
