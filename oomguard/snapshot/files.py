"""A `FileWatch` notices when a step writes a file, which is the one change that no snapshot can undo.

It sees files that Python opens, writes to handles that were open before, and, roughly, writers in native
code. It patches `open`, because an audit hook could never be removed and would slow down every `id()`.

It never cuts a file back, since another process may have written there too.
"""

from __future__ import annotations

import csv
import gc
import io
import logging
import os
import pathlib
import pkgutil
import stat
import sys
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, update_wrapper
from types import FrameType
from typing import Any, TypeVar

import psutil
import torch

from oomguard.compiling import never_compiled
from oomguard.diagnostics.processes import may_have_children
from oomguard.errors import RetryBatch
from oomguard.patching import patched

T = TypeVar("T")

# What is written below these modules and functions is a log, a cache, a lock or another process's work.
_EXEMPT_CODE = tuple(
    """logging. loguru. warnings. tqdm.utils. tensorboard. tensorboardX. torch.utils.tensorboard. wandb.
    mlflow. comet_ml. neptune. aim. dvclive. trackio. accelerate.tracking. lightning.fabric.loggers.
    lightning.pytorch.loggers. lightning_fabric.loggers. pytorch_lightning.loggers. importlib._bootstrap
    torch._dynamo.convert_frame. torch._inductor. torch.utils.cpp_extension. torch.hub. triton. numba.
    huggingface_hub. transformers.dynamic_module_utils. filelock. matplotlib.font_manager.
    tempfile._get_default_tempdir subprocess.""".split()  # noqa: SIM905
)
_EXEMPT_PATHS = ("/dev/", "/proc/", "/sys/")
_OPEN = open
_REASON = "the step writes a file"
_CSV_WRITER = type(csv.writer(io.StringIO()))
# `io.IOBase` is abstract, which makes it slow to test for. Its base in C is not.
_FILE_TYPES = (*io.IOBase.__bases__, _CSV_WRITER, csv.DictWriter, tempfile._TemporaryFileWrapper)


class _Thread(threading.local):
    calls: tuple[_Call, ...] = ()  # Those that this thread is inside, outermost first.


_thread = _Thread()
_lock = threading.RLock()  # Guards the patches, which all threads share.
_running: list[_Call] = []
_installed: list[tuple[dict[str, Any], str, _StandIn]] = []


def _after_fork() -> None:
    _thread.calls = ()  # A worker that the step starts is not the step.
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)


def could_be_file(value: object) -> bool:
    return issubclass(type(value), _FILE_TYPES)


def is_open_file(value: object) -> bool:
    """Say whether a step could write through `value` to a regular file that is already open."""
    if not could_be_file(value):
        return False
    try:
        handle = _handle(value)
        status = os.fstat(handle.fileno())
        regular = handle.writable() and stat.S_ISREG(status.st_mode)
    except Exception:  # It is closed, in memory or remote, and each kind has its own error.
        return False
    terminals = _ask_each(os.fstat, [1, 2, sys.stdout, sys.stderr])
    exempt = _name(handle).startswith(_EXEMPT_PATHS) or any(os.path.samestat(status, t) for t in terminals)
    return bool(regular and not exempt)


class FileWatch:
    """This records which files the calls of a step write, over all the attempts at one batch.

    Attributes:
        written: The name of a file that some call wrote or tried to write.
    """

    def __init__(self, open_files: Sequence[object]) -> None:
        self.written: str | None = None
        self._open_files = open_files
        self._appended: str | None = None
        self._sizes: dict[str, float] = {}  # A file that outgrows its entry holds data that a repeat adds to.
        self._opened: list[tuple[weakref.ref[Any], str, float]] = []  # Weak, so that they close as usual.
        self._native_writes, self._has_counted = 0, False

    def watching(self, may_write: bool, closely: bool = True) -> _Call:
        """Surround one call of the step. Unless it `may_write`, a write raises `RetryBatch` instead.

        Looking for writers in native code is slow. Unless `closely`, it ends once a call has shown none.
        """
        counts = not may_write and (closely or not self._has_counted or self._native_writes > 0)
        self._has_counted |= counts
        return _Call(self, may_write, counts)

    @property
    def appended(self) -> str | None:
        """The name of a file to which a call has added data that a repeat would add again.

        Read it after dropping the failed attempt's traceback. A handle that is still open counts whatever
        its mode, because the repeat may go on writing through it.
        """
        sizes = dict(self._sizes)
        for reference, path, size in self._opened:
            if (handle := reference()) is not None and not handle.closed:
                handle.flush()
                sizes[path] = min(size, sizes[path])
        return self._appended or next((path for path, size in sizes.items() if _size(path) > size), None)


class _Call:
    """This context manager watches one call of the step. It is a class because every healthy step uses it."""

    def __init__(self, watch: FileWatch, may_write: bool, counts: bool) -> None:
        self.watch, self.may_write, self._counts = watch, may_write, counts
        self.refused = self.wrote_exempt = False

    def __enter__(self) -> None:
        self.taps: list[tuple[_Tap, int, int]] = []
        self.lent: set[_Tap] = set()  # Those whose descriptors the step has asked for or used.
        with _lock:
            for value in self.watch._open_files:
                with suppress(OSError, ValueError):  # An earlier call closed it.
                    self.taps.append(_Tap.attach(_handle(value)))
            if not _running:
                _install()
            _running.append(self)
        self._written_before = _written_by_thread() if self.taps else []
        self._counters = _Counters(self.watch._native_writes > 0) if self._counts else None
        self._outer = _thread.calls
        _thread.calls = (*self._outer, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _thread.calls = self._outer
        counters = None if self.refused or self.wrote_exempt else self._counters
        wrote_natively = counters is not None and counters.show_write()
        with _lock:
            _running.remove(self)
            if not _running:
                _uninstall()
            for tap, writes, end in self.taps:
                with suppress(OSError, ValueError):  # The step closed it.
                    tap.detach()
                    if tap.writes == writes and self._wrote_round(tap, tap.moved_past(end), wrote_natively):
                        self.saw(tap.name, appended=True)
        if counters and wrote_natively:
            self.watch._native_writes += 1
            if self.watch._native_writes > 1:  # One alone may have filled a cache.
                grown = counters.grown_file(but=[tap.descriptor for tap, _, _ in self.taps])
                self.saw(grown or "a file", appended=grown is not None)
        # The step may have swallowed the refusal, or turned it into another error. Ctrl-C goes through.
        if self.refused and (kind is None or (issubclass(kind, Exception) and kind is not RetryBatch)):
            raise RetryBatch(_REASON)

    def saw(self, name: str, appended: bool = False) -> None:
        self.watch.written = self.watch.written or name
        self.refused = not self.may_write
        if appended:
            self.watch._appended = name

    def _wrote_round(self, tap: _Tap, moved: int, wrote_natively: bool) -> bool:
        """Say whether this call has moved the handle's position, without its `write`.

        A process that has inherited the handle moves it too, and the thread's count includes what it prints.
        """
        if moved <= 0:
            return False
        written = _written_by_thread()[0] - self._written_before[0] if self._written_before else None
        if tap in self.lent or not may_have_children():
            return written != 0
        # Native code may have kept the descriptor. But a child such as `tee` writes just what is printed.
        return written == moved and wrote_natively


def _announce(name: str) -> tuple[_Call, ...]:
    """Report a coming write. Raise if it must not happen, or return the calls that it counts for."""
    calls = _thread.calls
    if calls and (name.startswith(_EXEMPT_PATHS) or _in_exempt_code()):
        for call in calls:
            call.wrote_exempt = True
        return ()
    for call in calls:
        call.saw(name)
    if any(call.refused for call in calls):
        raise RetryBatch(_REASON)
    return calls


def _in_exempt_code() -> bool:
    # A replacement for stdout often copies what is printed to a log.
    printing = [getattr(getattr(s, "write", None), "__code__", None) for s in (sys.stdout, sys.stderr)]
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        where = f"{module}.{frame.f_code.co_name}"
        if where.startswith(_EXEMPT_CODE) or frame.f_code in printing:
            return True
        if where.startswith("oomguard.") and module != __name__:
            break  # The step starts here. The whole run may be inside an import, or `wandb.agent`.
        frame = frame.f_back
    return False


# The functions that a step calls to open a file, or to write to a descriptor.


class _StandIn(ABC):
    """This takes the place of the function of that name, while any call is watched."""

    def __init__(self, original: Callable[..., Any], name: str) -> None:
        update_wrapper(self, original, updated=())
        self.original, self._name = original, name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class _DescriptorWriter(_StandIn):
    """This stands in for `os.write`, and for `os.dup`, which `ndarray.tofile` calls before it writes."""

    @never_compiled
    def __call__(self, descriptor: int, /, *args: Any, **kwargs: Any) -> Any:
        for tap in {tap for call in _thread.calls for tap, _, _ in call.taps if tap.descriptor == descriptor}:
            tap.before_direct_write()
        return self.original(descriptor, *args, **kwargs)


class _Opener(_StandIn):
    """This stands in for a function that opens a file by its name."""

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        path, mode = _OPENERS[self._name](*args, **kwargs) if _thread.calls else (None, "")
        if not isinstance(path, str | bytes | os.PathLike) or not set(str(mode)) & set("wax+"):
            return self.original(*args, **kwargs)
        path = os.path.abspath(os.fsdecode(path))
        special = os.path.exists(path) and not os.path.isfile(path)  # A pipe, or a directory.
        calls = () if special else _announce(path)
        size = 0 if "w" in mode else max(_size(path), 0)
        handle = self.original(*args, **kwargs)
        for call in calls:
            if "w" in mode:  # A repeat starts the file again, so nothing in it can be doubled.
                call.watch._sizes[path] = float("inf")
            else:  # A repeat of "x" fails even on an empty file.
                call.watch._sizes.setdefault(path, -1 if "x" in mode else size)
            if isinstance(handle, io.IOBase):
                call.watch._opened.append((weakref.ref(handle), path, size))
        return handle


def _open_arguments(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> tuple[Any, Any]:
    return file, mode


def _os_open_arguments(path: Any = None, flags: int = 0, *_: Any, **__: Any) -> tuple[Any, str]:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return path, "r"
    return path, "x" if flags & os.O_EXCL else "w" if flags & os.O_TRUNC else "a"


def _torch_save_arguments(name_or_buffer: Any = None, *_: Any, **__: Any) -> tuple[Any, str]:
    return name_or_buffer, "w"


_OPENERS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "builtins:open": _open_arguments,
    "os:open": _os_open_arguments,
    "torch.serialization:_open_zipfile_writer": _torch_save_arguments,
}
_PLACES = [
    (vars(owner), attribute, name)
    for owner, attribute, name in [
        (sys.modules["builtins"], "open", "builtins:open"),
        (io, "open", "builtins:open"),
        (os, "open", "os:open"),
        (os, "write", "os:write"),
        (os, "dup", "os:dup"),
        (torch.serialization, "_open_zipfile_writer", "torch.serialization:_open_zipfile_writer"),
        # These keep their own reference to `open`. IPython's is the one that a notebook's cells call.
        (sys.modules.get("IPython.core.interactiveshell"), "io_open", "builtins:open"),
        (sys.modules.get("bz2"), "_builtin_open", "builtins:open"),
        (sys.modules.get("tarfile"), "bltn_open", "builtins:open"),
        (getattr(pathlib, "_normal_accessor", None), "open", "builtins:open"),  # Python 3.10
    ]
    if hasattr(owner, attribute)
]


@lru_cache  # The same objects on every step, or torch.compile would compile again.
def _stand_in(original: Callable[..., Any], name: str) -> _StandIn:
    return (_Opener if name in _OPENERS else _DescriptorWriter)(original, name)


def _install() -> None:
    for attributes, attribute, name in _PLACES:
        stand_in = attributes[attribute] = _stand_in(attributes.get(attribute, _OPEN), name)
        _installed.append((attributes, attribute, stand_in))


def _uninstall() -> None:
    for attributes, attribute, stand_in in _installed:
        if attributes[attribute] is stand_in:  # Otherwise the step has installed its own, which must stay.
            attributes[attribute] = stand_in.original
    _installed.clear()


# Files that were open before.


class _Tap:
    """This stands in for `write` and `fileno` on the binary layer of an open file, while a call watches it.

    A csv writer holds the text layer's own `write`, but that layer looks up the one below on every use.
    """

    def __init__(self, handle: Any, binary: Any) -> None:
        self.name, self.descriptor, self.users, self.writes = _name(handle), binary.fileno(), 0, 0
        self._handle, self._binary, self._write, self._fileno = handle, binary, binary.write, binary.fileno
        self._buffers_text = isinstance(handle, io.TextIOWrapper) and not handle.write_through
        self._write_through(True)
        self._patches = patched(binary, "write", self), patched(binary, "fileno", self._lend)
        for patch in self._patches:
            patch.__enter__()

    @classmethod
    def attach(cls, handle: Any) -> tuple[_Tap, int, int]:
        """Return the handle's tap, its count of writes so far, and where the data ends."""
        binary = handle.buffer if isinstance(handle, io.TextIOWrapper) else handle
        binary.tell()  # This raises, before anything is patched, if the file is closed.
        tap = binary.write if isinstance(binary.write, cls) else cls(handle, binary)
        tap.users += 1
        return tap, tap.writes, tap.end()

    def detach(self) -> None:
        self.users -= 1
        if not self.users:
            for patch in self._patches:
                patch.__exit__()
            self._write_through(False)

    @never_compiled
    def __call__(self, data: Any) -> Any:
        if memoryview(data).nbytes:
            self.writes += 1
            if any(call.watch._appended is None or not call.may_write for call in _thread.calls):
                for call in _announce(self.name):
                    call.saw(self.name, appended=True)
        return self._write(data)

    @never_compiled
    def _lend(self) -> int:
        descriptor: int = self._fileno()  # This raises if the file is closed.
        for call in () if _in_exempt_code() else _thread.calls:
            call.lent.add(self)
        return descriptor

    def before_direct_write(self) -> None:
        if self._binary.closed:  # Its descriptor may be another file's by now.
            return
        for call in _thread.calls:
            call.lent.discard(self)  # If the write is refused, the descriptor goes unused.
        if not self._binary.readable():  # `numpy.fromfile` calls `os.dup` too.
            _announce(self.name)
        self._lend()

    def end(self) -> int:
        position: int = self._binary.tell()
        # Reading moves the position too.
        return max(position, os.fstat(self.descriptor).st_size) if self._binary.readable() else position

    def moved_past(self, end: int) -> int:
        """Count by the position, since another process may append through a handle of its own."""
        return int(self._binary.tell() - end)

    def _write_through(self, on: bool) -> None:
        if self._buffers_text:
            # A flush would change the bytes of a gzip file.
            with patched(self._binary, "flush", lambda: None):
                self._handle.reconfigure(write_through=on)


def _handle(value: Any) -> Any:
    """Find the file object inside a csv writer or a temporary file."""
    if isinstance(value, csv.DictWriter):
        value = value.writer
    if isinstance(value, _CSV_WRITER):  # It has no attribute for its file, but holds the bound `write`.
        write = next(
            (part for part in gc.get_referents(value) if part is not _CSV_WRITER and callable(part)), 0
        )
        value = getattr(getattr(write, "__wrapped__", write), "__self__", None)
    if isinstance(value, tempfile.SpooledTemporaryFile):  # Asking it for a descriptor would move it to disk.
        value = value._file
    return value.file if isinstance(value, tempfile._TemporaryFileWrapper) else value


def _name(handle: object) -> str:
    name = getattr(handle, "name", None)
    return os.fsdecode(name) if name and isinstance(name, str | bytes | os.PathLike) else "a file"


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return -1


def _ask_each(question: Callable[[int], T], files: Sequence[Any]) -> list[T]:
    """Return the answer for each descriptor or stream that has one."""
    found = []
    for file in files:
        with suppress(AttributeError, OSError, TypeError, ValueError):
            found.append(question(file if isinstance(file, int) else file.fileno()))
    return found


# Writers in native code.


class _Counters:
    """This holds Linux's counts of what the thread has written, which include writes from native code.

    A call that also writes a log or imports a module shows nothing.
    """

    def __init__(self, finds_file: bool) -> None:
        self._excuses, self._counts = self._read_excuses(), _written_by_thread()
        self._ends = _ends_of_open_files() if finds_file else {}  # That is the slowest part.

    def show_write(self) -> bool:
        """Say whether the thread has since written to a disk, with no log or import to explain it."""
        if "mlflow" in sys.modules or "loguru" in sys.modules:  # Their logs cannot be told from results.
            return False
        grew = [now > before for now, before in zip(_written_by_thread(), self._counts, strict=False)]
        return bool(grew) and all(grew) and self._read_excuses() == self._excuses

    def grown_file(self, but: Sequence[int]) -> str | None:
        """Name a file that was open all along and has grown, as a database does. `but` lists descriptors."""
        now = _ends_of_open_files()
        grown = (file for file, end in self._ends.items() if now.get(file, end) > end)
        return next((path for descriptor, path in grown if descriptor not in but), None)

    @staticmethod
    def _read_excuses() -> list[int]:
        streams = [getattr(reference(), "stream", None) for reference in vars(logging)["_handlerList"]]
        # Libraries make dozens of handlers, nearly all for one stream.
        distinct = {id(one): one for one in (sys.stdout, sys.stderr, *streams) if one is not None}
        logs = [1, 2, *distinct.values()]
        # Not their sizes, which stay the same while this process overwrites what another has logged.
        return [len(sys.modules), *_ask_each(lambda log: os.lseek(log, 0, os.SEEK_CUR), logs)]


def _written_by_thread() -> list[int]:
    """Return "wchar", which includes terminals and sockets, and "write_bytes", which includes access times.

    A file moves both. The list is empty if the system does not count them.
    """
    with suppress(OSError), io.FileIO("/proc/thread-self/io") as file:
        return [int(line.split()[1]) for line in file.read().splitlines() if line.startswith(b"w")]
    return []


def _ends_of_open_files() -> dict[tuple[int, str], int]:
    """Find how far this process has written each file, by descriptor and path. Others may append too."""
    ends = {}
    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if file.mode != "r" and not file.path.startswith(_EXEMPT_PATHS):
                ends[file.fd, file.path] = file.position if "a" in file.mode else _size(file.path)
    return ends
