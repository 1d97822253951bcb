"""Finds the checkpoints in a directory, whoever wrote them, and picks the one to resume from."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from zipfile import BadZipFile

from oomguard.log import logger
from oomguard.options import directory_from
from oomguard.resume.labels import Label, label_in, pickle_in
from oomguard.resume.storage import Directory

RECORD_FILE = "oomguard.pt"
TRAINERS_STATE_FILE = "trainer_state.json"
# In a folder, the label is in the guard's own file, or in that of a sharded Lightning checkpoint.
LABELLED_FILES = (RECORD_FILE, "meta.pt")
_GUARDS_NAME = re.compile(r"oomguard-step\d+(?:-\w+)?(?:\.ckpt|\.pt)?")
_TRAINERS_NAME = re.compile(r"checkpoint-\d+(?:-\w+)?")
# Frameworks make these folders inside the directory that they are given.
_FRAMEWORKS_FOLDER = re.compile(r"checkpoints|lightning_logs|version_\d+")
_MAX_DEPTH = 3
_POINTER = ".oomguard-see-"
_HAS_TRAINING_STATE = b"lr_schedulers"  # A key that Lightning leaves out when it saves only the weights.


class Found(NamedTuple):
    """This is a whole checkpoint. It has no label if no guard was there, or one of an early release."""

    path: str
    label: Label | None
    modified: float

    def age_key(self) -> tuple[float, int, list[int]]:
        """Copying a directory changes the files' times, so those only order checkpoints with no label."""
        numbers = list(map(int, re.findall(r"\d+", os.path.basename(self.path))))
        return self.label.time if self.label else 0, int(self.modified), numbers


def last_checkpoint(directory: str | os.PathLike[str]) -> str | None:
    """Return the run's newest whole checkpoint, whether a stop or the framework wrote it, or None.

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
    found = checkpoints_in(location)
    _refuse_several_runs(location, found)
    if not found:
        return None
    if (newest := max(found, key=lambda one: one.modified)).label is None and found[-1].label is not None:
        logger.warning(
            f"oomguard: the file of {newest.path} is newer than {found[-1].path}, but does not say that "
            "it is of the same run. To resume from it, pass that path yourself."
        )
    return found[-1].path


def checkpoints_in(location: str) -> list[Found]:
    """The newest is last."""
    directory = Directory(location)
    if directory.has_file():
        raise NotADirectoryError(f"{directory.location} is a file. Give the directory of the checkpoints.")
    found = [*_search(directory, _MAX_DEPTH), *_follow_pointers(directory)]
    return sorted({one.path: one for one in found}.values(), key=Found.age_key)


def leave_pointer(location: str, run: str, elsewhere: str) -> None:
    """Have `last_checkpoint(location)` find the checkpoints that the run's framework writes `elsewhere`."""
    directory, target = Directory(location), Directory(elsewhere).location
    if target != directory.location:
        content = json.dumps({"run": run, "directory": target}).encode()
        directory.write(_POINTER + hashlib.sha256(content).hexdigest()[:16], content)


def _follow_pointers(directory: Directory) -> Iterator[Found]:
    for name in directory.names():
        if name.startswith(_POINTER) and (pointer := _json_in(directory, name)) is not None:
            there = _search(Directory(pointer["directory"]), 0)
            yield from (one for one in there if one.label and one.label.run == pointer["run"])


def _search(directory: Directory, depth: int) -> Iterator[Found]:
    names = [name for name in directory.names() if not name.startswith(".") and name != "lost+found"]
    for name in [*names, *[""] * (RECORD_FILE in names)]:  # A loop may save into the directory itself.
        if _FRAMEWORKS_FOLDER.fullmatch(name):
            yield from _search(Directory(directory.path(name)), depth - 1) if depth else ()
            continue
        try:
            found = _inspect(directory, name)
        except BadZipFile:
            logger.warning(f"oomguard: passing over {directory.path(name)}, which is not a whole checkpoint.")
        except FileNotFoundError:
            pass  # A Trainer has just removed it.
        else:
            yield from filter(None, [found])


def _inspect(directory: Directory, name: str) -> Found | None:
    is_guards = _GUARDS_NAME.fullmatch(name) is not None
    if directory.has_file(name):
        file = name if is_guards or name.endswith(".ckpt") else None
    else:
        file = next(filter(directory.has_file, (f"{name}/{inner}" for inner in LABELLED_FILES)), None)
    pickled = b""
    if file is not None:
        with directory.open(file) as opened:
            pickled = pickle_in(opened)
    if (label := label_in(pickled)) is not None:
        is_resumable = label.is_resumable
    elif _TRAINERS_NAME.fullmatch(name):
        file = f"{name}/{TRAINERS_STATE_FILE}"  # The Trainer writes it last.
        is_resumable = directory.has_file(f"{name}/scheduler.pt") and _json_in(directory, file) is not None
    else:
        is_resumable = is_guards or _HAS_TRAINING_STATE in pickled
    return Found(directory.path(name), label, directory.modified(file)) if file and is_resumable else None


def _json_in(directory: Directory, name: str) -> dict[str, str] | None:
    try:
        return dict(json.loads(directory.read(name)))
    except (FileNotFoundError, json.JSONDecodeError):  # Its writer was killed.
        return None


def _refuse_several_runs(location: str, found: list[Found]) -> None:
    newest = _newest_of_each_run([(one.label, one.path) for one in found if one.label is not None])
    if len(newest) > 1:
        listed = "".join(f"\n  {path}" for path in newest)
        raise ValueError(
            f"{location} holds the checkpoints of {len(newest)} runs, so oomguard cannot tell which "
            f"to resume. The newest of each:{listed}\nPass one of these paths yourself, or move the other "
            "runs' checkpoints away, and give each job a directory of its own. Two runs that were resumed "
            "from the same checkpoint, and have both stopped, are different runs. A loop that you resume by "
            "hand stays the same run only if it restores the guard's state too."
        )


def _newest_of_each_run(found: list[tuple[Label, str]]) -> list[str]:
    """A checkpoint continues its run. But a stop begins a new one, if an older stop followed the same."""
    runs: list[list[tuple[Label, str]]] = []
    for label, path in found:
        same = [run for run in runs if run[0][0].run == label.run]
        continued = [run for run in same if any(other.name == label.after for other, _ in run)] or same
        stops = (other for run in same for other, _ in run if other.is_from_a_stop)
        forks = label.is_from_a_stop and any(other.after == label.after for other in stops)
        if continued and not forks:
            continued[-1].append((label, path))
        else:
            runs.append([(label, path)])
    return [run[-1][1] for run in runs]
