"""The models' own losses through `Guard`, with no option set."""

import pytest
import torch

from tests import runs
from tests.effort import slow_except
from tests.integrations.trainers import CLOSE, causal, llama, masked, own_loss, room_for, seq2seq, text

every_kind = pytest.mark.parametrize("build", [causal, llama, masked, seq2seq])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@every_kind
@pytest.mark.parametrize("rows", slow_except([5], [1, 5]))
def test_padded_batches_give_the_weights_of_a_run_without_a_limit(device, build, rows):
    model = build()
    batches = [text(model, 16) for _ in range(4)]
    options = {"optimizer": sgd, "window": 2}

    guarded = runs.train(model, batches, own_loss, guard={}, limit=room_for(rows, model), **options)

    guarded.assert_same_as(runs.train(model, batches, own_loss, **options), **CLOSE)
    assert guarded.guard.stats.ooms and guarded.guard.stats.micro_batch_size < 16
    assert guarded.guard.stats.exact or (rows == 1 and "did not fit together" in guarded.guard.report())


@every_kind
def test_a_settled_run_takes_one_forward_pass_for_each_part(device, build):
    def counted(model, part):
        seen.append(len(part["labels"]))
        return own_loss(model, part)

    def batches():
        yield from data[:5]  # The last of these repeats the check.
        seen.clear()
        yield from data[5:]

    model, seen = build(), []
    data = [text(model, 16) for _ in range(9)]
    options = {"grow": False, **runs.ONLY_SPLIT}

    runs.train(model, batches(), counted, guard=options, optimizer=sgd, limit=room_for(5, model))

    assert sum(seen) == 4 * 16 and max(seen) < 16


@every_kind
def test_dropout_raises_no_false_alarm(device, caplog, build):
    model = build(dropout=0.2)
    batches = [text(model, 16) for _ in range(3)]

    guard = runs.train(model, batches, own_loss, guard={"strict": True}, limit=room_for(6, model)).guard

    assert guard.stats.ooms and "Result: exact." in guard.report()
    assert all("out of memory in" in warning for warning in runs.warnings_in(caplog))
