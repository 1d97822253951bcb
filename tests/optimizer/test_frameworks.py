"""The frameworks' own routes to `optimizer.step`, with the real libraries."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from torch import optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.optimizer import runs
from tests.optimizer.harness import Run, lower_the_capacity, refuse_each_allocation

pytestmark = pytest.mark.usefixtures("device")
FOREACH_ADAMW = partial(optim.AdamW, foreach=True)


class Accelerated(runs.Scaled):
    def __init__(self, make_optimizer, guarded=True):
        super().__init__(make_optimizer, guarded)
        self.wrapper = AcceleratedOptimizer(self.optimizer, device_placement=False, scaler=self.scaler)

    def update(self):
        self.wrapper.step()

    def contents(self):
        return [*super().contents(), self.wrapper.step_was_skipped]


class InFabric(Run):
    def __init__(self, make_optimizer, guarded=True):
        super().__init__(make_optimizer, guarded)
        self.wrapper = Fabric(accelerator="cpu").setup_optimizers(self.optimizer)

    def update(self):
        self.wrapper.step()


class InLightning(runs.WithClosure):
    """The precision plugin clips inside the closure, or between the scaler's calls."""

    trainer = None

    def plugin(self):
        return Precision()

    def update(self):
        module = LightningModule()
        module.trainer = self.trainer
        self.trainer.strategy.connect(module)
        if self.guarded:
            clip = module.configure_gradient_clipping
            module.configure_gradient_clipping = lambda *a, **k: self.updates.run(partial(clip, *a, **k))
        self.plugin().optimizer_step(self.optimizer, module, self.closure)


class InLightningScaled(InLightning, runs.Scaled):
    def plugin(self):
        return MixedPrecision("16-mixed", "cpu", self.scaler)


class FullySharded(Run):
    def make_weights(self):
        self.model = fully_shard(torch.nn.Linear(6, 8, dtype=self.dtype), mesh=init_device_mesh("cpu", (1,)))
        return list(self.model.parameters())

    def make_gradients(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 6, dtype=self.dtype)).square().mean().backward()


@pytest.fixture
def accelerate_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    Accelerator(cpu=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.usefixtures("accelerate_state")
@pytest.mark.parametrize("step", [0, 1, 2])
def test_accelerate_with_a_scaler(step):
    assert refuse_each_allocation(partial(Accelerated, FOREACH_ADAMW), step) > 0


@pytest.mark.usefixtures("accelerate_state")
@pytest.mark.parametrize("other", [runs.Hooked, runs.Wrapped])
def test_accelerates_wrapper_hides_nobodys_code(other):
    run = type("Both", (Accelerated, other), {})
    assert refuse_each_allocation(partial(run, FOREACH_ADAMW), step=2) > 0


def test_fabric():
    assert refuse_each_allocation(partial(InFabric, FOREACH_ADAMW), step=1) > 0


@pytest.mark.parametrize("run", [InLightning, InLightningScaled])
@pytest.mark.parametrize(
    "optimizer", [FOREACH_ADAMW, partial(optim.Adadelta, foreach=True)], ids=["built-in", "other"]
)
def test_lightning(monkeypatch, run, optimizer):
    trainer = Trainer(accelerator="cpu", gradient_clip_val=0.5, barebones=True)
    monkeypatch.setattr(InLightning, "trainer", trainer)
    assert refuse_each_allocation(partial(run, optimizer), step=1) > 0


@pytest.mark.usefixtures("one_rank")
def test_fsdp2():
    make_run = partial(FullySharded, FOREACH_ADAMW)
    assert refuse_each_allocation(make_run, step=1) > 0
    assert lower_the_capacity(make_run, step=1)[0] == "healthy"
