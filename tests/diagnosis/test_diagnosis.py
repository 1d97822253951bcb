import gc

import pytest
import torch
from torch import nn

from oomguard.diagnostics.diagnosis import Situation, diagnose
from oomguard.diagnostics.journal import Journal
from oomguard.diagnostics.leaks import LeakWatch
from tests.diagnosis.texts import MIB, cuda_oom

CPU = torch.device("cpu")
OFFER = 'Add "bf16" to `remedies`.'


class Run:
    """A loop without remedies, over 1 MiB of weights."""

    def __init__(self, optimizer=torch.optim.AdamW, **settings):
        self.model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
        self.model.outputs = []
        self.optimizer = optimizer(self.model.parameters(), **settings)
        self.journal = Journal()
        self.watch = LeakWatch(self.model, self.journal)
        self.phase = "forward"

    def step(self, tokens, leak=0):
        self.phase = "forward"
        self.model.outputs.append(torch.ones(leak))
        loss = self.model(torch.ones(tokens, 256)).sum()
        self.phase = "backward"
        loss.backward()
        self.journal.batches_run += 1
        self.phase = "optimizer step"
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fail(self, tokens, leak=0, fitted_before=None):
        with pytest.raises(torch.OutOfMemoryError) as caught:
            for _ in range(200):
                self.step(tokens, leak)
        error = caught.value.with_traceback(None)
        del caught
        self.optimizer.zero_grad()
        gc.collect()
        return self.explain(error, self.watch.batches > 0 if fitted_before is None else fitted_before)

    def explain(self, error, fitted_before=False):
        where = (self.model, [self.optimizer], CPU, self.phase, True)
        return diagnose(Situation(*where, "9 x 256", 1, fitted_before, [OFFER], error), self.watch)


@pytest.mark.parametrize("tokens", [2500, 4000, 100_000])
def test_a_sample_too_large(device, tokens):
    run = Run()
    with device.free(8 * MIB):
        diagnosis = run.fail(tokens)
    assert diagnosis.cause == "sample_too_large"
    assert "9 x 256" in diagnosis.text and OFFER in diagnosis.text


@pytest.mark.parametrize(
    ("free", "tokens", "phase"),
    [(0.001, 1, "forward"), (0.6, 1, "backward"), (2, 1, "optimizer step"), (4.2, 512, "forward")],
    ids=["weights", "gradients", "state", "state after the first update"],
)
def test_a_model_too_large(device, free, tokens, phase):
    run = Run()
    with device.free(free * MIB):
        diagnosis = run.fail(tokens)
    assert (run.phase, diagnosis.cause) == (phase, "model_too_large")
    assert "weights 1.0 MiB, gradients 1.0 MiB, AdamW state 2.0 MiB" in diagnosis.text


@pytest.mark.parametrize(("momentum", "cause"), [(0, "sample_too_large"), (0.9, "model_too_large")])
def test_state_that_is_still_to_come_counts(device, momentum, cause):
    run = Run(torch.optim.SGD, momentum=momentum)
    with device.free(1.8 * MIB):
        assert run.fail(600).cause == cause


def test_frozen_weights_need_no_gradients_or_state(device):
    run = Run()
    run.model[:3].requires_grad_(False)
    with device.free(2 * MIB):
        diagnosis = run.fail(2000)
    assert diagnosis.cause == "sample_too_large"
    assert "gradients 256.0 KiB, AdamW state 512.0 KiB" in diagnosis.text


@pytest.mark.parametrize(
    ("had_an_oom", "words"),
    [(True, "a leak. Sequential.outputs grows by 128.0 KiB a step"), (False, "Sequential.outputs now holds")],
)
def test_a_leak(device, had_an_oom, words):
    run = Run()
    with device.free(8 * MIB):
        run.step(8, leak=2**15)
        run.journal.stats.ooms += had_an_oom
        run.watch.observe(CPU, 0)
        diagnosis = run.fail(8, leak=2**15)
    assert diagnosis.cause == "leak" and words in diagnosis.text


def test_a_small_leak_does_not_excuse_a_huge_sample(device):
    run = Run()
    for _ in range(20):
        run.step(8, leak=2**10)
    with device.free(8 * MIB):
        assert run.fail(100_000, fitted_before=False).cause == "sample_too_large"


def test_a_batch_that_fitted_before_is_not_blamed(device):
    run = Run()
    for _ in range(10):
        run.step(512)
    with device.free(MIB):
        diagnosis = run.fail(512)
    assert diagnosis.cause == "unknown"
    assert "fitted earlier" in diagnosis.text and "weights 1.0 MiB" in diagnosis.text


@pytest.mark.parametrize(
    ("error", "cause", "words"),
    [
        (cuda_oom(allocated=50, cached=29), "fragmentation", "79.0 GiB is reserved and only 50.0 GiB"),
        (cuda_oom(allocated=50, cached=29), "fragmentation", "expandable_segments:True"),
        (cuda_oom(asked=40, allocated=50, cached=29), "sample_too_large", "expandable_segments:True"),
        (cuda_oom(allocated=9, own=10, processes={7: 69}), "other_process", "pid 7: 69.0 GiB"),
        (cuda_oom(allocated=9, processes={5: 10, 7: 69}), "other_process", "(pid 7: 69.0 GiB)"),
        (cuda_oom(processes={5: 79.8}), "sample_too_large", "cache 102.4 MiB"),
        (cuda_oom(allocated=70, own=71, processes={7: 8}), "sample_too_large", "pid 7: 8.0 GiB"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), "unknown", "weights 1.0 MiB"),
        (RuntimeError("could not create a primitive"), "unknown", "mkldnn.enabled = False"),
        (None, "unknown", "weights 1.0 MiB"),
    ],
)
def test_what_the_error_itself_shows(error, cause, words):
    diagnosis = Run().explain(error)
    assert diagnosis.cause == cause and words in diagnosis.text


def test_a_setting_that_is_on_is_not_advised(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert "already on" in Run().explain(cuda_oom(allocated=50, cached=29)).text


def test_diagnosing_allocates_nothing(device):
    run = Run()
    for _ in range(10):
        run.step(8, leak=2**15)
    device.set_smallest(1)
    before = device.allocations()
    assert run.explain(torch.OutOfMemoryError(), fitted_before=True).cause == "leak"
    assert device.allocations() == before


def test_diagnosing_never_raises():
    run = Run()
    run.optimizer.param_groups = None
    diagnosis = run.explain(torch.OutOfMemoryError())
    assert diagnosis.cause == "unknown" and "TypeError" in diagnosis.text
