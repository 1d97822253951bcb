"""Each integration's loop, as its users write it. `run.options` is None for an unguarded run."""

from operator import itemgetter

import lightning.pytorch as L
import torch
import transformers
from lightning.fabric import Fabric
from torch.utils.data import default_collate

import oomguard
from tests.integrations.loops import fresh_accelerator
from tests.integrations.modules import loader, trainer_with
from tests.integrations.trainers import arguments_for
from tests.tinydevice import DEVICE


def loss_in(output):
    return output["loss"] if isinstance(output, dict) else output


def loop(run, optimizer, batches, backward, step_of_wrapper=None):
    """Accelerate and Fabric want the step to go through the `forward` of the model that they return."""
    guard, model = run.guard, run.model
    run.start()
    for index, batch in enumerate(batches):
        model.before_batch(index, batch)
        step = step_of_wrapper or model.step
        if model.stage != "train":
            output = guard.run(step, batch) if guard else torch.no_grad()(step)(batch)
        else:
            if guard:
                output = guard.backward(step, batch)
            else:
                backward(loss_in(output := step(batch)))
            (guard or optimizer).step()
            optimizer.zero_grad()
        run.end_batch(output)
        del output


def guard(run):
    model, optimizer, batches = run.build()
    run.protect(oomguard.Guard, model, optimizer)
    loop(run, optimizer, batches, torch.Tensor.backward)


def accelerate(run):
    model, optimizer, batches = run.build()
    accelerator = fresh_accelerator()
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(batches))
    run.protect(oomguard.AccelerateGuard, accelerator, model, optimizer)
    loop(run, optimizer, batches, accelerator.backward, lambda batch: model(**batch))


def fabric(run):
    model, optimizer, batches = run.build()
    fabric = Fabric(accelerator=DEVICE, devices=1, precision="64-true")
    model, optimizer = fabric.setup(model, optimizer)
    run.protect(oomguard.FabricGuard, fabric, model, optimizer)
    loop(run, optimizer, batches, fabric.backward, lambda batch: model(**batch))


class Steps(L.LightningModule):
    """Lightning's steps, around a scenario's own."""

    def training_step(self, batch):
        return self.logged(self.step(batch), batch)

    def validation_step(self, batch):
        return self.logged(self.step(batch), batch)

    def predict_step(self, batch):
        return self.step(batch)

    def logged(self, output, batch):
        values = output if isinstance(output, dict) else {"loss": output}
        for name, value in values.items():
            if torch.is_tensor(value) and value.ndim == 0:
                self.log(name, value.double(), on_step=True, on_epoch=True, batch_size=len(batch["y"]))
        return output


class RowLogger(L.loggers.Logger):
    name, version = "rows", 0

    def __init__(self, run):
        super().__init__()
        self.run = run

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.run.add_row(metrics, step)


class BatchLogger(L.Callback):
    def __init__(self, run):
        self.run = run

    def start(self, *_):
        self.run.start()

    def before(self, trainer, module, batch, index, *_):
        module.before_batch(index, batch)

    def after(self, trainer, module, output, *_):
        self.run.end_batch(output, trainer.callback_metrics)

    on_train_start = on_validation_start = on_predict_start = start
    on_train_batch_start = on_validation_batch_start = on_predict_batch_start = before
    on_train_batch_end = on_validation_batch_end = on_predict_batch_end = after


def lightning(run):
    class Module(run.scenario, Steps):
        log = L.LightningModule.log

        def configure_optimizers(self):
            return run.optimizer

    module, _, batches = run.build(Module)
    callbacks = filter(None, [run.protect(oomguard.OOMGuard), BatchLogger(run)])
    trainer = trainer_with(*callbacks, logger=RowLogger(run), log_every_n_steps=1)
    result = getattr(trainer, "fit" if module.stage == "train" else module.stage)(module, loader(batches))
    if module.stage == "predict":
        run.note("returned", result)
    run.note("logged", trainer.callback_metrics)


class StepLogger(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_train_begin(self, *_, **__):
        self.run.start()

    def on_step_end(self, *_, **__):
        self.run.end_batch(None)

    on_prediction_step = on_step_end

    def on_log(self, arguments, state, control, logs, **_):
        self.run.add_row(without_times(logs), state.global_step)


def without_times(logs):
    return {name: value for name, value in logs.items() if not name.endswith(("time", "per_second"))}


def trainer(run):
    class Model(run.scenario):
        def forward(self, x, y):
            output = self.step({"x": x, "y": y})
            return output if isinstance(output, dict) else {"loss": output}

    model, optimizer, batches = run.build(Model)
    rows = [{"x": x, "y": y} for batch in batches for x, y in zip(*itemgetter("x", "y")(batch), strict=True)]
    size = len(batches[0]["y"])
    arguments = arguments_for(
        transformers.TrainingArguments,
        run.folder / "trainer",
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        label_names=["y"],
        dataloader_pin_memory=False,
    )
    given = {"optimizers": (optimizer, None), "callbacks": [StepLogger(run)]}
    trainer = transformers.Trainer(model, arguments, default_collate, rows, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    run.protect(oomguard.guard_trainer, trainer)
    if model.stage == "train":
        trainer.train()
    else:
        run.start()
        predictions, labels, metrics = trainer.predict(rows)
        run.note("returned", [predictions, labels])
        run.note("logged", without_times(metrics))


FRAMEWORKS = {one.__name__: one for one in (guard, lightning, accelerate, fabric, trainer)}
