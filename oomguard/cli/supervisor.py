"""`oomguard check` runs the script as a child, and ends all its processes once it has rehearsed.

The script cannot end itself: its `finally` blocks and exit handlers would save the untrained model.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from oomguard.cli.check import NEEDS_COMMAND_FILE, RESULT_FILE, Result

_POLL_SECONDS, _CLEAN_UP_SECONDS = 0.1, 2


def supervise(command: Sequence[str], environment: Callable[[str], Mapping[str, str]]) -> int:
    """Print the result, and return the exit status. `environment` gets the folder for the result."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="oomguard-check-") as folder:
        script = subprocess.Popen(command, env=environment(folder))
        try:
            while script.poll() is None and not _read(folder).is_final:
                with suppress(subprocess.TimeoutExpired):
                    script.wait(_POLL_SECONDS)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            status = script.poll()
            _end(script)
        result = _read(folder)
        result.needs_command = Path(folder, NEEDS_COMMAND_FILE).exists()
    if not result.is_final:
        result.script_has_ended(status)
    if os.environ.get("RANK", "0") == "0" or not result.is_protected:  # Each rank of a launcher has one.
        print(f"\n{result}", flush=True)
    return 0 if result.is_protected else 1


def _read(folder: str) -> Result:
    file = Path(folder, RESULT_FILE)
    return Result(**json.loads(file.read_text())) if file.exists() else Result()


def _end(script: subprocess.Popen[bytes]) -> None:
    """The script goes first, so that it cannot take the end of its workers for an error."""
    if script.poll() is None:
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        script.wait()
        for process in descendants:
            # This one removes the others' semaphores and shared memory, and then ends by itself.
            with suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        psutil.wait_procs(descendants, _CLEAN_UP_SECONDS)  # Or its warnings would follow the table.
