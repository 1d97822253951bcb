"""Batches that come from the host, and outputs that must go there."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from oomguard import Guard
from oomguard.paging.page_table import is_offloaded
from oomguard.testing import memory_limit
from tests import runs

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("size", [None, 2])
def test_lengths_reach_pack_padded_sequence_on_the_host(size):
    def loss(model, batch):
        packed = pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return model(packed)[1].square().mean()

    model = nn.GRU(3, 4, batch_first=True).double().cuda()
    inputs, lengths, reference = (
        torch.randn(6, 5, 3).double(),
        torch.randint(1, 6, (6,)),
        copy.deepcopy(model),
    )
    reference.flatten_parameters()  # cuDNN warns of a copy's scattered weights.
    loss(reference, (inputs.cuda(), lengths)).backward()

    Guard(model, micro_batch_size=size).backward(lambda part: loss(model, part), (inputs, lengths))

    torch.testing.assert_close(runs.gradients(model), runs.gradients(reference), **runs.EXACT)


@pytest.mark.parametrize("uses_the_host", [False, True])
def test_a_batch_leaves_the_gpu_only_if_the_step_needs_it_on_the_host(uses_the_host):
    model, batch = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2).cuda()]), torch.ones(3, 2, device="cuda")

    def step(part):
        return model[1](model[0](part).cuda() if uses_the_host else part)

    torch.testing.assert_close(Guard(model).run(step, batch), step(batch.cpu() if uses_the_host else batch))


def test_an_output_that_is_updated_in_place_is_joined_by_its_last_value():
    model, seen = nn.Linear(2, 1).cuda(), torch.zeros((), dtype=torch.int64, device="cuda")

    def step(part):
        return {"loss": model(part).mean(), "step": seen.add_(1)}

    assert Guard(model, micro_batch_size=2).backward(step, torch.ones(8, 2))["step"] == seen


@pytest.mark.parametrize(("room", "place"), [("110MiB", "card"), ("50MiB", "host")])
def test_outputs_that_cannot_be_joined_on_the_device_are_joined_on_the_host(room, place):
    def step(part):
        features = model(part).tanh_()  # 64 MiB for the whole batch.
        return {"features": features, "first": features[:, 0, 0].clone(), "ids": part[:, 0, 0].cpu()}

    model, inputs = nn.Linear(4, 256).double().cuda(), torch.randn(32, 1024, 4, dtype=torch.float64)
    with torch.no_grad():
        expected = {name: value.cpu() for name, value in step(inputs.cuda()).items()}
    guard = Guard(model, wait=0, micro_batch_size=8)

    with memory_limit(room):
        output = guard.run(step, inputs)
        ooms = guard.stats.ooms
        del output
        output = guard.run(step, inputs)

    torch.testing.assert_close(output, expected, check_device=False, **runs.EXACT)
    assert [value.device.type for value in output.values()] == ["cuda", "cuda", "cpu"]
    assert is_offloaded(output["features"]) == (place == "host") and guard.stats.ooms == ooms > 0
