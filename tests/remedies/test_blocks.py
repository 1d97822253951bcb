"""Which modules are checkpointed."""

import pytest
import torch
import torchmetrics
from torch import nn

from oomguard.remedies.checkpointing import find_blocks, named_blocks
from tests.remedies.models import Residual, UNet, flat_net, residual_net
from tests.remedies.simulation import planner_for


def innermost(model):
    return [block.name for block in find_blocks(model) if block.tier == 0]


def test_stages_are_opened():
    stages = {f"layer{index}": nn.Sequential(Residual(2), Residual(2)) for index in (1, 2)}
    model = nn.Module()
    for name, module in {"stem": nn.Conv2d(3, 2, 1), **stages}.items():
        model.add_module(name, module)
    assert innermost(model) == ["layer1.0", "layer1.1", "layer2.0", "layer2.1"]


def test_a_flat_sequential_is_cut_before_its_convolutions():
    assert innermost(flat_net(3, 2)) == ["model[0:3]", "model[3:6]", "model[6:9]"]


def test_a_module_that_holds_a_model_a_loss_and_a_metric():
    holder = nn.Module()
    holder.net, holder.loss, holder.metric = UNet(2, 1), nn.MSELoss(), torchmetrics.MeanMetric()
    holder.metric.features = Residual(2)
    assert innermost(holder) == ["net.down.0", "net.bottom", "net.up.0"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["DoubleConv"], ["down.0", "down.1", "bottom", "up.0", "up.1"]),
        (["up", "bottom"], ["bottom", "up.0", "up.1"]),
        (["down.*", "down.0"], ["down.0", "down.1"]),
    ],
)
def test_named_blocks_under_a_wrapper(names, expected):
    blocks = named_blocks(torch.compile(UNet(2, 2), backend="eager"), names)
    assert [block.name for block in blocks] == [f"_orig_mod.{path}" for path in expected]


def test_a_name_that_matches_nothing_lists_what_there_is():
    with pytest.raises(ValueError, match=r"no 'Resdual'.*classes include.*Residual.*paths include.*1\.0"):
        planner_for(residual_net(2, 2), blocks=["Residual", "Resdual"])
