"""Step time with the guard over without, when nothing fails. Target: at most 1.02."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from tempfile import TemporaryDirectory

import lightning as L
from accelerate import Accelerator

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
        "`HostMemoryGuard`": partial(_lightning, "HostMemoryGuard"),
    }
    for name, case in cases.items():
        for network, build in {"transformer": transformer, "BatchNorm net": batch_norm_net}.items():
            # Both sides train the same tensors, since two copies can differ by more than the guard costs.
            with case(*build()) as steps:
                pairs = interleaved(*steps, rounds=1 if quick else 150)
            yield {"guard": name, "network": network, **comparison(pairs)}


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
    """Run `fit` in a thread that waits between steps, and give a function that lets it take one."""
    pause = _Pause()
    trainer = L.Trainer(accelerator=DEVICE.type, devices=1, callbacks=[*callbacks, pause], **QUIET)
    with ThreadPoolExecutor(1) as thread:
        fit = thread.submit(trainer.fit, _Module(model), repeat(batch))
        fit.add_done_callback(pause.arrived.put)
        pause.arrived.get()
        try:
            yield lambda: pause.let_one_step_run(fit)
        finally:
            trainer.should_stop = True
            pause.allowed.put(None)
        fit.result()


class _Pause(L.Callback):
    def __init__(self):
        self.allowed, self.arrived = queue.SimpleQueue(), queue.SimpleQueue()

    def on_train_batch_end(self, *_):
        self.arrived.put(None)
        self.allowed.get()

    def let_one_step_run(self, fit):
        if fit.done():
            raise RuntimeError("The Trainer stopped before the measurement ended.") from fit.exception()
        self.allowed.put(None)
        self.arrived.get()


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
