"""One script for each framework, which serves a job's first start and every restart, with default options.

`python -m tests.resume.job` imports the frameworks once, and forks a start for each line that it reads.
"""

import gc
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import lightning.pytorch as L
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import oomguard
from tests.resume import parts

EPOCHS, WINDOW, SAVED_EVERY = 3, 2, 3  # An epoch has seven batches, and so four steps.


class Network(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.layers, self.fails = parts.network(), lambda: start.fails
        kinds = torchmetrics.Accuracy, torchmetrics.Precision, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection(
            [kind(task="multiclass", num_classes=3) for kind in kinds]
        )

    def forward(self, ids, inputs):
        if self.fails():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        logits = self.layers(inputs)
        if self.training:
            self.scores.update(logits.detach(), ids % 3)
        return F.cross_entropy(logits, ids % 3)

    def epoch_scores(self):
        scores = {name: float(value) for name, value in self.scores.compute().items()}
        self.scores.reset()
        return scores


class Start:
    """It ends in that `way` at the `at`-th moment of this start. Its log is a file that all starts add to."""

    def __init__(self, folder, way=None, at=None):
        self.folder, self.way, self.at, self.moments, self.fails = Path(folder), way, at, 0, False
        self.checkpoint = oomguard.last_checkpoint(self.folder)
        parts.seed(1 if self.checkpoint is None else os.getpid())
        self.network = Network(self)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 0.01)

    def log(self, kind, key, value=None):
        with open(f"{self.folder}.log", "a") as file:
            print(json.dumps([kind, key, value]), file=file)

    def moment(self):
        self.moments += 1
        if self.moments == self.at:
            self.fails = self.way == "stop"
            if not self.fails:
                os.kill(os.getpid(), getattr(signal, self.way))

    def lightning(start):
        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.network, self.mean = start.network, torchmetrics.MeanMetric()
                self.register_buffer("average", torch.zeros((), dtype=torch.float64))

            def on_train_batch_start(self, *_):
                start.moment()

            def training_step(self, batch):
                loss = self.network(*batch)
                self.mean.update(loss.detach())
                self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True, batch_size=4)
                return loss

            def on_train_batch_end(self, outputs, batch, batch_idx):
                self.average.lerp_(outputs["loss"], 0.1)
                start.log("batch", self.global_step)
                start.moment()

            def on_validation_batch_start(self, *_):
                start.moment()

            def validation_step(self, batch):
                self.log("validation", self.network(*batch), batch_size=1)

            def on_train_epoch_end(self):
                logged = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
                start.log(
                    "epoch", self.current_epoch, [logged, self.network.epoch_scores(), float(self.average)]
                )
                start.moment()

            def configure_optimizers(self):
                halves = torch.optim.lr_scheduler.ReduceLROnPlateau(
                    start.optimizer, patience=0, threshold=0.9
                )
                return {"optimizer": start.optimizer, "lr_scheduler": halves, "monitor": "loss"}

        class Saving(ModelCheckpoint):
            def _save_checkpoint(self, trainer, path):
                super()._save_checkpoint(trainer, path)
                start.log("saved", trainer.global_step)
                start.moment()

        L.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            accumulate_grad_batches=WINDOW,
            callbacks=[
                oomguard.OOMGuard(),
                Saving(),
                Saving(filename="{step}", every_n_train_steps=SAVED_EVERY),
            ],
            default_root_dir=start.folder,
            logger=L.loggers.CSVLogger(start.folder),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        ).fit(Module(), parts.shuffled(), DataLoader(parts.Samples(), 14), ckpt_path=start.checkpoint)

    def accelerate(start):
        project = ProjectConfiguration(start.folder, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, project_config=project)
        schedule = torch.optim.lr_scheduler.ExponentialLR(start.optimizer, 0.9)
        model, optimizer, schedule, loader = accelerator.prepare(
            start.network, start.optimizer, schedule, parts.shuffled()
        )
        guard, mean = oomguard.AccelerateGuard(accelerator, model, optimizer), torchmetrics.MeanMetric()
        rest = guard.resume(start.checkpoint, loader)

        def save(step):
            accelerator.save_state()
            start.log("saved", step)
            start.moment()

        for epoch in range(rest.epoch, EPOCHS):
            mean.reset()
            batches, first = (rest, rest.batches_done) if epoch == rest.epoch else (loader, 0)
            for index, batch in enumerate(batches, first):
                start.moment()
                with accelerator.accumulate(model):
                    mean.update(guard.backward(lambda part: model(*part), batch))
                    guard.step()
                    schedule.step()
                    optimizer.zero_grad()
                step = 4 * epoch + (index + 1 + (index == 6)) // WINDOW
                start.log("batch", step)
                if index % SAVED_EVERY == 1:  # Some of these are inside a window.
                    save(step)
            start.log("epoch", epoch, [float(mean.compute()), model.epoch_scores()])
            save(4 * epoch + 4)

    def transformers(start):
        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **_):
                loss = model(inputs["labels"], inputs["inputs"])
                return (loss, {}) if return_outputs else loss

            def training_step(self, *args):
                start.moment()
                loss = super().training_step(*args)
                start.log("batch", self.state.global_step)
                return loss

        class Scores(transformers.TrainerCallback):
            def on_epoch_end(self, args, state, control, **_):
                if start.network.scores["MulticlassAUROC"].update_called:
                    start.log("epoch", state.epoch, start.network.epoch_scores())

            def on_log(self, args, state, control, logs, **_):
                has_sum = hasattr(Trainer, "_init_training_state")  # Older ones hide the unlogged loss.
                for name in logs.keys() & {"eval_loss", *["loss"] * has_sum}:
                    start.log("epoch", f"{name} {state.epoch}", round(logs[name], 3))

            def on_prediction_step(self, *_, **__):
                start.moment()

            def on_save(self, args, state, control, **_):
                start.log("saved", state.global_step)
                start.moment()

        data = [
            {"labels": index, "inputs": inputs}
            for index, inputs in map(parts.Samples(0).__getitem__, range(28))
        ]
        arguments = transformers.TrainingArguments(
            str(start.folder),
            per_device_train_batch_size=parts.ROWS,
            gradient_accumulation_steps=WINDOW,
            num_train_epochs=EPOCHS,
            save_steps=2,
            save_total_limit=2,
            eval_strategy="epoch",
            logging_strategy="epoch",
            label_names=["labels"],
            prediction_loss_only=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            use_cpu=True,
            disable_tqdm=True,
        )
        given = {"train_dataset": data, "eval_dataset": data[:16], "optimizers": (start.optimizer, None)}
        trainer = Trainer(start.network, arguments, callbacks=[Scores()], **given)
        oomguard.guard_trainer(trainer)
        trainer.train(resume_from_checkpoint=start.checkpoint)


def run(framework, *arguments):
    start = Start(*arguments)
    start.log("start", None)
    try:
        getattr(start, framework)()
    except oomguard.OutOfRemedies as stop:
        start.log("stopped", stop.checkpoint)
    else:
        start.log("end", None, {name: one.tolist() for name, one in start.network.state_dict().items()})


if __name__ == "__main__":
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    torch.set_num_threads(1)
    _ = oomguard.OOMGuard, oomguard.guard_trainer, torch._dynamo  # Or each start would import these.
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                run(*json.loads(line))
            except Exception:
                traceback.print_exc()
                os._exit(1)
            finally:
                os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)
