"""The benchmark still runs. Only its counts are checked, never its times."""

import importlib

import pytest

from benchmarks.__main__ import SECTIONS, markdown
from tests.integrations.loops import fresh_accelerator


def measured(section):
    fresh_accelerator()  # Forgets other tests' settings.
    return list(importlib.import_module(f"benchmarks.{section}").measure(quick=True))


@pytest.mark.parametrize("section", sorted(set(SECTIONS) - {"ddp", "peers"}))
def test_a_section_makes_a_table(device, section):
    lines = markdown(measured(section)).splitlines()
    assert len(lines) > 3
    assert len({line.count("|") for line in lines}) == 1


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
def test_the_guard_trains_whole_batches_in_less_memory_than_they_need():
    rows = measured("whole_batches")
    least = {row["workload"]: row for row in rows if "the least" in row["method"]}
    assert float(least["AdamW"]["memory"]) < 0.4
    assert least["AdamW"]["KiB to the host"] != "0"
