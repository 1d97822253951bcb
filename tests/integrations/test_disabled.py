"""With `enabled=False`, each guard makes the plain calls and catches nothing."""

import lightning.pytorch as L
import pytest
import torch
from lightning.fabric import Fabric

import oomguard
from tests import runs
from tests.integrations import trainers
from tests.integrations.fabrics import woven
from tests.integrations.loops import accelerated
from tests.integrations.modules import QUIET, Tagger, fit, loader

OFF = {"enabled": False, "micro_batch_size": 2, "host_limit": "1MiB"}  # The last would stop any run.
SAME = {"rtol": 0, "atol": 0}


class Manual(Tagger):
    """One script serves both sides, so it calls its guard even when that is off."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        guard, optimizer = oomguard.OOMGuard.of(self), self.optimizers()
        optimizer.zero_grad()
        guard.backward(lambda part: runs.token_loss(self.network, part), batch)
        guard.clip_grad_norm_(0.05, optimizer=optimizer)
        guard.step(optimizer)


def plain(model, batches, guard, limit, folder):
    return runs.train(model, batches, guard=guard, limit=limit, window=2, clip=0.05).model


def accelerate(model, batches, guard, limit, folder):
    return accelerated(model, batches, guard=guard, limit=limit, gradient_accumulation_steps=2).model


def fabric(model, batches, guard, limit, folder):
    return woven(
        Fabric(accelerator="cpu", precision="64-true"), model, batches, guard=guard, limit=limit
    ).model


def lightning(model, batches, guard, limit, folder, kind=Tagger, **options):
    module = kind()
    module.network = model
    guards = [oomguard.OOMGuard(**guard), oomguard.HostMemoryGuard("1MiB", enabled=False)] if guard else []
    return fit(module, batches, *guards, limit=limit, **options).lightning_module


def manual(model, batches, guard, limit, folder):
    options = {"kind": Manual} if guard else {"gradient_clip_val": 0.05}
    return lightning(model, batches, guard, limit, folder, **options)


def trainer(model, batches, guard, limit, folder):
    torch.manual_seed(0)
    model = trainers.causal()
    limit = limit and trainers.room_for(4, model)
    return trainers.fit(model, trainers.samples(model, 32), folder, guard=guard, limit=limit).model


@pytest.mark.parametrize("train", [plain, accelerate, fabric, lightning, manual, trainer])
def test_the_run_is_the_unguarded_one(device, tmp_path, caplog, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    model, batches = runs.network(), runs.padded_batches(4, 16)

    off, unguarded = (train(model, batches, guard, None, tmp_path) for guard in (OFF, None))
    with pytest.raises(RuntimeError, match="memory") as error:
        train(model, batches, OFF, runs.room_for(5, model, batches[0]), tmp_path)

    runs.assert_same_weights(off, unguarded, **SAME)
    assert oomguard.is_oom(error.value) and not [one for one in caplog.records if one.name == "oomguard"]
    assert not list(tmp_path.iterdir())


def test_a_scaler_is_still_driven():
    def train(is_guarded):
        torch.manual_seed(0)
        model, scaler = runs.network().float(), torch.amp.GradScaler("cpu", growth_interval=1)
        optimizer = runs.adamw(model.parameters())
        guard = oomguard.Guard(model, optimizer, scaler, enabled=False)
        for batch in ((inputs.float(), labels) for inputs, labels in runs.padded_batches(3, 4)):
            if is_guarded:
                guard.backward(lambda part: runs.token_loss(model, part), batch)
                guard.clip_grad_norm_(0.05)
                guard.step()
            else:
                scaler.scale(runs.token_loss(model, batch)).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    torch.testing.assert_close(train(True), train(False), **SAME)


def test_a_checkpoint_goes_from_one_side_to_the_other(tmp_path):
    batches, module = runs.padded_batches(2, 4), Tagger()
    expected = fit(module, batches, max_epochs=3)

    for epochs, enabled in enumerate([True, False, True], 1):
        resumed = L.Trainer(callbacks=[oomguard.OOMGuard(enabled=enabled)], max_epochs=epochs, **QUIET)
        resumed.fit(module, loader(batches), ckpt_path=tmp_path / "last.ckpt" if epochs > 1 else None)
        resumed.save_checkpoint(tmp_path / "last.ckpt")

    runs.assert_same_weights(module, expected.lightning_module, **SAME)
