"""What the adapter takes for granted about the Trainer. A failure here means that Transformers changed."""

import inspect

import pytest
from transformers import Trainer

from oomguard.integrations.transformers.internals import TrainerInternals
from oomguard.resume.cursor import was_opened
from tests.integrations.trainers import causal, samples, text, trainer_for

CHANGED = "Transformers has changed. Update oomguard/integrations/transformers/internals.py."
REPORT = "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("_prepare_inputs", ["inputs"]),
        ("_get_num_items_in_batch", ["batch_samples", "device"]),
        ("_load_rng_state", ["checkpoint"]),
        ("_maybe_log_save_evaluate", REPORT.split()),
        ("_load_optimizer_and_scheduler", ["checkpoint"]),
        ("_move_model_to_device", ["model", "device"]),
        ("_load_from_checkpoint", ["resume_from_checkpoint", "model"]),
        ("_issue_warnings_after_load", ["load_result"]),
        ("_load_best_model", []),
        ("_evaluate", ["trial", "ignore_keys_for_eval", "skip_scheduler"]),
        ("_get_output_dir", ["trial"]),
        ("_save_checkpoint", ["model", "trial"]),
    ],
)
def test_private_methods_keep_their_parameters(name, parameters):
    assert hasattr(Trainer, name), CHANGED
    assert list(inspect.signature(getattr(Trainer, name)).parameters) == ["self", *parameters], CHANGED


@pytest.mark.skipif(not hasattr(Trainer, "_finalize_training"), reason="Its loop is still one method.")
def test_the_loop_keeps_its_parts():
    start = inspect.signature(Trainer._init_training_state).parameters

    assert hasattr(Trainer, "_run_epoch"), CHANGED
    assert {"resume_from_checkpoint", "num_update_steps_per_epoch"} <= start.keys(), CHANGED


@pytest.mark.filterwarnings("ignore:.*(worker processes in total|use of fork).*")
def test_persistent_workers_are_seen_to_start(tmp_path):
    model, workers = causal(), {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trainer_for(model, None, tmp_path, given={"eval_dataset": samples(model, 2)}, **workers)
    internals = TrainerInternals(trainer)
    trainer.get_eval_dataloader()
    (loader,) = internals.persistent_loaders().values()
    assert not was_opened(loader), CHANGED

    trainer.evaluate()

    assert was_opened(loader), CHANGED


def test_evaluation_divides_by_the_count_that_it_is_given(tmp_path):
    trainer = trainer_for(causal(), None, tmp_path)
    batch, internals = text(trainer.model, 4), TrainerInternals(trainer)
    usual = trainer.prediction_step(trainer.model, batch, True)[0]

    with internals.counting_items_as(2 * internals.count_items(batch)):
        halved = trainer.prediction_step(trainer.model, batch, True)[0]

    assert 2 * halved == pytest.approx(usual), CHANGED


def test_checkpoints_go_where_they_are_told_and_are_seen_to(tmp_path):
    model, seen = causal(), []
    trainer = trainer_for(model, samples(model, 2), tmp_path)
    internals = TrainerInternals(trainer)
    trainer.train()

    with internals.after_loading(seen.append):
        path = internals.save_checkpoint(str(tmp_path / "elsewhere"))
        trainer.train(resume_from_checkpoint=path)

    assert seen == [path] and path.startswith(str(tmp_path / "elsewhere")), CHANGED


def test_the_step_leaves_the_gradients_to_the_accelerator():
    """Whatever the stock step did after `backward` would run before it under the guard."""
    after = inspect.getsource(Trainer.training_step).partition("self.accelerator.backward(loss, **kwargs)")[2]

    assert after.split() == ["return", "loss.detach()"], CHANGED
