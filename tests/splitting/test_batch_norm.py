"""BatchNorm in a split batch is exact in eval mode, and reported in training mode."""

import copy

import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs
from tests.runs import (
    ANY_SPLIT,
    EXACT,
    network,
    padded_batches,
    room_for,
    train,
    warnings_in,
)
from tests.splitting.models import deep

pytestmark = pytest.mark.any_device


def test_batch_norm_on_five_samples(device, caplog):
    model, (batch,) = deep(nn.BatchNorm1d), padded_batches(1, 5)
    by_hand = copy.deepcopy(model)
    by_hand(batch[0][:3]), by_hand(batch[0][3:])

    guarded = train(model, [batch], guard=ANY_SPLIT, limit=room_for(3, model, batch))

    torch.testing.assert_close(dict(guarded.model.named_buffers()), dict(by_hand.named_buffers()), **EXACT)
    assert guarded.guard.stats.ooms and not guarded.guard.stats.exact
    assert sum("BatchNorm" in message for message in warnings_in(caplog)) == 1


def test_batch_norm_in_eval_mode_splits_exactly():
    model, batches = deep(nn.BatchNorm1d).eval(), padded_batches(2, 9)

    guarded = train(model, batches, guard={"micro_batch_size": 1, "strict": True})

    guarded.assert_same_as(train(model, batches))


def test_batch_norm_that_the_guard_was_not_given_cannot_take_single_samples():
    model, norm = network(), nn.BatchNorm1d(runs.CLASSES).double()

    with pytest.raises(OutOfRemedies, match="Only single samples fit"):
        Guard(model, micro_batch_size=1).run(lambda x: norm(model(x).mean(1)), padded_batches(1, 4)[0][0])
