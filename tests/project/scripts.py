"""Run a script as a user would: in a process of its own, from another folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
needs_a_real_limit = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a CPU's memory")


def python(*arguments, cwd, status=0, **environment):
    """Everything that a run printed. It must exit with this status."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)} | environment
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **merged)
    assert done.returncode == status, done.stdout
    return done.stdout
