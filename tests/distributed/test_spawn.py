"""Under `ddp_spawn` and `ddp_fork`, the guard in the parent ends with what its workers' copies saw."""

import copy
import os
import re
import signal
import sys
import tempfile
from multiprocessing.util import Finalize
from unittest import mock

import pytest
import torch
from torch.multiprocessing.spawn import ProcessException

from oomguard import OOMGuard
from tests import runs, tinydevice
from tests.distributed.test_frameworks import Squeeze, Synced
from tests.integrations.modules import Tagger, fit, loader, trainer_with

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forking is only safe on Linux")
forks = pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch.dict(
        os.environ, TMPDIR=str(tmp_path), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    ):
        yield
    assert not list(tmp_path.glob("oomguard-*"))


def two_workers(strategy, *callbacks):
    return trainer_with(*callbacks, devices=2, strategy=strategy, use_distributed_sampler=False)


class SpawnedSqueeze(Squeeze):
    def setup(self, trainer, module, stage):
        tinydevice.install()

    def teardown(self, trainer, module, stage):
        # A thread of gloo that frees a tensor while Python shuts down aborts the process. This runs last.
        Finalize(None, os._exit, (0,), exitpriority=-1000)


@pytest.mark.slow
def test_the_parent_gets_the_weights_and_the_counts(device):
    # Both ranks get the same batches, so the job is one process's run on them.
    module, batches, guard = Synced(), runs.padded_batches(5, 24), OOMGuard()
    expected, stats = fit(module, batches).lightning_module, guard.stats

    two_workers("ddp_spawn", guard, SpawnedSqueeze(300_000)).fit(module, loader(batches))

    runs.assert_same_weights(module, expected)
    assert stats.ooms > 0 and stats.exact and stats.remedies == ("split",) and stats.micro_batch_size < 24
    assert "Rank 1: " in guard.report() and "Rank 0: " not in guard.report()


class Failing(Tagger):
    """`fate` says what happens in the second batch of each rank."""

    def __init__(self, *fate):
        super().__init__()
        self.fate = fate

    def training_step(self, batch, batch_idx):
        fate = self.fate[self.global_rank] if batch_idx == 1 else None
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "hopeless" or (fate == "split" and len(batch[0]) > 2):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return runs.token_loss(self.network, batch)


@needs_fork
@forks
def test_the_counts_add_up_over_ranks_and_runs_and_the_worst_verdict_counts():
    original, batches = OOMGuard(on_failure="skip", wait=0, remedies=["split"]), runs.padded_batches(2, 4)
    guard = copy.deepcopy(original)

    two_workers("ddp_fork", guard).fit(Failing("split", "split"), loader(batches))
    total, first, second = map(int, re.findall(r"(\d+) OOMs? caught", guard.report()))
    assert guard.stats.ooms == total == first + second and guard.stats.exact
    two_workers("ddp_fork", guard).fit(Failing(None, "hopeless"), loader(batches))

    assert guard.stats.ooms > total and (guard.stats.skipped_batches, guard.stats.verdict) == (1, "inexact")
    assert "Result: not exact" in guard.report() and "before the checkpoint" not in guard.report()
    assert original.stats.ooms == 0


@needs_fork
@forks
@pytest.mark.parametrize(("fate", "verdict"), [("hopeless", "exact"), ("killed", "unchecked")])
def test_a_job_that_fails(fate, verdict):
    guard = OOMGuard(wait=0)

    with pytest.raises(ProcessException):
        two_workers("ddp_fork", guard).fit(Failing("split", fate), loader(runs.padded_batches(3, 4)))

    assert guard.stats.ooms > 0 and guard.stats.verdict == verdict and "did not finish" in guard.report()
