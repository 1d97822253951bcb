"""The last checkpoint: where it goes, what it holds, and why there is none."""

import resource
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from oomguard import Guard, OOMGuard, OutOfRemedies
from oomguard.resume import loop
from tests import runs
from tests.resume import parts
from tests.resume.parts import NO_REMEDIES, Fit, shuffled, squeezing

pytestmark = pytest.mark.usefixtures("device")


@contextmanager
def files_of_at_most(size):
    """Writes fail halfway through the file, as they do on a full disk."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_it_goes_to_the_trainers_directory(tmp_path):
    fit = Fit(None, enable_checkpointing=True, default_root_dir=tmp_path)

    error = fit.stop(squeezing(1, 2))

    assert Path(error.checkpoint).parent == tmp_path / "checkpoints" and error.checkpoint in str(error)
    assert torch.load(error.checkpoint, weights_only=True)["global_step"] == parts.BATCHES + 2
    fit.finish_and_compare(error)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_it_is_written_with_no_memory_left_at_all(tmp_path, kind):
    fit = Fit(tmp_path, partial(shuffled, kind), accumulate_grad_batches=2, max_epochs=1)

    fit.finish_and_compare(fit.stop(squeezing(0, 3, room=0)))


def test_a_full_disk_leaves_earlier_checkpoints_whole(tmp_path):
    earlier = Fit(tmp_path).stop(squeezing(0, 2)).checkpoint
    before = contents(tmp_path)

    with files_of_at_most(Path(earlier).stat().st_size // 2):
        error = Fit(tmp_path).stop(squeezing(0, 2))

    assert error.checkpoint is None and contents(tmp_path) == before
    assert "out of memory" in str(error) and "writing it failed (OSError: [Errno 27]" in str(error)


@pytest.mark.parametrize("plugin", [AsyncCheckpointIO, type("OwnPlugin", (TorchCheckpointIO,), {})])
def test_checkpoint_plugins(tmp_path, plugin):
    error = Fit(tmp_path, plugins=[plugin()]).stop(squeezing(0, 2))

    assert [str(path) for path in tmp_path.iterdir()] == [error.checkpoint]
    assert torch.load(error.checkpoint, weights_only=True)["global_step"] == 2


def test_a_directory_that_is_a_url(tmp_path):
    directory = f"memory://{tmp_path.name}"
    fit = Fit(None, enable_checkpointing=True, callbacks=lambda: [ModelCheckpoint(directory, save_top_k=0)])

    error = fit.stop(squeezing(0, 2))

    assert error.checkpoint.startswith(directory)
    fit.finish_and_compare(error)


def test_with_checkpointing_off_it_says_so():
    error = Fit(None).stop(squeezing(0, 2))

    assert error.checkpoint is None and "checkpointing is off and no checkpoint_dir is set" in str(error)


def test_the_sanity_check_writes_none(tmp_path, device):
    class Tight(parts.Learner):
        def on_validation_batch_start(self, *_):
            parts.squeeze()

    error = Fit(tmp_path, module=Tight, validation=shuffled, num_sanity_val_steps=1).stop()

    assert "training had not begun" in str(error) and not contents(tmp_path)


def test_a_stop_between_epochs_is_admitted(tmp_path):
    class Sampling(parts.Learner):
        def on_train_epoch_end(self):
            inputs = next(iter(shuffled()))[1]
            parts.squeeze()
            OOMGuard.of(self).run(self.network, inputs)

    error, fit = Fit(tmp_path, module=Sampling).stop(), Fit(tmp_path)
    fit.run(guard := fit.guard(), checkpoint=error.checkpoint)

    assert guard.stats.verdict == "unchecked" and "`on_train_epoch_end`" in guard.report()
    assert len(fit.seen) == 2 * parts.SAMPLES


def plain_run(model, batches, guard=None, stop_at=None, first=0):
    """Windows of two batches."""
    model, optimizer, scaler = model
    for index, batch in list(enumerate(batches))[first:]:
        if index == stop_at:
            parts.squeeze()
        if guard:
            guard.backward(partial(parts.loss_of, model), batch)
        else:
            scaler.scale(parts.loss_of(model, batch)).backward()
        if index % 2:
            guard.step() if guard else (scaler.step(optimizer), scaler.update())
            optimizer.zero_grad()


def plain_set_up(seed, network=parts.network):
    parts.seed(seed)
    model = network()
    return model, runs.adamw(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=1)


def test_a_plain_guards_checkpoint_is_enough_to_go_on_exactly(tmp_path, device):
    batches, first = list(shuffled()), plain_set_up(1)
    guard = Guard(*first, checkpoint_dir=tmp_path, **NO_REMEDIES)
    with pytest.raises(OutOfRemedies) as stop:
        plain_run(first, batches, guard, stop_at=3)
    device.reset()

    saved = torch.load(stop.value.checkpoint, weights_only=True)
    model, optimizer, scaler = second = plain_set_up(2)
    guard = Guard(*second)
    for owner, state in [(model, "model"), (scaler, "scaler"), (guard, "guard")]:
        owner.load_state_dict(saved[state])
    optimizer.load_state_dict(saved["optimizers"][0])
    for name, parameter in model.named_parameters():
        parameter.grad = saved["gradients"].get(name)
    torch.set_rng_state(saved["ranks"][0]["random"]["torch"])
    plain_run(second, batches, guard, first=saved["batches_trained"])

    plain_run(expected := plain_set_up(1), batches)
    runs.assert_same_weights(model, expected[0])
    assert scaler.state_dict() == expected[2].state_dict() and guard.stats.ooms and saved["unstepped"] is None


@pytest.mark.parametrize(
    ("restart", "expected"),
    [
        ("train", 3),
        ("reset evaluate train", 3),  # A loop that resets as it enters the epoch, and then evaluates again.
        ("evaluate reset train", 1),  # The next epoch begins.
        ("reset train", 1),
    ],
)
def test_a_plain_guards_metrics_return_after_a_stop_in_evaluation(tmp_path, device, restart, expected):
    def start():
        model, batch = parts.network(), next(iter(shuffled()))
        model[0].rows = rows = torchmetrics.SumMetric()
        guard = Guard(model, runs.adamw(model.parameters()), checkpoint_dir=tmp_path, **NO_REMEDIES)

        def train():
            guard.backward(partial(parts.loss_of, model), batch)
            guard.step()
            model.zero_grad()
            rows.update(parts.ROWS)

        evaluate = partial(guard.run, model, batch[1])
        return guard, rows, {"train": train, "evaluate": evaluate, "reset": rows.reset}

    _, _, do = start()
    do["train"](), do["train"]()
    with device.free(parts.LITTLE), pytest.raises(OutOfRemedies, match="in evaluation") as stop:
        do["evaluate"]()

    guard, rows, do = start()
    guard.load_state_dict(torch.load(stop.value.checkpoint, weights_only=True)["guard"])
    for name in restart.split():
        do[name]()

    assert rows.compute() == expected * parts.ROWS


def test_a_step_that_fails_is_made_again_from_its_window(tmp_path):
    model, batch = parts.heavy_network(), next(iter(shuffled()))
    guard = Guard(model, runs.adamw(model.parameters()), checkpoint_dir=tmp_path, wait=0)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    guard.backward(partial(parts.loss_of, model), batch)

    parts.squeeze()
    with pytest.raises(OutOfRemedies) as stop:
        guard.step()

    parts.tinydevice.reset()
    saved = torch.load(stop.value.checkpoint, weights_only=True)
    torch.testing.assert_close(dict(saved["model"]), before, rtol=0, atol=0)
    assert (saved["gradients"], saved["unstepped"], saved["batches_done"]) == ({}, None, 0)


def test_a_buffer_that_was_resized_in_place_is_saved_as_it_was_at_the_windows_start(tmp_path):
    model, batch = parts.heavy_network(), next(iter(shuffled()))
    model.register_buffer("grows", torch.ones(2, dtype=torch.float64))
    guard = Guard(model, runs.adamw(model.parameters()), checkpoint_dir=tmp_path, wait=0)
    guard.backward(partial(parts.loss_of, model), batch)
    model.zero_grad()
    model.grows.resize_(5).fill_(2)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    guard.backward(partial(parts.loss_of, model), batch)
    model.grows.add_(1)

    parts.squeeze()
    with pytest.raises(OutOfRemedies) as stop:
        guard.step()

    parts.tinydevice.reset()
    saved = torch.load(stop.value.checkpoint, weights_only=True)
    torch.testing.assert_close(dict(saved["model"]), before, rtol=0, atol=0)


def test_a_partly_made_step_writes_none(tmp_path):
    class Greedy(torch.optim.SGD):
        hungry = False

        def step(self, closure=None):
            super().step(closure)
            if self.hungry:
                self.kept = torch.zeros(100 * parts.LITTLE)

    model, batch = parts.network(), next(iter(shuffled()))
    optimizer = Greedy(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, checkpoint_dir=tmp_path, wait=0)
    guard.backward(partial(parts.loss_of, model), batch)
    guard.step()

    optimizer.hungry = True
    parts.squeeze()
    with pytest.raises(OutOfRemedies, match=r"No checkpoint was written, because .* partly updated") as stop:
        guard.step()

    assert stop.value.checkpoint is None and not contents(tmp_path)


@pytest.mark.parametrize(
    ("options", "batches", "outcome"),
    [
        ({}, 3, "saved in"),
        ({}, 0, "because training had not begun"),
        ({"checkpoint_dir": False}, 3, "because checkpoint_dir is False"),
        ({"checkpoint_dir": "false"}, 3, "because checkpoint_dir is False"),
    ],
)
def test_a_plain_guard_saves_by_default(tmp_path, monkeypatch, options, batches, outcome):
    monkeypatch.setattr(loop, "DEFAULT_FOLDER", "oomguard-checkpoints")
    monkeypatch.chdir(tmp_path)
    set_up = plain_set_up(1)

    with pytest.raises(OutOfRemedies, match=outcome) as stop:
        plain_run(set_up, list(shuffled()), Guard(*set_up, **NO_REMEDIES, **options), stop_at=batches)

    expected = [tmp_path / "oomguard-checkpoints" / "oomguard-step2.pt"] * (outcome == "saved in")
    assert list(tmp_path.glob("*/*")) == expected and stop.value.checkpoint == next(map(str, expected), None)
