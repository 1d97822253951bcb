import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F

from oomguard import OOMGuard
from tests import runs
from tests.integrations.modules import Tagger, assert_same_fit, fit
from tests.runs import padded_batches, warnings_in


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = torch.nn.Sequential(
            runs.network(), torch.nn.Linear(runs.CLASSES, runs.FEATURES)
        ).double()
        self.critic = runs.network(8)
        self.calls = 0

    def critic_loss(self, batch):
        with torch.no_grad():
            fake = self.generator(batch[0][:, :4])
        return F.softplus(self.critic(fake)).mean() + F.softplus(-self.critic(batch[0][:, :4])).mean()

    def generator_loss(self, batch):
        loss = F.softplus(-self.critic(self.generator(batch[0]))).mean()
        self.log("generator", loss)
        return loss

    def training_step(self, batch):
        self.calls += 1
        guard = OOMGuard.of(self) if any(isinstance(c, OOMGuard) for c in self.trainer.callbacks) else None
        for optimizer, loss in zip(self.optimizers(), (self.critic_loss, self.generator_loss), strict=True):
            optimizer.zero_grad()
            if guard:
                guard.backward(loss, batch)
                guard.clip_grad_norm_(0.1, optimizer=optimizer)
                guard.step(optimizer)
            else:
                self.manual_backward(loss(batch))
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()

    def configure_optimizers(self):
        return runs.adamw(self.critic.parameters()), runs.adamw(self.generator.parameters())


def test_the_critic_never_steps_twice_when_the_generator_fails(device):
    module, batches, guard = Adversaries(), padded_batches(4, 32), OOMGuard()

    guarded = fit(module, batches, guard, limit=runs.room_for(16, runs.network(), batches[0]))

    assert_same_fit(guarded, fit(module, batches))
    assert guard.stats.ooms and guard.stats.exact and guarded.lightning_module.calls == 4


def test_a_module_that_does_not_use_the_guard_is_told_once(caplog):
    class Manual(Tagger):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    module, batches = Manual(), padded_batches(3, 4)

    assert_same_fit(fit(module, batches, OOMGuard()), fit(module, batches))
    (message,) = warnings_in(caplog)
    assert "only its evaluation" in message and "OOMGuard.of(self)" in message


def test_of_needs_a_guard():
    with pytest.raises(ValueError, match=r"Add `OOMGuard\(\)`"):
        OOMGuard.of(fit(Tagger(), padded_batches(1, 2)).lightning_module)
