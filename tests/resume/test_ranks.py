"""Other processes: a resume in a new one, and two ranks of which one runs short of host memory."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from oomguard import Guard, HostMemoryGuard, OOMGuard, last_checkpoint
from oomguard.distributed import saving, vote
from oomguard.log import logger
from tests.distributed.workers import process_group
from tests.resume import parts
from tests.resume.loops import Loop
from tests.resume.parts import Fit, Leak, Stream, limit_with_room, shuffled, squeezing

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")

WINDOW = 3


@contextmanager
def job():
    """A process group, as a launcher would describe it."""
    with process_group() as rank:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": 1}
        with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
            yield rank


def resume_alone(directory, checkpoint):
    fit = Fit(directory, accumulate_grad_batches=WINDOW)
    return {
        name: value.tolist()
        for name, value in fit.run(fit.guard(), checkpoint=checkpoint).state_dict().items()
    }


@pytest.mark.slow
def test_a_new_process_goes_on(tmp_path, on_ranks):
    fit = Fit(tmp_path, accumulate_grad_batches=WINDOW)
    checkpoint = fit.stop(squeezing(1, 4)).checkpoint

    resumed, _ = on_ranks(resume_alone, tmp_path, checkpoint)

    assert resumed == {name: value.tolist() for name, value in fit.run().state_dict().items()}


class OwnMasks(parts.Learner):
    def on_fit_start(self):
        torch.rand(self.global_rank + 1)


class Sharded(OwnMasks):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(parts.POSITIONS, 3), nn.Dropout(0.3)).double())

    def configure_model(self):
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


class SharedFit(Fit):
    def run(self, *callbacks, **options):
        strategy = ModelParallelStrategy(2, 1) if issubclass(self.module, Sharded) else DDPStrategy()
        self.options |= {"strategy": strategy, "devices": 2}
        return super().run(*callbacks, **options)


def two_at_a_time():
    return DataLoader(parts.Samples(), 2, shuffle=True)


def stop_and_resume_fit(directory, sharded):
    """An epoch is two windows of seven batches, and the stop falls inside the second."""
    with job() as rank:
        loader, leak = partial(DataLoader, parts.Samples(), shuffle=True), Leak()
        module = Sharded if sharded else OwnMasks
        fit = SharedFit(directory, loader, module, accumulate_grad_batches=7, max_epochs=2)
        fit.run()  # What a process's first run loads would take some of the room, and so move the stop.
        error = fit.stop(OOMGuard(), *[leak][:rank], guard=HostMemoryGuard(limit_with_room(13), directory))
        leak.kept.clear()
        fit.finish_and_compare(error, OOMGuard())
        return str(error), error.checkpoint


@pytest.mark.parametrize("sharded", [False, True])
def test_lightning_ranks_stop_at_the_same_batch_and_resume(tmp_path, on_ranks, sharded):
    first, second = on_ranks(stop_and_resume_fit, tmp_path / "stops", sharded)

    message, checkpoint = first
    assert first == second and "before host memory runs out on rank 1" in message
    assert list((tmp_path / "stops").iterdir()) == [Path(checkpoint)]
    saved = torch.load(Path(checkpoint, "meta.pt") if sharded else checkpoint, weights_only=True)["oomguard"]
    assert saved["reached"] and not saved["gradients"] and len(saved["ranks"]) == 2


def stop_and_resume_loop(directory, loader):
    with job() as rank:
        loop, leak = Loop(directory, loader, gradient_accumulation_steps=WINDOW), Leak()
        loop.guard_options = {"host_limit": limit_with_room(9)}
        error = loop.stop(
            {(epoch, batch, "train"): leak.keep for epoch in range(3 * rank) for batch in range(7)}
        )
        assert loop.accelerator.num_processes == 2
        leak.kept.clear()
        loop.guard_options = {}
        loop.finish_and_compare(error)
        return str(error)


@pytest.mark.parametrize("loader", [two_at_a_time, partial(DataLoader, Stream(), 2)])
def test_accelerate_ranks_stop_at_the_same_batch_and_resume(tmp_path, on_ranks, loader):
    first, second = on_ranks(stop_and_resume_loop, tmp_path / "stops", loader)

    assert first == second and "on rank 1" in first and "state is saved in" in first


def stop_without_a_checkpoint(directory, host):
    with job() as rank:
        fit, leak = SharedFit(directory, shuffled), Leak()
        trouble = leak if host else squeezing(0, 2)
        error = fit.stop(HostMemoryGuard(limit_with_room(8) if host else None), *[trouble][:rank])
        leak.kept.clear()
        torch.distributed.destroy_process_group()  # A stop for the device has broken it.
        return str(error), error.checkpoint


@pytest.mark.parametrize(
    ("host", "why"), [(True, "writing it failed on rank 0"), (False, "writing it failed")]
)
def test_every_rank_learns_why_there_is_no_checkpoint(tmp_path, on_ranks, host, why):
    (tmp_path / "file").touch()

    results = on_ranks(stop_without_a_checkpoint, tmp_path / "file" / "stops", host)

    assert all(why in message and checkpoint is None for message, checkpoint in results)


def leak_beside_a_rank_that_has_finished(directory):
    """Rank 0 has run out of batches, and waits in `join` for rank 1, which leaks."""
    with (
        job() as rank,
        mock.patch.object(vote, "VOTE_SECONDS", 0.2),
        mock.patch.object(logger, "warning") as warn,
    ):
        model, leak = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), Leak()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = Guard(model, optimizer, host_limit=limit_with_room(8), checkpoint_dir=directory)
        with model.join():
            for _ in range(2 + 14 * rank):
                guard.backward(lambda batch: model(batch).sum(), torch.ones(1, 2))
                guard.step()
                leak.keep()
        leak.kept.clear()
        return [call.args[0] for call in warn.call_args_list]


def test_ranks_with_uneven_batches_only_warn(tmp_path, on_ranks):
    first, second = on_ranks(leak_beside_a_rank_that_has_finished, tmp_path / "stops")

    assert not first and "did not come to one batch" in second[-1] and not (tmp_path / "stops").exists()


def resume_ordinary_fit(directory):
    with job():
        saver = ModelCheckpoint(directory, "{step}", every_n_train_steps=4, save_top_k=-1)
        fit = SharedFit(
            None, two_at_a_time, OwnMasks, accumulate_grad_batches=WINDOW, enable_checkpointing=True
        )
        fit.run(OOMGuard(), saver)
        fit.options["enable_checkpointing"] = False
        fit.finish_and_compare(SimpleNamespace(checkpoint=directory / "step=4.ckpt"), guard := OOMGuard())
        return guard.stats.verdict


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_lightnings_own_checkpoint_has_every_ranks_random_state(tmp_path, on_ranks):
    assert on_ranks(resume_ordinary_fit, tmp_path / "saved") == ["exact"] * 2


def resume_ordinary_loop(directory, savers):
    with job() as rank, mock.patch.object(saving, "GRACE_SECONDS", 50 if savers > 1 else 0.1):
        loop = Loop(None, two_at_a_time, gradient_accumulation_steps=WINDOW)
        save = (lambda: loop.accelerator.save_state(directory)) if rank < savers else int
        loop.run(at={(1, 4, "train"): save})
        resumed = loop.run(checkpoint=last_checkpoint(directory))
        verdict, expected = loop.guard.stats.verdict, loop.run(guarded=False)
        return verdict, torch.equal(resumed[1].weight, expected[1].weight)


@pytest.mark.parametrize(("savers", "outcome"), [(2, ("exact", True)), (1, ("inexact", False))])
def test_save_state_on_every_rank_or_on_one(tmp_path, on_ranks, savers, outcome):
    assert on_ranks(resume_ordinary_loop, tmp_path / "saved", savers) == [outcome] * 2
