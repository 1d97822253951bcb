"""On a GPU that can allocate nothing more, a stop still writes its checkpoint, and that resumes exactly."""

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
import transformers
from torch import nn
from torch.utils.data import DataLoader

import oomguard
from tests import emucuda, runs
from tests.integrations import trainers
from tests.integrations.loops import fresh_accelerator
from tests.integrations.modules import trainer_with

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device", "full_host")]

WINDOW, FAILING_BATCH = 2, 3  # In the middle of the second window.


class Network(nn.Module):
    def __init__(self, fills_the_device):
        super().__init__()
        torch.manual_seed(0)
        self.samples = [{"x": image} for image in torch.randn(24, 3, 6, 6).double()]
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.3), nn.Flatten(), nn.Linear(128, 1)
        self.layers, self.mean = nn.Sequential(*layers).double(), torchmetrics.MeanMetric()
        self.calls, self.fills_the_device = runs.CallLogger(), fills_the_device

    def forward(self, x):
        if self.fills_the_device and len(self.calls) == FAILING_BATCH:
            emucuda.set_tensor_limit(0)
        self.calls.append(None)
        self.mean.update((loss := self.layers(x).square().mean()).detach())
        return {"loss": loss}


def plain(network, folder, checkpoint, options):
    optimizer, done = runs.adamw(network.cuda().parameters()), 0
    guard = oomguard.Guard(network, optimizer, **options)
    batches = list(DataLoader(network.samples, 4))
    if checkpoint:
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizers"][0])
        guard.load_state_dict(saved["guard"])
        torch.cuda.set_rng_state(saved["ranks"][0]["random"]["cuda"])
        done = saved["batches_done"]
    for index, batch in list(enumerate(batches, 1))[done:]:
        guard.backward(lambda part: network(**part), batch)
        if index % WINDOW == 0:
            guard.step()
            optimizer.zero_grad()


def accelerate(network, folder, checkpoint, options):
    accelerator = fresh_accelerator(gradient_accumulation_steps=WINDOW)
    loader = DataLoader(network.samples, 4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(network, runs.adamw(network.parameters()), loader)
    guard = oomguard.AccelerateGuard(accelerator, model, optimizer, **options)
    for batch in guard.resume(checkpoint, loader):
        with accelerator.accumulate(model):
            guard.backward(lambda part: model(**part), batch)
            guard.step()
            optimizer.zero_grad()


def lightning(network, folder, checkpoint, options):
    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.network(**batch)

        def configure_optimizers(self):
            return runs.adamw(self.parameters())

    module = Module()
    module.network = network
    trainer = trainer_with(oomguard.OOMGuard(**options), accumulate_grad_batches=WINDOW)
    trainer.fit(module, DataLoader(network.samples, 4, shuffle=True), ckpt_path=checkpoint)


def trainer(network, folder, checkpoint, options):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": WINDOW}
    arguments = trainers.arguments_for(transformers.TrainingArguments, folder, **sizes)
    trainer = transformers.Trainer(network, arguments, train_dataset=network.samples)
    oomguard.guard_trainer(trainer, **options)
    trainer.train(resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize("train", [plain, accelerate, lightning, trainer])
def test_the_stop_is_saved_and_resumed(tmp_path, train):
    options = {"checkpoint_dir": tmp_path, "wait": 0}
    train(expected := Network(False), tmp_path, None, {"enabled": False})

    with pytest.raises(oomguard.OutOfRemedies) as stop:
        train(Network(True), tmp_path, None, options)
    emucuda.set_tensor_limit(None)
    assert stop.value.checkpoint, stop.value
    train(resumed := Network(False), tmp_path, stop.value.checkpoint, options)

    assert len(resumed.calls) == 4
    runs.assert_same_weights(resumed, expected)
    torch.testing.assert_close(resumed.mean.compute(), expected.mean.compute())
