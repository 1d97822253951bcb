"""Activations on the host. The step runs once on the whole batch, so every result is the same bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import oomguard
from oomguard.diagnostics import host_limits
from oomguard.tensors import users_of
from tests import emucuda, tinydevice
from tests.remedies.workloads import Workload

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]

ONLY_OFFLOAD = {"remedies": ["offload"]}
IDENTICAL = {"rtol": 0, "atol": 0}


def deep(loss=lambda model, batch: model(batch).square().mean(), blocks=12):
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2))

    model = nn.Sequential(*(block() for _ in range(blocks)))
    return Workload(model.cuda(), torch.randn(512, 8, device="cuda"), loss)


def assert_offloaded_exactly(workload, share, **options):
    guarded = workload.train(3, guard=ONLY_OFFLOAD | options, limit=workload.share(share))

    guarded.assert_same_as(workload.train(3), **IDENTICAL)
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"
    assert "3 of 3 batches offloaded" in guarded.guard.report()


def test_dropout_and_batch_norm():
    assert_offloaded_exactly(deep(), 1 / 4)


def test_beside_the_models_own_checkpointing():
    def loss(model, hidden):
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden.square().mean()

    assert_offloaded_exactly(deep(loss, blocks=24), 1 / 2)


def test_a_batch_that_cannot_be_cut():
    workload = deep(lambda model, batch: (model(batch[0])[batch[1]]).square().mean())
    workload.batch = workload.batch, torch.randint(512, (7,), device="cuda")

    assert_offloaded_exactly(workload, 1 / 6, remedies=["split", "offload"])


def test_views_with_strides_and_offsets():
    def loss(model, hidden):
        for block in model:
            hidden = block(hidden)
            hidden = hidden + (hidden[1:, ::2].T.sin() * hidden[:-1, 1::2].T).mean()
        return hidden.square().mean()

    assert_offloaded_exactly(deep(loss), 1 / 3)


def test_a_gradient_penalty():
    def loss(model, batch):
        inputs = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean()

    assert_offloaded_exactly(deep(loss), 0.9)


def bytes_to_host_once_settled(workload, share):
    trained = workload.train(0, guard=ONLY_OFFLOAD)
    with workload.share(share):
        moved = [bytes_to_host(trained, workload) for _ in range(24)]
    return min(moved[-4:]), trained


def bytes_to_host(trained, workload):
    with emucuda.counting() as counts:
        trained.guard.backward(lambda part: workload.loss(trained.model, part), workload.batch)
    trained.model.zero_grad()
    return counts["bytes_to_host"]


def test_only_as_much_leaves_as_is_missing_and_nothing_once_memory_returns():
    workload = deep(blocks=8)
    little, trained = bytes_to_host_once_settled(workload, 0.85)
    much, _ = bytes_to_host_once_settled(workload, 0.4)

    assert 0 < little < much / 2
    assert [bytes_to_host(trained, workload) for _ in range(200)][-1] == 0


def test_a_write_to_a_saved_tensor_is_still_an_error():
    def loss(model, batch):
        first = model[0](batch).exp()
        value = model[1:](first.clone()).square().mean()
        first.add_(1)
        return value

    workload = deep()
    limit, workload.loss = workload.share(1 / 3), loss

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        workload.train(1, guard=ONLY_OFFLOAD, limit=limit)


def test_a_step_that_uses_torch_func_is_paged(caplog):
    def loss(model, batch):
        return torch.func.grad(lambda hidden: hidden.sin().sum())(batch).sum() + model(batch).square().mean()

    assert_offloaded_exactly(deep(loss), 1 / 4)

    assert "the step uses torch.func" in caplog.text


@pytest.mark.parametrize(("ranks", "fits"), [(1, True), (8, False)])
def test_the_hosts_room_is_shared_between_the_ranks_and_named_when_it_is_the_limit(monkeypatch, ranks, fits):
    workload, room = deep(), 4 * 2**20  # The pool grows by 2 MiB at least.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(host_limits, "host_room", lambda *_, **__: room - emucuda.registered_bytes())

    if fits:
        return assert_offloaded_exactly(workload, 1 / 4)
    with pytest.raises(oomguard.OutOfRemedies, match="The host's memory was the limit"):
        workload.train(1, guard=ONLY_OFFLOAD, limit=workload.share(1 / 4))
    assert not emucuda.registered_bytes()


def test_the_count_of_a_storages_users_is_what_offloading_takes_it_for():
    tensor = torch.ones(4, device="cuda")
    storage, view = tensor.untyped_storage(), tensor[1:]
    assert users_of(storage) == 2
    del tensor, view
    assert users_of(storage) == 0


def test_the_split_check_may_offload_to_fit():
    model = nn.Sequential(*(nn.Linear(8, 8) if index % 2 else nn.Tanh() for index in range(1, 40))).cuda()
    batch = torch.randn(2, 512, 8, device="cuda")
    workload = Workload(model, batch, lambda model, batch: F.mse_loss(model(batch), batch))

    guarded = workload.train(2, guard={"remedies": ["split"]}, limit=workload.share(0.6))

    guarded.assert_same_as(workload.train(2), rtol=1e-5, atol=1e-7)
    assert tinydevice.failures() and guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"
