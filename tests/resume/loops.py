"""An Accelerate loop that can stop and resume."""

import pytest
import torch

from oomguard import AccelerateGuard, OutOfRemedies
from tests import runs, tinydevice
from tests.integrations.loops import fresh_accelerator
from tests.resume import parts

EPOCHS = 3


class Loop:
    """One set-up, which can be run without a guard, stopped and resumed. Each run builds all anew.

    `at` maps (epoch, batch, "train" or "evaluate") to what happens just before that.
    """

    def __init__(self, directory, loader=parts.shuffled, network=parts.network, evaluates=False, **options):
        self.directory, self.loader, self.network, self.evaluates = directory, loader, network, evaluates
        self.options, self.guard_options, self.seen = options, {}, {}

    def run(self, guarded=True, checkpoint=None, at=()):
        parts.seed(1 if checkpoint is None else 2)
        self.accelerator, self.at = fresh_accelerator(**self.options), dict(at)
        model = self.network()
        optimizer = runs.adamw(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.schedule = self.accelerator.prepare(model, optimizer, schedule)
        options = parts.NO_REMEDIES | {"checkpoint_dir": self.directory} | self.guard_options
        self.guard = (
            AccelerateGuard(self.accelerator, self.model, self.optimizer, **options) if guarded else None
        )
        loader = self.accelerator.prepare(self.loader())
        torch.rand(self.accelerator.process_index + 1)  # Each rank draws its own masks.
        rest = None if checkpoint is None else self.guard.resume(checkpoint, loader)
        try:
            for epoch in range(0 if rest is None else rest.epoch, EPOCHS):
                self._epoch(epoch, *((loader, 0) if rest is None else (rest, rest.batches_done)))
                rest = None
        finally:
            tinydevice.reset()
        return model

    def stop(self, at, checkpoint=None):
        with pytest.raises(OutOfRemedies) as stop:
            self.run(checkpoint=checkpoint, at=at)
        return stop.value

    def finish_and_compare(self, error):
        resumed = self.run(checkpoint=error.checkpoint)
        seen, self.seen = self.seen, {}
        runs.assert_same_weights(resumed, self.run(guarded=False))
        assert seen == self.seen

    def _epoch(self, epoch, batches, first):
        for index, (ids, inputs) in enumerate(batches, first):
            noisy = (ids, inputs + 0.01 * torch.randn_like(inputs))
            self.at.get((epoch, index, "train"), int)()
            with self.accelerator.accumulate(self.model):
                self._train_on(noisy)
            self.seen[epoch, index] = ids.tolist()
            if index == 2:
                self._evaluate(epoch, index)
        self._evaluate(epoch, None)

    def _train_on(self, batch):
        if self.guard:
            self.guard.backward(lambda part: parts.loss_of(self.model, part), batch)
            self.guard.clip_grad_norm_(0.1)
            self.guard.step()
        else:
            self.accelerator.backward(parts.loss_of(self.model, batch))
            if self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()

    def _evaluate(self, epoch, index):
        if self.evaluates and self.guard:
            inputs = torch.ones(parts.ROWS, parts.POSITIONS, dtype=torch.float64)
            self.at.get((epoch, index, "evaluate"), int)()
            self.guard.run(self.model.eval(), inputs)
            self.model.train()
