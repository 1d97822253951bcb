"""A guard cuts along `batch_dim`, and stops for a batch that it cannot cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.runs import (
    network,
    padded_batches,
    train,
)

pytestmark = pytest.mark.any_device


def test_time_major_inference_is_refused_without_batch_dim():
    model, inputs = nn.GRU(3, 4).double(), torch.randn(9, 6, 3, dtype=torch.float64)

    def along(dim):
        return lambda part: model(part.transpose(0, dim))[0].transpose(0, dim)

    with pytest.raises(OutOfRemedies, match="batch_dim=1"):
        Guard(model, micro_batch_size=4).run(along(0), inputs)

    torch.testing.assert_close(
        Guard(model, micro_batch_size=4, batch_dim=1).run(along(0), inputs), along(0)(inputs)
    )
    torch.testing.assert_close(Guard(model, micro_batch_size=4).run(along(1), inputs), along(1)(inputs))


def test_a_batch_that_cannot_be_cut_to_the_size_that_is_set_stops_the_run():
    model = network()

    with pytest.raises(OutOfRemedies, match=r"micro_batch_size=2 is set.*cannot be cut"):
        Guard(model, micro_batch_size=2).run(
            lambda batch: model(batch[0]), (*padded_batches(1, 4)[0], torch.ones(3))
        )


def test_parts_of_a_time_major_batch_can_be_viewed():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, runs.CLASSES), batch[1].view(-1))

    model = network()
    batches = [tuple(field.transpose(0, 1).contiguous() for field in padded_batches(1, 12)[0])] * 3

    guarded = train(model, batches, loss, guard={"micro_batch_size": 6, "batch_dim": 1})

    guarded.assert_same_as(train(model, batches, loss))
