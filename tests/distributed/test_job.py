"""Real shortages, stops and collectives, in a plain loop on two ranks."""

import logging
import time
import traceback
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import oomguard
from oomguard.distributed import store
from oomguard.distributed.internals import collectives_launched
from oomguard.distributed.job import DistributedRanks
from oomguard.distributed.saving import CheckpointGroup
from tests import runs, tinydevice
from tests.distributed.jobs import Job, Network, assert_same, short_of_memory
from tests.distributed.workers import process_group

KINDS = ["ddp", "fsdp"]


@contextmanager
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("oomguard").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("oomguard").removeHandler(handler)


def long_batches_at_different_steps(job):
    with process_group() as rank, logged() as lines:
        batches = job.data()
        batches[2 + rank] = runs.padded_batches(1, 12, positions=300)[0]
        expected, _ = job.run(guarded=False, batches=batches)
        result, guard = job.run(guarded=True, around=short_of_memory(600_000, ranks=(0, 1)), batches=batches)
        assert_same(result, expected)
        dist.barrier()
        return guard.stats, guard.report(), lines


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_meet_long_batches_at_different_steps(on_ranks, kind, window):
    job = Job(kind, network={"buffers": kind == "ddp"}, batches=6, window=window)

    for rank, (stats, report, lines) in enumerate(on_ranks(long_batches_at_different_steps, job)):
        assert stats.ooms and stats.exact and f"Rank {1 - rank}: " in report
        assert any(line.startswith(f"oomguard (rank {rank}): out of memory") for line in lines)
        assert any("experimental" in line for line in lines) == (kind == "fsdp" and rank == 0)


def count_collectives(guarded, options):
    with process_group():
        counts = []

        def around(index):
            counts.append(collectives_launched())
            return nullcontext()

        Job(network={"buffers": True}, options=options if dist.get_rank() else {}).run(guarded, around)
        return [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_ddp_makes_no_extra_collective(on_ranks, options):
    assert on_ranks(count_collectives, True, options) == on_ranks(count_collectives, False, {})


def run_until_stopped(job, free):
    with pytest.raises(oomguard.OutOfRemedies) as stop, process_group():
        job.run(guarded=True, around=short_of_memory(free, batches=[2]))
    return str(stop.value), stop.value.diagnosis.cause, "".join(traceback.format_exception(stop.value))


@pytest.mark.parametrize("kind", KINDS)
def test_every_rank_stops_when_one_cannot_recover(on_ranks, kind):
    (first, first_cause, errors), (second, second_cause, _) = on_ranks(run_until_stopped, Job(kind), 6_000)

    assert "rank 1 cannot go on" in first and "on rank 1" in second and first_cause == second_cause
    assert "timed out" not in errors.lower()  # So it was the guard that woke rank 0.


def stop_with_no_backend_named():
    if dist.is_initialized():
        dist.destroy_process_group()
    with pytest.raises(oomguard.OutOfRemedies) as stop, process_group(backend=None):
        Job().run(guarded=True, around=short_of_memory(6_000, batches=[2]))
    return stop.value.__cause__


def test_a_stop_wakes_the_ranks_of_a_group_whose_backend_was_not_named(on_ranks):
    woken_by, _ = on_ranks(stop_with_no_backend_named)

    assert "timed out" not in str(woken_by).lower()


def seconds_waited(wait):
    with mock.patch("oomguard.engine.retry.wait_for_neighbours", return_value=False) as waiting:
        run_until_stopped(Job(options={"wait": wait}), 6_000)
    return [call.args[1] for call in waiting.call_args_list]


def test_a_rank_waits_for_memory_less_long_than_the_others_wait_for_it(on_ranks):
    _, (seconds,) = on_ranks(seconds_waited, 3600)

    assert seconds <= 30  # The group's timeout is a minute.


def summed_count(model, batch):
    scores = model(batch[0])
    dist.all_reduce(torch.ones(()))
    return scores.square().mean()


def recover(job, free):
    with process_group():
        expected, _ = job.run(guarded=False)
        result, guard = job.run(guarded=True, around=short_of_memory(free, batches=[2]))
        assert_same(result, expected)
        return guard.stats


def test_a_collective_in_the_step_is_voted_on_under_fsdp(on_ranks):
    assert all(stats.ooms for stats in on_ranks(recover, Job("fsdp", loss=summed_count, rows=16), 80_000))


def recover_as_replicas():
    with process_group():
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
        return recover(Job("fsdp", wrapping={"mesh": mesh}, rows=16), 80_000)


def test_fsdp_that_only_replicates(on_ranks):
    assert all(stats.ooms for stats in on_ranks(recover_as_replicas))


def outlive_the_store(restart):
    """As when rank 0 has exited, or `torchrun` has started the workers again on the same store."""
    with pytest.raises(ZeroDivisionError), process_group():
        ranks = DistributedRanks()
        ranks.close()
        dist.barrier()
        if restart:
            store.Board("job", ranks.rank, 2, is_for_the_job=True).set("stop", "old")
            store._current.clear()  # As in a new process.
            ranks = DistributedRanks()
            assert store.job_store().start == 1
        else:
            failing = {f"{name}.side_effect": dist.DistNetworkError for name in ("set", "check")}
            store.job_store().root = mock.Mock(**failing)
        ranks.publish("1 OOM")
        found = ranks.reason_to_stop(RuntimeError())
        ranks.close()
        dist.barrier()
        raise ZeroDivisionError  # Ends the group, with the notice in its store.
    return found


@pytest.mark.parametrize("restart", [False, True])
def test_a_lost_store_or_an_old_notice_stops_nothing(on_ranks, restart):
    assert on_ranks(outlive_the_store, restart) == [None, None]


def pass_values():
    with process_group() as rank:
        board, large = store.Board("test", rank, 2), bytes([rank]) * (9 * 2**20)
        board.post("large", large)
        board.post("nothing", None)
        found = [set(value) for value in board.collect("large", 30).values() if len(value) == len(large)]
        return (
            found,
            board.collect("nothing", 30),
            board.collect("never", 0.01),
            board.set_once("first", rank),
        )


def test_ranks_pass_values_of_any_size_and_wait_for_a_limited_time(on_ranks):
    first, second = on_ranks(pass_values)

    assert first == second and first[:3] == ([{0}, {1}], {0: None, 1: None}, {})


def save_at_earlier_places_again():
    with process_group() as rank:
        group, found = CheckpointGroup(torch.nn.Linear(1, 1)), []
        for place in ("10", "20", "10"):  # As in a run that goes back to an earlier checkpoint.
            time.sleep(0.2 * rank)
            found.append(group.gather_if_all_save({"rank": rank}, place, is_writer=rank == 0))
            dist.barrier()
        group.close()
        return found


def test_the_writer_waits_for_the_parts_at_a_place_where_it_has_saved_before(on_ranks):
    first, _ = on_ranks(save_at_earlier_places_again)

    assert first == [[{"rank": 0}, {"rank": 1}]] * 3


def weights_after(job, free):
    with process_group():
        (weights, losses), guard = job.run(guarded=True, around=short_of_memory(free, batches=[2]))
        return weights, losses, guard.stats


def test_a_rank_that_skips_a_batch_stays_consistent(on_ranks):
    job = Job(network={"buffers": True}, options={"on_failure": "skip"})

    (first, _, _), (second, losses, stats) = on_ranks(weights_after, job, 6_000)

    assert first == second and losses[2] is None and stats.skipped_batches == 1


def test_under_fsdp_all_ranks_skip(on_ranks):
    for _, losses, stats in on_ranks(weights_after, Job("fsdp", options={"on_failure": "skip"}), 6_000):
        assert losses[2] is None and losses[3] is not None and stats.skipped_batches == 1


def switch_to_bf16():
    with process_group() as rank:
        torch.manual_seed(0)
        model = DistributedDataParallel(runs.network(64).float())
        guard = oomguard.Guard(model, runs.adamw(model.parameters()), remedies=["bf16"])
        torch.manual_seed(rank)
        batches = [(inputs.float(), labels) for inputs, labels in runs.padded_batches(4, 40)]

        def step(batch):
            guard.backward(lambda part: runs.token_loss(model, part), batch)
            guard.step()
            model.zero_grad()

        step(batches[0])
        needed = tinydevice.needed_by(lambda: step(batches[1]))
        with short_of_memory(0.8 * needed)(0):
            step(batches[2]), step(batches[3])
        return [parameter.tolist() for parameter in model.parameters()], guard.stats.remedies


def test_a_rank_that_switches_to_bf16_stays_consistent(on_ranks):
    (first, _), (second, remedies) = on_ranks(switch_to_bf16)

    assert first == second and remedies == ("bf16",)


def evaluate(kind):
    with process_group():
        job = Job(kind, network={"buffers": True}, rows=64)
        model, (batch, *_) = job.build(), job.data()
        guard = oomguard.Guard(model)
        guard.backward(lambda part: runs.token_loss(model, part), batch)
        with short_of_memory(250_000)(0):
            scores = guard.run(model, batch[0])
        assert_same(scores, model(batch[0]))
        return guard.stats.ooms


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_on_one_short_rank(on_ranks, kind):
    assert on_ranks(evaluate, kind)[1] > 0


def guard_the_inner_module():
    model = DistributedDataParallel(Network())
    oomguard.Guard(model.module).backward(lambda b: runs.token_loss(model, b), runs.padded_batches(1, 2)[0])


def guard_static_graph():
    oomguard.Guard(DistributedDataParallel(Network(), static_graph=True))


def guard_tensor_parallel():
    oomguard.Guard(
        parallelize_module(torch.nn.Linear(4, 4), init_device_mesh("cpu", (2,)), ColwiseParallel())
    )


def guard_fsdp_on_an_older_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "reset_iter_state", raising=False)
        oomguard.Guard(Job("fsdp").build())


def guard_a_student_without_its_teacher():
    student, teacher = Job("fsdp").build(), Job("fsdp").build().requires_grad_(False)
    oomguard.Guard(student).backward(
        lambda x: (student(x) - teacher(x)).sum(), runs.padded_batches(1, 2)[0][0]
    )


def refusal(attempt):
    with process_group(), pytest.raises(ValueError) as refused:
        attempt()
    if attempt is guard_a_student_without_its_teacher and "on torch" in str(refused.value):
        raise refused.value  # For `on_ranks`, which then skips the test.
    return str(refused.value)


@pytest.mark.parametrize(
    ("attempt", "name"),
    [
        (guard_the_inner_module, "Build the guard from the wrapper"),
        (guard_a_student_without_its_teacher, "every sharded model"),
        (guard_static_graph, "static_graph"),
        (guard_tensor_parallel, "tensor parallelism"),
        (guard_fsdp_on_an_older_torch, "reset_iter_state"),
    ],
)
def test_what_cannot_be_protected_is_refused_by_name(on_ranks, attempt, name):
    assert all(name in message for message in on_ranks(refusal, attempt))


def fail_while_saving_buffers():
    with process_group() as rank:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        model = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        guard, batch = oomguard.Guard(model, remedies=["split"], wait=0), torch.randn(8, 8)
        if rank == 0:
            tinydevice.fail_in(0)
        guard.backward(lambda rows: model(rows).square().mean(), batch)
        return guard.stats


def test_fsdp_stays_in_step_when_one_rank_fails_before_its_first_pass(on_ranks):
    for stats in on_ranks(fail_while_saving_buffers):
        assert stats.ooms and stats.exact
