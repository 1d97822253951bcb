"""A Transformers Trainer's script, ended and restarted, finishes like an unguarded one that never ended."""

import itertools
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset
from transformers import (
    EarlyStoppingCallback,
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from oomguard import OutOfRemedies, guard_trainer, last_checkpoint
from tests import runs
from tests.integrations.trainers import arguments_for
from tests.resume import parts
from tests.resume.loops import Killed

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes in total|use of fork).*")

EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
EACH_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
each_strategy = pytest.mark.parametrize("strategy", [EACH_STEP, EACH_EPOCH], ids=["steps", "epoch"])
each_end = pytest.mark.parametrize("end", ["stop", "kill"])
needs_a_recent_trainer = pytest.mark.skipif(
    not hasattr(Trainer, "_init_training_state"),
    reason="Its loop is one method, which hides its place and its loss.",
)
ACCUMULATION = "gradient_accumulation_steps"


def rows(count):
    return [{"labels": index, "inputs": parts.Samples(0)[index][1]} for index in range(count)]


class Stream(IterableDataset):
    """Each pass has its own order, by the epoch's number and by the global generator."""

    def __init__(self, count):
        self.rows, self.epoch = rows(count), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)).roll(self.epoch).tolist())


class Network(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.layers, self.fails = parts.network(), fails

    def forward(self, labels, inputs):
        if self.fails():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return {"loss": parts.loss_of(self.layers, (labels, inputs))}


class Job(TrainerCallback):
    """An epoch has three steps, unless `data` or the arguments say otherwise."""

    def __init__(self, data=lambda: rows(12), held_out=lambda: rows(4), callbacks=list, **arguments):
        self.data, self.held_out, self.callbacks = data, held_out, callbacks
        self.arguments = {"num_train_epochs": 3, "per_device_train_batch_size": parts.ROWS} | arguments

    def start(self, folder, end=None, guarded=True):
        """`end` is "kill" to die after the first save, or "stop" to run out of memory."""
        checkpoint, self.end, self.forwards = last_checkpoint(folder), end, itertools.count(1)
        parts.seed(1 if checkpoint is None else 2)
        fixed = {"prediction_loss_only": True, "dataloader_pin_memory": False, "seed": 1 + bool(checkpoint)}
        arguments = arguments_for(TrainingArguments, folder, data_seed=0, **fixed, **self.arguments)
        given = {"train_dataset": self.data(), "eval_dataset": self.held_out()}
        trainer = Trainer(Network(self.fails), arguments, callbacks=[*self.callbacks(), self], **given)
        if guarded:
            guard_trainer(trainer, **parts.NO_REMEDIES)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    def fails(self):
        """Each start gets two steps or evaluations further, so that it stops in both."""
        return self.end == "stop" and next(self.forwards) > 2 * self.arguments.get(ACCUMULATION, 1)

    def on_save(self, *_, **__):
        if self.end == "kill":
            raise Killed

    def assert_survives(self, tmp_path, end):
        """End every start in that way until one finishes, and then start once more."""
        expected = self.start(tmp_path / "whole", guarded=False)
        finished, starts = None, 0
        while finished is None and (starts := starts + 1) < 40:
            with suppress(Killed, OutOfRemedies):
                finished = self.start(tmp_path / "job", end)
        assert 2 < starts < 40
        for trainer in (finished, self.start(tmp_path / "job")):
            torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), **runs.EXACT)
            torch.testing.assert_close(history_of(trainer), history_of(expected))
        return expected


def history_of(trainer):
    names = ("step", "epoch", "loss", "eval_loss", "eval_other_loss")
    entries = (entry for entry in trainer.state.log_history if "train_loss" not in entry)
    return [{name: entry[name] for name in names if name in entry} for entry in entries]


def early_stopping(**arguments):
    """No gain is large enough, so the fourth evaluation ends the run."""
    callbacks = lambda: [EarlyStoppingCallback(3, early_stopping_threshold=9.0)]  # noqa: E731
    return Job(callbacks=callbacks, metric_for_best_model="loss", num_train_epochs=6, **arguments)


@each_end
@each_strategy
@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_keeps_its_count_and_its_decision(tmp_path, strategy, end, restores):
    job = early_stopping(
        restore_callback_states_from_checkpoint=restores, load_best_model_at_end=restores, **strategy
    )

    assert job.assert_survives(tmp_path, end).state.global_step == (4 if strategy is EACH_STEP else 12)


def test_a_run_that_stopped_early_goes_on_if_it_is_given_another_length(tmp_path):
    job = early_stopping(**EACH_STEP)
    job.start(tmp_path)
    job.callbacks, job.arguments["max_steps"] = list, 6

    assert job.start(tmp_path).state.global_step == 6


class Asking(TrainerCallback):
    def __init__(self, request, *steps):
        self.request, self.steps = request, steps

    def on_step_end(self, args, state, control, **_):
        if state.global_step in self.steps:
            setattr(control, self.request, True)


@each_strategy
def test_a_run_that_paused_itself_goes_on(tmp_path, strategy):
    job = Job(callbacks=lambda: [Asking("should_training_stop", 4)], **strategy)

    assert [job.start(tmp_path).state.global_step for _ in range(2)] == [4, 9]


@each_end
@each_strategy
@needs_a_recent_trainer
def test_epochs_that_a_callback_cuts_short(tmp_path, strategy, end):
    Job(callbacks=lambda: [Asking("should_epoch_stop", 2, 4)], **strategy).assert_survives(tmp_path, end)


@each_end
@each_strategy
@pytest.mark.parametrize(("count", "window"), [(12, 1), (10, 2)])
@needs_a_recent_trainer
def test_a_stream_goes_on_in_its_pass(tmp_path, strategy, end, count, window):
    Job(lambda: Stream(count), max_steps=7, **{ACCUMULATION: window}, **strategy).assert_survives(
        tmp_path, end
    )


@each_end
@each_strategy
@needs_a_recent_trainer
def test_the_evaluation_at_the_start_is_made_once(tmp_path, strategy, end):
    Job(eval_on_start=True, **strategy | {"eval_steps": 3}).assert_survives(tmp_path, end)


@pytest.mark.parametrize(
    ("end", "strategy", "held_out"),
    [
        ("kill", {"save_strategy": "steps", "save_steps": 2}, lambda: None),
        ("kill", EACH_EPOCH, lambda: {"other": rows(4)}),
        ("stop", EACH_EPOCH, lambda: rows(4)),
    ],
    ids=["within epochs", "named evaluation", "stops"],
)
def test_persistent_workers_draw_their_seed_once(tmp_path, monkeypatch, end, strategy, held_out):
    # A loader that is collected as garbage waits this long for its worker, and then ends it.
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}

    Job(lambda: rows(8), held_out, **workers, **strategy).assert_survives(tmp_path, end)


def test_what_a_callback_has_frozen_stays_so(tmp_path):
    class Freezing(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.layers[1].requires_grad_(False)

    Job(callbacks=lambda: [Freezing()], **EACH_EPOCH).assert_survives(tmp_path, "kill")


@pytest.mark.parametrize("stops_in", ["training", "evaluation"])
def test_a_mixture_of_experts_gets_its_weights_back_and_logs_the_same(tmp_path, stops_in):
    """It is saved under older names, which the Trainer's own resume skips."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=20, num_hidden_layers=1, experts_implementation="eager", **sizes)
    texts = [dict.fromkeys(["input_ids", "labels"], tokens) for tokens in torch.randint(20, (16, 5))]
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, ACCUMULATION: 2, "save_steps": 99}
    options = EACH_STEP | options | {"include_num_input_tokens_seen": "all", "prediction_loss_only": True}

    def start(folder, guarded=True, stops=False):
        parts.seed(1)
        arguments = arguments_for(TrainingArguments, folder, logging_steps=1, **options)
        trainer = Trainer(MixtralForCausalLM(config).double(), arguments, None, texts, texts[:2])

        def run_out(model, _):
            is_there = model.training == (stops_in == "training") and trainer.accelerator.sync_gradients
            if stops and is_there and trainer.state.global_step == 2:
                torch.empty(2**45, dtype=torch.uint8)

        trainer.model.register_forward_pre_hook(run_out)
        guard_trainer(trainer, enabled=guarded, **parts.NO_REMEDIES)
        trainer.train(resume_from_checkpoint=last_checkpoint(folder))
        names = ("loss", "grad_norm", "learning_rate", "num_input_tokens_seen")
        logs = [[row[name] for name in names] for row in trainer.state.log_history if "loss" in row]
        return trainer.model.state_dict(), logs, trainer.state.total_flos

    with pytest.raises(OutOfRemedies):
        start(tmp_path / "job", stops=True)

    torch.testing.assert_close(start(tmp_path / "job"), start(tmp_path / "whole", guarded=False))
