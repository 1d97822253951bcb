"""Finds the last checkpoints that guards have left in a directory, and picks the one to resume from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from zipfile import BadZipFile

from oomguard.log import logger
from oomguard.options import directory_from
from oomguard.resuming.labels import Label, read_label
from oomguard.resuming.storage import Directory

RECORD_FILE = "oomguard.pt"
_GUARDS_NAME = re.compile(r"oomguard-step(\d+)(?:-\w+)?(?:\.ckpt|\.pt)?")
_TRAINERS_NAME = re.compile(r"checkpoint-(\d+)(?:-\w+)?")
_TRAINERS_LAST_FILE = "trainer_state.json"
# In a folder, the label is in the guard's own file, or in that of a sharded Lightning checkpoint.
LABELLED_FILES = (RECORD_FILE, "meta.pt")
_ORDINARY_ENDINGS = (".ckpt", ".pt", ".pth")
_ORDINARY_FILES = (_TRAINERS_LAST_FILE, "random_states_0.pkl", "meta.pt")


class Found(NamedTuple):
    """This is a whole last checkpoint."""

    path: str
    label: Label
    step: int
    modified: float

    def age_key(self) -> tuple[float, int, int, float]:
        """Copying a directory changes the files' times, so those only order checkpoints with no label."""
        return self.label.time, int(self.modified), self.step, self.modified


def last_checkpoint(directory: str | os.PathLike[str]) -> str | None:
    """Return the newest whole checkpoint that a guard left in `directory` when it stopped, or None.

    Give the result to `ckpt_path`, `resume_from_checkpoint` or `AccelerateGuard.resume`, so that one script
    serves a job's first start and every restart. The directory may be a URL, and need not exist.

    Raises:
        ValueError: If the checkpoints there are those of several runs.
    """
    location = directory_from("directory", directory)
    if location is None:
        raise ValueError(
            f"directory={directory!r} is not allowed. Give the guard's `checkpoint_dir`, or the Trainer's "
            "checkpoint directory if it has none."
        )
    place = Directory(location)
    found = sorted(last_checkpoints(place), key=Found.age_key)
    _refuse_several_runs(location, found)
    _warn_of_newer(place, found)
    return found[-1].path if found else None


def last_checkpoints(directory: Directory) -> Iterator[Found]:
    for name in directory.names():
        if (match := _GUARDS_NAME.fullmatch(name) or _TRAINERS_NAME.fullmatch(name)) is None:
            continue
        if match.re is _TRAINERS_NAME and not all(
            directory.has_file(f"{name}/{file}") for file in (RECORD_FILE, _TRAINERS_LAST_FILE)
        ):
            continue
        file = _file_in(directory, name, LABELLED_FILES) or name
        try:
            with directory.open(file) as opened:
                label = read_label(opened)
        except (BadZipFile, FileNotFoundError, IsADirectoryError):
            logger.warning(f"oomguard: passing over {directory.path(name)}, which is not a whole checkpoint.")
            continue
        if label is not None:
            yield Found(directory.path(name), label, int(match[1]), directory.modified(file))


def _refuse_several_runs(location: str, found: list[Found]) -> None:
    newest = _newest_of_each_run(found)
    if len(newest) > 1:
        listed = "".join(f"\n  {one.path}" for one in newest)
        raise ValueError(
            f"{location} holds the last checkpoints of {len(newest)} runs, so oomguard cannot tell which "
            f"to resume. The newest of each:{listed}\nPass one of these paths yourself, or move the other "
            "runs' checkpoints away, and give each job a directory of its own. Two runs that were resumed "
            "from the same checkpoint are different runs. A loop that you resume by hand stays the same run "
            "only if it restores the guard's state too."
        )


def _newest_of_each_run(found: list[Found]) -> list[Found]:
    """A checkpoint continues its run, unless an older one went on from the same point: that is a new run."""
    runs: list[list[Found]] = []
    for one in found:
        label = one.label
        same = [run for run in runs if run[0].label.run == label.run]
        continued = [run for run in same if run[-1].label.name == label.after] or same
        forks = any(other.label.name and other.label.after == label.after for run in same for other in run)
        if continued and not forks:
            continued[-1].append(one)
        else:
            runs.append([one])
    return [run[-1] for run in runs]


def _warn_of_newer(directory: Directory, found: list[Found]) -> None:
    last, times = {one.path for one in found}, {}
    for name in directory.names():
        if name.startswith(".") or _GUARDS_NAME.fullmatch(name) or directory.path(name) in last:
            continue
        file = _file_in(directory, name, _ORDINARY_FILES)
        if file is not None or name.endswith(_ORDINARY_ENDINGS):
            with suppress(OSError):  # A Trainer may be removing it.
                times[directory.path(name)] = directory.modified(file or name)
    newest = max(times, key=times.__getitem__, default=None)
    if newest is not None and not found:
        logger.warning(
            f"oomguard: no guard has left a last checkpoint beside {newest}, which is an ordinary one. "
            "Resume from that, unless the run should start from the beginning."
        )
    elif newest is not None and times[newest] > found[-1].modified:
        logger.warning(
            f"oomguard: the ordinary checkpoint {newest} is newer than the guard's last, {found[-1].path}. "
            "Resuming from the guard's repeats the steps between them."
        )


def _file_in(directory: Directory, folder: str, names: tuple[str, ...]) -> str | None:
    return next(filter(directory.has_file, (f"{folder}/{name}" for name in names)), None)
