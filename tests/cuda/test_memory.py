import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from oomguard.diagnostics.device import in_use, known_room, release, still_works
from oomguard.diagnostics.figures import Figures, figures
from oomguard.diagnostics.neighbours import freest_devices, neighbours, wait_for_neighbours
from oomguard.diagnostics.recognise import Kind, classify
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
        assert seen.held > 0.2 * seen.gpu.total
        error = oom_of(lambda: allocate(int(0.8 * seen.gpu.total) // MIB))
        assert not wait_for_neighbours(CUDA, 1, error)
        process.stdin.close()
        assert wait_for_neighbours(CUDA, 60, error)


def test_a_leak_that_ends_the_run_is_diagnosed():
    model = nn.Linear(8, 8).to(CUDA)
    model.outputs = []
    guard = Guard(model, remedies=["split"], wait=0, checkpoint_dir=False)

    def step(batch):
        model.outputs.append(allocate(4))
        return model(batch).sum()

    with memory_limit("400MiB"), pytest.raises(OutOfRemedies, match=r"leak.*Linear\.outputs") as stop:
        for _ in range(1000):
            guard.backward(step, torch.ones(1, 8, device=CUDA))
    assert stop.value.diagnosis.cause == "leak"
