"""While nothing fails, the guard changes neither the gradients nor how long the user's objects live."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import oomguard
from oomguard import Guard
from tests import runs
from tests.integrations import trainers
from tests.runs import network, padded_batches, token_loss


def test_an_optimizer_that_is_replaced_while_a_scaler_clips():
    def run(guarded):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = first = torch.optim.Adam(model.parameters())
        guard, norms = Guard(model, first, scaler), []
        for index, batch in enumerate(batches):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if index == 2 else optimizer
            if guarded:
                guard.backward(lambda part: token_loss(model, part), batch)
                norms.append(guard.clip_grad_norm_(0.05))
                guard.step(optimizer)
            else:
                scaler.scale(token_loss(model, batch)).backward()
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
                scaler.step(optimizer), scaler.update()
            model.zero_grad()
        return model.state_dict(), norms, scaler.get_scale()

    start, batches = network(), padded_batches(6, 4)

    torch.testing.assert_close(run(guarded=True), run(guarded=False), **runs.EXACT)


@pytest.mark.parametrize("loop_steps", [False, True])
def test_clipping_unscales_the_gradients_of_a_backward_pass_that_the_loop_ran_itself(loop_steps):
    def run(guarded):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        guard, norms = Guard(model, optimizer, scaler), []
        for batch in batches:
            scaler.scale(token_loss(model, batch)).backward()
            if guarded:
                norms.append(guard.clip_grad_norm_(100.0))
            else:
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 100.0))
            if guarded and not loop_steps:
                guard.step()
            else:
                scaler.step(optimizer), scaler.update()
            model.zero_grad(set_to_none=False)
        return model.state_dict(), norms

    start, batches = network(), padded_batches(3, 4)

    torch.testing.assert_close(run(guarded=True), run(guarded=False), **runs.EXACT)


def test_an_optimizer_that_the_loop_has_dropped_is_freed():
    model, (batch,) = network(), padded_batches(1, 4)
    guard, optimizer = Guard(model), torch.optim.Adam(model.parameters())
    guard.backward(lambda part: token_loss(model, part), batch)
    guard.step(optimizer)
    reference = weakref.ref(optimizer)

    del optimizer

    assert reference() is None


@pytest.mark.parametrize("options", [{}, {"host_limit": "auto"}])
def test_a_model_is_freed_with_its_guard_and_needs_no_collection(options):
    def train():
        model, (batch,) = network(), padded_batches(1, 4)
        guard = Guard(model, torch.optim.Adam(model.parameters()), **options)
        for _ in range(2):
            guard.backward(lambda part: token_loss(model, part), batch)
            guard.step()
            guard.run(model, batch[0])
        return weakref.ref(model[0].weight)

    train()  # torch's first step imports modules, and leaves their frames in cycles.
    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()


def test_a_model_that_holds_its_guard_is_collected():
    model = network()
    model.guard, reference = Guard(model), weakref.ref(model)

    del model
    gc.collect()

    assert reference() is None


def test_a_guarded_trainer_is_collected(tmp_path):
    model = trainers.llama()
    trainer = trainers.trainer_for(model, trainers.samples(model, 16), tmp_path)
    oomguard.guard_trainer(trainer)
    trainer.train()
    reference = weakref.ref(trainer.model)

    del trainer
    gc.collect()

    assert reference() is None


@pytest.mark.parametrize("size", [4, 6], ids=["rejected pieces", "a rejected cut"])
@pytest.mark.parametrize("method", ["backward", "run"])
def test_an_error_in_a_check_does_not_keep_the_batch_alive(method, size):
    model, batch = nn.Linear(6, 1), torch.randn(16, 6)
    guard, reference = Guard(model, micro_batch_size=size), weakref.ref(batch)

    gc.disable()
    try:
        getattr(guard, method)(lambda rows: model(rows.view(-1, 4, 6)).square().mean(), batch)
        del batch
        assert reference() is None
    finally:
        gc.enable()


def test_looking_into_a_rejected_cut_runs_with_gradients_and_is_not_counted():
    def step(rows):
        model.seen += len(rows)
        scores = model(rows.view(-1, 4, 6))
        assert scores.requires_grad == trains
        return scores.square().mean()

    model, batch = nn.Linear(6, 1), torch.randn(16, 6)
    model.seen, trains = 0, False
    Guard(model, micro_batch_size=6).run(step, batch)
    assert model.seen == 16

    trains = True
    with torch.no_grad():
        assert Guard(model, micro_batch_size=6).backward(step, batch) is not None
