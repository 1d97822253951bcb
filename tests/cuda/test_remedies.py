import copy

import pytest
import torch
from torch import nn

from oomguard.remedies import BatchSize, Request
from tests.remedies.simulation import planner_for, whole

pytestmark = pytest.mark.cuda


def test_checkpointing_keeps_dropout_masks_and_statistics():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)) for _ in range(6))
    model = nn.Sequential(*blocks).double().cuda()

    def result(plan):
        trained = copy.deepcopy(model)
        torch.manual_seed(1)
        with planner_for(trained).around_attempt(plan.levels):
            trained(torch.randn(16, 8, dtype=torch.float64, device="cuda")).square().mean().backward()
        return [weight.grad for weight in trained.parameters()], trained.state_dict()

    torch.testing.assert_close(result(whole(blocks=100)), result(whole()))


def test_sizing_reads_the_real_allocator():
    remedies, request = planner_for(nn.Linear(1, 1).cuda()), Request(BatchSize(32, 320), torch.device("cuda"))
    for _ in range(64):
        while (plan := remedies.plan(request)).sizes[0] > 11:
            assert remedies.failed(request, plan)
        remedies.succeeded(request, plan)
    assert plan.sizes == (11, 11, 10)
