"""`FileWatch` sees the files that a step writes, and nothing else."""

import builtins
import bz2
import csv
import ctypes
import gzip
import importlib
import io
import logging
import multiprocessing
import os
import pickle
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout, suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import save

from oomguard.errors import RetryBatch
from oomguard.snapshot.files import FileWatch, is_open_file
from tests import runs

need = pytest.importorskip
either = pytest.mark.parametrize("may_write", [True, False])


def call(step, may_write, *open_files, times=1):
    watch = FileWatch(open_files)
    for _ in range(times):
        with watch.watching(may_write):
            step()
    return watch


def refused(step, *open_files, times=1):
    watch = FileWatch(open_files)
    with pytest.raises(RetryBatch, match="the step writes a file"):
        for _ in range(times):
            with watch.watching(False):
                step()
    assert watch.written
    return watch


def write(path, mode, data="row\n", opener=None):
    with (opener or open)(path, mode) as file:
        file.write(data)


def write_descriptor(path, flags):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    os.write(descriptor, b"row\n")
    os.close(descriptor)


OVERWRITERS = {
    "open": lambda path: write(path, "w"),
    "pathlib": lambda path: path.write_text("row"),
    "os.open": lambda path: write_descriptor(path, os.O_TRUNC),
    "torch": lambda path: save(torch.ones(2), path),
    "numpy": lambda path: np.save(path, np.ones(2)),
    "tofile": lambda path: np.ones(2).tofile(path),
    "pandas": lambda path: need("pandas").DataFrame({"a": [1]}).to_csv(path),
    "PIL": lambda path: need("PIL.Image").new("L", (2, 2)).save(path, "png"),
    "bz2": lambda path: write(path, "wt", opener=bz2.open),
    "header, then rows": lambda path: (write(path, "w"), write(path, "a")),
}
APPENDERS = {
    "open": lambda path: write(path, "a"),
    "exclusive": lambda path: write(path, "x"),
    "never closed": lambda path: path.open("a").write("row"),
    "os.open": lambda path: write_descriptor(path, os.O_APPEND),
    "gzip": lambda path: write(path, "at", opener=gzip.open),
    "pandas": lambda path: need("pandas").DataFrame({"a": [1]}).to_csv(path, mode="a"),
}


@pytest.mark.parametrize(("writers", "name"), [(w, name) for w in (OVERWRITERS, APPENDERS) for name in w])
def test_a_write_is_refused_in_a_micro_batch_and_noted_in_a_whole_one(tmp_path, writers, name):
    path = tmp_path / "rows.npy"
    watch = refused(lambda: writers[name](path))
    assert (watch.written, watch.appended, path.exists()) == (str(path), None, False)
    watch = call(lambda: writers[name](path), True)
    assert watch.written == str(path) and path.stat().st_size
    assert watch.appended == (str(path) if writers is APPENDERS else None)


def test_opening_to_append_adds_nothing(tmp_path):
    write(tmp_path / "old", "w")
    watch = call(lambda: [write(tmp_path / name, "a", "") for name in ("old", "new")], True)
    assert watch.written and not watch.appended


@pytest.mark.parametrize("mode", ["a", "w"])
def test_data_in_the_buffer_of_a_handle_that_stays_open_is_appended(tmp_path, mode):
    watch = FileWatch([])
    with watch.watching(True):
        file = (tmp_path / "rows").open(mode)
        file.write("row")
    assert watch.appended
    file.close()
    assert bool(watch.appended) == (mode == "a")


def test_a_scratch_file_is_not_appended():
    watch = call(lambda: write(None, "w", opener=lambda _, mode: tempfile.NamedTemporaryFile(mode)), True)  # noqa: SIM115
    assert watch.written and not watch.appended


@pytest.mark.parametrize("raised", [None, ValueError])
def test_a_step_cannot_swallow_the_refusal(tmp_path, raised):
    def step():
        with suppress(Exception):
            write(tmp_path / "rows", "w")
        if raised:
            raise raised

    refused(step)


def as_file(file):
    return file, lambda text: print(text, file=file)


def as_csv(file):
    writer = csv.writer(file, lineterminator="\n")
    return writer, lambda text: writer.writerow([text])


def as_dict_csv(file):
    writer = csv.DictWriter(file, ["a"], lineterminator="\n")
    return writer, lambda text: writer.writerow({"a": text})


@pytest.mark.parametrize("wrap", [as_file, as_csv, as_dict_csv])
@pytest.mark.parametrize("kind", ["wt", "at", "w+t", "gzip", "bz2", "tempfile"])
def test_an_open_file_gets_each_row_once(tmp_path, kind, wrap):
    opener, path = {"gzip": gzip.open, "bz2": bz2.open}.get(kind, open), tmp_path / "rows"
    if kind == "tempfile":
        file = tempfile.NamedTemporaryFile("w", dir=tmp_path, delete=False)  # noqa: SIM115
        path = file.name
    else:
        file = opener(path, kind if opener is open else "wt")
    with file:
        held, add = wrap(file)
        assert is_open_file(held)
        add("before")
        assert not call(lambda: None, False, held).written
        assert not refused(lambda: add("micro-batch"), held, file).appended
        assert call(lambda: add("whole"), True, held).appended
        assert not file.write_through and "write" not in vars(file.buffer)
    assert not is_open_file(held)
    assert not call(lambda: None, False, held).written
    with opener(path, "rt") as file:
        assert file.read() == "before\nwhole\n"


def test_watching_leaves_the_bytes_of_a_gzip_file_alone(tmp_path):
    def contents(watched):
        with gzip.open(tmp_path / "rows", "wt") as file:
            call(lambda: file.write("row\n"), True, *[file] * watched, times=3)
        return (tmp_path / "rows").read_bytes()[8:]  # The header has a time.

    assert contents(True) == contents(False)


def write_natively(descriptor):
    ctypes.CDLL(None).write(descriptor, b"b", 1)


# Each takes a handle, and the descriptor that it had before the step.
DIRECT_WRITERS = {
    "tofile": lambda file, _: np.frombuffer(b"b", "u1").tofile(file),
    "os.write": lambda _, descriptor: os.write(descriptor, b"b"),
    "native": lambda file, _: write_natively(file.fileno()),
}


@pytest.mark.parametrize("name", DIRECT_WRITERS)
@pytest.mark.parametrize("mode", ["wb", "ab", "w+b"])
def test_a_write_that_goes_round_the_handle_is_refused_or_else_appended(tmp_path, mode, name):
    is_late = name == "native" or "+" in mode
    with open(tmp_path / "rows", mode, buffering=0) as file:
        file.write(b"a")
        watch = refused(partial(DIRECT_WRITERS[name], file, file.fileno()), file)
        file.write(b"c")
    assert (bool(watch.appended), (tmp_path / "rows").read_bytes()) == (is_late, b"abc" if is_late else b"ac")


def test_numpy_may_read_an_open_file(tmp_path):
    write(tmp_path / "rows", "w")
    with open(tmp_path / "rows", "r+b") as file:
        assert not call(lambda: print(np.fromfile(file, "u1"), flush=True), False, file).written


def test_what_is_not_an_open_file(tmp_path):
    write(tmp_path / "rows", "w")
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(tmp_path / "rows") as reading,
        open(os.devnull, "w") as null,
        open(writer, "w") as pipe,
        open(tmp_path / "out", "w") as out,
        redirect_stdout(out),
        tempfile.SpooledTemporaryFile(100) as spooled,
    ):
        others = [
            spooled,
            1,
            None,
            [],
            torch.ones(1),
            io.StringIO(),
            csv.writer(io.StringIO()),
            csv.writer(out),
        ]
        assert not any(map(is_open_file, [reading, null, pipe, out, sys.stderr, sys.__stdout__, *others]))


@either
def test_logs_and_the_terminal_do_not_count(tmp_path, may_write):
    logger = logging.Logger("test")
    handlers = [logging.FileHandler(tmp_path / "a", "w"), logging.FileHandler(tmp_path / "b", delay=True)]
    for handler in handlers:
        logger.addHandler(handler)
    tqdm = need("tqdm").tqdm

    def step():
        logger.error("x" * 10_000)
        print("x" * 10_000, flush=True)
        list(tqdm(range(3)))
        print("x", file=sys.stderr)
        write(os.devnull, "w")
        (tmp_path / "a").read_text()

    with open(tmp_path / "out", "w") as out, redirect_stdout(out):
        assert not call(step, may_write, handlers[0].stream, times=4).written
    assert not call(step, may_write, times=4).written
    for handler in handlers:
        handler.close()
    assert (tmp_path / "b").stat().st_size == 8 * 10_001


@either
def test_a_copy_of_stdout_does_not_count(tmp_path, may_write):
    class Tee:
        def write(self, text):
            log.write(text)

    with open(tmp_path / "log", "w") as log, redirect_stdout(Tee()):
        assert not call(lambda: print("x" * 10_000), may_write, log, times=4).written


@either
def test_loggers_locks_and_imports_do_not_count(tmp_path, monkeypatch, may_write):
    loggers, lock = need("lightning.pytorch.loggers"), need("filelock").FileLock(tmp_path / "lock")
    both = [loggers.CSVLogger(tmp_path), loggers.TensorBoardLogger(tmp_path)]
    write(tmp_path / "writes_on_import.py", "w", "open(__file__ + '.cache', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", None)

    def step():
        tempfile.gettempdir()
        importlib.import_module("writes_on_import")
        with lock:
            for logger in both:
                logger.log_metrics({"loss": 1.0}, 0)
                logger.save()

    assert not call(step, may_write, times=4).written
    del sys.modules["writes_on_import"]
    both[1].finalize("success")


@either
def test_other_threads_do_not_count(tmp_path, may_write):
    with open(tmp_path / "held", "w") as file, ThreadPoolExecutor(1) as pool:

        def elsewhere():
            write(tmp_path / "rows", "a")
            print("row", file=file, flush=True)

        assert not call(lambda: pool.submit(elsewhere).result(), may_write, file, times=3).written
    assert (tmp_path / "held").read_text() == (tmp_path / "rows").read_text() == "row\n" * 3


def test_blocks_overlap_and_nest_and_leave_no_patch(tmp_path):
    def functions():
        return builtins.open, io.open, os.open, os.write, os.dup, torch.serialization._open_zipfile_writer

    before, entered, leave = functions(), threading.Event(), threading.Event()
    with open(tmp_path / "rows", "w") as file, ThreadPoolExecutor(1) as pool:
        other = pool.submit(call, lambda: (entered.set(), leave.wait(120)), False, file)
        entered.wait(120)
        outer = FileWatch([file])
        with outer.watching(True):
            leave.set()
            assert not other.result().written
            inner = call(lambda: file.write("row"), True, file)
        assert inner.appended and outer.appended
        assert not vars(file.buffer)
    refused(lambda: call(lambda: write(tmp_path / "new", "w"), True))
    assert functions() == before


def test_a_step_can_fork_and_pickle(tmp_path):
    with FileWatch([]).watching(False):
        child = multiprocessing.get_context("fork").Process(target=write, args=(tmp_path / "rows", "w"))
        child.start()
        child.join(120)
        pickled = pickle.dumps([open, os.open])
    assert child.exitcode == 0
    assert pickle.loads(pickled) == [open, os.open]


def test_compiling_does_not_count_and_happens_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        need("torch._inductor.codecache").write("source", "py")
        return graph

    step = torch.compile(lambda x: x.sin() + len(x), backend=backend, fullgraph=True)
    for may_write in (False, True, False):
        assert not call(lambda: step(torch.ones(2)), may_write, times=2).written
    step(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.parametrize("held", [False, True])
def test_a_compiled_step_that_writes_is_seen(tmp_path, held):
    torch.compiler.reset()
    path = str(tmp_path / "rows")

    @torch.compile(backend="eager")
    def compiled(x):
        x = x.cos()
        print("row", file=file if held else open(path, "a"))  # noqa: SIM115
        return x.sin()

    def step():
        compiled(torch.ones(2))

    with open(path, "a") as file:
        assert call(step, True, file).appended
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert call(step, True, file).appended
            refused(step, file)
    assert (tmp_path / "rows").read_text() == "row\n" * 2


@pytest.fixture
def disk(tmp_path):
    def written():
        with suppress(OSError), open("/proc/thread-self/io") as file:
            return [line for line in file if line.startswith("write_bytes")]

    before = written()
    write(tmp_path / "probe", "w")
    if written() == before or {"mlflow", "loguru"} & set(sys.modules):
        pytest.skip("needs Linux's count of the bytes that a thread writes to a disk")
    return tmp_path


def test_a_native_writer_is_seen_on_its_second_call(disk):
    save_file = need("safetensors.torch").save_file

    def step():
        save_file({"a": torch.ones(8)}, disk / "rows")

    assert not call(step, False).written
    assert not refused(step, times=2).appended


def test_a_database_that_grows_is_appended(disk):
    with closing(sqlite3.connect(disk / "rows", isolation_level=None)) as database:
        database.execute("create table rows (a)")
        watch = refused(lambda: database.execute("insert into rows values (?)", ["x" * 10_000]), times=2)
    assert watch.appended == str(disk / "rows")


def append_from_another_process(path, shared=None):
    """It writes through the `shared` handle, as if it had inherited that, or else opens the file itself."""
    redirection = "" if shared else ' >> "$1"'
    subprocess.run(["sh", "-c", f'echo "$0"{redirection}', "x" * 1000, path], stdout=shared, check=True)


@either
@pytest.mark.parametrize(("mode", "shares_offset"), [("a+", False), ("r+", False), ("a", True), ("wb", True)])
def test_another_process_may_append_to_an_open_file(disk, may_write, mode, shares_offset):
    (path := disk / "log").touch()
    with open(path, mode) as log:
        step = partial(append_from_another_process, path, log if shares_offset else None)
        assert not call(step, may_write, log, times=3).written
    assert path.stat().st_size == 3 * 1001


@contextmanager
def child_that_writes_to(log):
    """Yield a function that has the child write a line. It sends just as many bytes to ask for that."""
    command = ["sh", "-c", 'while read line; do echo "$line"; echo >&2; done']
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=subprocess.PIPE, bufsize=0
    ) as child:
        yield lambda: (child.stdin.write(b"child\n"), child.stderr.readline())


@either
@pytest.mark.parametrize("mode", ["w", "a", "wb", "w+b"])
@pytest.mark.parametrize("printed", ["", "loss\n"])
def test_a_child_may_write_through_a_handle_while_the_step_prints(tmp_path, may_write, mode, printed):
    with open(tmp_path / "log", mode) as log, child_that_writes_to(log) as have_child_write:

        def step():
            print(printed, end="", flush=True)
            have_child_write()
            subprocess.run(["echo", "child"], stdout=log, check=True)

        assert not call(step, may_write, log, times=3).written
        assert not call(have_child_write, may_write, log, times=3).written
    assert (tmp_path / "log").read_text() == "child\n" * 9


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_run_whose_child_keeps_a_log_is_split_and_loses_no_line(tmp_path, device, mode):
    model, batches, calls = runs.network(), runs.padded_batches(3, 8), runs.CallLogger()
    with open(tmp_path / "log", mode) as log, child_that_writes_to(log) as have_child_write:

        def loss(model, batch):
            print("See", log.name, flush=True)
            have_child_write()
            calls.append(None)
            return runs.token_loss(model, batch)

        guard = runs.survive_one_oom(model, batches, loss, guard=runs.ONLY_SPLIT)
    assert guard.stats.verdict == "exact"
    assert (tmp_path / "log").read_text() == "child\n" * len(calls)


@either
@pytest.mark.parametrize("name", DIRECT_WRITERS)
def test_the_steps_write_is_seen_beside_a_childs_which_stays(tmp_path, may_write, name):
    with open(tmp_path / "log", "wb") as log, child_that_writes_to(log) as have_child_write:
        watch, descriptor = FileWatch([log]), log.fileno()
        with suppress(RetryBatch), watch.watching(may_write):
            have_child_write()
            DIRECT_WRITERS[name](log, descriptor)
    is_written = may_write or name == "native"
    assert watch.written and bool(watch.appended) == is_written
    assert (tmp_path / "log").read_bytes() == b"child\n" + b"b" * is_written


@pytest.mark.parametrize("has_children", [False, True])
def test_native_code_that_has_kept_the_descriptor_is_seen(disk, monkeypatch, has_children):
    monkeypatch.setattr("oomguard.snapshot.files.may_have_children", lambda: has_children)
    with open(disk / "rows", "wb") as file:
        step = partial(write_natively, file.fileno())
        assert refused(step, file).appended
        assert has_children or call(lambda: (step(), print("loss", flush=True)), True, file).appended


def test_a_native_writer_is_not_blamed_for_what_a_child_writes_through_a_handle(disk):
    save_file = need("safetensors.torch").save_file
    with open(disk / "log", "a") as log, child_that_writes_to(log) as have_child_write:

        def step():
            save_file({"a": torch.ones(8)}, disk / "rows")
            have_child_write()

        assert not refused(step, log, times=2).appended


def test_printing_to_a_log_that_another_process_has_made_longer_does_not_count(disk):
    """Each process that a launcher starts with `> log` has an offset of its own."""
    with open(disk / "log", "w") as log, open(disk / "log", "w") as others, redirect_stdout(log):
        others.truncate(100_000)
        assert not call(lambda: print("x" * 10_000, flush=True), False, times=4).written


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_native_writer_is_not_blamed_for_a_log_that_another_process_appends_to(disk, mode):
    save_file = need("safetensors.torch").save_file

    def step():
        save_file({"a": torch.ones(8)}, disk / "rows")
        append_from_another_process(disk / "log")

    (disk / "log").touch()
    with open(disk / "log", mode):
        assert not refused(step, times=2).appended
