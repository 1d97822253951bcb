"""Step time with the guard over without, when nothing fails. Target: at most 1.02."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from tempfile import TemporaryDirectory

import lightning as L
from accelerate import Accelerator
from torch import nn
from torchmetrics import MeanMetric
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import oomguard
from benchmarks.device import DEVICE
from benchmarks.models import adamw, batch_norm_net, guarded_step, loss_of, plain_step, transformer
from benchmarks.timing import comparison, interleaved

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def measure(quick):
    cases = {
        "no guard on either side": _control,
        "`Guard`": _plain,
        "`AccelerateGuard`": _accelerate,
        "`OOMGuard`": partial(_lightning, "OOMGuard"),
        "`guard_trainer`": _transformers,
        "`HostMemoryGuard`": partial(_lightning, "HostMemoryGuard"),
    }
    networks = {"transformer": transformer, "BatchNorm net": batch_norm_net, "with a metric": _with_metric}
    for name, case in cases.items():
        for network, build in networks.items():
            # Both sides train the same tensors, since two copies can differ by more than the guard costs.
            with case(*build()) as steps:
                pairs = interleaved(*steps, rounds=1 if quick else 150)
            yield {"guard": name, "network": network, **comparison(pairs)}


def _with_metric():
    model, batch = batch_norm_net()
    return model.append(_Measuring().to(DEVICE)), batch


class _Measuring(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric(nan_strategy="disable")

    def forward(self, scores):
        self.mean.update(scores.detach())
        return scores


@contextmanager
def _control(model, batch):
    optimizer = adamw(model)
    yield plain_step(model, optimizer, batch), plain_step(model, optimizer, batch)


@contextmanager
def _plain(model, batch):
    optimizer = adamw(model)
    guard = oomguard.Guard(model, optimizer)
    yield plain_step(model, optimizer, batch), guarded_step(guard, model, optimizer, batch)


@contextmanager
def _accelerate(model, batch):
    accelerator = Accelerator(cpu=DEVICE.type == "cpu")
    model, optimizer = accelerator.prepare(model, adamw(model))
    guard = oomguard.AccelerateGuard(accelerator, model, optimizer)

    def unguarded():
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    def guarded():
        with accelerator.accumulate(model):
            guard.backward(lambda part: loss_of(model, part), batch)
            guard.step()
            optimizer.zero_grad()

    yield unguarded, guarded


@contextmanager
def _lightning(callback, model, batch):
    with (
        TemporaryDirectory() as folder,  # Without one, this Trainer's guard would note no restart point.
        _fitting(model, batch) as unguarded,
        _fitting(model, batch, getattr(oomguard, callback)(checkpoint_dir=folder)) as guarded,
    ):
        yield unguarded, guarded


@contextmanager
def _fitting(model, batch, *callbacks):
    pause = _LightningPause()
    trainer = L.Trainer(accelerator=DEVICE.type, devices=1, callbacks=[*callbacks, pause], **QUIET)
    with pause.stepping_through(partial(trainer.fit, _Module(model), repeat(batch))) as step:
        yield step


@contextmanager
def _transformers(model, batch):
    with (
        TemporaryDirectory() as folder,
        _training(model, batch, folder, lambda trainer: None) as unguarded,
        _training(model, batch, folder, partial(oomguard.guard_trainer, checkpoint_dir=folder)) as guarded,
    ):
        yield unguarded, guarded


@contextmanager
def _training(model, batch, folder, guard):
    quiet = {"disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(folder, use_cpu=DEVICE.type == "cpu", dataloader_pin_memory=False, **quiet)
    pause, fields = _TrainerPause(), dict(zip(("inputs", "labels"), batch, strict=True))
    trainer = Trainer(
        _ReturnsLoss(model),
        arguments,
        data_collator=lambda copies: dict(copies[0]),
        train_dataset=[fields] * 10_000,
        callbacks=[pause],
        optimizers=(adamw(model), None),
    )
    trainer.remove_callback(PrinterCallback)
    guard(trainer)
    with pause.stepping_through(trainer.train) as step:
        yield step


class _Pause:
    """Makes a Trainer wait after each step."""

    def __init__(self):
        self.allowed, self.arrived = queue.SimpleQueue(), queue.SimpleQueue()

    @contextmanager
    def stepping_through(self, train):
        """Run `train` in a thread, and give a function that lets it take one step."""
        with ThreadPoolExecutor(1) as thread:
            fit = thread.submit(train)
            fit.add_done_callback(self.arrived.put)
            self.arrived.get()
            try:
                yield lambda: self.let_one_step_run(fit)
            finally:
                self.allowed.put(False)
            fit.result()

    def may_go_on(self):
        self.arrived.put(None)
        return self.allowed.get()

    def let_one_step_run(self, fit):
        if fit.done():
            raise RuntimeError("The Trainer stopped before the measurement ended.") from fit.exception()
        self.allowed.put(True)
        self.arrived.get()


class _LightningPause(_Pause, L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = not self.may_go_on()


class _TrainerPause(_Pause, TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = not self.may_go_on()


class _ReturnsLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, labels):
        return {"loss": loss_of(self.model, (inputs, labels))}


class _Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return adamw(self.model)
