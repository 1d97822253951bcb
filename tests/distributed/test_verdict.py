"""Every rank has the job's verdict, since one rank's gradients end up in the weights of all."""

import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import PrefixStore

from oomguard import OOMGuard
from tests import runs, tinydevice
from tests.distributed.jobs import Job, short_of_memory
from tests.distributed.workers import launched, process_group
from tests.integrations.modules import Tagger, fit

SPLITS_ANYWAY = {"strict": False, "remedies": ["split"], "wait": 0}


def centred_loss(model, batch):
    return runs.token_loss(model, (batch[0] - batch[0].mean(0), batch[1]))


def only_rank_1_splits(asks):
    job = Job(loss=centred_loss, rows=24, options=SPLITS_ANYWAY)
    with process_group():
        (expected, _), _ = job.run(guarded=False)
        (found, _), guard = job.run(guarded=True, around=short_of_memory(200_000, batches=[3]))
        answer = {
            "stats": lambda: guard.stats.verdict == "inexact" and "split_differs" in guard.stats.caveat_codes,
            "report": lambda: "Result: not exact" in guard.report().partition("Rank ")[0],
            "state": lambda: [one["level"] for one in guard.state_dict()["stats"]["caveats"]] == ["inexact"],
        }[asks]()
        is_off = not torch.allclose(torch.tensor(found[0]), torch.tensor(expected[0]))
        return answer, is_off, bool(guard.stats.ooms), job.run(guarded=True)[1].stats.verdict


@pytest.mark.parametrize("asks", ["stats", "report", "state"])
def test_all_ranks_are_inexact_if_one_is_and_the_next_run_starts_afresh(on_ranks, asks):
    assert on_ranks(only_rank_1_splits, asks) == [(True, True, False, "exact"), (True, True, True, "exact")]


class Centred(Tagger):
    def training_step(self, batch, batch_idx):
        is_short = self.global_rank == 1 and batch_idx == 2
        with tinydevice.free(200_000) if is_short and len(batch[0]) == 24 else nullcontext():
            return centred_loss(self.network, batch)


def verdict_in_lightnings_checkpoint(path):
    with launched():
        guard = OOMGuard(**SPLITS_ANYWAY)
        trainer = fit(Centred(), runs.padded_batches(8, 24), guard, strategy="ddp", devices=2)
        trainer.save_checkpoint(path)
        stored = torch.load(path, weights_only=True)["callbacks"]["OOMGuard"]["stats"]
        return bool(guard.stats.ooms), guard.stats.verdict, [one["level"] for one in stored["caveats"]]


def test_the_checkpoint_that_rank_0_writes_has_it(on_ranks, tmp_path):
    found = on_ranks(verdict_in_lightnings_checkpoint, tmp_path / "last.ckpt")

    assert found == [(False, "inexact", ["inexact"]), (True, "inexact", ["inexact"])]


def uses_of_the_store_in_healthy_steps():
    callers, counts = [], []

    def noting(store, name):
        callers.append(threading.current_thread())
        return object.__getattribute__(store, name)

    def around(index):
        counts.append(callers.count(threading.current_thread()))
        return nullcontext()

    with process_group(), mock.patch.object(PrefixStore, "__getattribute__", noting):
        Job().run(guarded=True, around=around)
        dist.barrier()
    return counts


def test_a_healthy_step_asks_the_store_nothing(on_ranks):
    for counts in on_ranks(uses_of_the_store_in_healthy_steps):
        assert counts[0] and len(set(counts[1:])) == 1  # The first batch gives the run its name.
