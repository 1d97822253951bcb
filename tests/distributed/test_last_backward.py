"""FSDP2 reduces on a stream of its own, and waits for that only in what it takes for the last backward."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from oomguard.distributed import internals
from tests.distributed.jobs import Job, Refusal, assert_same
from tests.distributed.workers import process_group


class Accumulating(Job):
    def _syncing(self, model, syncs):
        model.set_is_last_backward(syncs)
        self.model = model
        return torch.enable_grad()


def waits_in_a_window(refuses):
    job, waits, finalize = Accumulating("fsdp", window=3, batches=3), [], FSDPParamGroup.finalize_backward
    waited, kept = [], []

    def around(index):
        if index:
            waited.append(set(waits) == set(internals.parameter_groups(internals.sharded_modules(job.model))))
            kept.append(job.model._get_fsdp_state()._state_ctx.is_last_backward)
        waits.clear()
        return refusal(index)

    with process_group():
        expected, _ = job.run(guarded=False)
        refusal = Refusal(batch=1, n=40 if refuses else None)
        with mock.patch.object(FSDPParamGroup, "finalize_backward", lambda g: (waits.append(g), finalize(g))):
            result, guard = job.run(guarded=True, around=around)
        assert_same(result, expected)
        return waited, kept, guard.stats


@pytest.mark.any_device
@pytest.mark.parametrize("refuses", [False, True])
def test_every_guarded_backward_waits_for_its_reductions(on_ranks, refuses):
    for waited, kept, stats in on_ranks(waits_in_a_window, refuses):
        assert waited == [True, True] and kept == [False, False]
        assert stats.exact and bool(stats.ooms) == refuses
