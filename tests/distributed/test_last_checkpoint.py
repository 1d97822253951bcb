"""A device OOM that stops two ranks leaves a checkpoint, from which they finish the run exactly."""

from contextlib import nullcontext
from functools import partial, wraps
from importlib.metadata import version
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import oomguard
from oomguard.distributed import saving, store
from oomguard.distributed.sharded import whole
from tests import runs, tinydevice
from tests.distributed.jobs import Job, assert_same, local
from tests.distributed.test_transformers_and_fabric import force_fsdp2
from tests.distributed.workers import launched, process_group
from tests.integrations import trainers
from tests.resume import parts
from tests.resume.loops import Loop
from tests.resume.test_ranks import OwnMasks, Sharded, SharedFit, job, two_at_a_time

WINDOW = 3


def promptly(function, *args):
    with mock.patch.object(store, "POLL_SECONDS", 0.02):
        return function(*args)


def stopped(context, run):
    """Returns the message and the checkpoint. The error ends the process group, as a restart would."""
    with pytest.raises(oomguard.OutOfRemedies) as stop, context():
        run()
    return str(stop.value), stop.value.checkpoint


def one_checkpoint(results, directory):
    (first, checkpoint), (second, other) = results
    assert checkpoint is not None, second
    assert checkpoint == other == oomguard.last_checkpoint(directory)
    assert "saved in" in first and "saved in" in second and "No checkpoint" not in first + second
    return checkpoint


def too_much():
    """Fails on every attempt, and leaves room for the checkpoint."""
    with tinydevice.free(2**20):
        torch.empty(2**22, device=tinydevice.DEVICE)


# A plain loop.


def train(setup, directory=None, failing=(), checkpoint=None, optimizer=runs.adamw, end=None):
    """The ranks in `failing` run out of memory in the fifth batch, which is the second of its window."""
    model, batches = setup.build(), setup.data()
    optimizer, first = optimizer(model.parameters()), 0
    guard = directory and oomguard.Guard(model, optimizer, checkpoint_dir=directory, **parts.NO_REMEDIES)
    if checkpoint is not None:
        saved = torch.load(checkpoint, weights_only=True)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizers"][0])
        torch.set_rng_state(saved["ranks"][dist.get_rank()]["random"]["torch"])
        first = saved["batches_done"]

    def loss(index, batch):
        noise = torch.rand((), device="cpu").item()
        result = runs.token_loss(model, (batch[0] + noise, batch[1]))
        if index == 4 and dist.get_rank() in failing:
            too_much()
        return result

    for index, batch in list(enumerate(batches))[first:end]:
        steps = (index + 1) % WINDOW == 0
        with setup._syncing(model, steps):
            guard.backward(partial(loss, index), batch) if guard else loss(index, batch).backward()
        if steps:
            (guard or optimizer).step()
            optimizer.zero_grad()
    return model


def stop_loop(setup, *args, **options):
    return stopped(process_group, partial(train, setup, *args, **options))


def finish_loop(setup, directory, checkpoint):
    with process_group():
        models = train(setup, directory, checkpoint=checkpoint), train(setup)
        assert_same(*([*map(local, model.state_dict().values())] for model in models))


@pytest.mark.any_device
@pytest.mark.parametrize("failing", [[1], [0, 1]])
def test_a_ddp_rank_saves_alone(on_ranks, tmp_path, failing):
    setup, directory = Job(batches=9), tmp_path / "stops"

    results = on_ranks(promptly, stop_loop, setup, directory, failing)

    on_ranks(finish_loop, setup, directory, one_checkpoint(results, directory))
    assert sum("Do not save the weights" in message for message, _ in results) == 1  # The one that was woken.
    assert not any("not exact" in message for message, _ in results)
    assert failing != [1] or all("what only rank 0 holds" in message for message, _ in results)


def test_buffers_are_those_of_the_windows_start(on_ranks, tmp_path):
    setup, directory = Job(network={"synced": True}, batches=9), tmp_path / "stops"

    results = on_ranks(promptly, stop_loop, setup, directory, [1])

    on_ranks(finish_loop, setup, directory, one_checkpoint(results, directory))


def stop_with_sharded_state(directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Importing it warns of deprecations.

    return stop_loop(
        Job(batches=9),
        directory,
        [1],
        optimizer=partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam),
    )


def test_no_rank_has_the_whole_state_of_a_sharded_optimizer(on_ranks, tmp_path):
    for message, checkpoint in on_ranks(promptly, stop_with_sharded_state, tmp_path):
        assert checkpoint is None and "spread over the ranks" in message


def stop_unanswered(directory):
    silence = mock.patch("oomguard.resume.adapter.Adapter._part_at", lambda *_: None)
    with mock.patch.object(saving, "ANSWER_SECONDS", 0.2), nullcontext() if dist_rank() else silence:
        return stop_loop(Job(batches=9), directory, [1])


def dist_rank():
    with process_group() as rank:
        return rank


def test_a_rank_that_does_not_answer_costs_the_checkpoint_and_hangs_nobody(on_ranks, tmp_path):
    for message, checkpoint in on_ranks(promptly, stop_unanswered, tmp_path / "stops"):
        assert checkpoint is None and "rank 0 did not come to the point" in message
    assert oomguard.last_checkpoint(tmp_path / "stops") is None


def state_before_the_open_window():
    with process_group():
        model = train(Job("fsdp", batches=9), end=WINDOW)
        return {name: one.tolist() for name, one in whole(model.state_dict()).items()}


def stop_fsdp2(directory):
    with mock.patch.object(Job, "_syncing", lambda *_: nullcontext()):
        return stop_loop(Job("fsdp", batches=9), directory, [1]), state_before_the_open_window()


@pytest.mark.any_device
def test_fsdp2_ranks_save_together(on_ranks, tmp_path):
    results, (expected, _) = zip(*on_ranks(stop_fsdp2, tmp_path / "stops"), strict=True)

    saved = torch.load(one_checkpoint(results, tmp_path / "stops"), weights_only=True)
    assert_same({name: one.tolist() for name, one in saved["model"].items()}, expected)
    assert saved["batches_done"] == WINDOW and not any("Do not save" in message for message, _ in results)


def stop_and_fail_to_gather(directory):
    def gather(state):
        if dist.get_rank():
            too_much()
        return whole(state)

    with mock.patch("oomguard.resume.loop.whole", gather):
        return stop_loop(Job("fsdp", batches=9), directory, [1])


def test_an_fsdp2_rank_with_no_room_to_save_hangs_nobody(on_ranks, tmp_path):
    for message, checkpoint in on_ranks(stop_and_fail_to_gather, tmp_path):
        assert checkpoint is None and "failed on some of the ranks" in message


# Frameworks. Each fails on rank 1, with dropout and noisy samples that differ between the ranks.


def without_buffers():
    return nn.Sequential(nn.Linear(parts.POSITIONS, 3), nn.Dropout(0.3)).double()


class Replicated(OwnMasks):
    def __init__(self):
        super().__init__(without_buffers)


def failing(kind, hook, epoch, *batch):
    @wraps(getattr(kind, hook))  # Lightning reads the signature.
    def step(self, *args):
        loss = getattr(kind, hook)(self, *args)
        if (self.global_rank, self.current_epoch, *args[1:]) == (1, epoch, *batch):
            too_much()
        return loss

    return type("Failing", (kind,), {hook: step})


def fit_of(directory, module, loader):
    options = {"accumulate_grad_batches": WINDOW, "max_epochs": 2, "num_sanity_val_steps": 0}
    return SharedFit(directory, loader, module, two_at_a_time, **options)


def stop_fit(directory, kind, loader, where):
    fit = fit_of(directory, failing(kind, *where), loader)
    return stopped(job, lambda: fit.run(fit.guard()))


def finish_fit(directory, kind, loader, checkpoint):
    with job():
        fit = fit_of(directory, kind, loader)
        resumed = fit.run(guard := fit.guard(), checkpoint=checkpoint)
        metrics = dict(fit.trainer.callback_metrics)
        assert_same(
            [whole(resumed.state_dict()), metrics],
            [whole(fit.run().state_dict()), fit.trainer.callback_metrics],
        )
        assert guard.stats.verdict != "inexact"


stream = partial(DataLoader, parts.Stream(), 4)


@pytest.mark.parametrize(
    ("kind", "loader", "where"),
    [
        (Replicated, two_at_a_time, ("training_step", 1, 4)),
        (OwnMasks, stream, ("training_step", 1, 2)),
        (Replicated, two_at_a_time, ("validation_step", 0, 1)),
        (Replicated, two_at_a_time, ("on_train_epoch_end", 0)),
        (Replicated, two_at_a_time, ("on_train_epoch_start", 1)),
        (Sharded, two_at_a_time, ("training_step", 1, 4)),
    ],
)
def test_lightning(on_ranks, tmp_path, kind, loader, where):
    directory = tmp_path / "stops"

    results = on_ranks(promptly, stop_fit, directory, kind, loader, where)

    on_ranks(finish_fit, directory, kind, loader, one_checkpoint(results, directory))


def loop_of(directory, loader):
    return Loop(directory, loader, without_buffers, gradient_accumulation_steps=WINDOW)


def stop_accelerate(directory, loader):
    loop, loss_of = loop_of(directory, loader), parts.loss_of

    def loss(model, batch):
        if dist.get_rank() and len(loop.seen) >= 11:  # In the second epoch's second window.
            too_much()
        return loss_of(model, batch)

    # A rank that waits in the broadcast of a dispatching loader gets that collective's own error.
    with mock.patch.object(parts, "loss_of", loss), pytest.raises(RuntimeError) as stop, job():
        loop.run()
    assert "not exact" not in str(stop.value)
    return getattr(stop.value, "checkpoint", None)


def finish_accelerate(directory, loader, checkpoint):
    with job():
        loop = loop_of(directory, loader)
        runs.assert_same_weights(loop.run(checkpoint=checkpoint), loop.run(guarded=False))


@pytest.mark.parametrize("loader", [two_at_a_time, partial(DataLoader, parts.Stream(), 2)])
def test_accelerate(on_ranks, tmp_path, loader):
    directory = tmp_path / "stops"

    _, checkpoint = on_ranks(promptly, stop_accelerate, directory, loader)

    assert checkpoint is not None
    on_ranks(finish_accelerate, directory, loader, checkpoint)


def run_trainer(directory, sharded, guarded=True, fails_at=None, checkpoint=None, saves=True):
    torch.manual_seed(0)
    model, calls = trainers.llama(dropout=0.3).float(), []
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    trainer = trainers.trainer_for(
        model, trainers.samples(model, 16), directory, ddp_backend="gloo", **options
    )
    if sharded:
        force_fsdp2(trainer)
    torch.rand(dist.get_rank() + 1)

    def fail(*_):
        calls.append(None)
        if fails_at is not None and dist.get_rank() and len(calls) > fails_at:
            too_much()

    trainer.model.lm_head.register_forward_hook(fail)
    if guarded:
        oomguard.guard_trainer(trainer, checkpoint_dir=directory if saves else None, **parts.NO_REMEDIES)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [local(parameter) for parameter in trainer.model.parameters()]


def stop_trainer(directory, sharded, batch, saves=True):
    return stopped(launched, partial(run_trainer, directory, sharded, fails_at=batch, saves=saves))


def test_each_rank_of_a_trainer_that_saves_nothing_says_so_once(on_ranks, tmp_path):
    for message, checkpoint in on_ranks(promptly, stop_trainer, tmp_path, False, 3, False):
        assert checkpoint is None and "rank 1" in message
        assert message.count("No checkpoint was written") == 1 and "save_strategy" in message


def finish_trainer(directory, sharded, checkpoint):
    with launched():
        assert_same(
            run_trainer(directory, sharded, checkpoint=checkpoint), run_trainer(directory, sharded, False)
        )


@pytest.mark.parametrize(("sharded", "batch"), [(False, 3), (False, 5), (True, 3)])
@pytest.mark.skipif(
    version("transformers").startswith("5.0."), reason="It cannot load an optimizer on several CPU ranks."
)
def test_the_trainer(on_ranks, tmp_path, sharded, batch):
    directory = tmp_path / "stops"

    results = on_ranks(promptly, stop_trainer, directory, sharded, batch)

    on_ranks(finish_trainer, directory, sharded, one_checkpoint(results, directory))
