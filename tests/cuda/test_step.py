"""Where a step on CUDA differs from one on a CPU: uncounted writes, autograd's thread, and rounding."""

import importlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from oomguard import Guard, OutOfRemedies
from oomguard.testing import memory_limit
from tests import runs

pytestmark = pytest.mark.cuda


def run_out_of_memory():
    torch.empty(2**44, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_large_buffer_that_foreach_lerp_begins_to_update_is_restored(in_backward):
    model, calls = nn.Linear(4, 4).cuda(), runs.CallLogger()
    model.register_buffer("bank", torch.zeros(2**15, device="cuda"))
    guard = Guard(model, wait=0)

    def update(*_):
        calls.append(None)
        if len(calls) > 2:
            torch._foreach_lerp_([model.bank], [torch.ones_like(model.bank)], 0.5)
        if len(calls) == 4:
            run_out_of_memory()

    def loss(batch):
        value = model(batch).square().mean()
        value.register_hook(update) if in_backward else update()
        return value

    for _ in range(4):
        guard.backward(loss, torch.randn(1, 4))

    assert guard.stats.ooms == 1 and model.bank[0] == 0.75


def test_a_teacher_that_foreach_lerp_begins_to_update_is_copied_from_the_next_batch_on():
    def train(guarded):
        torch.manual_seed(0)
        student, teacher = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda().requires_grad_(False)
        guard, calls = Guard(nn.ModuleList([student, teacher]), enabled=guarded, wait=0), runs.CallLogger()

        def loss(batch):
            calls.append(None)
            value = F.mse_loss(student(batch), teacher(batch))
            if index >= 3:
                with torch.no_grad():
                    torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 0.1)
            if guarded and len(calls) == 5:
                run_out_of_memory()
            return value

        for index in range(6):  # noqa: B007
            guard.backward(loss, torch.randn(1, 4).cuda())
        assert guard.stats.ooms == guarded
        return teacher.weight, student.weight.grad

    torch.testing.assert_close(train(guarded=True), train(guarded=False))


@pytest.mark.parametrize("write", ["teacher", "gradients"])
def test_a_foreach_write_that_each_part_would_repeat_stops_the_run(write):
    student, teacher = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda().requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), foreach=True)
    guard = Guard(nn.ModuleList([student, teacher]), micro_batch_size=4)

    @torch.no_grad()
    def average():
        torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 0.1)

    writes = {3: average if write == "teacher" else lambda: optimizer.zero_grad(set_to_none=False)}

    def loss(batch):
        writes.get(index, lambda: None)()  # No branch gives notice of it, so nothing is copied.
        return F.mse_loss(student(batch), teacher(batch))

    with pytest.raises(OutOfRemedies, match=r"changes the weights|changed the gradient"):
        for index in range(4):  # noqa: B007
            guard.backward(loss, torch.randn(16, 4))
    assert index == 3


class Doubled(torch.autograd.Function):
    """Freeing a node that is written in Python takes the interpreter's lock, and so takes longer."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_the_graph_of_a_failed_backward_pass_is_gone_when_the_retry_begins():
    model, batch = nn.ModuleList(nn.Linear(64, 64) for _ in range(8)).cuda(), torch.randn(1, 256, 64).cuda()

    def loss(hidden):
        held.append(torch.cuda.memory_allocated())
        for layer in model:
            hidden = hidden + Doubled.apply(layer(hidden))
        branch = model[0](hidden)
        if len(held) == 1:
            branch.register_hook(lambda _: run_out_of_memory())
        return (hidden + branch).square().mean()

    model[0](batch).sum().backward()  # cuBLAS takes its workspaces now.
    for _ in range(20):
        held = runs.CallLogger()
        model.zero_grad()
        Guard(model, wait=0, remedies=["split"]).backward(loss, batch)
        assert len(held) == 2 and held[1] <= held[0]


def test_run_may_be_called_from_autograds_thread():
    model, calls = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).cuda(), runs.CallLogger()
    guard = Guard(model, wait=0, remedies=["split"])

    def teacher(batch):
        calls.append(threading.get_ident())
        return run_out_of_memory() if len(calls) == 2 else model[1](batch)

    def block(batch):
        return (model[0](batch) * guard.run(teacher, batch)).tanh()

    batch = torch.randn(1, 4).cuda()
    guard.backward(lambda part: checkpoint(block, part, use_reentrant=False).mean(), batch)

    (expected,) = torch.autograd.grad((model[0](batch) * model[1](batch)).tanh().mean(), model[0].weight)
    torch.testing.assert_close(model[0].weight.grad, expected)
    assert calls[1] != calls[0] and guard.stats.ooms == 1


@pytest.mark.parametrize(("balance", "exact"), [(0.0, True), (0.01, False)])
def test_weak_coupling_in_float32_is_found_while_tf32_is_off(balance, exact):
    def loss(batch):
        scores = model(batch[0])
        use = scores.softmax(-1).mean(0).flatten() / 200  # Too long for a formula.
        return F.binary_cross_entropy_with_logits(scores, batch[1]) + balance * (use * use.log()).sum()

    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 5)).cuda()
    inputs, targets = torch.randn(32, 200, 4) + 0.5 * torch.randn(32, 1, 4), torch.rand(32, 200, 5) < 0.3
    guard = Guard(model, micro_batch_size=8)

    guard.backward(loss, (inputs, targets.float()))

    assert guard.stats.exact == exact


def test_the_diagnosis_does_not_take_torchs_workspaces_for_the_users_tensors(full_host):
    model, batch = nn.Linear(4, 4096).cuda(), torch.randn(1, 4096, 4).cuda()
    model(batch[:, :2]).sum().backward()

    with pytest.raises(OutOfRemedies, match="torch's own workspaces") as stop, memory_limit("20MiB"):
        Guard(model, wait=0).backward(lambda part: model(part).mean(), batch)

    assert "keep data and copies on the host" not in str(stop.value)


def test_cuda_graphs_stop_the_run_at_an_oom_and_not_before(caplog):
    importlib.import_module("torch._inductor.cudagraph_trees")  # As making a graph does.
    model = nn.Linear(4, 4).cuda()
    model.compile(mode="reduce-overhead")
    guard, batch = Guard(model, wait=0), torch.ones(4, 4)

    with torch.compiler.set_stance("force_eager"):  # The emulator has no graphs.
        guard.backward(lambda part: model(part).sum(), batch)
        with pytest.raises(OutOfRemedies, match="CUDA graphs"):
            guard.backward(lambda part: run_out_of_memory(), batch)

    assert len(runs.warnings_in(caplog)) == 1 and model.bias.grad.tolist() == [4] * 4
