"""How often the guard makes the host wait for the device, as the emulator counts it."""

import pytest
import torch
from torch import nn

from oomguard import Guard
from tests import emucuda, runs
from tests.cuda.loops import host_batches, tagger
from tests.splitting.test_weighting import LOSSES

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

PARTS = 4


def waits(model, step, steps=8):
    """Those of each step after the second, except the fifth, which repeats the check of a split.

    The sixth split one also samples the weights.
    """
    counts = []
    for _ in range(steps):
        with emucuda.counting() as added:
            step()
            model.zero_grad()
        counts.append(added["syncs"])
    return set(counts[2:4] + counts[5:])


def guarded_waits(model, batch, loss=runs.token_loss, optimizer=torch.optim.AdamW, **options):
    guard = Guard(model.cuda(), optimizer(model.parameters()), **options)

    def step():
        guard.backward(lambda part: loss(model, part), batch)
        guard.clip_grad_norm_(1.0)
        guard.step()

    return waits(model, step)


def batch_on(place, dtype=torch.float64):
    move = {"device": torch.Tensor.cuda, "host": torch.Tensor.cpu, "pinned": torch.Tensor.pin_memory}[place]
    return tuple(map(move, host_batches(1, dtype)[0]))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adadelta])
@pytest.mark.parametrize(("place", "expected"), [("device", 0), ("host", 0), ("pinned", 1)])
def test_a_healthy_step(place, expected, optimizer):
    model = nn.Sequential(*tagger(), nn.BatchNorm1d(6).double())
    model.register_buffer("table", torch.zeros(2**16))

    assert guarded_waits(model, batch_on(place), optimizer=optimizer) == {expected}


def test_a_step_that_overwrites_costs_one_more_kernel_and_holds_nothing_afterwards():
    def cost(averages):
        model, teacher, batch = tagger().cuda(), tagger().cuda().requires_grad_(False), batch_on("device")
        guard = Guard(model)

        def step(part):
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                (torch.Tensor.lerp_ if averages else torch.lerp)(slow.data, fast.data, 0.1)
            return runs.token_loss(model, part)

        for _ in range(3):
            model.zero_grad()
            before = torch.cuda.memory_allocated()
            with emucuda.counting() as added:
                guard.backward(step, batch)
        return added["syncs"], added["launches"] + (not averages), torch.cuda.memory_allocated() - before

    assert cost(averages=True) == cost(averages=False)


@pytest.mark.parametrize(("pinned", "expected"), [(None, 0), (0, 1)])
def test_its_copies_leave_a_gpu_that_is_short(pinned, expected):
    """They do so with no wait, unless no memory can be pinned."""
    model, teacher = nn.Linear(4, 4).cuda(), nn.Parameter(torch.zeros(2**23, device="cuda"), False)
    guard, batch, held = Guard(model, remedies=[]), torch.ones(2, 4, device="cuda"), runs.CallLogger()

    def step(rows):
        teacher.add_(1)
        held.append(torch.cuda.memory_allocated())
        if len(held) == 2:
            emucuda.fail_in(0)
        return model(rows).sum()

    model(batch).sum().backward()
    torch._C._host_emptyCache()
    emucuda.set_pin_limit(pinned)
    try:
        with emucuda.capacity(5 * teacher.nbytes // 4):
            assert max(waits(model, lambda: guard.backward(step, batch))) == expected
    finally:
        emucuda.set_pin_limit(None)

    assert guard.stats.ooms == 1 and max(held) < held[0] + teacher.nbytes / 2 and teacher[0] == 8


@pytest.mark.parametrize("place", ["device", "host", "pinned"])
def test_a_split_step_waits_once_for_each_part(place):
    assert guarded_waits(tagger(), batch_on(place), micro_batch_size=2) == {PARTS}


@pytest.mark.parametrize("name", ["label smoothing", "masked mean", "masked mean, epsilon", "mse"])
def test_whatever_the_loss_divides_by(name):
    assert guarded_waits(tagger(), batch_on("device"), LOSSES[name], micro_batch_size=2) == {PARTS}


def test_also_where_the_targets_are_counted_again_in_bf16():
    model, batch = tagger(torch.bfloat16), batch_on("device", torch.bfloat16)

    assert guarded_waits(model, batch, micro_batch_size=2) == {PARTS}


@pytest.mark.parametrize("name", ["two denominators", "stack of terms"])
def test_and_twice_where_the_parts_are_counted_first(name):
    assert guarded_waits(tagger(), batch_on("device"), LOSSES[name], micro_batch_size=2) == {2 * PARTS}


def test_several_optimizers_that_share_a_scaler():
    model, batch, scaler = (
        tagger(torch.float32).cuda(),
        batch_on("device", torch.float32),
        torch.amp.GradScaler(),
    )
    first, second = (torch.optim.AdamW(model[index].parameters(), fused=True) for index in (0, 2))
    guard = Guard(model, first, scaler)

    def step():
        guard.backward(lambda part: runs.token_loss(model, part), batch)
        guard.step(first)
        guard.step(second)

    assert waits(model, step) == {0}
