"""Limits on a CPU cover the whole process, so each scenario runs in one fresh child."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from oomguard.diagnostics.device import in_use, known_room, release, still_works
from oomguard.diagnostics.diagnosis import Situation, diagnose
from oomguard.diagnostics.journal import Journal
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.diagnostics.recognise import is_oom
from oomguard.testing import memory_limit

CPU = torch.device("cpu")
MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits allocations on Linux")


@pytest.fixture(scope="module")
def in_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda scenario, *args: pool.submit(scenario, *args).result()


def mib_that_fit(chunk=1):
    held = []
    try:
        while len(held) * chunk < 1024:
            held.append(torch.empty(chunk * MIB, dtype=torch.uint8))
    except RuntimeError as error:
        assert is_oom(error)
    return len(held) * chunk


def first_use_of_threads_and_an_optimizer():
    torch.set_num_threads(8)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 62 * 62, 8))
    with memory_limit("40MiB", "cpu"):
        model(torch.ones(8, 3, 64, 64)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    torch.set_num_threads(1)
    return all(parameter.grad is not None for parameter in model.parameters())


def room_on_a_heap_full_of_holes():
    torch.empty(30 * MIB, dtype=torch.uint8)  # Freeing this makes malloc keep smaller blocks on its heap.
    blocks = [torch.empty(4 * MIB, dtype=torch.uint8) for _ in range(100)]
    del blocks[::2]
    with memory_limit("64MiB", "cpu"):
        return [mib_that_fit(chunk) for chunk in (1, 4, 20, 60, 1)]


def room_in_nested_limits():
    before, rooms = psutil.Process().rlimit(psutil.RLIMIT_DATA), []
    with memory_limit(64 * MIB, "cpu"):
        for inner in (16, 500):
            with pytest.raises(KeyError), memory_limit(inner * MIB, "cpu"):
                rooms.append(mib_that_fit())
                raise KeyError
        rooms += [mib_that_fit(), known_room(CPU) / MIB]
    assert psutil.Process().rlimit(psutil.RLIMIT_DATA) == before
    return [*rooms, mib_that_fit()]


def room_after_using_every_byte():
    held = []
    with pytest.raises(MemoryError), memory_limit(0, "cpu"):
        while len(held) < 2**16:
            held.append(bytearray(2**14))
    return mib_that_fit()


def cause_of_failure(width, tokens):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    with memory_limit("64MiB", "cpu"):
        try:
            model(torch.ones(tokens, width)).sum().backward()
        except RuntimeError as caught:
            error = caught.with_traceback(None)
        model.zero_grad()
        situation = Situation(model, [optimizer], CPU, "backward", True, "", 1, False, [], error)
        return diagnose(situation, LeakWatch(model, Journal())).cause


@linux_only
def test_thread_pools_and_imports_need_none_of_the_room(in_child):
    assert in_child(first_use_of_threads_and_an_optimizer)


@linux_only
def test_the_room_is_what_was_asked_for_whatever_malloc_has_kept(in_child):
    assert in_child(room_on_a_heap_full_of_holes) == pytest.approx([62, 62, 62, 62, 62], abs=2)


@linux_only
def test_limits_nest_and_are_lifted(in_child):
    assert in_child(room_in_nested_limits) == pytest.approx([16, 64, 64, 64, 1024], abs=3)


@linux_only
def test_a_limit_is_lifted_with_no_memory_left(in_child):
    assert in_child(room_after_using_every_byte) == 1024


@linux_only
def test_causes_under_a_real_limit(in_child):
    assert in_child(cause_of_failure, 2048, 1) == "model_too_large"
    assert in_child(cause_of_failure, 64, 50_000) == "sample_too_large"


@pytest.mark.parametrize(
    ("free", "device", "words"), [("lots", "cpu", "amount"), (-1, "cpu", "amount"), (1, "meta", '"mps" or')]
)
def test_bad_input_is_refused(free, device, words):
    with pytest.raises(ValueError, match=words), memory_limit(free, device):
        pass


def test_other_systems_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match="only on Linux"), memory_limit(MIB, "cpu"):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_absent_gpu_is_not_started():
    cuda = torch.device("cuda")
    release(cuda)
    assert still_works(cuda) and in_use(cuda) == 0 and known_room(cuda) is None
    with pytest.raises(RuntimeError, match="no cuda device"), memory_limit(MIB, cuda):
        pass


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUDA error: device-side assert triggered"])
def test_a_full_device_is_told_from_a_broken_one(monkeypatch, text):
    def fail(*args, **kwargs):
        raise RuntimeError(text)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", fail)
    monkeypatch.setattr(torch, "ones", fail)
    cuda, full = torch.device("cuda"), "out of memory" in text
    assert still_works(cuda) == full
    if full:
        release(cuda)
    else:
        with pytest.raises(RuntimeError, match="assert"):
            release(cuda)
