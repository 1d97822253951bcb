"""Sizing with CUDA's allocator statistics, against a fake of the calls that read them."""

from types import SimpleNamespace

import pytest
import torch

from oomguard.remedies import SplitLimits
from tests.remedies.simulation import Run, up_to


class Allocator:
    def __init__(self):
        self.free, self.fraction, self.retries, self.looks = 100, 1.0, 0, 0

    def memory_stats(self, device):
        self.looks += 1
        return {"num_alloc_retries": self.retries}

    def thrashing_above(self, size):
        def fits(plan):
            self.retries += plan.sizes[0] > size
            return True

        return fits


@pytest.fixture
def allocator(monkeypatch):
    fake = Allocator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_stats", fake.memory_stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (fake.free, 1000))
    held = {
        "reserved_bytes": {"all": {"current": 300, "peak": 300}},
        "allocated_bytes": {"all": {"current": 100}},
    }
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda index: held)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda index: fake.fraction)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=False, total_memory=1000)
    )
    return fake


def on_cuda(**settings):
    run = Run(**settings)
    run.device = torch.device("cuda", 0)
    return run


@pytest.mark.parametrize("limit", ["free", "fraction"])
def test_probes_wait_for_more_room(allocator, limit):
    plenty = {"free": 600, "fraction": 1.0}[limit]
    allocator.fraction = 0.3 if limit == "fraction" else 1.0
    run, blind = on_cuda(), Run()
    for each in (run, blind):
        each.batches(300, up_to(11))
    assert len(run.failures) < len(blind.failures) / 3
    setattr(allocator, limit, plenty)
    assert run.batches(10, up_to(32))[-1].sizes == (32,)


def test_thrashing_shrinks_the_parts(allocator):
    sizes = [plan.sizes[0] for plan in on_cuda().batches(600, allocator.thrashing_above(16))]
    assert set(sizes[:16]) == {32}
    assert set(sizes[64:]) == {16}
    assert allocator.looks < 600 / 10


def test_retries_with_another_cause_stop_the_shrinking(allocator):
    assert min(plan.sizes[0] for plan in on_cuda().batches(600, allocator.thrashing_above(0))) == 11


@pytest.mark.parametrize(("is_exact", "uses_hints"), [(False, True), (True, False)])
def test_no_shrinking_where_it_would_change_the_result_or_part_the_ranks(allocator, is_exact, uses_hints):
    run = on_cuda(uses_hints=uses_hints)
    run.limits = SplitLimits(is_exact)
    assert {plan.sizes for plan in run.batches(200, allocator.thrashing_above(16))} == {(32,)}
