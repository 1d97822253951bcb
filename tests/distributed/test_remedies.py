"""The remedies that keep a batch whole, on two ranks of which only one is short of memory."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import oomguard
from tests import tinydevice
from tests.distributed.jobs import local, three_steps
from tests.distributed.workers import process_group
from tests.paging import jobs as paging
from tests.remedies import workloads

ON_CUDA = [pytest.mark.cuda, pytest.mark.emulated]
WORKLOADS = {
    "encoders": lambda: workloads.two_towers(rows=48, tokens=8, layers=2),
    "head": lambda: workloads.llama(hidden=16, layers=1, tokens=256),
    "activations": lambda: workloads.resnet(rows=8),
    "state": workloads.adamw,
}


def train(workload, wrap, options=None, limit=None):
    model = wrap(copy.deepcopy(workload.model))
    optimizer = workload.optimizer(model.parameters())
    batch = tuple(field.roll(dist.get_rank(), -1) for field in workload.batch)
    guard = three_steps(model, optimizer, workload.loss, batch, options, limit or nullcontext())
    return [local(parameter) for parameter in model.parameters()], guard


def compare(name, remedy, share, kind):
    def wrap(model):
        if kind != "fsdp":
            return DistributedDataParallel(model, find_unused_parameters=kind == "ddp that finds unused")
        return fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, tinydevice.DEVICE))

    with process_group() as rank:
        workload = WORKLOADS[name]()
        expected, _ = train(workload, wrap)
        limit = workload.share(share) if rank == 1 else None
        found, guard = train(workload, wrap, {"remedies": [remedy]}, limit)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if name == "head" else 1e-9)
        return guard.report().partition("\nRank")[0]


@pytest.mark.parametrize("kind", ["ddp", "ddp that finds unused"])
@pytest.mark.parametrize(
    ("name", "remedy", "share"),
    [
        ("encoders", "chunking", 1 / 4),
        ("head", "chunking", 1 / 3),
        pytest.param("activations", "offload", 1 / 2, marks=ON_CUDA),
        pytest.param("state", "offload", 2 / 5, marks=ON_CUDA),
    ],
)
def test_ddp(on_ranks, name, remedy, share, kind):
    calm, short = on_ranks(compare, name, remedy, share, kind)

    assert "no OOM was caught" in calm
    assert "Result: exact." in short and ("batches chunked" in short or "batches offloaded" in short)


@pytest.mark.cuda
@pytest.mark.emulated
def test_fsdp2_offloads_activations(on_ranks):
    assert all(
        "batches offloaded" in report for report in on_ranks(compare, "activations", "offload", 0.7, "fsdp")
    )


def why_it_stops(*arguments):
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        compare(*arguments)
    return str(stop.value)


def test_fsdp2_says_why_it_does_not_chunk(on_ranks):
    _, short = on_ranks(why_it_stops, "head", "chunking", 1 / 3, "fsdp")

    assert '"chunking" could not be used: under FSDP2' in short


@pytest.mark.cuda
@pytest.mark.emulated
def test_fsdp2_says_why_it_does_not_page(on_ranks):
    _, short = on_ranks(why_it_stops, "state", "offload", 1 / 8, "fsdp")

    assert '"offload" cannot help, because' in short and "FSDP2" in short


def larger_than_the_card(has_bucket_views):
    def train(guarded):
        with oomguard.offload() if guarded else nullcontext():
            model = DistributedDataParallel(
                copy.deepcopy(job.model).cuda(), gradient_as_bucket_view=has_bucket_views
            )
        optimizer = job.optimizer(model.parameters())
        guard, batch = oomguard.Guard(model, optimizer, wait=0), [(one + rank).cuda() for one in job.batch]
        for _ in range(3):
            guard.backward(partial(job.loss, model), batch) if guarded else job.loss(model, batch).backward()
            (guard if guarded else optimizer).step()
            optimizer.zero_grad()
        return paging.on_host(model), guard.stats.remedies

    with process_group() as rank:
        job = paging.full_training(layers=12)
        expected, _ = train(guarded=False)
        with paging.card(42 * paging.MIB) if rank == 1 else nullcontext():
            found, remedies = train(guarded=True)
        torch.testing.assert_close(found, expected, **paging.SAME)
        return remedies


@pytest.mark.cuda
@pytest.mark.emulated
@pytest.mark.parametrize("has_bucket_views", [False, True])
def test_ddp_pages_a_model_that_is_larger_than_one_ranks_card(on_ranks, has_bucket_views):
    calm, short = on_ranks(larger_than_the_card, has_bucket_views)

    assert not calm and "offload" in short
