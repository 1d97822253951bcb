"""The main cases under a real memory fraction. Each compares with an unguarded run that had no limit."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from oomguard.testing import memory_limit
from tests import emucuda

pytestmark = pytest.mark.cuda

DEVICE = "cuda"
ROWS, POSITIONS, WIDTH = 14, 512, 512  # In float64 one activation has 28 MiB, and 2 MiB for each row.
ROOM = "64MiB"
EXACT = {"rtol": 0, "atol": 1e-9}


def network(dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 5)).to(DEVICE, dtype)


def padded_batches(count, dtype=torch.float64):
    labels = torch.randint(5, (count, ROWS, POSITIONS))
    labels[torch.arange(POSITIONS) >= torch.randint(1, POSITIONS, (count, ROWS, 1))] = -100
    inputs = torch.randn(count, ROWS, POSITIONS, 4, dtype=dtype)
    return list(zip(inputs.to(DEVICE), labels.to(DEVICE), strict=True))


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def train(start, batches, room=None, window=1, loss=token_loss, **adamw):
    """Guarded if there is a limit. Returns the weights and losses, and the guard's statistics."""
    model = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    guard, losses = oomguard.Guard(model, optimizer, wait=0), []
    with memory_limit(room, DEVICE) if room else nullcontext():
        for index, batch in enumerate(batches, 1):
            if room:
                losses.append(guard.backward(lambda part: loss(model, part), batch).item())
            else:
                (whole := loss(model, batch)).backward()
                losses.append(whole.item())
            if index % window == 0:
                guard.clip_grad_norm_(0.05) if room else nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                (guard if room else optimizer).step()
                optimizer.zero_grad()
    return (model.state_dict(), losses), guard.stats


@pytest.mark.parametrize(("window", "fused"), [(1, False), (2, False), (1, True)])
def test_a_split_run_ends_with_the_same_weights(segments, window, fused):
    model, batches = network(), padded_batches(2)
    expected, _ = train(model, batches, window=window, fused=fused or None)
    result, stats = train(model, batches, ROOM, window, fused=fused or None)
    assert stats.ooms > 0
    assert stats.micro_batch_size < ROWS
    assert stats.exact
    torch.testing.assert_close(result, expected, **EXACT)


def test_any_capacity_is_exact(segments):
    model, batches, had_ooms = network(), padded_batches(2), []
    expected, _ = train(model, batches)
    for room in ("512MiB", "48MiB", "24MiB", "6MiB", "2MiB"):
        result, stats = train(model, batches, room)
        torch.testing.assert_close(result, expected, **EXACT)
        had_ooms.append(stats.ooms > 0)
    assert had_ooms == [False, True, True, True, True]
    # On a real GPU, expandable segments leave room enough for a split.
    assert "offload" in stats.remedies or (segments == "expandable" and not emucuda.active())


def test_one_large_sample_is_checkpointed(segments):
    blocks = [nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)) for _ in range(10)]
    model = nn.Sequential(*blocks).to(DEVICE, torch.float64)
    batches = [torch.randn(1, 3072, 4, dtype=torch.float64, device=DEVICE)]

    def loss(model, batch):
        return model(batch).square().mean()

    expected, _ = train(model, batches, loss=loss)
    result, stats = train(model, batches, "100MiB", loss=loss)
    assert stats.remedies == ("checkpointing",)
    torch.testing.assert_close(result, expected, **EXACT)


def test_a_sample_that_cannot_fit_stops_the_run(full_host):
    model, batches = network(), padded_batches(1)
    train(model, batches)  # cuBLAS takes its workspace now.
    one_long_sample = tuple(field.flatten(0, 1)[None] for field in batches[0])
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        train(model, [one_long_sample], "8MiB")
    assert stop.value.diagnosis.cause == "sample_too_large"


def test_inference_joins_the_parts_of_a_batch_from_the_host():
    model, inputs = network(), padded_batches(1)[0][0]
    expected, on_host, guard = model(inputs).detach(), inputs.cpu(), oomguard.Guard(model)
    with memory_limit("40MiB", DEVICE):
        logits = guard.run(model, on_host)
    assert guard.stats.ooms > 0
    torch.testing.assert_close(logits, expected, check_device=False, **EXACT)


def test_fp16_with_a_scaler():
    model, (batch,) = network(torch.float32), padded_batches(1, torch.float32)
    reference, scaler = copy.deepcopy(model), torch.amp.GradScaler(DEVICE, init_scale=1024)

    def loss(model, part):
        with torch.autocast(DEVICE, torch.float16):
            return token_loss(model, part)

    scaler.scale(loss(reference, batch)).backward()
    expected = [parameter - parameter.grad / 1024 for parameter in reference.parameters()]
    guard = oomguard.Guard(model, torch.optim.SGD(model.parameters(), lr=1), scaler)
    with memory_limit("18MiB", DEVICE):
        guard.backward(lambda part: loss(model, part), batch)
        guard.step()
    assert guard.stats.ooms > 0
    torch.testing.assert_close(list(model.parameters()), expected, rtol=0, atol=1e-3)


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return token_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, guard, batches = Module(), oomguard.OOMGuard(), padded_batches(2)
    module.model = network()
    (expected, _), _ = train(module.model, batches)
    options = {"max_epochs": 1, "gradient_clip_val": 0.05, "barebones": True}
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, callbacks=[guard], **options)
    with memory_limit(ROOM, DEVICE):
        trainer.fit(module, iter(batches))
    assert guard.stats.ooms > 0
    torch.testing.assert_close(module.model.state_dict(), expected, check_device=False, **EXACT)


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # Other tests chose the CPU.
    accelerator, model, batches = accelerate.Accelerator(), network(), padded_batches(2)
    (expected, _), _ = train(model, batches)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    guard = oomguard.AccelerateGuard(accelerator, model, optimizer)
    with memory_limit(ROOM, DEVICE):
        for batch in batches:
            with accelerator.accumulate(model):
                guard.backward(lambda part: token_loss(model, part), batch)
                guard.clip_grad_norm_(0.05)
                guard.step()
                optimizer.zero_grad()
    assert guard.stats.ooms > 0
    torch.testing.assert_close(model.state_dict(), expected, **EXACT)
