"""The split check under FSDP2, whose ranks make the same passes on rows of their own choice."""

import math

import pytest
import torch.distributed as dist
import torch.nn.functional as F

from tests.distributed.jobs import Job, assert_same
from tests.distributed.workers import process_group
from tests.runs import token_loss


def cleaning(model, batch):
    inputs, labels = batch
    if inputs.isnan().any():
        inputs = inputs.nan_to_num()
    return token_loss(model, (inputs, labels))


def damping(model, batch):
    """One bad sample halves the gradient of its whole batch, and leaves the loss as it is."""
    inputs, labels = batch
    scores = model(inputs.nan_to_num())
    if inputs.isnan().any():
        scores.register_hook(lambda gradient: gradient / 2)
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def with_one_bad_sample(loss):
    with process_group():
        job = Job("fsdp", loss=loss, batches=3, rows=32, options={"micro_batch_size": 4})
        batches = job.data()
        if dist.get_rank() == 1:
            batches[2][0][10, 0, 0] = math.nan
        expected, _ = job.run(guarded=False, batches=batches)
        result, guard = job.run(guarded=True, batches=batches)
        if guard.stats.exact:
            assert_same(result, expected)
        return guard.stats.verdict


@pytest.mark.parametrize(("loss", "verdict"), [(cleaning, "exact"), (damping, "inexact")])
def test_a_branch_that_one_sample_of_one_rank_takes_is_checked(on_ranks, loss, verdict):
    assert on_ranks(with_one_bad_sample, loss) == [verdict, verdict]
