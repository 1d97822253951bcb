"""Whichever allocation fails, and however little room there is, the result is exact or refused."""

from functools import partial

import pytest
import pytorch_optimizer
import torch
from torch import optim

from tests import tinydevice
from tests.cuda.selection import NEEDS_A_HOST
from tests.optimizer import runs
from tests.optimizer.harness import Run, lower_the_capacity, refuse_each_allocation, step_with_room
from tests.optimizer.optimizers import Subclass

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:Sparse invariant checks")]


def case(run, optimizer, **options):
    def make_optimizer(weights):
        if optimizer is optim.LBFGS:
            return optimizer(weights, **options)
        return optimizer([{"params": weights[:2]}, {"params": weights[2:], "lr": 0.02}], **options)

    name = "-".join([run.__name__, optimizer.__name__, *(f"{k}={v}" for k, v in options.items())])
    return pytest.param(partial(run, make_optimizer), id=name)


class EightBit(optim.Optimizer):
    """Replaces its uint8 state on every step, counts in Python, and writes through `.data`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "step": 0})

    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            for weight in group["params"]:
                state = self.state[weight]
                momentum = weight.grad + (state["momentum"].double() / 32 - 4 if state else 0) / 2
                state["momentum"] = ((momentum + 4) * 32).clamp(0, 255).to(torch.uint8)
                weight.data.sub_(momentum * torch.rand(()), alpha=group["lr"] / group["step"])


REPLAYED = [
    case(Run, optimizer, foreach=foreach, **options)
    for optimizer, options in [
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
        (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (optim.AdamW, {}),
        (optim.Adamax, {"weight_decay": 0.1}),
        (optim.NAdam, {"weight_decay": 0.1}),
        (optim.RAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (optim.RMSprop, {"weight_decay": 0.1, "momentum": 0.9, "centered": True}),
        (optim.Adagrad, {"weight_decay": 0.1}),
        (optim.ASGD, {"weight_decay": 0.1, "t0": 0}),
        (optim.Adafactor, {}),
        (optim.Adafactor, {"weight_decay": 0.1, "maximize": True}),
        (Subclass, {}),
    ]
    for foreach in (False, True)
]
OTHERS = [
    case(Run, optim.Adadelta, foreach=False),
    case(Run, optim.Adadelta, foreach=True),
    case(runs.MixedDtypes, optim.Adafactor, weight_decay=0.1, foreach=True),
    case(Run, optim.Rprop, foreach=True),
    case(Run, optim.Muon, ns_steps=1),
    case(Run, optim.AdamW, fused=True),
    case(Run, EightBit),
    case(Run, pytorch_optimizer.Lion),
    case(runs.LateGradient, optim.AdamW),
    case(runs.FlatBuffers, optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    case(runs.FlatBuffers, optim.AdamW),
    case(runs.MixedDtypes, optim.AdamW, foreach=True),
    case(runs.Complex, optim.AdamW, foreach=True),
    case(runs.SparseGradient, optim.SGD, momentum=0.9),
    case(runs.SparseGradient, optim.Adagrad),
    case(runs.SparseGradient, optim.SparseAdam),
    case(runs.WithClosure, optim.AdamW),
    case(runs.WithClosure, pytorch_optimizer.Lion),
]
FIRST = [
    case(Run, optim.SGD, momentum=0.9),
    case(Run, optim.SGD, momentum=0.9, fused=True),
    case(Run, optim.AdamW),
    case(Run, optim.AdamW, foreach=True),
    case(Run, optim.AdamW, fused=True),
    case(Run, EightBit),
    case(runs.WithClosure, pytorch_optimizer.Lion),
    case(runs.WithClosure, optim.LBFGS, max_iter=3),
]


@pytest.mark.parametrize("make_run", REPLAYED + OTHERS)
def test_each_allocation_of_a_later_step(make_run):
    assert refuse_each_allocation(make_run, step=2) > 0


def test_each_allocation_of_a_fused_kernel_that_copies():
    assert refuse_each_allocation(partial(runs.ChannelsLast, partial(optim.AdamW, fused=True)), step=2) > 0


@pytest.mark.parametrize("make_run", FIRST)
def test_each_allocation_of_the_first_step(make_run):
    assert refuse_each_allocation(make_run, step=0) > 0


@pytest.mark.parametrize("step", [0, 1, 2], ids=["first", "overflowing", "later"])
@pytest.mark.parametrize(
    "make_run", [case(runs.ScaledAndClipped, optim.SGD), case(runs.Scaled, optim.AdamW, fused=True)]
)
def test_each_allocation_with_a_scaler(make_run, step):
    assert refuse_each_allocation(make_run, step) > 0


@pytest.mark.parametrize("clipping", [runs.Clipped, runs.ClippedByAnyAction])
@pytest.mark.parametrize("gradients", [runs.MixedDtypes, runs.FlatBuffers])
def test_each_allocation_of_clipping(clipping, gradients):
    run = type("Both", (clipping, gradients), {})
    assert refuse_each_allocation(partial(run, optim.SGD), step=0) > 0


@pytest.mark.parametrize("make_run", REPLAYED + OTHERS)
def test_a_later_step_is_right_or_refused_in_any_room(make_run):
    assert lower_the_capacity(make_run, step=3)[0] == "healthy"


@NEEDS_A_HOST
@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("make_run", REPLAYED[1::4] + OTHERS)
def test_a_step_on_a_gpu_goes_on_with_no_room_at_all(make_run, step):
    assert set(lower_the_capacity(make_run, step, stride=1600)) <= {"healthy", "recovered"}


@pytest.mark.parametrize("make_run", FIRST)
def test_a_first_step_whose_state_cannot_fit_is_undone(make_run):
    outcomes = lower_the_capacity(make_run, step=0)
    assert outcomes[-1] == "undone"
    assert "partly updated" not in outcomes


def test_a_late_gradient_whose_state_cannot_fit_is_undone():
    outcomes = lower_the_capacity(partial(runs.LateGradient, optim.AdamW), step=2)
    assert set(outcomes) == {"healthy", "undone"}


def test_state_kept_outside_the_optimizers_own_is_never_wrongly_called_undone():
    reference = Run(pytorch_optimizer.Magma, guarded=False).train(0)
    reference.prepare()
    needed, undone = tinydevice.needed_by(reference.step), 0
    for room in range(needed, 0, -160):
        run = Run(pytorch_optimizer.Magma).skip_to(0)
        run.prepare()
        if step_with_room(run, room) == "undone":
            undone += 1
            run.step()
            assert run.snapshot() == reference.snapshot(), f"room {room}"
    assert undone


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_sharded_parameters(options):
    run = type("ShardedAndClipped", (runs.Clipped, runs.Sharded), {})
    assert refuse_each_allocation(partial(run, partial(optim.AdamW, **options)), step=1) > 0
    assert lower_the_capacity(partial(runs.Sharded, partial(optim.AdamW, **options)), step=0)[-1] == "undone"
