"""Accelerate loops that can stop and resume."""

from functools import partial

import pytest
import torch
import torchmetrics
from accelerate.utils import ProjectConfiguration

from oomguard import AccelerateGuard, OutOfRemedies, last_checkpoint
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


class Killed(BaseException):
    """Ends a start as a signal would, with no code of the guard's running on the way out."""


def kill(*_):
    raise Killed


class Average:
    """A registered object whose state holds a tensor and a counter."""

    def __init__(self):
        self.value, self.updates = torch.zeros(3, dtype=torch.float64), 0

    def update(self, value):
        self.updates += 1
        self.value.lerp_(value.detach(), 1 / (1 + self.updates))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Script:
    """One script for every start of a job, which resumes from the newest checkpoint in `directory`.

    `ending` names the methods that run after each epoch. `at` maps (epoch, a batch's index or a place in
    `ending`) to what happens just before that. `results` holds what the starts have computed.
    """

    def __init__(self, directory, ending, loader=parts.shuffled, validation=None, limit=None, **options):
        self.directory, self.ending, self.limit, self.options = directory, ending.split(), limit, options
        self.loader, self.validation = loader, validation or (lambda _: parts.shuffled())
        self.results, self.batches, self.seed_of_restarts = {}, None, 2

    def run(self, at=(), guarded=True):
        path = last_checkpoint(self.directory) if guarded else None
        parts.seed(1 if path is None else self.seed_of_restarts)
        project = ProjectConfiguration(
            self.directory, automatic_checkpoint_naming=True, total_limit=self.limit
        )
        accelerator = self.accelerator = fresh_accelerator(project_config=project, **self.options)
        model = parts.network()
        model, optimizer, self.data = accelerator.prepare(
            model, runs.adamw(model.parameters()), self.loader()
        )
        self.model, self.optimizer, self.held_out = model, optimizer, self.validation(accelerator)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
        self.moving, self.metrics = Average(), [torchmetrics.MeanMetric(), torchmetrics.CatMetric()]
        accelerator.register_for_checkpointing(self.schedule, self.plateau, self.moving)
        self.guard = AccelerateGuard(accelerator, model, optimizer, **parts.NO_REMEDIES) if guarded else None
        metrics, held_out = self.metrics, self.held_out  # noqa: F841  The guard looks in the variables.
        rest = self.guard.resume(path, self.data) if guarded else None
        try:
            for self.epoch in range(rest.epoch if guarded else 0, EPOCHS):
                batches, first = (self.data, 0) if rest is None else (rest, rest.batches_done)
                rest = None
                for index, batch in enumerate(batches, first):
                    if index == self.batches:
                        break
                    dict(at).get((self.epoch, index), int)()
                    self.train(batch)
                for name in self.ending:
                    dict(at).get((self.epoch, name), int)()
                    self.results[self.epoch, name] = getattr(self, name.rstrip("2"))()
        finally:
            tinydevice.reset()
        return model

    def stop(self, at):
        with pytest.raises(OutOfRemedies, match="state is saved in") as stop:
            self.run({at: parts.squeeze})
        return stop.value

    def kill(self, at, how=kill):
        with pytest.raises(Killed):
            self.run({at: how})

    def finish_and_compare(self):
        resumed, average = self.run(), self.moving.state_dict()
        assert self.guard.stats.exact
        results, self.results = self.results, {}
        runs.assert_same_weights(resumed, self.run(guarded=False))
        torch.testing.assert_close((results, average), (self.results, self.moving.state_dict()), **runs.EXACT)

    def train(self, batch):
        with self.accelerator.accumulate(self.model):
            if self.guard:
                loss = self.guard.backward(partial(parts.loss_of, self.model), batch)
            else:
                self.accelerator.backward(loss := parts.loss_of(self.model, batch))
            (self.guard or self.optimizer).step()
            self.optimizer.zero_grad()
        for metric in self.metrics:
            metric.update(loss.detach())

    def decay(self):
        self.schedule.step()
        return self.optimizer.param_groups[0]["lr"]

    def adapt(self):
        self.plateau.step(self.score)

    def average(self):
        self.moving.update(self.model[-1].bias)

    def shrink(self):
        with torch.no_grad():
            self.model[-1].bias.mul_(0.5)

    def report(self):
        values = [metric.compute() for metric in self.metrics]
        for metric in self.metrics:
            metric.reset()
        return values

    @torch.no_grad()
    def evaluate(self, batches=None):
        loss = partial(parts.loss_of, self.model.eval())
        run = partial(self.guard.run, loss) if self.guard else loss
        self.score = sum(float(run(batch)) for batch in batches or self.held_out)
        self.model.train()
        return self.score

    def rescore(self):
        return self.evaluate(self.data)

    def save(self):
        if self.guard:
            self.accelerator.save_state()
