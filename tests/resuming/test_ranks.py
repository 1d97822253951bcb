"""Other processes: a resume in a new one, and two ranks of which one runs short of host memory."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from oomguard import HostMemoryGuard, OOMGuard
from tests.distributed.workers import process_group
from tests.resuming import parts
from tests.resuming.loops import Loop
from tests.resuming.parts import Fit, Leak, Stream, limit_with_room, shuffled, squeezing

pytestmark = [pytest.mark.skipif(not psutil.LINUX, reason="reads /proc"), pytest.mark.timeout(300)]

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
        error = fit.stop(OOMGuard(), *[leak][:rank], guard=HostMemoryGuard(limit_with_room(12), directory))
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
    assert saved["gradients"] and len(saved["ranks"]) == 2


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
        return str(error), error.checkpoint


@pytest.mark.parametrize(
    ("host", "why"), [(True, "writing it failed on rank 0"), (False, "writing it failed")]
)
def test_every_rank_learns_why_there_is_no_checkpoint(tmp_path, on_ranks, host, why):
    (tmp_path / "file").touch()

    results = on_ranks(stop_without_a_checkpoint, tmp_path / "file" / "stops", host)

    assert all(why in message and checkpoint is None for message, checkpoint in results)
