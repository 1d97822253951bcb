"""One tiny run for each framework. They use only public names, so that any release can run them."""

import math

import fsspec
import lightning.pytorch as L
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader

import oomguard

EPOCHS, BATCHES, ROWS, WINDOW = 2, 6, 4, 2
DATA = [
    {"inputs": torch.arange(1.0, 4.0).double().mul(index + 1).sin(), "labels": torch.tensor(index % 2)}
    for index in range(BATCHES * ROWS)
]
# How many samples fit, by the batch's number. The stop comes inside a window of the second epoch.
SPLIT_AND_STOP = {1: 2, 9: 0}


class CallLogger(list):
    """A guard leaves an object of such a name alone, so it keeps the calls of failed attempts too."""


class Run:
    """`options` is None for an unguarded run. Each method trains, and returns the model."""

    def __init__(self, directory, options=None, room=(), checkpoint=None):
        self.directory, self.room, self.checkpoint = str(directory), dict(room), checkpoint
        self.options = None if options is None else {"wait": 0, "checkpoint_dir": self.directory} | options
        self.guard, self.batches, self.sizes = None, 0, CallLogger()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        torch.manual_seed(1 if checkpoint is None else 2)  # A resumed run must not rely on its own seed.
        self.model = nn.Linear(3, 2).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def loss(self, batch):
        self.sizes.append(len(batch["inputs"]))
        if self.sizes[-1] > self.room.get(self.batches, math.inf):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return F.cross_entropy(self.model(batch["inputs"]), batch["labels"])

    def backward(self, batch, unguarded):
        if self.guard:
            self.guard.backward(self.loss, batch)
        else:
            unguarded(self.loss(batch))

    def plain(self):
        batches = list(DataLoader(DATA, ROWS)) * EPOCHS
        if self.options is not None:
            self.guard = oomguard.Guard(self.model, self.optimizer, **self.options)
        if self.checkpoint is not None:
            with fsspec.open(self.checkpoint) as file:
                saved = torch.load(file, weights_only=True)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizers"][0])
            self.guard.load_state_dict(saved["guard"])
            for name, parameter in self.model.named_parameters():
                parameter.grad = saved["gradients"].get(name)
            self.batches = saved.get("batches_done", saved["batches_trained"])
            if saved["unstepped"] is not None:
                self.guard.step()
                self.optimizer.zero_grad()
        for batch in batches[self.batches :]:
            self.backward(batch, torch.Tensor.backward)
            self.batches += 1
            if self.batches % WINDOW == 0:
                (self.guard or self.optimizer).step()
                self.optimizer.zero_grad()
        return self.model

    def accelerate(self):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW)
        loader = DataLoader(DATA, ROWS, shuffle=True)
        model, optimizer, loader = accelerator.prepare(self.model, self.optimizer, loader)
        if self.options is not None:
            self.guard = oomguard.AccelerateGuard(accelerator, model, optimizer, **self.options)
        rest = None if self.checkpoint is None else self.guard.resume(self.checkpoint, loader)
        for _ in range(0 if rest is None else rest.epoch, EPOCHS):
            for batch in loader if rest is None else rest:
                with accelerator.accumulate(model):
                    self.backward(batch, accelerator.backward)
                    (self.guard or optimizer).step()
                    optimizer.zero_grad()
                self.batches += 1
            rest = None
        return self.model

    def lightning(run):
        class Module(L.LightningModule):
            def training_step(self, batch):
                return run.loss(batch)

            def on_train_batch_end(self, *_):
                run.batches += 1

            def configure_optimizers(self):
                return run.optimizer

        module = Module()
        module.model = run.model
        if run.options is not None:
            run.guard = oomguard.OOMGuard(**run.options)
        L.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            accumulate_grad_batches=WINDOW,
            callbacks=[run.guard] if run.guard else [],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(DATA, ROWS, shuffle=True), ckpt_path=run.checkpoint)
        return run.model

    def transformers(run):
        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                return run.loss(inputs)

            def training_step(self, *args):
                loss = super().training_step(*args)
                run.batches += 1
                return loss

        arguments = transformers.TrainingArguments(
            run.directory,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=WINDOW,
            num_train_epochs=EPOCHS,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            seed=1,
        )
        trainer = Trainer(run.model, arguments, train_dataset=DATA, optimizers=(run.optimizer, None))
        # The Trainer's shuffling differs between its versions, and is not the guard's to restore.
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(DATA)
        if run.options is not None:
            run.guard = oomguard.guard_trainer(trainer, **run.options)
        trainer.train(resume_from_checkpoint=run.checkpoint)
        return run.model


FRAMEWORKS = ("plain", "lightning", "accelerate", "transformers")
