"""Steps that contain a collective, on two DDP ranks of which one runs out of memory."""

from contextlib import nullcontext
from functools import partial
from itertools import count, pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import oomguard
from oomguard.distributed import collectives, internals
from oomguard.distributed.internals import collectives_launched
from tests import runs, tinydevice
from tests.distributed.jobs import (
    Job,
    Refusal,
    Summed,
    SyncedNorm,
    assert_same,
    local,
    short_of_memory,
    sweep,
    three_steps,
)
from tests.distributed.workers import process_group
from tests.effort import slow_except
from tests.remedies import workloads

ON_CUDA = [pytest.mark.cuda, pytest.mark.emulated]


def gathered(rows):
    """Every rank's rows, with gradients for all. gloo's own all-gather would allocate once it has begun."""
    before = dist.get_rank() * len(rows)
    after = (dist.get_world_size() - 1) * len(rows) - before
    return Summed.apply(F.pad(rows, (0, 0, before, after)))


def gathered_loss(model, batch):
    scores = model(batch[0])
    return gathered(scores.mean(1)).var(0).sum() + scores.square().mean()


def counted_loss(model, batch):
    """A mean over the targets of all ranks, whose collective is in the forward pass alone."""
    targets = (batch[1] != -100).sum()
    dist.all_reduce(targets)
    return runs.token_loss(model, batch, reduction="sum") / targets


SYNCED = {"synced": True}
# The job, the batch that fails, and the step between the allocations that are refused.
SWEEPS = {
    "in forward alone": (Job(loss=counted_loss, batches=3), 2, 7),
    "gathered loss, end of a window": (Job(loss=gathered_loss, window=2, batches=6), 5, 7),
    "synced statistics, start of a window": (Job(network=SYNCED, window=2, batches=6), 4, 17),
    "synced statistics, bucket views, unused parameters": (
        Job(
            network=SYNCED | {"spare": True},
            wrapping={"gradient_as_bucket_view": True, "find_unused_parameters": True},
            window=2,
            batches=6,
        ),
        5,
        11,
    ),
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", slow_except(["in forward alone"], SWEEPS))
def test_whichever_allocation_is_refused(on_ranks, name):
    for outcomes in on_ranks(sweep, *SWEEPS[name]):
        assert outcomes.keys() == {"exact"} and outcomes["exact"] > 2, outcomes


def train(build, guard=None, limit=nullcontext):
    """Three steps. `build` returns the model, its loss and this rank's batch."""
    model, loss, batch = build()
    model = DistributedDataParallel(model)
    guard = three_steps(model, workloads.SGD(model.parameters()), loss, batch, guard, limit())
    return [local(tensor) for tensor in model.state_dict().values()], guard


def compare(build, share, options):
    """Rank 1 has this share of the memory that the unguarded job takes."""
    with process_group() as rank:
        expected = []
        needed = tinydevice.needed_by(lambda: expected.extend(train(build)[0]))
        found, guard = train(
            build, options, (lambda: tinydevice.free(int(share * needed))) if rank else nullcontext
        )
        assert_same(found, expected)
        return guard.stats


class GatheringTowers(workloads.TwoTowers):
    def forward(self, queries, documents):
        everyones = (
            torch.cat(dist_nn.all_gather(self.queries(queries))),
            torch.cat(dist_nn.all_gather(self.documents(documents))),
        )
        return workloads.in_batch_negatives(*everyones)


def contrastive():
    torch.manual_seed(0)
    model = GatheringTowers(layers=2).double().to(tinydevice.DEVICE)
    torch.manual_seed(dist.get_rank())
    return (
        model,
        lambda model, batch: model(*batch),
        tuple(torch.randint(20, (2, 32, 8)).to(tinydevice.DEVICE)),
    )


def deep(norm):
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()) for _ in range(6)
    )
    model = nn.Sequential(*blocks).double().to(tinydevice.DEVICE)
    torch.manual_seed(dist.get_rank())
    return (
        model,
        lambda model, rows: model(rows).square().mean(),
        torch.randn(2048, 8).double().to(tinydevice.DEVICE),
    )


@pytest.mark.parametrize(
    ("build", "share", "remedy"),
    [
        (contrastive, 0.7, "checkpointing"),
        (contrastive, 0.4, "chunking"),
        (partial(deep, SyncedNorm), 0.6, "checkpointing"),
        pytest.param(partial(deep, nn.SyncBatchNorm), 0.6, "checkpointing", marks=ON_CUDA),
        pytest.param(partial(deep, nn.SyncBatchNorm), 0.6, "offload", marks=ON_CUDA),
    ],
)
def test_a_rank_that_is_always_short_keeps_its_batches_whole(on_ranks, build, share, remedy):
    calm, short = on_ranks(compare, build, share, {"remedies": ["split", remedy]})

    assert not calm.ooms and short.ooms and short.exact and short.remedies == (remedy,)


def normalize_together_and_alone():
    with process_group() as rank:
        torch.manual_seed(0)
        rows, results = torch.randn(2, 3, 4, 5).double().cuda(), []
        for norm, batch in ((nn.SyncBatchNorm, rows[rank]), (nn.BatchNorm1d, rows.flatten(0, 1))):
            layer, batch = norm(4).double().cuda(), batch.clone().requires_grad_()
            layer(batch).exp().sum().backward()
            if norm is nn.SyncBatchNorm:
                dist.all_reduce(layer.weight.grad)
            own = batch.grad if norm is nn.SyncBatchNorm else batch.grad.chunk(2)[rank]
            results.append([own, layer.weight.grad, layer.running_mean, layer.running_var])
        assert_same(*results)


@pytest.mark.cuda
@pytest.mark.emulated
def test_the_emulator_computes_sync_batch_norm(on_ranks):
    on_ranks(normalize_together_and_alone)


def collectives_of_each_batch(guarded, failing):
    with process_group():
        counts, refusal = [], Refusal(3, 40) if failing else lambda index: nullcontext()

        def around(index):
            counts.append(collectives_launched())
            return refusal(index)

        Job(network=SYNCED, loss=gathered_loss, batches=6).run(guarded, around)
        assert not failing or refusal.fired == (dist.get_rank() == 1)
        return [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize("failing", [False, True])
def test_no_step_makes_an_extra_collective(on_ranks, failing):
    assert on_ranks(collectives_of_each_batch, True, failing) == on_ranks(
        collectives_of_each_batch, False, False
    )


def why_it_stops(job, around, kept=collectives.MAX_KEPT_BYTES):
    with (
        pytest.raises(oomguard.OutOfRemedies) as stop,
        process_group(),
        mock.patch.object(collectives, "MAX_KEPT_BYTES", kept),
    ):
        job.run(guarded=True, around=around())
    return str(stop.value)


@pytest.mark.parametrize("options", [{"remedies": ["split"]}, {"remedies": ["split"], "on_failure": "skip"}])
@pytest.mark.parametrize("free", [25_000, 60_000])  # Before the collective, and after it.
def test_it_is_neither_split_nor_skipped(on_ranks, free, options):
    job = Job(loss=gathered_loss, options=options | {"wait": 0})

    for message in on_ranks(why_it_stops, job, partial(short_of_memory, free, batches=[2])):
        assert "contains a collective" in message and "rank 1" in message


def test_a_result_too_large_to_keep_stops_the_job(on_ranks):
    for message in on_ranks(why_it_stops, Job(network=SYNCED), partial(Refusal, 2, 40), 1):
        assert "was not kept" in message


def sends_the_count_of_calls(calls, model, batch):
    dist.all_reduce(torch.tensor(float(next(calls))))
    return runs.token_loss(model, batch)


def verdict_of_a_step_that_is_not_repeatable():
    with process_group():
        job = Job(loss=partial(sends_the_count_of_calls, count()), options={"strict": False})
        return job.run(guarded=True, around=Refusal(2, 10))[1].stats


def test_a_retry_that_would_send_other_values_is_inexact(on_ranks):
    _, stats = on_ranks(verdict_of_a_step_that_is_not_repeatable)

    assert stats.verdict == "inexact" and "other values for a collective" in stats.caveats[0]


def train_on_uneven_inputs(guarded, refusal):
    job = Job(network={"buffers": True}, batches=3 + 2 * dist.get_rank())
    model = job.build()
    optimizer = runs.adamw(model.parameters())
    guard = oomguard.Guard(model, optimizer) if guarded else None
    with model.join():
        for index, batch in enumerate(job.data()):
            with refusal(index):
                guard.backward(partial(job.loss, model), batch) if guard else job.loss(
                    model, batch
                ).backward()
            (guard or optimizer).step()
            optimizer.zero_grad()
    return [local(parameter) for parameter in model.parameters()], guard


def fail_under_join(batch, allocation):
    with process_group():
        expected, _ = train_on_uneven_inputs(False, lambda index: nullcontext())
        found, guard = train_on_uneven_inputs(True, Refusal(batch, allocation))
        assert_same(found, expected)
        return guard.stats


@pytest.mark.parametrize("allocation", [3, 15])  # In forward, and in backward.
@pytest.mark.parametrize("batch", [2, 3])  # Before the other rank has run out of batches, and after.
def test_uneven_inputs_under_join(on_ranks, batch, allocation):
    _, stats = on_ranks(fail_under_join, batch, allocation)

    assert stats.ooms == 1 and stats.exact


def sends_a_count(counts, announces, model, batch):
    dist.all_reduce(torch.tensor(next(counts), device=tinydevice.DEVICE))
    loss = runs.token_loss(model, batch)
    if announces:
        dist.broadcast(loss.detach().clone(), 0)
    return loss


def retry_with_a_moved_count(gap, announces=False):
    job = Job(loss=partial(sends_a_count, count(1000, gap), announces), options={"strict": False})
    with process_group():
        expected, _ = job.run(guarded=False)
        job.loss = partial(sends_a_count, count(1000, gap), announces)
        found, guard = job.run(guarded=True, around=Refusal(2, 3))
        assert_same(found, expected)
        return guard.stats


@pytest.mark.parametrize(("gap", "verdict"), [(1, "exact"), (100, "inexact")])
def test_a_count_may_move_as_far_as_rounding_takes_it(on_ranks, gap, verdict):
    _, stats = on_ranks(retry_with_a_moved_count, gap)

    assert stats.ooms == 1 and stats.verdict == verdict


def why_a_moved_size_stops():
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        retry_with_a_moved_count(1, announces=True)
    return str(stop.value)


def test_a_count_that_may_have_announced_a_size_may_not_move(on_ranks):
    assert all("other sizes to send" in message for message in on_ranks(why_a_moved_size_stops))


def gather_into_one_tensor_in_two_attempts():
    """gloo does not have this collective, so the launch is a stand-in."""
    launches, found = [], []

    class WithoutNccl(collectives.CollectiveLog):
        def collective(self, operator, arguments, launch):
            def stand_in():
                launches.append(arguments[0].fill_(7))
                return internals.Collective(operator, arguments).finished_result()

            return super().collective(operator, arguments, stand_in)

    kept = WithoutNccl()
    with process_group() as rank, kept:
        internals.report_collectives()
        for _ in range(2):
            kept.rewind(is_whole=True, may_send_in_backward=True)
            everyones = torch.zeros(2, device="cuda")
            with kept.forward():
                dist.gather_single(torch.ones(1, device="cuda"), everyones if rank else None, dst=1)
            found.append(everyones.tolist())
    return len(launches), found, kept.caveat


@pytest.mark.cuda
@pytest.mark.emulated
def test_a_gather_into_one_tensor_is_made_once(on_ranks):
    assert on_ranks(gather_into_one_tensor_in_two_attempts) == [(1, [[n, n]] * 2, None) for n in (0, 7)]
