import gc
import mmap
import pickle
import re
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from oomguard.diagnostics import processes
from oomguard.diagnostics.host_watch import HostWatch
from oomguard.diagnostics.processes import UsageEstimator, measure_holders
from tests.host.parts import MIB, Hoarder, first_stop, fresh_pages


@pytest.mark.parametrize(("per_step", "steady_steps"), [(1, 0), (4, 0), (20, 0), (4, 2000)])
def test_a_leak_is_named_and_stopped_below_the_limit(limit_with_room, lines, per_step, steady_steps):
    model, limit = Hoarder(), limit_with_room(200)
    watch = pickle.loads(pickle.dumps(HostWatch(limit, model)))
    model = watch._model
    steps = range(-steady_steps, 220 // per_step)
    diagnosis = first_stop(watch, (step >= 0 and model.keep(per_step * MIB) for step in steps))

    assert limit - 120 * MIB < measure_holders().total < limit
    assert diagnosis.cause == "leak"
    [warning] = lines()
    for text in (warning, diagnosis.text):
        assert "The growth is in the main process" in text
        assert "outputs" in text
        rate = re.search(r"grows by ([\d.]+) (.)iB a step: about \d+ steps left", text)
        assert float(rate[1]) / {"K": 1024, "M": 1}[rate[2]] == pytest.approx(per_step, rel=0.2)


def test_a_large_steady_run_is_left_alone_and_seldom_measured(limit_with_room, lines, monkeypatch):
    watch, measurements = HostWatch(limit_with_room(40), Hoarder()), []
    measure = UsageEstimator.measure
    monkeypatch.setattr(UsageEstimator, "measure", lambda self: measurements.append(1) or measure(self))
    assert first_stop(watch, (fresh_pages(MIB) for _ in range(500))) is None
    assert lines() == []
    assert 1 <= len(measurements) < 50


def test_a_run_that_starts_past_its_limit_stops_at_once():
    diagnosis = HostWatch(MIB, Hoarder()).check(0, int)
    assert diagnosis.cause == "unknown"
    assert "of 1.0 MiB" in diagnosis.text


def test_garbage_is_given_back_instead_of_stopping(limit_with_room, lines):
    def litter():
        cycle = [fresh_pages(4 * MIB)]
        cycle.append(cycle)

    watch = HostWatch(limit_with_room(150), Hoarder())
    gc.disable()
    try:
        assert first_stop(watch, (litter() for _ in range(100))) is None
    finally:
        gc.enable()
    assert lines() == []


def test_a_mapped_file_does_not_count(tmp_path):
    path = tmp_path / "shard"
    path.write_bytes(bytes(64 * MIB))
    if any(p.fstype == "tmpfs" and path.is_relative_to(p.mountpoint) for p in psutil.disk_partitions(True)):
        pytest.skip("files here are shared memory")
    before = measure_holders().total
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped.find(b"x") == -1
        assert measure_holders().total - before < 16 * MIB


class Captions:
    """Reading a string changes its reference count, so a forked worker copies the page it is on."""

    def __init__(self, count, block):
        self.captions, self.block = [f"caption {index:012}" for index in range(count)], block

    def __len__(self):
        return len(self.captions) // self.block

    def __getitem__(self, index):
        return sum(len(caption) for caption in self.captions[index * self.block : (index + 1) * self.block])


def test_growth_from_reading_strings_is_laid_to_the_workers(limit_with_room, lines):
    dataset = Captions(2_000_000, block=20_000)
    loader = DataLoader(dataset, num_workers=2, multiprocessing_context="fork")
    alone = limit_with_room(0)
    batches = iter(loader)
    next(batches)
    forked = measure_holders().total
    assert forked - alone < 100 * MIB  # The strings take 160 MiB, in each of three processes.

    limit = forked + 110 * MIB
    diagnosis = first_stop(HostWatch(limit, Hoarder()), batches, batch_bytes=1024)
    assert diagnosis.cause == "leak"
    assert measure_holders().total < limit
    [warning] = lines()
    for text in (warning, diagnosis.text):
        assert "The growth is in loader workers" in text
        assert "num_workers=2 and prefetch_factor=2 keeps up to 4 batches x 1.0 KiB = 4.0 KiB" in text


class Caching:
    def __init__(self):
        self.cache = []

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.cache.append(fresh_pages(2 * MIB))
        return index


def test_workers_that_start_late_are_watched_and_their_loader_is_found(limit_with_room):
    def steps():
        yield from range(50)
        for index in DataLoader(Caching(), num_workers=1, prefetch_factor=1):
            time.sleep(0.005)
            yield index

    limit, running = limit_with_room(300), steps()
    diagnosis = first_stop(HostWatch(limit, Hoarder()), running)
    assert measure_holders().total < limit
    assert "The growth is in loader workers" in diagnosis.text
    assert "num_workers=1 and prefetch_factor=1" in diagnosis.text


def test_shared_tensors_count_once_whether_or_not_they_are_mapped():
    before = measure_holders().shared
    tensor = torch.ones(16 * MIB, dtype=torch.uint8).share_memory_()
    assert measure_holders().shared - before == pytest.approx(16 * MIB, rel=0.1)
    with open(f"/proc/self/fd/{tensor.untyped_storage()._get_shared_fd()}", "rb"):  # As in a worker's queue.
        del tensor
        assert measure_holders().shared - before == pytest.approx(16 * MIB, rel=0.1)


def test_batches_that_are_kept_are_laid_to_shared_memory(limit_with_room):
    model = Hoarder()
    batches = iter(DataLoader(torch.ones(1, MIB // 8).expand(200, -1), num_workers=1))
    next(batches)
    watch = HostWatch(measure_holders().total + 50 * MIB + limit_with_room(0) // 25, model)
    diagnosis = first_stop(watch, map(model.outputs.append, batches))
    assert "The growth is in shared memory" in diagnosis.text


def test_without_proc_a_leak_is_stopped_by_resident_size(monkeypatch, limit_with_room):
    monkeypatch.setattr(psutil, "LINUX", False)
    model, limit = Hoarder(), limit_with_room(150)
    assert first_stop(HostWatch(limit, model), (model.keep(4 * MIB) for _ in range(50))).cause == "leak"
    assert psutil.Process().memory_info().rss < limit


def test_an_old_kernel_gives_nearly_the_same_figure(monkeypatch):
    exact = measure_holders().main
    monkeypatch.setattr(processes, "read_counters", lambda *_: {})
    assert measure_holders().main == pytest.approx(exact, rel=0.5)
