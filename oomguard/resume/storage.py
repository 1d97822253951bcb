"""Reads and writes a checkpoint directory through `fsspec`, so that it may be a local path or a URL."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from oomguard.options import is_url


class Directory:
    """This is a directory of checkpoints, which need not exist. Names are relative to it."""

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
