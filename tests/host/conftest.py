import gc
import logging
import os

import psutil
import pytest

from oomguard.diagnostics import host_limits
from oomguard.diagnostics.processes import give_back, measure_holders
from tests.host.parts import MIB, CgroupTree


def pytest_runtest_setup():
    if not psutil.LINUX:
        pytest.skip("reads /proc")


@pytest.fixture
def limit_with_room():
    """A limit that leaves this process some MiB more than it holds now."""

    def limit(room):
        give_back(room=2**40)
        return measure_holders().total + room * MIB

    return limit


@pytest.fixture
def lines(caplog):
    gc.collect()  # The guard of an earlier test logs its report when it is freed.
    caplog.set_level(logging.INFO, "oomguard")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "oomguard"]


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Cgroups made of plain files, in place of the machine's, and no Ray or Slurm."""
    tree = CgroupTree(tmp_path)
    monkeypatch.setattr(host_limits, "PROC", tmp_path)
    for name in [name for name in os.environ if name.startswith(("RAY_", "SLURM_", "LOCAL_WORLD_SIZE"))]:
        monkeypatch.delenv(name)
    return tree
