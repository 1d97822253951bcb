"""CUDA allocators other than torch's caching one. Each must be chosen before CUDA starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tinydevice import COMPILER

pytestmark = pytest.mark.cuda

PLUGGABLE = """
#include <dlfcn.h>
#include <new>
extern "C" void* take(long size, int, void*) {
  void* address = nullptr;
  auto cuda_malloc = (int (*)(void**, long))dlsym(RTLD_DEFAULT, "cudaMalloc");
  if (size > (24 << 20)) throw std::bad_alloc();
  return size && cuda_malloc(&address, size) ? throw std::bad_alloc() : address;
}
extern "C" void give(void* address, long, int, void*) {
  ((int (*)(void*))dlsym(RTLD_DEFAULT, "cudaFree"))(address);
}
"""
RECOVERY = """
import contextlib, torch, oomguard
{set_up}
model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1)).double().cuda()
batch, guard = torch.randn(16, 512, 4, dtype=torch.float64), oomguard.Guard(model, wait=0)
parts = [torch.autograd.grad(model(part.cuda()).mean() / 16, model[0].weight)[0] for part in batch]
with {limit}:
    for _ in range(2):
        model.zero_grad()
        guard.backward(lambda part: model(part).mean(), batch)
torch.testing.assert_close(model[0].weight.grad, sum(parts))
assert guard.stats.ooms
assert oomguard.diagnostics.device.known_room(torch.device("cuda")) > 0
assert oomguard.diagnostics.device.allocation_retries(torch.device("cuda")) >= 0
"""


def run(code, **environment):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root, env=os.environ | environment)


@pytest.mark.skipif(COMPILER is None, reason="needs a C++ compiler")
def test_a_pluggable_allocator(tmp_path):
    library = tmp_path / "allocator.so"
    subprocess.run(
        [COMPILER, "-xc++", "-shared", "-fPIC", "-o", library, "-"], input=PLUGGABLE.encode(), check=True
    )
    allocator = f"torch.cuda.memory.CUDAPluggableAllocator({str(library)!r}, 'take', 'give')"
    set_up = f"torch.cuda.memory.change_current_allocator({allocator})"

    # Its largest block is smaller than the workspace that cuBLAS takes by default on some cards.
    run(RECOVERY.format(set_up=set_up, limit="contextlib.nullcontext()"), CUBLAS_WORKSPACE_CONFIG=":4096:2")


@pytest.mark.hardware
def test_cuda_malloc_async():
    code = RECOVERY.format(set_up="", limit="oomguard.testing.memory_limit('64MiB')")

    run(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
