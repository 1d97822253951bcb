"""This module puts a stop's checkpoint into its directory, and finds the one to resume from there.

A checkpoint appears whole, and replaces or deletes no other. Its label says which run wrote it, when, and how
far that run had come. The label is a line of text inside the checkpoint, so it goes wherever that is copied,
and is read without unpickling anything.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import nn

from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover
from oomguard.log import logger
from oomguard.options import directory_from, is_url
from oomguard.tensors import is_dense, sampled

LINEAGE_KEY, LABEL_KEY = "oomguard_run", "oomguard_label"
RECORD_FILE = "oomguard.pt"
TRAINERS_STATE_FILE = "trainer_state.json"

# In a folder, the label is in the guard's own file, or in that of a sharded Lightning checkpoint.
_LABELLED_FILES = (RECORD_FILE, "meta.pt")
_LABEL = re.compile(rb"oomguard label (\{[^{}]*\})")
_SAMPLED_VALUES = 4
_GUARDS_NAME = re.compile(r"oomguard-step\d+(?:-\w+)?(?:\.ckpt|\.pt)?")
_TRAINERS_NAME = re.compile(r"checkpoint-\d+(?:-\w+)?")
# Frameworks make these folders inside the directory that they are given.
_FRAMEWORKS_FOLDER = re.compile(r"checkpoints|lightning_logs|version_\d+")
_MAX_DEPTH = 3
_POINTER = ".oomguard-see-"
_HAS_TRAINING_STATE = b"lr_schedulers"  # A key that Lightning leaves out when it saves only the weights.
_ABANDONED_SECONDS = 3600
_IS_ONLY_COPY = "keep"  # A file of this name keeps a hidden folder from being removed.


class Directory:
    """This is a local path or a URL for checkpoints, which need not exist. Names are relative to it."""

    def __init__(self, location: str) -> None:
        import fsspec  # type: ignore[import-untyped]  # Here, so that importing the package does not load it.

        self.is_url = is_url(location)
        self.location = location.rstrip("/") if self.is_url else str(Path(location).absolute())
        if self.is_url:
            self._files, self._root = fsspec.core.url_to_fs(location)
            self._files.invalidate_cache()  # Another process may have written since the last listing.
        else:
            self._files, self._root = fsspec.filesystem("file"), self.location

    def path(self, name: str) -> str:
        """The name "" stands for the directory itself."""
        return f"{self.location}/{name}".rstrip("/") if self.is_url else str(Path(self.location, name))

    def names(self) -> list[str]:
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def has_file(self, name: str = "") -> bool:
        """fsspec's own `isfile` takes any error, such as a throttled request, to mean that there is none."""
        try:
            return bool(self._files.info(self._inside(name).rstrip("/") or "/")["type"] != "directory")
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read(self, name: str) -> bytes:
        return bytes(self._files.cat_file(self._inside(name)))

    def write(self, name: str, content: bytes) -> None:
        self._make_folder_for(name)
        self._files.pipe_file(self._inside(name), content)

    def open(self, name: str) -> IO[bytes]:
        file: IO[bytes] = self._files.open(self._inside(name), "rb")
        return file

    def modified(self, name: str) -> float:
        try:
            return float(self._files.modified(self._inside(name)).timestamp())
        except NotImplementedError:
            return 0.0

    def upload(self, file: Path, name: str) -> None:
        self._make_folder_for(name)
        self._files.put_file(str(file), self._inside(name))

    def download(self, folder: Path) -> None:
        for path in self._files.find(self._root):
            copy = folder / path.removeprefix(self._root).lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(path, str(copy))

    def _make_folder_for(self, name: str) -> None:
        # Those are the object stores, which have no folders, and might try to create the bucket.
        if not self._files.async_impl:
            self._files.makedirs(self._inside(name).rpartition("/")[0], exist_ok=True)

    def _inside(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name.lstrip('/')}"


@contextmanager
def local_folder(checkpoint: str) -> Iterator[str]:
    """Yield the path of a checkpoint's folder, or of a temporary copy if `checkpoint` is a URL."""
    if not is_url(checkpoint):
        yield os.path.expanduser(checkpoint)
        return
    with tempfile.TemporaryDirectory(prefix="oomguard-") as copy:
        Directory(checkpoint).download(Path(copy))
        if not os.listdir(copy):
            raise FileNotFoundError(f"There is no checkpoint at {checkpoint}.")
        yield copy


def _new_name() -> str:
    return secrets.token_hex(4)  # Jobs with the same seed must differ, and no generator may move.


@dataclass(frozen=True)
class Label:
    """This describes one checkpoint."""

    run: str
    name: str
    after: str | None  # The name of the run's last stop before this checkpoint.
    progress: str
    time: float
    is_from_a_stop: bool = True
    is_resumable: bool = True  # A framework may save a state that is half updated, as after an error.

    def entry(self) -> dict[str, str]:
        """Return what to add to the dictionary that is saved."""
        return {LABEL_KEY: f"oomguard label {json.dumps(asdict(self))}"}

    @classmethod
    def find(cls, pickled: bytes) -> Label | None:
        if (found := _LABEL.search(pickled)) is None:
            return None
        stored = json.loads(found[1])
        return cls(**{one.name: stored[one.name] for one in fields(cls) if one.name in stored})


@dataclass
class Lineage:
    """This names a run and its latest stop. A resumed run takes over both."""

    run: str = field(default_factory=_new_name)
    latest: str | None = None
    time: float = 0.0  # Of its latest checkpoint. The next machine's clock may be behind.

    def entry(self) -> dict[str, Any]:
        return {LINEAGE_KEY: asdict(self)}

    def load(self, saved: Mapping[str, Any]) -> None:
        if stored := saved.get(LINEAGE_KEY):
            self.run, self.latest, self.time = stored["run"], stored["latest"], stored.get("time", 0.0)

    def next_label(self, tick: object, model: nn.Module, is_from_a_stop: bool) -> Label:
        """The progress includes a sample of the weights, which may change while no counter does."""
        dense = (one for one in model.parameters() if not nn.parameter.is_lazy(one) and is_dense(one))
        trained = (one for one in dense if one.requires_grad and not one.is_meta)
        # One value at a time, since gathering several would take memory on the device.
        values = [[value.item() for value in sampled(one, _SAMPLED_VALUES)] for one in trained]
        progress = hashlib.sha256(repr((tick, values)).encode()).hexdigest()[:16]
        self.time = max(time.time(), self.time + 0.001)
        return Label(self.run, _new_name(), self.latest, progress, self.time, is_from_a_stop)


class Checkpoint(NamedTuple):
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


def checkpoints_in(location: str) -> list[Checkpoint]:
    """Return the whole checkpoints there, with the newest last."""
    directory = Directory(location)
    if directory.has_file():
        raise NotADirectoryError(f"{directory.location} is a file. Give the directory of the checkpoints.")
    found = [*_search(directory, _MAX_DEPTH), *_follow_pointers(directory)]
    return sorted({one.path: one for one in found}.values(), key=Checkpoint.age_key)


def leave_pointer(location: str, run: str, elsewhere: str) -> None:
    """Have `last_checkpoint(location)` find the checkpoints that the run's framework writes `elsewhere`."""
    directory, target = Directory(location), Directory(elsewhere).location
    if target != directory.location:
        content = json.dumps({"run": run, "directory": target}).encode()
        directory.write(_POINTER + hashlib.sha256(content).hexdigest()[:16], content)


def _follow_pointers(directory: Directory) -> Iterator[Checkpoint]:
    for name in directory.names():
        if name.startswith(_POINTER) and (pointer := _json_in(directory, name)) is not None:
            there = _search(Directory(pointer["directory"]), 0)
            yield from (one for one in there if one.label and one.label.run == pointer["run"])


def _search(directory: Directory, depth: int) -> Iterator[Checkpoint]:
    names = [name for name in directory.names() if not name.startswith(".") and name != "lost+found"]
    for name in [*names, *[""] * (RECORD_FILE in names)]:  # A loop may save into the directory itself.
        if _FRAMEWORKS_FOLDER.fullmatch(name):
            yield from _search(Directory(directory.path(name)), depth - 1) if depth else ()
            continue
        try:
            found = _inspect(directory, name)
        except zipfile.BadZipFile:
            logger.warning(f"oomguard: passing over {directory.path(name)}, which is not a whole checkpoint.")
        except FileNotFoundError:
            pass  # A Trainer has just removed it.
        else:
            yield from filter(None, [found])


def _inspect(directory: Directory, name: str) -> Checkpoint | None:
    is_guards = _GUARDS_NAME.fullmatch(name) is not None
    if directory.has_file(name):
        file = name if is_guards or name.endswith(".ckpt") else None
    else:
        file = next(filter(directory.has_file, (f"{name}/{inner}" for inner in _LABELLED_FILES)), None)
    pickled = b""
    if file is not None:
        with directory.open(file) as opened, zipfile.ZipFile(opened) as archive:  # Raises unless it is whole.
            pickled = b"".join(archive.read(one) for one in archive.namelist() if one.endswith("/data.pkl"))
    if (label := Label.find(pickled)) is not None:
        is_resumable = label.is_resumable
    elif _TRAINERS_NAME.fullmatch(name):
        file = f"{name}/{TRAINERS_STATE_FILE}"  # The Trainer writes it last.
        is_resumable = directory.has_file(f"{name}/scheduler.pt") and _json_in(directory, file) is not None
    else:
        is_resumable = is_guards or _HAS_TRAINING_STATE in pickled
    return (
        Checkpoint(directory.path(name), label, directory.modified(file)) if file and is_resumable else None
    )


def _json_in(directory: Directory, name: str) -> dict[str, str] | None:
    try:
        return dict(json.loads(directory.read(name)))
    except (FileNotFoundError, json.JSONDecodeError):  # Its writer was killed.
        return None


def _refuse_several_runs(location: str, found: list[Checkpoint]) -> None:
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


def file_name(step: int, ending: str) -> str:
    return f"oomguard-step{step}{ending}"


def save(contents: Any, path: Path) -> None:
    """Write with no copy in memory. A file object makes a full disk raise the system's own error."""
    with path.open("wb") as file:
        torch.save(contents, file)


class Published(NamedTuple):
    """This describes a checkpoint that has been written."""

    path: str
    remark: str | None = None  # Anything else that the error should say.


def publish(
    directory: str, name: str, label: Label, write: Callable[[Path], object], group: ControlGroup
) -> Published:
    """Have every rank `write` its share into a hidden folder, and then move that to its place.

    For a URL, that folder is in the temporary directory, where the checkpoint stays if its upload fails.
    """
    parent = tempfile.gettempdir() if is_url(directory) else directory
    hidden = group.share(Path(parent, f".oomguard-{label.name}.partial").absolute())[0]
    # Where machines do not share a disk, one rank on each creates the folder, and looks after its contents.
    keeps = group.together(lambda: group.rank == 0 and _create(hidden))
    try:
        keeps |= group.together(lambda: _create(hidden))
        group.together(lambda: write(hidden / name))
        own = hidden / name if keeps and (hidden / name).exists() else None
        group.together(partial(_flush, own, is_expected=group.rank == 0))
        move = partial(_move, own, group)
        copy = partial(_copy, own, directory, unique_name(name, label), group)
        try:
            return Published(copy() if is_url(directory) else move())
        except CannotRecover as failure:
            remark = f"It could not go to {directory}, because {failure}. Copy it there before a restart."
        with suppress(CannotRecover):  # A mounted bucket cannot rename.
            return Published(move(), remark) if is_url(directory) else Published(copy())
        keeps = False
        with suppress(OSError):
            (hidden / _IS_ONLY_COPY).touch()
        return Published(str(hidden / name), remark)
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
    chosen = group.together(lambda: _take_free_name(written) if written and group.rank == 0 else Path())
    path = group.share(chosen)[0]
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
            if written and (file.name in _LABELLED_FILES) == labelled:
                directory.upload(file, (name / file.relative_to(written)).as_posix())

    group.together(partial(send, labelled=False))
    group.together(partial(send, labelled=True))
    return Directory(location).path(name)


def _files(written: Path) -> list[Path]:
    return list(filter(Path.is_file, [written, *written.rglob("*")]))
