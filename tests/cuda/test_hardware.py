"""What the emulator cannot show: cuDNN, Triton's kernels, CUDA graphs, real rounding and real streams."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from oomguard import Guard, OutOfRemedies
from oomguard.testing import memory_limit
from tests import runs
from tests.remedies.simulation import planner_for, whole

pytestmark = [pytest.mark.cuda, pytest.mark.hardware]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.2), nn.Linear(8, 8)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0])


def contrastive(features):
    features = F.normalize(features.mean(1))
    return F.cross_entropy(20 * features @ features.T, torch.arange(len(features), device="cuda"))


@pytest.mark.parametrize(("loss", "exact"), [(lambda y: y.square().mean(), True), (contrastive, False)])
def test_the_split_is_checked_with_cudnns_dropout(loss, exact):
    model = Recurrent().double().cuda()
    guard = Guard(model, micro_batch_size=8)

    guard.backward(lambda part: loss(model(part)), torch.randn(16, 6, 8, dtype=torch.float64))

    assert guard.stats.exact == exact and ("Result: exact." in guard.report()) == exact


def test_a_recomputation_has_cudnns_first_masks():
    model, batch = (
        nn.Sequential(Recurrent(), Recurrent()).double().cuda(),
        torch.randn(4, 6, 8).double().cuda(),
    )
    remedies, outputs = planner_for(model), []
    model[0].lstm.register_forward_hook(lambda *call: outputs.append(call[2][0].detach()))

    for _ in range(2):  # The first pass finds the blocks.
        outputs.clear()
        with remedies.around_attempt(whole(blocks=100).levels):
            model(batch).square().mean().backward()

    assert len(outputs) == 2
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-12)


class Flex(nn.Module):
    attend = staticmethod(torch.compile(flex_attention))

    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, hidden):
        heads = self.project(hidden).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).contiguous()
        return hidden + self.mix(self.attend(*heads).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("loss", "exact"), [(lambda y: y.square().mean(), True), (contrastive, False)])
def test_the_split_is_checked_with_flex_attention(loss, exact):
    model = Flex().cuda()
    guard = Guard(model, micro_batch_size=6)

    guard.backward(lambda part: loss(model(part)), torch.randn(12, 128, 32))

    assert guard.stats.exact == exact and ("Result: exact." in guard.report()) == exact


def test_checkpointing_saves_memory_with_flex_attention():
    model, batch = nn.Sequential(*(Flex() for _ in range(8))).cuda(), torch.randn(1, 8192, 32).cuda()

    def peak(blocks):
        torch.cuda.reset_peak_memory_stats()
        with planner_for(model).around_attempt(whole(blocks).levels):
            model(batch).square().mean().backward()
        return torch.cuda.max_memory_allocated()

    peak(0)  # Compiles.
    assert peak(100) < peak(0)


def test_a_step_with_cuda_graphs_trains_and_stops_at_an_oom():
    model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 1)).cuda()
    reference, batch = copy.deepcopy(model), torch.randn(8, 16, 4).cuda()
    reference(batch).mean().backward()
    model = torch.compile(model, mode="reduce-overhead")  # `model.compile()` skips torch's own modules.
    guard = Guard(model, wait=0)
    for _ in range(4):
        model.zero_grad()
        guard.backward(lambda part: model(part).mean(), batch)
    gradients = runs.gradients(model._orig_mod)
    torch.testing.assert_close(gradients, runs.gradients(reference), rtol=1e-3, atol=1e-4)

    with pytest.raises(OutOfRemedies, match="CUDA graphs"), memory_limit("32MiB"):
        guard.backward(lambda part: model(part).mean(), torch.randn(8, 8192, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpus_rounding_raises_no_false_alarm(dtype):
    for _ in range(6):
        layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6))
        model = nn.Sequential(*layers, nn.Linear(256, runs.CLASSES)).to("cuda", dtype)
        batch = torch.randn(16, 128, 256, dtype=dtype), torch.randint(runs.CLASSES, (16, 128))
        guard = Guard(model, micro_batch_size=8)

        guard.backward(lambda part, model=model: runs.token_loss(model, part), batch)

        assert guard.stats.exact


def test_a_pinned_batch_may_be_refilled_as_soon_as_the_guard_returns():
    model, batch = nn.Linear(4, 1).cuda(), torch.ones(8, 4).pin_memory()
    guard = Guard(model)
    guard.backward(lambda part: model(part).sum(), batch)  # Starts cuBLAS, which would wait by itself.
    model.zero_grad()
    torch.cuda._sleep(2**30)  # The copy is queued behind this.

    guard.backward(lambda part: model(part).sum(), batch)
    batch.zero_()

    assert model.weight.grad.tolist() == [[8] * 4]
