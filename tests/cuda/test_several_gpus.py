"""One model whose layers are on two GPUs, as with `device_map="auto"`."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import Guard, OutOfRemedies
from oomguard.testing import memory_limit
from tests import emucuda, runs

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("two_gpus")]


class Block(nn.Module):
    """Moves its input inside `forward`, as Accelerate's hooks do. Its dropout is as slight as LoRA's."""

    def __init__(self, device):
        super().__init__()
        self.base, self.adapter = nn.Linear(8, 8, device=device), nn.Linear(8, 8, device=device)

    def forward(self, x):
        x = x.to(self.base.weight.device)
        return self.base(x).tanh() + 0.01 * self.adapter(F.dropout(x, 0.1))


def run_out_of_memory(device):
    torch.empty(2**44, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("remedies", [["split"], ["checkpointing"]])
def test_a_retry_and_a_recomputation_draw_the_same_masks_on_the_second(remedies):
    model, batch, calls = (
        nn.Sequential(Block(0), Block(1), Block(1)).double(),
        torch.randn(1, 9, 8).double(),
        [],
    )
    reference, guard = copy.deepcopy(model), Guard(model, remedies=remedies, wait=0)
    torch.manual_seed(1)
    reference(batch).square().mean().backward()

    def failing_once(part):
        loss = model(part).square().mean()
        calls.append(None)
        return run_out_of_memory(1) if len(calls) == 1 else loss

    torch.manual_seed(1)
    guard.backward(failing_once, batch)

    torch.testing.assert_close(runs.gradients(model), runs.gradients(reference), **runs.EXACT)
    assert guard.stats.ooms == 1 and ("checkpointing" in guard.stats.remedies) == (
        "checkpointing" in remedies
    )


def test_a_teacher_outside_the_model_draws_the_same_masks_on_the_second():
    model, teacher, batch = nn.Linear(8, 8, device=0), Block(1), torch.randn(1, 9, 8, device=0)
    calls = runs.CallLogger()
    torch.manual_seed(1)
    expected = teacher(batch).detach()

    def failing_once(part):
        calls.append(teacher(part).detach())
        return run_out_of_memory(0) if len(calls) == 1 else F.mse_loss(model(part), calls[-1].to(0))

    torch.manual_seed(1)
    Guard(model, wait=0).backward(failing_once, batch)

    torch.testing.assert_close(list(calls), [expected] * 2, rtol=0, atol=0)


def wide_on_the_second():
    model = nn.ModuleList([nn.Linear(4, 8, device=0), nn.Linear(8, 4096, device=1)])
    batch = torch.randn(1, 2048, 4, device=0)

    def loss(part):
        return model[1](model[0](part).to(1)).mean()

    loss(batch[:, :2]).backward()  # cuBLAS takes its workspaces now.
    return model, loss, batch


def test_the_diagnosis_reads_the_one_that_failed(full_host):
    model, loss, batch = wide_on_the_second()

    with pytest.raises(OutOfRemedies, match="Memory on cuda:1"), memory_limit("8MiB", "cuda:1"):
        Guard(model, wait=0).backward(loss, batch)


@pytest.mark.emulated
def test_a_neighbour_on_the_second_is_waited_for():
    model, loss, batch = wide_on_the_second()
    guard, leaving = Guard(model, wait=20), threading.Timer(1.5, emucuda.hold, (0, 1))
    torch.cuda.empty_cache()
    emucuda.hold(torch.cuda.mem_get_info(1)[0] - 8 * 2**20, device=1)
    leaving.start()
    try:
        assert guard.backward(loss, batch) is not None and guard.stats.ooms
    finally:
        leaving.join()


@pytest.mark.parametrize("replicates", [False, pytest.param(True, marks=pytest.mark.hardware)])  # By NCCL.
def test_data_parallel_is_split_and_never_checkpointed(replicates, caplog):
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(3))
    model, batch, calls = nn.Sequential(*blocks).double().cuda(), torch.randn(8, 8).double().cuda(), []
    reference, wrapper = copy.deepcopy(model), nn.DataParallel(model, [0, 1])
    reference(batch).square().mean().backward()
    guard = Guard(wrapper, remedies=["checkpointing", "split"], wait=0)

    forward = wrapper if replicates else model

    def failing_once(part):
        calls.append(None)
        return run_out_of_memory(0) if len(calls) == 1 else forward(part).square().mean()

    guard.backward(failing_once, batch)

    torch.testing.assert_close(runs.gradients(model), runs.gradients(reference), **runs.EXACT)
    assert guard.stats.remedies == ("split",)
    assert sum("DataParallel" in line for line in runs.warnings_in(caplog)) == 1


def test_layers_that_move_after_the_guard_is_built_are_found():
    model = nn.ModuleList([nn.Embedding(8, 8), nn.Linear(8, 8)])
    guard = Guard(model, torch.optim.SGD(model.parameters()))
    model[1].to(1)
    tokens, targets = torch.arange(4), torch.ones(4, 8, device=1)

    def loss(part):
        return F.mse_loss(model[1](model[0](tokens).to(1)), part)

    assert guard.backward(loss, targets) == loss(targets)
