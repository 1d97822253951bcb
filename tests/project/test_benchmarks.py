"""The benchmark still runs. Only its counts are checked, never its times."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import SECTIONS
from benchmarks.tables import markdown
from tests.effort import slow_except
from tests.integrations.loops import fresh_accelerator


def measured(section):
    fresh_accelerator()  # Forgets other tests' settings.
    return list(importlib.import_module(f"benchmarks.{section}").measure(quick=True))


@pytest.mark.parametrize("section", slow_except(["optimizers"], sorted(set(SECTIONS) - {"ddp", "peers"})))
def test_a_section_makes_a_table(device, section):
    lines = markdown(measured(section)).splitlines()
    assert len(lines) > 3
    assert len({line.count("|") for line in lines}) == 1


@pytest.mark.slow
def test_a_healthy_ddp_step_has_no_extra_collective():
    for row in measured("ddp"):
        assert row["with"] == row["collectives without"] > 0


def test_the_peers_are_told_apart_from_an_exact_run(device):
    cells = dict(map(dict.values, measured("peers")))
    error, samples, _ = cells["oomguard"].split("; ")
    assert float(error) < 1e-9
    assert samples == "0 / 0"
    assert float(cells["Accelerate `find_executable_batch_size`"].split("; ")[0]) > 1e-4


@pytest.mark.cuda
@pytest.mark.emulated
def test_the_guard_adds_no_more_waits_than_it_may():
    for row in measured("waits"):
        assert row["waits added"] <= row["allowed"], row


@pytest.mark.cuda
@pytest.mark.emulated
def test_paging_moves_little_more_than_is_missing():
    for row in measured("traffic"):
        assert row["same weights"] == "yes"
        assert row["method"] != "`offload()`" or float(row["out / missing"]) < 1.2


@pytest.mark.cuda
@pytest.mark.emulated
def test_the_page_for_a_gpu_goes_on_past_a_failure(tmp_path):
    page = tmp_path / "page.md"
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--output", page, "missing", "pool"]

    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])

    assert result.returncode == 1 and "**Failed:**" in page.read_text()
    assert "| cuBLAS, float32 | yes |" in page.read_text()
