"""A batch that is like the last ones runs without a plan, and can still be recovered."""

import copy
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

from oomguard import Guard
from oomguard.objects import OWN_FOLDER
from oomguard.snapshot.gradients import Gradients
from tests import runs, sweeps

pytestmark = pytest.mark.any_device


@contextmanager
def own_calls():
    """The names of the guard's functions that are called inside."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OWN_FOLDER):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def is_planned(guard, model, batch):
    with own_calls() as names:
        guard.backward(lambda part: runs.token_loss(model, part), batch)
    guard.step()
    return "choose_plan" in names


def test_only_a_batch_that_is_larger_than_the_earlier_ones_is_planned():
    model = runs.network()
    guard = Guard(model, runs.adamw(model.parameters()))
    batches = [runs.padded_batches(1, 4, positions)[0] for positions in (20, 20, 10, 30, 25)]

    assert [is_planned(guard, model, batch) for batch in batches] == [True, False, False, True, False]


def test_batches_do_without_a_plan_again_once_a_shortage_has_passed(device):
    model, batch = runs.network(), runs.padded_batches(1, 16)[0]
    guard = Guard(model, runs.adamw(model.parameters()))
    with runs.room_for(6, model, batch):
        assert all(is_planned(guard, model, batch) for _ in range(3))

    planned = [is_planned(guard, model, batch) for _ in range(120)]

    assert guard.stats.ooms and sum(planned[-16:]) == 1  # That one looks at the allocator's statistics.


@pytest.mark.parametrize("is_sparse", [False, True])
def test_any_allocation_of_a_healthy_batch_may_fail(device, is_sparse):
    """It is the second of its window, and changes buffers and draws random numbers."""
    layers = nn.Embedding(9, 6, sparse=is_sparse), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(6, runs.CLASSES)
    start = nn.Sequential(*layers).double()
    batches = [(torch.randint(9, (4, 3)), torch.randint(runs.CLASSES, (4, 3))) for _ in range(4)]

    def run(guarded, limit=None):
        torch.manual_seed(1)
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        guard = Guard(model, optimizer, enabled=guarded, remedies=[], checkpoint_dir=False)
        for index, batch in enumerate(batches):
            with (index == 3 and limit) or nullcontext():
                guard.backward(lambda part: runs.token_loss(model, part), batch)
            if index % 2:
                guard.step()
                optimizer.zero_grad()
        return model.state_dict(), guard

    assert sweeps.sweep(run, atol=1e-9) > 10


def test_ctrl_c_as_the_gradients_are_added_up_leaves_those_of_the_earlier_batches(monkeypatch):
    model, batch = runs.network(), runs.padded_batches(1, 4)[0]
    guard = Guard(model)
    for _ in range(3):
        guard.backward(lambda part: runs.token_loss(model, part), batch)
    earlier, add = copy.deepcopy(runs.gradients(model)), Gradients._add_earlier

    def interrupted(_):
        monkeypatch.setattr(Gradients, "_add_earlier", add)
        raise KeyboardInterrupt

    monkeypatch.setattr(Gradients, "_add_earlier", interrupted)
    with pytest.raises(KeyboardInterrupt):
        guard.backward(lambda part: runs.token_loss(model, part), batch)

    torch.testing.assert_close(runs.gradients(model), earlier, rtol=0, atol=0)
