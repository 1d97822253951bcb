import pytest
import torch
from accelerate import DataLoaderConfiguration, data_loader
from accelerate.tracking import GeneralTracker

from oomguard import AccelerateGuard
from oomguard.integrations.accelerate.internals import calling_loader
from tests import runs
from tests.integrations.loops import accelerated, fresh_accelerator
from tests.integrations.modules import loader
from tests.runs import network, padded_batches, room_for


@pytest.mark.parametrize("window", [1, 3])
def test_the_loop_ends_with_the_weights_of_a_run_without_a_limit(device, window):
    model, batches = network(), [*padded_batches(6, 16), *padded_batches(1, 11)]
    options = {"gradient_accumulation_steps": window}

    guarded = accelerated(model, batches, guard={}, limit=room_for(5, model, batches[0]), **options)

    guarded.assert_same_as(accelerated(model, batches, **options))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(device, precision):
    def run(**options):
        accelerator = fresh_accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
        if precision == "fp16":  # Accelerate makes a scaler only on a GPU.
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", growth_interval=2)
        sgd = lambda parameters: torch.optim.SGD(parameters, lr=1.0)  # noqa: E731
        trained = accelerated(model, batches, accelerator=accelerator, optimizer=sgd, **options)
        return trained, accelerator.scaler and accelerator.scaler.state_dict()

    model = network().float()
    batches = [(inputs.float(), labels) for inputs, labels in padded_batches(6, 32)]

    (guarded, scale), (plain, expected_scale) = run(guard={}, limit=room_for(9, model, batches[0])), run()

    guarded.assert_same_as(plain, rtol=0.01, atol=1e-3)
    assert scale == expected_scale and guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_the_state_can_be_registered_for_save_state(device, tmp_path):
    model, batches, accelerator = network(), padded_batches(2, 16), fresh_accelerator()
    limit = room_for(5, model, batches[0])
    first = accelerated(model, batches, guard={}, limit=limit, accelerator=accelerator).guard
    accelerator.register_for_checkpointing(first)
    accelerator.save_state(tmp_path)

    accelerator = fresh_accelerator()
    second = accelerated(model, [], guard={}, accelerator=accelerator).guard
    accelerator.register_for_checkpointing(second)
    accelerator.load_state(tmp_path)

    assert first.stats.ooms and second.stats == first.stats and second.state_dict() == first.state_dict()


def test_figures_reach_the_trackers(device):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "memory", False, None

        def log(self, values, step=None):
            logged.append(values)

    model, batches, logged = network(), padded_batches(2, 16), []
    accelerator = fresh_accelerator(log_with=Tracker())
    accelerator.init_trackers("test")

    stats = accelerated(
        model, batches, guard={}, limit=room_for(5, model, batches[0]), accelerator=accelerator
    ).guard.stats

    assert logged[-1]["oomguard/ooms"] == stats.ooms > 0
    assert logged[-1]["oomguard/micro_batch_size"] <= stats.micro_batch_size < 16


def test_an_unprepared_optimizer_is_refused():
    model = network()

    with pytest.raises(ValueError, match="not prepared"):
        AccelerateGuard(fresh_accelerator(), model, runs.adamw(model.parameters()))


def test_accelerate_still_has_the_private_names_that_resuming_uses():
    accelerator = fresh_accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    prepared = accelerator.prepare(loader([0]))

    changed = "Accelerate has changed. Adapt oomguard/integrations/accelerate/internals.py."
    assert getattr(accelerator, "_dataloaders", None) == [prepared], changed
    assert all(hasattr(prepared, name) for name in ("_drop_last", "base_dataloader", "slice_fn")), changed


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_prepared_loader_still_moves_its_batches_where_the_guard_looks(monkeypatch, dispatches):
    accelerator = fresh_accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatches))
    prepared, callers = accelerator.prepare(loader([torch.ones(2)])), []
    monkeypatch.setattr(
        data_loader, "send_to_device", lambda batch, *_, **__: callers.append(calling_loader()) or batch
    )

    list(prepared)

    assert callers == [prepared] and prepared.skip_batches == 0
