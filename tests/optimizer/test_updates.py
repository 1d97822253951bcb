"""Wrappers, closures, errors, waiting and what a shortage costs."""

import warnings
from functools import partial

import pytest
import torch
from torch import optim
from torch.utils.flop_counter import FlopCounterMode

from oomguard import OutOfRemedies
from oomguard.engine import optimizer_retry
from oomguard.errors import CannotRecover
from oomguard.operators import Call
from oomguard.paging import scope
from tests import effort
from tests.cuda.selection import NEEDS_A_HOST
from tests.optimizer import runs
from tests.optimizer.harness import (
    Run,
    active_modes,
    guarded_updates,
    lower_the_capacity,
    refuse_each_allocation,
    step_with_room,
)
from tests.optimizer.optimizers import Subclass

pytestmark = pytest.mark.any_device

FOREACH_ADAMW = partial(optim.AdamW, foreach=True)


class TwoPasses(optim.SGD):
    """As SAM does: the gradient at a nearby point."""

    @torch.no_grad()
    def step(self, closure):
        closure()
        weights = self.param_groups[0]["params"]
        shifts = [weight.grad * 0.05 for weight in weights]
        torch._foreach_add_(weights, shifts)
        loss = closure()
        torch._foreach_sub_(weights, shifts)
        super().step()
        return loss


class Manyfold(Run):
    shapes = ((16, 16),) * 12


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize(
    "make_run",
    [partial(runs.Wrapped, FOREACH_ADAMW), partial(runs.WithClosure, TwoPasses)],
    ids=["wrapper", "two passes"],
)
def test_other_peoples_code_runs_once(device, make_run, step):
    assert refuse_each_allocation(make_run, step) > 0


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.LBFGS])
@pytest.mark.parametrize(
    "error", [OutOfRemedies("no"), torch.OutOfMemoryError("raw"), KeyError("bug")], ids=repr
)
def test_what_the_closure_raises_passes_through(optimizer, error):
    run, calls = Run(optimizer), []

    def closure():
        calls.append(1)
        raise error

    with pytest.raises(type(error)) as caught, run.updates.protecting(run.optimizer):
        run.optimizer.step(closure)
    assert (caught.value, calls, run.ooms) == (error, [1], 0)
    assert not active_modes()


@NEEDS_A_HOST
def test_another_error_passes_through_with_everything_back(device):
    run = Run(optim.AdamW).train(1)
    before = run.snapshot()

    def action():
        torch.ones(100, dtype=torch.float64)
        raise KeyError("bug")

    with device.free(0), pytest.raises(KeyError):
        run.updates.run(action)
    assert (run.ooms, run.snapshot()) == (1, before)


@pytest.mark.parametrize("writes_first", [False, True])
def test_an_action_that_cannot_fit_says_whether_it_wrote(full_host, device, writes_first):
    run = Run(optim.AdamW).train(1)

    def action():
        if writes_first:
            run.weights[0].data.zero_()
        torch.ones(100_000)

    with device.free(0), pytest.raises(CannotRecover) as caught:
        run.updates.run(action)
    assert caught.value.partly_updated == writes_first
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in run.weights)


def test_a_later_step_that_fails_before_its_first_write_is_undone(full_host, device):
    make_run = partial(runs.FlatBuffers, partial(optim.SGD, weight_decay=0.1))  # Nothing can move.
    assert lower_the_capacity(make_run, step=1)[-1] == "undone"


@pytest.mark.cpu_only("Only the CPU's fused kernel copies.")
def test_a_fused_step_that_cannot_be_followed_stops(device):
    run = Run(partial(optim.AdamW, fused=True)).train(1)
    run.weights[0].grad = run.weights[0].grad.t().contiguous().t()
    device.fail_in(0)
    with pytest.raises(CannotRecover, match="fused=False") as caught:
        run.step()
    assert caught.value.partly_updated


def test_an_action_cannot_hide_that_it_did_not_fit(full_host, device):
    def action():
        try:
            return torch.ones(100_000)
        except RuntimeError:
            return None

    with device.free(0), pytest.raises(CannotRecover):
        guarded_updates(lambda error: None).run(action)


def test_a_large_first_step_is_not_copied_and_says_so(full_host, device, monkeypatch):
    monkeypatch.setattr(optimizer_retry, "PRECAUTION_BYTES", 0)
    make_run = partial(Run, partial(optim.SGD, momentum=0.9, foreach=False))
    outcomes = lower_the_capacity(make_run, step=0, stride=160 // effort.stride())  # Few rooms show it.
    assert "partly updated" in outcomes  # The first weight was written before memory ran out.
    assert outcomes[-1] == "undone"


def test_memory_that_comes_back_is_waited_for(device):
    def wait():
        device.set_capacity(None)
        return True

    run = Run(optim.AdamW)
    run.updates = guarded_updates(run.count_oom, wait)
    run.prepare()
    assert step_with_room(run, 0) == "recovered"
    assert run.snapshot() == Run(optim.AdamW, guarded=False).train(1).snapshot()


def test_waiting_in_vain_ends(full_host, device):
    run = Run(optim.AdamW)
    run.updates = guarded_updates(run.count_oom, wait=lambda: True)
    run.prepare()
    assert step_with_room(run, 0) == "undone"


def group_sizes(monkeypatch):
    """A list to which each group that the optimizer steps adds its number of parameters."""
    sizes, init_group = [], optim.Adam._init_group

    def counted(optimizer, group, *lists):
        sizes.append(len(group["params"]))
        return init_group(optimizer, group, *lists)

    monkeypatch.setattr(optim.AdamW, "_init_group", counted)
    return sizes


def test_the_step_after_a_passing_oom_is_a_normal_one(device, monkeypatch):
    run = Manyfold(FOREACH_ADAMW).train(1)
    sizes = group_sizes(monkeypatch)
    for _ in range(3):
        run.prepare()
        device.fail_in(0)
        run.step()
        sizes.clear()
        assert run.train(5) and sizes == [12] * 5
    assert run.ooms == 3
    assert run.snapshot() == Manyfold(FOREACH_ADAMW, guarded=False).train(19).snapshot()


@NEEDS_A_HOST
def test_temporaries_that_never_fit_together_fail_ever_more_seldom(device, monkeypatch):
    run = Manyfold(FOREACH_ADAMW).train(1)
    with device.free(3 * run.weights[0].nbytes):
        ooms = [run.train(1).ooms for _ in range(20)]
    assert ooms == [1] + [2] * 5 + [3] * 14

    sizes = group_sizes(monkeypatch)
    run.train(5)
    assert sizes == [1] * 12 * 3 + [12] * 2  # With memory back, so is the normal step.
    assert run.snapshot() == Manyfold(FOREACH_ADAMW, guarded=False).train(26).snapshot()


@NEEDS_A_HOST
def test_steps_go_on_when_no_temporary_ever_fits(device):
    run = Manyfold(FOREACH_ADAMW).train(1)
    for _ in range(4):
        run.prepare()
        assert step_with_room(run, 0) == "recovered"
    assert run.snapshot() == Manyfold(FOREACH_ADAMW, guarded=False).train(5).snapshot()


@NEEDS_A_HOST
def test_reading_past_the_dispatcher_finds_the_data(device):
    run = Run(optim.AdamW).train(1)
    average = run.optimizer.state[run.weights[0]]["exp_avg"]
    expected = average.tolist()

    def action():
        torch.ones(100, dtype=torch.float64)
        return average.tolist()

    with device.free(0):
        assert run.updates.run(action) == expected
    assert run.ooms == 1


@pytest.mark.cpu_only("Only a CPU allocates to cast.")
def test_gradients_are_added_once(device):
    for allocation in range(2):
        sums = [torch.ones(8, dtype=torch.bfloat16) for _ in range(3)]
        add, ooms = partial(torch._foreach_add_, sums, [torch.ones(8)] * 3), []
        updates = guarded_updates(lambda error, ooms=ooms: ooms.append(1))
        device.fail_in(2 + allocation)
        updates.run(add)
        assert (ooms, [total.tolist() for total in sums]) == ([1], [[2.0] * 8] * 3)


def test_compiled_code_in_an_action_runs(device):
    halve = torch.compile(lambda tensor: tensor.mul_(0.5), backend="eager", fullgraph=True)
    tensor = halve(torch.full((8,), 4.0))
    guarded_updates(lambda error: None).run(lambda: halve(tensor))
    assert halve(tensor).tolist() == [0.5] * 8


@pytest.mark.parametrize("optimizer", [optim.AdamW, Subclass, partial(optim.Adafactor, weight_decay=0.1)])
def test_a_healthy_builtin_step_runs_bare_and_leaves_no_patch(monkeypatch, optimizer):
    run = runs.ScaledAndClipped(optimizer)
    scheduler = optim.lr_scheduler.StepLR(run.optimizer, 1)
    run.train(1)
    before = vars(run.optimizer)["step"], set(vars(run.scaler))
    monkeypatch.setattr("oomguard.engine.optimizer_step.OperatorRetry", None)
    with warnings.catch_warnings(), run.updates.protecting(run.optimizer, run.scaler):
        warnings.simplefilter("error")
        run.train(2)
        scheduler.step()
    assert (vars(run.optimizer)["step"], set(vars(run.scaler))) == before


@NEEDS_A_HOST
def test_plain_arithmetic_skips_the_dispatch_mode_until_memory_runs_out(device, monkeypatch):
    run, operators = Run(partial(optim.Adadelta, foreach=False)).train(1), []
    monkeypatch.setattr(scope, "Call", lambda op, *rest: operators.append(op.name()) or Call(op, *rest))

    run.train(1)
    assert operators and "aten::addcmul_" not in operators
    run.prepare()
    assert step_with_room(run, 0) == "recovered" and "aten::addcmul_" in operators


def test_an_action_may_use_vmap_or_a_dispatch_mode_of_its_own():
    def action():
        matrices.add_(1)
        with FlopCounterMode(display=False) as counter:
            matrices @ matrices
        return counter.get_total_flops(), torch.vmap(torch.mul)(matrices, matrices).tolist()

    matrices = torch.ones(2, 2, 2)

    assert guarded_updates(pytest.fail).run(action) == (32, [[[4, 4]] * 2] * 2)


def test_a_compiled_closure_stays_compiled():
    run, ran_compiled = Run(optim.AdamW).train(1), []

    def backend(graph, _):
        return lambda *inputs: ran_compiled.append(1) or graph(*inputs)

    loss = torch.compile(lambda weight: weight.square().sum(), backend=backend)
    with run.updates.protecting(run.optimizer):
        run.optimizer.step(lambda: loss(run.weights[0]).backward())
    assert ran_compiled


def test_a_step_inside_compiled_code_happens_once(device):
    run = Run(FOREACH_ADAMW).train(1)
    step = torch.compile(run.step, backend="eager")
    run.prepare()
    device.fail_in(1)
    step()
    assert run.ooms == 1 and run.snapshot() == Run(FOREACH_ADAMW, guarded=False).train(2).snapshot()


@NEEDS_A_HOST
def test_numbers_that_are_gathered_from_a_list_are_brought_back_first(device):
    def action():
        return torch.tensor([weight.grad.square().sum() for weight in run.weights]).tolist()

    run = Run(optim.AdamW).train(1)
    expected = action()

    with device.free(0):
        assert run.updates.run(action) == expected
    assert run.ooms == 1
