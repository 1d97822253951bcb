"""`evaluate` and `predict` with a guarded `Trainer`."""

import numpy as np
import pytest
import torch
from transformers import Seq2SeqTrainer, Trainer

from oomguard import OutOfRemedies, guard_trainer
from tests import runs
from tests.integrations.trainers import (
    END,
    assert_recovered,
    causal,
    classifier,
    fit,
    llama,
    masked,
    room_for,
    room_to_evaluate,
    samples,
    seq2seq,
    trainer_for,
)


class IgnoresTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs)


class Sums(Trainer):
    """As a CTC loss does by default."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.logits.square().sum()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    ("build", "options"),
    [
        *((build, {}) for build in (causal, llama, masked, seq2seq, classifier)),
        (causal, {"kind": IgnoresTheCount}),
        (causal, {"kind": Sums}),
        (llama, {"label_smoothing_factor": 0.1}),
    ],
)
def test_the_evaluation_loss_is_the_whole_batch_s(device, tmp_path, build, options):
    model = build()
    data = samples(model, 37)
    expected = trainer_for(model, None, tmp_path, **options).evaluate(data)
    trainer = trainer_for(model, None, tmp_path, **options)
    guard = guard_trainer(trainer)

    with room_to_evaluate(7, model):
        metrics = trainer.evaluate(data)

    assert metrics["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-6)
    assert guard.stats.ooms and metrics.keys() == expected.keys()


@pytest.mark.parametrize("labelled", [True, False])
def test_predictions_come_back_whole_and_in_order(device, tmp_path, caplog, labelled):
    model = classifier()
    data = [{k: v for k, v in row.items() if labelled or k != "labels"} for row in samples(model, 37)]
    expected = trainer_for(model, None, tmp_path).predict(data)
    trainer = trainer_for(model, None, tmp_path)
    guard = guard_trainer(trainer)

    with room_to_evaluate(5, model):
        found = trainer.predict(data)

    np.testing.assert_allclose(found.predictions, expected.predictions, rtol=0, atol=1e-9)
    np.testing.assert_equal(found.label_ids, expected.label_ids)
    assert guard.stats.ooms and all("out of memory in" in line for line in runs.warnings_in(caplog))


@pytest.mark.parametrize("beams", [1, 2])
def test_generated_text_is_the_same_though_the_parts_end_at_other_lengths(device, tmp_path, beams):
    def end_by_the_input(module, args, kwargs, output):
        """Untrained, the model would never stop."""
        lengths = kwargs["attention_mask"].sum(1)
        if kwargs.get("labels") is None:
            cache = kwargs.get("cache") or kwargs.get("past_key_values")
            done = (cache.get_seq_length() if cache else kwargs["decoder_input_ids"].shape[1]) > lengths
            output.logits[:, -1, END] = torch.where(done, 100, -100)

    def predict(guard, limit):
        options = {"kind": Seq2SeqTrainer, "predict_with_generate": True}
        trainer = trainer_for(model, None, tmp_path, **options)
        trainer.model.register_forward_hook(end_by_the_input, with_kwargs=True)
        trainer.model.generation_config.max_length = 4
        guard = guard_trainer(trainer) if guard else None
        with limit:
            return trainer.predict(data, max_length=30, num_beams=beams), guard

    model = seq2seq()
    data = sorted(samples(model, 16), key=lambda row: row["attention_mask"].sum())

    (found, guard), (expected, _) = (
        predict(True, room_to_evaluate(9, model)),
        predict(False, device.free(2**30)),
    )

    np.testing.assert_equal(found.predictions, expected.predictions)
    np.testing.assert_equal(found.label_ids, expected.label_ids)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-6)
    assert guard.stats.ooms and len(set((expected.predictions == END).argmax(1))) > 3


def test_evaluation_during_training_is_guarded_too(device, tmp_path):
    model = llama()
    data = samples(model, 48)
    options = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    options |= {"per_device_eval_batch_size": 48, "given": {"eval_dataset": data}}

    guarded = fit(model, data, tmp_path, guard={}, limit=room_for(6, model), **options)

    assert_recovered(guarded, fit(model, data, tmp_path, **options))
    assert "in evaluation" in guarded.guard.report()


def test_a_batch_may_be_skipped_for_the_loss_but_not_among_predictions(device, tmp_path):
    def too_much_for_the_second(module, args, inputs):
        torch.empty(2**26 * inputs["input_ids"][0].equal(data[1]["input_ids"]))

    model = classifier()
    data = samples(model, 4)
    trainer = trainer_for(model, None, tmp_path, per_device_eval_batch_size=1)
    trainer.model.register_forward_pre_hook(too_much_for_the_second, with_kwargs=True)
    guard = guard_trainer(trainer, on_failure="skip")

    with device.free(2**24):
        loss = trainer.evaluate(data)["eval_loss"]
        with pytest.raises(OutOfRemedies, match="no longer line up"):
            trainer.predict(data)

    assert loss == pytest.approx(trainer.evaluate([data[0], *data[2:]])["eval_loss"])
    assert guard.stats.skipped_batches
