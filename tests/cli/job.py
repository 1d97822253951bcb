"""A user's script with no guard in it: `job.py FRAMEWORK [--free SIZE] [--batch-norm] [--guard]`.

It saves its weights as `weights.pt`, even after an error.
"""

import argparse
import atexit
import os
import sys
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self, batch_norm):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 128), nn.BatchNorm1d(256) if batch_norm else nn.Identity()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(6)))
        self.head = nn.Linear(128, 3)

    def forward(self, x, labels):
        hidden = self.norm(self.first(x))  # The culprit.
        return {"loss": F.cross_entropy(self.head(self.blocks(hidden).mean(1)), labels)}


def limit(arguments):
    if not arguments.free:
        return nullcontext()
    from oomguard.testing import memory_limit

    return memory_limit(arguments.free, DEVICE)


def lightning(net, samples, arguments):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.net(**batch)["loss"])

        def on_validation_epoch_end(self):
            torch.save(self.state_dict(), "best.pt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    callbacks = []
    if arguments.guard:
        from oomguard import OOMGuard

        callbacks.append(OOMGuard(micro_batch_size=8))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = L.Trainer(max_epochs=1, devices=arguments.devices, callbacks=callbacks, **quiet)
    before = list(trainer.callbacks)
    with limit(arguments):
        trainer.fit(Module(), DataLoader(samples, 32), DataLoader(samples[:8], 8))
    assert trainer.callbacks == before


def trainer(net, samples, arguments):
    from transformers import Trainer, TrainingArguments

    sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    given = TrainingArguments("out", optim="sgd", learning_rate=0.1, disable_tqdm=True, **sizes)
    given._n_gpu = min(given.n_gpu, 1)
    trainer = Trainer(net, given, train_dataset=samples, eval_dataset=samples[:8])
    with limit(arguments):
        trainer.train()


def loop(net, samples, arguments):
    optimizer = torch.optim.SGD(net.to(DEVICE).parameters(), lr=0.1, momentum=0.9)
    guard = None
    if arguments.guard:
        from oomguard import Guard

        guard = Guard(net, optimizer)
    with limit(arguments):
        for batch in DataLoader(samples, 32):
            batch = {name: value.to(DEVICE) for name, value in batch.items()}
            if guard:
                guard.backward(lambda data: net(**data), batch)
            else:
                net(**batch)["loss"].backward()  # The loop's line.
            (guard or optimizer).step()
            optimizer.zero_grad()


def functional(net, samples, arguments):
    for batch in DataLoader(samples, 32):
        gradients = torch.autograd.grad(net(**batch)["loss"], net.parameters())
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework", nargs="?", default="lightning")
    parser.add_argument("--free")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--batch-norm", action="store_true")
    parser.add_argument("--guard", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    net = Net(arguments.batch_norm)
    samples = [{"x": torch.randn(256, 4), "labels": index % 3} for index in range(64)]
    try:
        globals()[arguments.framework](net, samples, arguments)
    finally:
        torch.save({name: value.cpu() for name, value in net.state_dict().items()}, "weights.pt")
    if arguments.devices > 1:
        # A thread of gloo that frees a tensor while Python shuts down aborts the process.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)
