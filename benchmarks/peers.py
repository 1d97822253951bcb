"""Each cell: the largest weight error; samples lost / repeated; forward passes."""

import contextlib
import gc
import io
import tempfile
from importlib.util import find_spec
from unittest import mock

import lightning as L
import torch
from accelerate import find_executable_batch_size
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import memory as lightning_memory
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

import oomguard
from benchmarks.healthy import QUIET
from benchmarks.passes import train_guarded
from benchmarks.shortages import LENGTH, ROWS, Run, Shortage, collate, shortages


def measure(quick):
    gc.freeze()  # The peers collect garbage after each OOM, which is slow with so much imported.
    steps = 3 if quick else 60
    cases = shortages(steps)
    cases["an OOM in the optimizer"] = Shortage([LENGTH] * steps, lambda step: 40, steps // 2)
    if quick:
        cases = dict([next(iter(cases.items()))])
    expected = {name: _without_a_limit(shortage) for name, shortage in cases.items()}
    yield {"": "the best possible"} | {name: f"0; 0 / 0; {cases[name].fewest_passes()}" for name in cases}
    for tool, train in _tools().items():
        yield {"": tool} | {name: _outcome(train, cases[name], expected[name]) for name in cases}


def _tools():
    tools = {
        "oomguard": train_guarded,
        "Accelerate `find_executable_batch_size`": _accelerate,
        "Transformers `auto_find_batch_size`": _transformers,
        "Lightning `Tuner`": _tuner,
    }
    if find_spec("composer"):
        from benchmarks import with_composer

        tools["Composer `auto`"] = with_composer.by_samples
        tools["Composer `auto`, told to count tokens"] = with_composer.by_tokens
    return tools


def _outcome(train, shortage, expected):
    run = Run(shortage)
    try:
        with run.limited(), contextlib.redirect_stdout(io.StringIO()):
            train(run)
    except torch.OutOfMemoryError:
        return "dies"
    lost, repeated = len(run.samples) - len(run.uses), run.uses.total() - len(run.uses)
    error = (run.weights() - expected).abs().max()
    return f"{f'{error:.0e}' if error else 0}; {lost} / {repeated}; {run.passes}"


def _without_a_limit(shortage):
    run = Run(shortage)
    _train(run, ROWS)
    return run.weights()


def _train(run, batch_size):
    for batch in run.loader(batch_size):
        run.model(**batch)["loss"].backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


def _accelerate(run):
    @find_executable_batch_size(starting_batch_size=ROWS)
    def train(batch_size):
        run.start_again()  # Its manual builds the model inside this function.
        _train(run, batch_size)

    train()


class _InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def _transformers(run):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            auto_find_batch_size=True,
            per_device_train_batch_size=ROWS,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            use_cpu=True,
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        _InOrder(run.model, arguments, collate, run.samples, optimizers=(run.optimizer, None)).train()


def _tuner(run):
    module = _Module(run)
    # Lightning knows an OOM by CUDA's wording, which this allocator does not use.
    recognising = mock.patch.object(lightning_memory, "is_cuda_out_of_memory", oomguard.is_oom)
    with tempfile.TemporaryDirectory() as folder, recognising:
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **QUIET)
        Tuner(trainer).scale_batch_size(module, mode="binsearch", max_val=ROWS)
        run.start_again()
        run.uses.clear()  # The search's updates are undone, and only its passes count.
        run.steps = 0
        trainer.fit(module)


class _Module(L.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model
        self.batch_size = 2  # Where the search begins.

    def training_step(self, batch):
        return self.model(**batch)

    def train_dataloader(self):
        return self.run.loader(self.batch_size)

    def configure_optimizers(self):
        return self.run.optimizer
