"""Large tensors that a model holds, most of which never change: masks, tables and quantized weights."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import Guard, OutOfRemedies
from tests import runs, sweeps

pytestmark = pytest.mark.any_device

SIDE = 128  # A table of 128 KiB.


class Tables(nn.Module):
    def __init__(self, make=lambda table: table):
        super().__init__()
        self.network = runs.network()
        self.register_buffer("buffer", make(torch.rand(SIDE, SIDE, dtype=torch.float64)))
        self.attribute = make(torch.rand(SIDE, SIDE, dtype=torch.float64))

    def forward(self, inputs):
        return self.network(inputs) * self.buffer[0, 0].abs() * self.attribute[0, 0].abs()


def doubled(model, name):
    setattr(model, name, 2 * getattr(model, name))


CHANGES = {
    "replaced": doubled,
    "written": lambda model, name: getattr(model, name).mul_(2),
    "written through data": lambda model, name: getattr(model, name).data.mul_(2),
    "given other data": lambda model, name: setattr(getattr(model, name), "data", 2 * getattr(model, name)),
    "transposed": lambda model, name: setattr(getattr(model, name), "data", getattr(model, name).data.t()),
}


def train(start, batches, change=lambda model: None, *, changes_from=5, fails_at=None, device=None):
    model = copy.deepcopy(start)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), enabled=device is not None, wait=0)
    to_fail = runs.CallLogger([fails_at])

    def step(batch):
        if index >= changes_from:
            change(model)
        if index in to_fail:
            to_fail.clear()
            device.fail_in(0)
        return runs.token_loss(model, batch)

    for index, batch in enumerate(batches):  # noqa: B007
        guard.backward(step, batch)
        guard.step()
        model.zero_grad()
    return {"attribute": model.attribute, **model.state_dict()}, guard


@pytest.mark.parametrize("name", ["buffer", "attribute"])
@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("fails_at", [9, 10])
def test_a_change_that_begins_late_is_undone_or_stops_the_run(device, name, how, fails_at):
    start, batches = Tables(), runs.padded_batches(12, 2)
    options = {"change": lambda model: CHANGES[how](model, name), "changes_from": 9}
    expected, _ = train(start, batches, **options)
    is_seen_at_once = device.DEVICE == "cpu" or how in ("written", "transposed")
    has_no_copy = how != "replaced" and (fails_at == 9 or not is_seen_at_once)

    if has_no_copy:
        with pytest.raises(OutOfRemedies, match=f"changed `{name}`"):
            train(start, batches, fails_at=fails_at, device=device, **options)
    else:
        result, guard = train(start, batches, fails_at=fails_at, device=device, **options)
        torch.testing.assert_close(result, expected, **runs.EXACT)
        assert guard.stats.ooms == 1


@pytest.mark.parametrize("name", ["buffer", "attribute"])
@pytest.mark.parametrize("method", ["run", "backward"])
def test_the_guard_keeps_none_alive_that_the_model_has_let_go_of(name, method):
    model, batch = Tables(), runs.padded_batches(1, 2)[0]
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0))
    for _ in range(20):
        model.zero_grad()
        getattr(guard, method)(lambda part: model(part[0]).sum(), batch)
        guard.step()
    table = weakref.ref(getattr(model, name))

    setattr(model, name, None)
    gc.collect()

    assert table() is None
    assert guard.run(lambda part: model.network(part[0]), batch).shape[0] == 2


@pytest.mark.parametrize(
    "make", [torch.Tensor.t, lambda table: (table * 1j).conj(), lambda table: (table * 1j).conj().imag]
)
@pytest.mark.parametrize("count", [1, 4])
def test_any_allocation_may_fail_beside_a_transposed_or_lazily_conjugated_one(device, make, count):
    weights, batches = Tables().network, runs.padded_batches(count, 2)

    def run(guarded, limit=None):
        torch.manual_seed(0)
        model = Tables(make)
        model.network = copy.deepcopy(weights)
        guard = Guard(model, enabled=guarded, checkpoint_dir=False)
        for batch in batches:
            with (batch is batches[-1] and limit) or nullcontext():
                guard.backward(lambda part: runs.token_loss(model, part), batch)
        return runs.gradients(model), guard

    assert sweeps.sweep(run, atol=1e-9, counts=(0, 1)) > 10


@pytest.mark.parametrize("is_in_the_step", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda table: setattr(table, "data", table.data.cpu()),
        lambda table: setattr(table, "data", table.data.to(torch.float8_e4m3fn)),
        lambda table: setattr(table, "data", table.data[:1].clone().expand(SIDE, SIDE)),
        lambda table: table.untyped_storage().resize_(0),
    ],
    ids=["on the host", "another dtype", "expanded", "freed"],
)
def test_a_library_may_swap_the_memory_of_one_in_a_healthy_run(change, is_in_the_step):
    model, batch = Tables(), runs.padded_batches(1, 2)[0]
    guard, expected = Guard(model), runs.token_loss(model.network, batch)

    def step(part):
        if is_in_the_step and index == 20:
            change(model.buffer)
        return runs.token_loss(model.network, part)

    for index in range(30):
        if not is_in_the_step and index == 20:
            change(model.buffer)
        assert guard.backward(step, batch) == expected
