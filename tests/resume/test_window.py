"""A loop that stops in the middle of a window resumes exactly, whatever that window has changed."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from oomguard import Guard, OutOfRemedies
from oomguard.resume.counters import reloader
from tests import runs
from tests.resume.loops import Average

pytestmark = pytest.mark.any_device

BATCHES = 30


class Scaled(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.network = runs.network()
        self.register_buffer("table", torch.ones(size, dtype=torch.float64))
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64), requires_grad=False)

    def forward(self, inputs):
        return self.network(inputs) * self.table[0] * self.scale


def train(start, batches, after_batch, directory, *, stops_at=None, saved=None):
    """`after_batch` gets the model and the batch's index. Returns the weights, or a stop's checkpoint."""
    model = copy.deepcopy(start)
    optimizer = torch.optim.SGD(model.network.parameters(), 0.1)
    guard = Guard(
        model, optimizer, enabled=directory is not None, checkpoint_dir=directory, remedies=[], wait=0
    )
    if saved:
        model.load_state_dict(saved["model"])
        guard.load_state_dict(saved["guard"])
        for name, parameter in model.named_parameters():
            parameter.grad = saved["gradients"].get(name)

    def step(batch):
        if index == stops_at:
            torch.empty(2**45, dtype=torch.uint8)
        return runs.token_loss(model, batch)

    for index in range(saved["batches_done"] if saved else 0, len(batches)):
        try:
            guard.backward(step, batches[index])
        except OutOfRemedies as stop:
            return torch.load(stop.checkpoint)
        after_batch(model, index)
        if index % 2:
            guard.step()
            optimizer.zero_grad()
    return model.state_dict()


def check_resume(start, after_batch, directory):
    batches = runs.padded_batches(BATCHES, 2)
    saved = train(start, batches, after_batch, directory, stops_at=BATCHES - 3)

    resumed = train(start, batches, after_batch, directory, saved=saved)

    torch.testing.assert_close(resumed, train(start, batches, after_batch, None), **runs.EXACT)
    assert saved["caveat"] is None
    return saved


@pytest.mark.parametrize("size", [8, 2**14, 2**18], ids=["small", "medium", "large"])
@pytest.mark.parametrize("first", [0, BATCHES - 4, BATCHES], ids=["always", "in that window", "never"])
def test_a_buffer_that_is_written_through_data(tmp_path, size, first):
    def decay(model, index):
        if index >= first:
            model.table.data.mul_(0.9)

    saved = check_resume(Scaled(size), decay, tmp_path)

    assert first < BATCHES or not saved["gradients"]


def test_a_frozen_parameter_that_was_replaced_earlier(tmp_path):
    def decay(model, index):
        if index == 2:
            model.scale = nn.Parameter(model.scale.clone(), requires_grad=False)
        model.scale.mul_(0.9)

    check_resume(Scaled(8), decay, tmp_path)


@pytest.mark.cpu_only("Its mesh is the CPU's.")
@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="FSDP2 is refused on this torch.")
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_a_sharded_window_that_has_changed_the_weights_is_saved_with_its_gradients(one_rank, tmp_path):
    """The guard gets to know the optimizer only at its first step."""
    model, batch = fully_shard(runs.network(), mesh=one_rank), runs.padded_batches(1, 2)[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = Guard(model, checkpoint_dir=tmp_path, remedies=[], wait=0)
    guard.backward(partial(runs.token_loss, model), batch)
    guard.step(optimizer)
    optimizer.zero_grad()
    guard.backward(partial(runs.token_loss, model), batch)
    with torch.no_grad():
        model[0].weight.mul_(0.9)
    expected = {name: gradient.full_tensor() for name, gradient in runs.gradients(model).items()}

    with pytest.raises(OutOfRemedies) as stop:
        guard.backward(lambda _: torch.empty(2**45, dtype=torch.uint8), batch)

    saved = torch.load(stop.value.checkpoint)
    assert saved["batches_done"] == 2
    torch.testing.assert_close(saved["gradients"], expected, rtol=0, atol=0)


def test_a_buffer_whose_values_only_change_places(tmp_path):
    start = Scaled(2**14)
    start.table.uniform_(0.5, 1)

    check_resume(start, lambda model, index: model.table.copy_(model.table.roll(1)), tmp_path)


def test_a_state_that_is_loaded_again_stays_on_its_device():
    """Some averagers keep the tensors that they are given."""
    average = Average()
    device, reload = average.value.device, reloader([average], [])
    average.update(torch.ones(3, dtype=torch.float64))

    reload()

    assert (average.value.device, average.value.tolist(), average.updates) == (device, [0, 0, 0], 0)


def test_a_lazy_layers_weights_are_watched_once_it_has_made_them(tmp_path):
    model, batch = nn.LazyLinear(2), torch.ones(2, 2)
    guard = Guard(model, checkpoint_dir=tmp_path, remedies=[], wait=0)
    for _ in range(2):
        model.zero_grad()
        guard.backward(lambda part: model(part).sum(), batch)
    with torch.no_grad():
        model.weight.mul_(0.9)

    with pytest.raises(OutOfRemedies) as stop:
        guard.backward(lambda _: torch.empty(2**45, dtype=torch.uint8), batch)

    assert torch.load(stop.value.checkpoint)["batches_done"] == 2  # The window cannot run again.
