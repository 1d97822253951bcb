"""Which optimizers are replayed, and what Adafactor needs for it."""

from functools import partial

import pytest
import torch
from torch import optim

from oomguard.engine import optimizer_replay
from oomguard.errors import CannotRecover
from tests.cuda.selection import NEEDS_A_HOST
from tests.optimizer import runs
from tests.optimizer.harness import Run, refuse_each_allocation, step_with_room

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("device")]

DECAYING = partial(optim.Adafactor, weight_decay=0.1)


class OwnStep(optim.AdamW):
    @torch.no_grad()
    def step(self, closure=None):
        self.param_groups[0]["lr"] /= 2
        super().step(closure)


class OwnGroups(optim.Adam):
    def _init_group(self, group, *lists):
        group["lr"] /= 2
        return super()._init_group(group, *lists)


class OwnGroupsInALaterBase(optim.AdamW, OwnGroups):
    pass


@pytest.mark.parametrize("optimizer", [OwnStep, OwnGroups, OwnGroupsInALaterBase])
def test_a_subclass_that_changes_the_step_runs_its_code_once(optimizer):
    assert refuse_each_allocation(partial(Run, optimizer), step=1) > 0


@pytest.mark.parametrize("on_class", [False, True])
def test_a_change_after_healthy_steps_is_noticed(device, on_class):
    run, calls = Run(type("Empty", (optim.AdamW,), {})).train(2), []

    def init_group(*args):
        calls.append(1)
        return optim.AdamW._init_group(run.optimizer, *args[on_class:])

    (type(run.optimizer) if on_class else run.optimizer)._init_group = init_group
    run.prepare()
    device.fail_in(1)
    run.step()

    assert (run.ooms, calls) == (1, [1])
    assert run.snapshot() == Run(optim.AdamW, guarded=False).train(3).snapshot()


@pytest.mark.parametrize("kind", sorted(optimizer_replay.REPLAYABLE, key=repr))
def test_everything_that_a_step_looks_up_is_known(kind):
    names = set()

    class Watched(kind):
        def __getattribute__(self, name):
            names.add(name)
            return super().__getattribute__(name)

    run = Run(Watched, guarded=False)
    run.prepare()
    step = optimizer_replay.with_update_routed(
        run.optimizer.step, lambda update, optimizer: update(optimizer)
    )
    names.clear()
    step()

    assert "_init_group" in names
    hooks = {"__class__", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
    assert names - hooks - {"_warned_capturable_if_run_uncaptured"} <= optimizer_replay.STEP_ATTRIBUTES


class SmallGradients(runs.MixedDtypes):
    """So small that Adafactor's epsilon matters."""

    def make_gradients(self):
        super().make_gradients()
        for weight in self.weights:
            weight.grad *= 1e-4


@pytest.mark.parametrize("foreach", [False, True])
@NEEDS_A_HOST
def test_adafactor_keeps_its_epsilon_while_memory_stays_short(foreach):
    make_optimizer = partial(DECAYING, lr=0.5, foreach=foreach)
    run = SmallGradients(make_optimizer).train(1)
    for _ in range(4):
        run.prepare()
        assert step_with_room(run, 0) == "recovered"
    assert run.snapshot() == SmallGradients(make_optimizer, guarded=False).train(5).snapshot()


def test_adafactor_with_parameters_that_share_memory():
    class Tied(Run):
        shapes = ((8, 6), (8, 6))

        def make_weights(self):
            first, second = super().make_weights()
            second.data = first.data
            return [first, second]

    assert refuse_each_allocation(partial(Tied, partial(DECAYING, foreach=False)), step=1) > 0


def test_a_replay_stops_if_adafactor_takes_its_norms_in_another_way(device, monkeypatch):
    run = Run(DECAYING).train(1)
    monkeypatch.setattr(torch.Tensor, "norm", lambda tensor, _: tensor.square().sum().sqrt())
    run.prepare()
    device.fail_in(len(run.weights) + 2)

    with pytest.raises(CannotRecover, match="upgrade oomguard") as stop:
        run.step()

    assert stop.value.partly_updated


class Anchored(optim.SGD):
    """Keeps the first weights in its state, which is then not empty before the momentum is there."""

    def __init__(self, parameters):
        super().__init__([{"params": [one]} for one in parameters], lr=0.1, momentum=0.9, weight_decay=0.01)
        for parameter in parameters:
            self.state[parameter]["anchor"] = parameter.detach().clone()


def test_momentum_that_joins_a_users_own_state_is_applied_once():
    assert refuse_each_allocation(partial(Run, Anchored), step=0) > 0


def in_two_groups(weights, **options):
    return optim.AdamW([{"params": weights[:2]}, {"params": weights[2:]}], **options)


class FourWeights(Run):
    shapes = ((8, 6), (5, 4), (6, 7), (3,))


@pytest.mark.parametrize("options", [{}, {"fused": False}, {"fused": True}, {"amsgrad": True}], ids=str)
def test_each_allocation_of_two_groups(options):
    refused = refuse_each_allocation(partial(FourWeights, partial(in_two_groups, **options)), step=1)
    assert refused or options.get("fused")


def test_a_healthy_step_reads_few_versions(monkeypatch):
    run, read = FourWeights(optim.AdamW).train(1), []
    versions_of = optimizer_replay.versions_of
    monkeypatch.setattr(optimizer_replay, "versions_of", lambda some: read.extend(some) or versions_of(some))
    run.prepare()
    run.weights[0].grad = None

    run.step()

    assert len(read) == 4 * 3  # A weight, two averages and a counter.


def test_a_tensor_subclass_in_any_state_rules_out_a_replay():
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = optim.AdamW(weights)
    sum(weights).sum().backward()
    optimizer.step()
    assert optimizer_replay.versions_show_progress(optimizer, weights)

    state = optimizer.state[weights[1]]
    state["exp_avg"] = state["exp_avg"].as_subclass(type("Tagged", (torch.Tensor,), {}))

    assert not optimizer_replay.versions_show_progress(optimizer, weights)
