"""An optimizer whose state does not fit beside the weights and gradients."""

import copy
import io
from contextlib import nullcontext
from functools import partial

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import oomguard
from oomguard.diagnostics import host_limits
from tests import emucuda, runs, tinydevice
from tests.integrations import modules, trainers
from tests.integrations.loops import fresh_accelerator
from tests.remedies import workloads

pytorch_optimizer = pytest.importorskip("pytorch_optimizer")

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]

IDENTICAL = {"rtol": 0, "atol": 0}
WEIGHTS = 8 * 12 * 64 * 65
LARGE_WEIGHTS = 8 * 12 * 1024 * 1025  # Enough for the allocator's segments not to matter.


def room(times_the_weights=1.6):
    return tinydevice.free(int(times_the_weights * WEIGHTS))


class Run:
    def __init__(self, optimizer=runs.adamw, guarded=True, width=64, **options):
        self.workload = workloads.adamw(width)
        self.model = self.workload.model
        self.optimizer = optimizer(self.model.parameters())
        self.guard = oomguard.Guard(self.model, self.optimizer, **options) if guarded else None

    def train(self, steps, limit=None):
        loss = partial(self.workload.loss, self.model)
        with limit or nullcontext():
            for _ in range(steps):
                self.guard.backward(loss, self.workload.batch) if self.guard else loss(
                    self.workload.batch
                ).backward()
                (self.guard or self.optimizer).step()
                self.optimizer.zero_grad()
        return self

    def has_state_on_host(self):
        tensors = [
            one for state in self.optimizer.state.values() for one in state.values() if one.numel() > 1
        ]
        assert all(tensor.is_cuda for tensor in tensors)
        return not all(map(emucuda.is_on_card, tensors))

    def assert_same_as_unguarded(self, steps, optimizer=runs.adamw, **tolerance):
        plain, tolerance = Run(optimizer, guarded=False).train(steps), tolerance or IDENTICAL
        runs.assert_same_weights(self.model, plain.model, **tolerance)
        states = (run.optimizer.state_dict()["state"] for run in (self, plain))
        torch.testing.assert_close(*states, check_device=False, **tolerance)


OPTIMIZERS = {
    "fused AdamW": partial(optim.AdamW, fused=True),
    "AdamW, one tensor at a time": partial(optim.AdamW, foreach=False, amsgrad=True),
    "SGD with momentum": partial(optim.SGD, lr=0.1, momentum=0.9),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "LAMB, which has a global norm": partial(pytorch_optimizer.Lamb, pre_norm=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_from_the_first_step(name):
    run = Run(OPTIMIZERS[name]).train(3, room())

    assert run.has_state_on_host() and run.guard.stats.verdict == "exact"
    run.assert_same_as_unguarded(3, OPTIMIZERS[name])


def test_it_leaves_in_mid_run_and_returns_with_the_memory():
    run = Run().train(2)
    run.train(3, room(-0.4))
    assert run.guard.stats.ooms and run.has_state_on_host()

    run.train(14)

    assert not run.has_state_on_host()
    run.assert_same_as_unguarded(19)


def test_it_gives_way_to_an_evaluation():
    run = Run().train(2)
    image = torch.randn(1, WEIGHTS // 1024, 64, dtype=torch.float64, device="cuda")
    with torch.no_grad():
        expected = run.model(image).sum()

    with room(0.3):
        with torch.no_grad():
            found = run.guard.run(lambda part: run.model(part).sum(), image)
        assert run.has_state_on_host()
    run.train(2)

    assert found == expected and not run.has_state_on_host()
    run.assert_same_as_unguarded(4)


def test_hooks_schedulers_and_the_scaler_see_one_step():
    def train(guarded):
        workload, calls = workloads.adamw(), []
        optimizer, scaler = runs.adamw(workload.model.parameters()), torch.amp.GradScaler(growth_interval=1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        guard, loss = (
            oomguard.Guard(workload.model, optimizer, scaler),
            partial(workload.loss, workload.model),
        )
        with room() if guarded else nullcontext():
            for _ in range(3):
                if guarded:
                    guard.backward(loss, workload.batch)
                    guard.step()
                else:
                    scaler.scale(loss(workload.batch)).backward()
                    scaler.step(optimizer)
                    scaler.update()
                schedule.step()
                optimizer.zero_grad()
        assert bool(guard.stats.ooms) == guarded and calls == ["before", "after"] * 3
        return workload.model.state_dict(), scaler.get_scale()

    torch.testing.assert_close(train(guarded=True), train(guarded=False), **IDENTICAL)


def test_state_that_is_replaced_by_tensors_computed_from_it():
    def train(guarded):
        run = Run(guarded=guarded)
        with room() if guarded else nullcontext():
            run.train(2)
            assert (run.has_state_on_host()) == guarded
            for state in run.optimizer.state.values():
                state.update(exp_avg=torch.zeros_like(state["exp_avg"]), exp_avg_sq=state["exp_avg_sq"] / 2)
            return run.train(2).model

    runs.assert_same_weights(train(guarded=True), train(guarded=False), **IDENTICAL)


def test_a_step_without_the_guard_gets_the_state_back():
    run = Run().train(2, room())
    run.guard = None

    run.train(1).assert_same_as_unguarded(3)


def test_resuming_on_the_same_small_device():
    first, file = Run(), io.BytesIO()
    with room():
        first.train(2)
        torch.save([one.state_dict() for one in (first.model, first.optimizer, first.guard)], file)
    file.seek(0)
    second, states = Run(), torch.load(file, map_location="cpu")

    with room():
        for one, state in zip((second.model, second.optimizer, second.guard), states, strict=True):
            one.load_state_dict(state)
        second.train(2)

    assert states[2]["remedies"]["training"]["optimizer_on_host"]
    second.assert_same_as_unguarded(4)


@pytest.mark.parametrize("remedies", [["split", "checkpointing"], ["offload"]])
def test_the_diagnosis_when_the_state_must_stay(monkeypatch, remedies):
    monkeypatch.setattr(host_limits, "host_room", lambda *_, **__: 1000)
    run = Run(width=1024, remedies=remedies, wait=0)

    with pytest.raises(oomguard.OutOfRemedies) as stop:
        run.train(2, emucuda.capacity(LARGE_WEIGHTS * 8 // 5))

    assert stop.value.diagnosis.cause == "model_too_large"
    assert ("The host's memory was the limit" if "offload" in remedies else '"offload"') in str(stop.value)


def test_state_that_could_leave_is_not_blamed_for_a_sample_that_is_too_large(monkeypatch):
    monkeypatch.setattr(
        host_limits, "host_room", lambda *_, **__: 3 * LARGE_WEIGHTS - emucuda.registered_bytes()
    )
    run = Run(width=1024, wait=0)
    image = torch.zeros(1, 1, 1024, dtype=torch.float64, device="cuda").expand(1, 24_000, 1024)
    run.workload.batch = image, image

    with pytest.raises(oomguard.OutOfRemedies) as stop:
        run.train(1, emucuda.capacity(LARGE_WEIGHTS * 8 // 5))

    assert stop.value.diagnosis.cause == "sample_too_large"


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = workloads.adamw().model.cpu()

    def training_step(self, batch):
        return F.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return runs.adamw(self.parameters())


def test_lightning_fits_saves_and_resumes(tmp_path):
    batches = list(torch.randn(2, 2, 4, 64, dtype=torch.float64))
    batches, path = [tuple(batch) for batch in batches], tmp_path / "half.ckpt"

    with room(2.6):
        first = modules.fit(Regression(), batches, oomguard.OOMGuard())
        first.save_checkpoint(path)
        second = modules.trainer_with(guard := oomguard.OOMGuard(), max_epochs=2)
        second.fit(Regression(), modules.loader(batches), ckpt_path=path)

    assert guard.stats.ooms and "offloaded" in guard.report()
    modules.assert_same_fit(second, modules.fit(Regression(), batches, max_epochs=2), **IDENTICAL)


def test_accelerate_trains_saves_and_resumes(tmp_path):
    def train(resume):
        accelerator, workload = fresh_accelerator(), workloads.adamw()
        model, optimizer = accelerator.prepare(workload.model, runs.adamw(workload.model.parameters()))
        guard = oomguard.AccelerateGuard(accelerator, model, optimizer)
        with room():
            if resume:
                accelerator.load_state(tmp_path)
            for _ in range(2):
                guard.backward(partial(workload.loss, model), workload.batch)
                guard.step()
                optimizer.zero_grad()
            accelerator.save_state(tmp_path)
        assert "offloaded" in guard.report()
        return model

    train(resume=False)

    runs.assert_same_weights(train(resume=True), Run(guarded=False).train(4).model, **IDENTICAL)


class ForTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = workloads.adamw().model.cpu()

    def forward(self, inputs, labels):
        return {"loss": F.mse_loss(self.network(inputs), labels)}


def test_the_trainer_trains_saves_and_resumes(tmp_path):
    data = [{"inputs": x, "labels": y} for x, y in torch.randn(16, 2, 64, dtype=torch.float64)]
    options = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 2}
    fit = partial(trainers.fit, ForTrainer(), data, tmp_path, **options)
    plain = copy.deepcopy(fit().model).cpu()
    fit(guard={}, limit=room(2.6))

    resumed = fit(guard={}, limit=room(2.6), resume=str(tmp_path / "checkpoint-2"))

    assert "offloaded" in resumed.guard.report()
    runs.assert_same_weights(resumed.model.cpu(), plain, rtol=0, atol=1e-12)
