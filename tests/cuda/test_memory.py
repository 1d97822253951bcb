import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from oomguard.diagnostics.device import in_use, known_room, release, still_works
from oomguard.diagnostics.diagnosis import Situation, diagnose
from oomguard.diagnostics.leaks import LeakWatch
from oomguard.diagnostics.neighbours import freest_devices, neighbours, wait_for_neighbours
from oomguard.diagnostics.recognise import Figures, Kind, classify, figures
from oomguard.testing import memory_limit

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
MIB = 2**20


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=CUDA)


def oom_of(action):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        action()
    return caught.value.with_traceback(None)


@contextmanager
def neighbour(share):
    """A process that holds a share of the card until its input is closed."""
    size = int(share * torch.cuda.mem_get_info(CUDA)[1])
    code = f"import sys, torch; x = torch.empty({size}, dtype=torch.uint8, device=0); print(flush=True)"
    command = [sys.executable, "-c", f"{code}; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_a_limit_gives_a_real_oom_and_is_lifted():
    with memory_limit("256MiB"):
        assert allocate(200).is_cuda
        error = oom_of(lambda: allocate(400))
        assert still_works(CUDA) and known_room(CUDA) >= 255 * MIB
    assert classify(error) is Kind.OOM
    assert figures(error).asked == 400 * MIB and figures(error).allowed is not None
    assert allocate(400).is_cuda


def test_release_empties_the_cache():
    before = in_use(CUDA)
    block = allocate(512)
    assert in_use(CUDA) >= before + 512 * MIB
    reserved = torch.cuda.memory_reserved(CUDA)
    del block
    release(CUDA)
    assert torch.cuda.memory_reserved(CUDA) < reserved


def test_freest_devices_does_not_start_cuda():
    code = "import torch, oomguard; assert oomguard.freest_devices(1); assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(__file__) + "/../..")
    count = torch.cuda.device_count()
    assert sorted(freest_devices(count)) == list(range(count))


def test_a_neighbour_is_seen_and_waited_for():
    allocate(1)
    with neighbour(0.3) as process:
        seen = neighbours(CUDA, Figures())
        assert seen.held > 0.2 * seen.card.total
        error = oom_of(lambda: allocate(int(0.8 * seen.card.total) // MIB))
        assert not wait_for_neighbours(CUDA, 1, error)
        process.stdin.close()
        assert wait_for_neighbours(CUDA, 60, error)


def test_a_leak_is_reported_and_diagnosed(caplog):
    model = nn.Linear(8, 8).to(CUDA)
    model.outputs = []
    watch = LeakWatch(model)

    def train():
        for step in range(1000):
            model.outputs.append(allocate(4))
            watch.observe(CUDA, True, step)

    with memory_limit("400MiB"):
        situation = Situation(model, [], CUDA, "forward", True, "8", 1, True, [], oom_of(train))
        diagnosis = diagnose(situation, watch)
    assert "Linear.outputs grows by 4.0 MiB" in caplog.text
    assert diagnosis.cause == "leak"
