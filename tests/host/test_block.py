import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from traceback import walk_stack

import pytest

from oomguard import watch_host_memory
from tests.host.parts import MIB, fresh_pages

KILLED = """
import copy, os, signal, time
from oomguard import watch_host_memory
from oomguard.diagnostics.processes import measure_holders

class Row:
    def __deepcopy__(self, memo):
        return b"x" * 2**21

def build_dataset(rows):
    for _ in range(100):
        rows.append(copy.deepcopy(Row())); time.sleep(0.005)

with watch_host_memory(measure_holders().total + 200 * 2**20):
    build_dataset([])
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_process_leaves_the_line_that_was_running(tmp_path):
    script = tmp_path / "prepare.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})" + KILLED)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == -signal.SIGKILL
    assert "MiB a second" in result.stderr
    assert f"Running {script}:12 in build_dataset: rows.append(" in result.stderr
    assert 1 <= result.stderr.count("oomguard: ") <= 8


def test_a_line_in_a_library_is_traced_back_to_the_users(limit_with_room, lines):
    def grow_until_logged():
        while not any(frame.f_code.co_name == "join" for frame, _ in walk_stack(sys._current_frames()[main])):
            time.sleep(0.01)
        kept, deadline = fresh_pages(40 * MIB), time.monotonic() + 120
        while not lines() and time.monotonic() < deadline:
            time.sleep(0.01)
        del kept

    main, grower = threading.get_ident(), threading.Thread(target=grow_until_logged)
    with watch_host_memory(limit_with_room(40)):
        grower.start()
        grower.join()
    assert f"Running {__file__}:" in lines()[0]
    assert "grower.join()\n(inside " in lines()[0]


def test_a_steady_block_near_its_limit_is_quiet(limit_with_room, lines):
    with watch_host_memory(limit_with_room(30)):
        time.sleep(0.1)
    assert lines() == []


def test_the_thread_ends_with_the_block_even_on_an_error():
    def watching():
        return any(thread.name.startswith("oomguard-host") for thread in threading.enumerate())

    with pytest.raises(KeyError), watch_host_memory("12GiB"):
        assert watching()
        raise KeyError
    assert not watching()


@pytest.mark.parametrize("limit", [0, -1, "12G", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="limit="), watch_host_memory(limit):
        pass
