"""The real `pynvml` wrappers cannot load without a driver, so their functions are replaced one by one."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest
import torch

from oomguard.diagnostics.figures import Figures, figures
from oomguard.diagnostics.neighbours import freest_devices, neighbours, wait_for_neighbours
from tests.diagnosis.texts import GIB, REJECTED, async_oom, cuda_oom

CUDA = torch.device("cuda", 0)
RESERVED = 10


@dataclass
class Gpu:
    """An 80 GiB card. Amounts are in GiB."""

    uuid: str
    used: float = 0
    processes: dict = field(default_factory=dict)
    name: str = "H100"
    refuses: tuple = ()


class Driver:
    def __init__(self):
        self.gpus, self.instances, self.open, self.gives_bytes = [], [], 0, False

    def nvmlInit(self):
        self.open += 1

    def nvmlShutdown(self):
        self.open -= 1

    def nvmlDeviceGetCount(self):
        return len(self.gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self._allowed(self.gpus[index], "handle")

    def nvmlDeviceGetHandleByUUID(self, uuid):
        for gpu in self.gpus + self.instances:
            if gpu.uuid == uuid.decode():  # Every binding takes bytes, and only the newer ones take text.
                return self._allowed(gpu, "handle")
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetUUID(self, gpu):
        return gpu.uuid.encode() if self.gives_bytes else gpu.uuid

    def nvmlDeviceGetName(self, gpu):
        return gpu.name

    def nvmlDeviceGetMemoryInfo(self, gpu):
        used = int(self._allowed(gpu, "memory").used * GIB)
        return pynvml.c_nvmlMemory_t(total=80 * GIB, free=80 * GIB - used, used=used)

    def nvmlDeviceGetComputeRunningProcesses(self, gpu):
        processes = self._allowed(gpu, "processes").processes.items()
        return [SimpleNamespace(pid=pid, usedGpuMemory=size and int(size * GIB)) for pid, size in processes]

    def _allowed(self, gpu, what):
        assert self.open > 0
        if what in gpu.refuses:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return gpu


@pytest.fixture
def driver(monkeypatch):
    fake = Driver()
    for name in filter(lambda name: name.startswith("nvml"), vars(Driver)):
        monkeypatch.setattr(pynvml, name, getattr(fake, name))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    fake.gpus = [Gpu("GPU-aa", 50), Gpu("GPU-ab", 10), Gpu("GPU-cc", 70), Gpu("GPU-dd", 30)]
    yield fake
    assert fake.open == 0


@pytest.fixture
def gpu(driver, monkeypatch):
    """The card that this process trains on, which CUDA counts first and NVML third."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    properties = SimpleNamespace(uuid="cc", is_integrated=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: RESERVED * GIB)
    return driver.gpus[2]


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now=0.0, on_tick=lambda: None)

    def sleep(seconds):
        fake.now += seconds
        fake.on_tick()

    monkeypatch.setattr(
        "oomguard.diagnostics.neighbours.time", SimpleNamespace(monotonic=lambda: fake.now, sleep=sleep)
    )
    return fake


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [1, 3, 0]),
        ("2,3,0", [1, 2, 0]),
        ("GPU-cc,GPU-ab", [1, 0]),
        ("GPU-c,GPU-d,GPU-a,GPU-ab", [1, 0]),
        ("2, 0,9,1", [1, 0]),
        ("0,-1,1", [0]),
        ("1,1", []),
        ("", []),
    ],
)
def test_freest_devices_are_cuda_indices(driver, monkeypatch, caplog, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(expected))
    assert freest_devices(3) == expected
    assert ("found only" in caplog.text) == (len(expected) < 3)


def test_an_older_binding_gives_bytes(driver, monkeypatch):
    driver.gives_bytes = True
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-cc,GPU-ab")
    assert freest_devices(2) == [1, 0]


def test_mig_instances_are_read_and_not_their_card(driver, monkeypatch):
    driver.instances = [Gpu("MIG-x", 60), Gpu("MIG-y", 5)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-x,MIG-y")
    assert freest_devices(1) == [1]


def test_a_hidden_card_has_no_index_and_an_unreadable_one_comes_last(driver, caplog):
    driver.gpus[0].refuses, driver.gpus[1].refuses = ("handle",), ("memory",)
    assert freest_devices(3) == [2, 1, 0]
    assert "cannot read the memory of CUDA devices [0]" in caplog.text


def test_the_order_of_different_models_is_doubted_unless_it_is_that_of_the_buses(driver, monkeypatch, caplog):
    assert freest_devices(1) == [1]
    driver.gpus[1].name = "B200"
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        assert freest_devices(1) == [1] and not caplog.records
    assert freest_devices(1) == [1] and "Set CUDA_DEVICE_ORDER=PCI_BUS_ID" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_driver_is_no_error(caplog):
    assert freest_devices(2) == []
    assert "found only 0" in caplog.text


@pytest.mark.parametrize("n", [0, -1, 1.5, "2", True])
def test_a_wrong_count_is_refused(n):
    with pytest.raises(ValueError, match="1 or more"):
        freest_devices(n)


@pytest.mark.parametrize(
    ("processes", "described"),
    [
        ({os.getpid(): 11, 7: 59}, "59.0 GiB of 80.0 GiB (pid 7: 59.0 GiB)"),
        ({5: 11, 7: 59}, "59.0 GiB of 80.0 GiB (pid 7: 59.0 GiB)"),
        ({5: 20, 7: 50}, "50.0 GiB of 80.0 GiB (pid 7: 50.0 GiB)"),
        ({os.getpid(): None, 7: None}, "58.0 GiB of 80.0 GiB (pid 7: size unknown)"),
        ({os.getpid(): 11}, "58.0 GiB of 80.0 GiB (their ids are hidden from this process)"),
    ],
    ids=["host", "container", "much outside torch", "no figures", "others unlisted"],
)
def test_neighbours_are_told_from_this_process(gpu, processes, described):
    gpu.processes = processes
    assert str(neighbours(CUDA, Figures())) == described


def test_a_refused_process_list_leaves_the_total(gpu):
    gpu.refuses = ("processes",)
    assert neighbours(CUDA, Figures()).held == 58 * GIB


def test_on_unified_memory_only_listed_processes_count(gpu):
    torch.cuda.get_device_properties(0).is_integrated = True
    gpu.refuses = ("memory",)  # Its driver reports none, so only the error has figures.
    assert neighbours(CUDA, figures(cuda_oom(allocated=10, own=11))).held == 0
    assert neighbours(CUDA, figures(cuda_oom(allocated=10, own=11, processes={7: 30}))).held == 30 * GIB


def test_waits_until_the_neighbour_leaves(gpu, clock, caplog):
    gpu.used, gpu.processes = 79, {os.getpid(): 11, 7: 68}

    def leave():
        if clock.now >= 30:
            gpu.used, gpu.processes = 11, {os.getpid(): 11}

    clock.on_tick = leave
    assert wait_for_neighbours(CUDA, 120, cuda_oom())
    assert clock.now == 30
    assert len(caplog.records) == 1 and "pid 7: 68.0 GiB" in caplog.text


def test_gives_up_at_the_deadline(gpu, clock):
    gpu.used, gpu.processes = 79, {os.getpid(): 11, 7: 68}
    assert not wait_for_neighbours(CUDA, 7.25, cuda_oom())
    assert clock.now == 7.25


def test_a_spike_that_is_already_over_is_seen_in_the_error(gpu, clock):
    gpu.used, gpu.processes = 11, {os.getpid(): 11}
    assert wait_for_neighbours(CUDA, 120, cuda_oom(allocated=10, own=11, processes={7: 68}))
    assert 0 < clock.now < 1


@pytest.mark.parametrize(
    ("processes", "error", "device"),
    [
        ({5: 11}, cuda_oom(), CUDA),
        ({5: 79}, cuda_oom(allocated=10, processes={5: 79}), CUDA),
        ({5: 11, 7: 0.5}, cuda_oom(), CUDA),
        ({5: 11, 7: 68}, cuda_oom(asked=100), CUDA),
        ({5: 11, 7: 40}, cuda_oom(free=29, allocated=10, allowed=10.5), CUDA),
        ({5: 11, 7: 67}, async_oom(limit=11), CUDA),
        ({5: 11, 7: 40}, torch.OutOfMemoryError(REJECTED), CUDA),
        ({5: 11, 7: 68}, cuda_oom(), torch.device("cpu")),
    ],
    ids=[
        "alone in a container",
        "much outside torch",
        "small neighbour",
        "could never fit",
        "memory fraction",
        "async",
        "rejected",
        "cpu",
    ],
)
def test_no_wait_when_it_cannot_help(gpu, clock, caplog, processes, error, device):
    gpu.used, gpu.processes = sum(processes.values()) + 0.5, processes
    assert not wait_for_neighbours(device, 120, error)
    assert clock.now == 0 and not caplog.records
