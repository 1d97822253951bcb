"""Refuse each allocation of every torch optimizer's step. The result is the unguarded one, bit for bit."""

from functools import partial

import pytest
from torch import optim

from tests.optimizer import runs
from tests.optimizer.harness import Run, refuse_each_allocation
from tests.optimizer.optimizers import CLASSES, forms_of

pytestmark = [
    pytest.mark.any_device,
    pytest.mark.emulated,
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:This instance was constructed with"),
]


class TwoWeights(Run):
    shapes = ((8, 6), (5, 4))


def run_with(make_optimizer):
    if make_optimizer.func is optim.LBFGS:
        return partial(runs.WithClosure, partial(make_optimizer, max_iter=2))
    return partial(
        runs.SparseGradient if make_optimizer.func is optim.SparseAdam else TwoWeights, make_optimizer
    )


@pytest.mark.parametrize("make_optimizer", forms_of(CLASSES, ["default", "foreach", "fused", "capturable"]))
def test_each_allocation_of_the_first_step_and_a_later_one(make_optimizer):
    refused = [refuse_each_allocation(run_with(make_optimizer), step) for step in (0, 1)]
    assert all(refused) or make_optimizer.keywords.get("fused")  # Its kernel needs no temporaries.


@pytest.mark.parametrize("make_optimizer", forms_of([optim.AdamW, optim.NAdam], ["loop", "capturable loop"]))
def test_one_parameter_at_a_time(make_optimizer):
    assert refuse_each_allocation(run_with(make_optimizer), step=1) > 0


@pytest.mark.parametrize("step", [0, 1, 2], ids=["first", "overflowing", "later"])
@pytest.mark.parametrize("make_optimizer", forms_of([optim.SGD, optim.AdamW], ["default", "fused"]))
def test_each_allocation_with_a_scaler_and_clipping(make_optimizer, step):
    assert refuse_each_allocation(partial(runs.ScaledAndClipped, make_optimizer), step) > 0


@pytest.mark.parametrize("run", [runs.FlatBuffers, runs.MixedDtypes, runs.ChannelsLast, runs.LateGradient])
def test_each_allocation_with_unusual_weights(run):
    assert refuse_each_allocation(partial(run, optim.AdamW), step=2) > 0


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1, "maximize": True}], ids=["plain", "decay"])
def test_each_allocation_of_adafactor(settings, foreach):
    run = type("MatrixAndVectors", (Run,), {"shapes": ((8, 6), (7,), (5,))})
    make_optimizer = partial(optim.Adafactor, foreach=foreach, **settings)
    assert refuse_each_allocation(partial(run, make_optimizer), step=2) > 0
