"""Training with a guarded `Trainer`."""

import logging
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainerCallback, TrainingArguments

from oomguard import OutOfRemedies, guard_trainer
from tests import runs
from tests.integrations.trainers import (
    assert_recovered,
    causal,
    classifier,
    fit,
    llama,
    masked,
    result_of,
    room_for,
    samples,
    seq2seq,
    trainer_for,
)


def token_losses(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def summed_over_the_window(outputs, labels, num_items_in_batch):
    return token_losses(outputs.logits, labels, reduction="sum") / num_items_in_batch


class IgnoresTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return token_losses(model(**inputs).logits, labels)


class AddsAPenalty(Trainer):
    """A sum over the window's count, a mean over the batch, and a regulariser."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = summed_over_the_window(outputs, labels, num_items_in_batch)
        return loss + outputs.logits.square().mean() + 0.1 * model.lm_head.weight.square().sum()


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps


class Surrounds(Trainer):
    """Has state, and works on the gradients between two passes."""

    prepared = 0

    def _prepare_inputs(self, inputs):
        self.prepared += 1
        return super()._prepare_inputs(inputs)

    def training_step(self, model, inputs, num_items_in_batch=None):
        super().training_step(model, inputs, num_items_in_batch)
        model.lm_head.weight.grad.clamp_(-0.001 * self.prepared, 0.001)
        return super().training_step(model, inputs, num_items_in_batch)


@pytest.mark.parametrize("build", [causal, llama, masked, seq2seq, classifier])
def test_training_ends_with_the_weights_of_a_run_without_a_limit(device, tmp_path, build):
    model = build()
    data, options = samples(model, 75), {"gradient_accumulation_steps": 3}

    guarded = fit(model, data, tmp_path, guard={}, limit=room_for(6, model), **options)

    assert_recovered(guarded, fit(model, data, tmp_path, **options))
    with pytest.raises(torch.OutOfMemoryError):
        fit(model, data, tmp_path, limit=room_for(6, model), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": IgnoresTheCount},
        {"kind": AddsAPenalty},
        {"kind": OwnBackward},
        {"kind": Surrounds},
        {"given": {"compute_loss_func": summed_over_the_window}},
        {"label_smoothing_factor": 0.1},
        {"max_grad_norm": 0, "optim": "adamw_torch"},
        {"optim": "adafactor"},
        {
            "activation_checkpointing"
            if hasattr(TrainingArguments, "activation_checkpointing")
            else "gradient_checkpointing": True
        },
    ],
    ids=lambda options: getattr(options.get("kind"), "__name__", next(iter(options))),
)
def test_other_losses_steps_and_optimizers(device, tmp_path, options):
    model = llama()
    data, options = samples(model, 64), {"gradient_accumulation_steps": 2, **options}

    guarded = fit(model, data, tmp_path, guard={}, limit=room_for(6, model), **options)

    assert_recovered(guarded, fit(model, data, tmp_path, **options))


def test_without_an_oom_nothing_changes_not_even_dropout(tmp_path):
    model = causal(dropout=0.2)
    data, options = samples(model, 48), {"gradient_accumulation_steps": 2, "kind": Surrounds}

    guarded = fit(model, data, tmp_path, guard={}, **options)

    guarded.assert_same_as(fit(model, data, tmp_path, **options), rtol=0, atol=0)
    assert type(guarded.trainer) is Surrounds and "training_step" not in vars(guarded.trainer)


@pytest.mark.parametrize("options", [{}, {"optim": "adamw_torch"}], ids=["fused", "unfused"])
def test_an_oom_in_clipping_or_the_optimizer_is_survived(device, tmp_path, options):
    class Strikes(Trainer):
        def floating_point_ops(self, inputs):  # The last call before clipping.
            device.fail_in(next(allocations, None))
            return 0

    class Relents(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            device.fail_in(None)

    model = classifier()
    data, options = samples(model, 24), {"per_device_train_batch_size": 2, **options}
    allocations, struck = iter([5, 0, 1, 2, 3, 7, 20, 33, 50]), device.failures()

    guarded = fit(model, data, tmp_path, guard={}, kind=Strikes, given={"callbacks": [Relents()]}, **options)

    assert_recovered(guarded, fit(model, data, tmp_path, **options), **runs.EXACT)
    assert f"({device.failures() - struck} in optimizer step)" in guarded.guard.report()


def force_fp16(accelerator):
    """Accelerate makes a scaler only on a GPU."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(device, tmp_path, precision):
    def run(guard, limit):
        trainer = trainer_for(model, data, tmp_path, bf16=precision == "bf16", gradient_accumulation_steps=2)
        if precision == "fp16":
            force_fp16(trainer.accelerator)
        guard = guard_trainer(trainer) if guard else None
        with limit:
            trainer.train()
        return result_of(
            trainer, guard
        ), trainer.accelerator.scaler and trainer.accelerator.scaler.get_scale()

    model = llama().float()
    data = samples(model, 64)

    (guarded, scale), (plain, expected) = run(True, room_for(6, model)), run(False, device.free(2**30))

    assert_recovered(guarded, plain, rtol=0.01, atol=1e-3)
    assert scale == expected


def test_callbacks_fire_as_without_a_guard_and_get_its_figures(device, tmp_path, caplog):
    class Listens(TrainerCallback):
        def __init__(self):
            self.events, self.logs = Counter(), []

        def __getattribute__(self, name):
            if name.startswith("on_"):
                self.events[name] += 1
            return super().__getattribute__(name)

        def on_log(self, args, state, control, logs, **_):
            self.logs.append(dict(logs))

    model, heard, expected = causal(), Listens(), Listens()
    data, options = samples(model, 64), {"gradient_accumulation_steps": 2}
    fit(model, data, tmp_path, given={"callbacks": [expected]}, **options)

    with caplog.at_level(logging.INFO, "oomguard"):
        limit = room_for(6, model)
        guard = fit(
            model, data, tmp_path, guard={}, limit=limit, given={"callbacks": [heard]}, **options
        ).guard

    assert heard.events == expected.events
    assert heard.logs[0]["oomguard/ooms"] and heard.logs[-1]["oomguard/ooms"] == guard.stats.ooms
    assert heard.logs[-1]["oomguard/micro_batch_size"] == guard.stats.micro_batch_size
    assert caplog.messages.count(guard.report()) == 1


def test_one_guard_serves_a_second_run_with_a_new_model(device, tmp_path):
    def twice(guard, limit):
        trainer = trainer_for(None, data, tmp_path, given={"model_init": lambda: causal()})
        guard = guard_trainer(trainer) if guard else None
        trainer.train()
        with limit:
            trainer.train()
        return result_of(trainer, guard)

    data = samples(causal(), 32)

    assert_recovered(twice(True, room_for(6, causal())), twice(False, device.free(2**30)))


def test_the_state_travels_in_checkpoints_that_also_load_without_a_guard(device, tmp_path):
    model = causal()
    data, options = samples(model, 64), {"restore_callback_states_from_checkpoint": True}
    saving = {"save_strategy": "steps", "save_steps": 2, **options}
    first = fit(model, data, tmp_path, guard={"grow": False}, limit=room_for(6, model), **saving)
    checkpoint = str(tmp_path / "checkpoint-2")

    resumed = fit(model, data, tmp_path, guard={"grow": False}, resume=checkpoint, **options)

    assert_recovered(resumed, first)
    assert resumed.guard.stats.micro_batch_size == first.guard.stats.micro_batch_size < 16
    assert_recovered(first, fit(model, data, tmp_path, resume=checkpoint, **options))


def test_a_checkpoint_from_an_unguarded_run_resumes_under_a_guard(device, tmp_path):
    model = causal()
    data, options = samples(model, 48), {"save_strategy": "steps", "save_steps": 1}
    plain = fit(model, data, tmp_path, **options)
    checkpoint = str(tmp_path / "checkpoint-1")

    resumed = fit(model, data, tmp_path, guard={}, limit=room_for(7, model), resume=checkpoint, **options)

    assert_recovered(resumed, plain)


class Hopeless(Trainer):
    """The sixth batch, the second of its window, asks for too much however it is cut."""

    batches = 0

    def training_step(self, *args):
        self.batches += 1
        return super().training_step(*args)

    def compute_loss(self, *args, **kwargs):
        torch.empty(2**26 * (self.batches == 6))
        return super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    ("folder", "saving"),
    [("last", {}), ("", {"save_strategy": "epoch"}), ("", {"save_strategy": "steps", "save_steps": 2})],
)
def test_a_stopped_run_leaves_a_checkpoint_that_resumes_exactly(device, tmp_path, folder, saving):
    model = causal()
    data, options = samples(model, 32), {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    guard = {"checkpoint_dir": tmp_path / folder} if folder else {}

    with pytest.raises(OutOfRemedies, match="at step 2") as stop:
        fit(model, data, tmp_path, guard=guard, limit=device.free(2**24), kind=Hopeless, **options, **saving)

    assert Path(stop.value.checkpoint) == tmp_path / folder / "checkpoint-2"
    resumed = fit(model, data, tmp_path, guard={}, resume=stop.value.checkpoint, **options)
    resumed.assert_same_as(fit(model, data, tmp_path, **options))


def test_a_host_limit_stops_the_run_with_a_checkpoint_and_evaluation_without(tmp_path):
    model = causal()
    data = samples(model, 32)
    trainer = trainer_for(model, data, tmp_path)
    guard_trainer(trainer, host_limit="64MiB", checkpoint_dir=tmp_path / "last")  # Less than is in use.

    with pytest.raises(OutOfRemedies, match="before host memory runs out") as stop:
        trainer.train()
    with pytest.raises(OutOfRemedies, match="before host memory runs out") as evaluation:
        trainer.evaluate(data)

    fit(model, data, tmp_path, resume=stop.value.checkpoint).assert_same_as(fit(model, data, tmp_path))
    assert stop.value.checkpoint and evaluation.value.checkpoint is None


def test_a_trainer_that_saves_nothing_gets_no_checkpoint(device, tmp_path):
    model = causal()
    options = {"kind": Hopeless, "per_device_train_batch_size": 2}

    with pytest.raises(OutOfRemedies) as stop:
        fit(model, samples(model, 12), tmp_path, guard={}, limit=device.free(2**24), **options)

    assert stop.value.checkpoint is None and not list(tmp_path.iterdir())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_batch_is_counted_and_does_not_lower_the_logged_loss(device, tmp_path, scaled):
    model = classifier().float()
    options = {"kind": Hopeless, "per_device_train_batch_size": 2, "logging_steps": 100}
    trainer = trainer_for(model, samples(model, 14), tmp_path, learning_rate=0, **options)
    if scaled:
        force_fp16(trainer.accelerator)
    guard = guard_trainer(trainer, on_failure="skip")

    with device.free(2**24):
        result = trainer.train()

    assert guard.stats.skipped_batches == 1 and not guard.stats.exact and result.global_step == 7
    assert result.training_loss == pytest.approx(math.log(2), rel=0.05)


def test_a_loss_that_couples_the_samples_is_reported(device, tmp_path):
    class Contrastive(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = 30 * model(inputs["input_ids"]).logits
            return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))

    model = llama()
    options = {"guard": runs.ANY_SPLIT, "limit": room_for(6, model), "kind": Contrastive}

    guard = fit(model, samples(model, 32), tmp_path, **options).guard

    assert guard.stats.verdict == "inexact" and "their separate losses add up to" in guard.report()


def test_lora_adapters_train_exactly_under_activation_checkpointing(device, tmp_path):
    base = llama(layers=4)
    limit = room_for(10, base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    data = samples(model, 32)

    guarded = fit(model.double(), data, tmp_path, guard={"remedies": ["checkpointing"]}, limit=limit)

    assert_recovered(guarded, fit(model, data, tmp_path))
    assert guarded.guard.stats.remedies == ("checkpointing",)


class Twice(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        self.accelerator.backward(loss, retain_graph=True)
        self.accelerator.backward(loss)


class ReadsGradients(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(self.compute_loss(model, inputs))
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)


class PlainBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        loss.backward()
        return loss.detach()


class BypassesSuper(Trainer):
    def training_step(self, *args):
        return Trainer.training_step(self, *args)


@pytest.mark.parametrize("kind", [Twice, ReadsGradients, PlainBackward, BypassesSuper])
def test_a_step_that_cannot_be_retried_is_refused_before_the_first_update(tmp_path, kind):
    model = causal()
    trainer = trainer_for(model, samples(model, 4), tmp_path, kind=kind)
    guard_trainer(trainer)

    with pytest.raises(ValueError, match=f"cannot retry `{kind.__name__}.training_step`"):
        trainer.train()

    runs.assert_same_weights(trainer.model, model)
    assert type(trainer) is kind


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("auto_find_batch_size", lambda trainer: setattr(trainer.args, "auto_find_batch_size", True)),
        ("DataParallel", lambda trainer: setattr(trainer.args, "_n_gpu", 2)),
        ("DeepSpeed", lambda trainer: setattr(trainer, "is_deepspeed_enabled", True)),
        ("FSDP1", lambda trainer: pretend_fsdp1(trainer.accelerator.state)),
        ("LOMO", lambda trainer: setattr(trainer.args, "optim", "lomo")),
        ("has a guard already", guard_trainer),
    ],
)
def test_unsupported_set_ups_are_refused_by_name(tmp_path, name, change):
    trainer = trainer_for(causal(), None, tmp_path)
    change(trainer)

    with pytest.raises(ValueError, match=name):
        guard_trainer(trainer)

    AcceleratorState._reset_state(reset_partial_state=True)


def pretend_fsdp1(state):
    state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, SimpleNamespace(fsdp_version=1)


def test_only_a_hugging_face_trainer_is_taken():
    with pytest.raises(TypeError, match="OOMGuard"):
        guard_trainer(causal())
