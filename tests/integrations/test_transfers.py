"""A guard catches the OOMs of its own prepared loaders, and of no others."""

import gc

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, data_loader, skip_first_batches
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from oomguard import AccelerateGuard, guard_trainer
from tests.integrations import trainers
from tests.integrations.loops import fresh_accelerator
from tests.runs import network


class TooLarge:
    """A batch whose first move fails."""

    def __init__(self, _):
        self.moves = 0

    def to(self, device, **_):
        self.moves += 1
        if self.moves == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self


def prepared(accelerator, rows=range(3)):
    return accelerator.prepare(DataLoader(rows, collate_fn=TooLarge))


def guard_for(accelerator):
    return AccelerateGuard(accelerator, accelerator.prepare(network()))


def test_each_oom_goes_to_the_guard_of_its_loader_or_else_to_the_loop():
    first, second, unguarded = fresh_accelerator(), Accelerator(cpu=True), Accelerator(cpu=True)
    guards = guard_for(first), guard_for(second)

    batches = list(zip(prepared(first), prepared(second, range(2)), strict=False))
    with pytest.raises(torch.OutOfMemoryError):
        list(prepared(unguarded))

    assert len(batches) == 2 and [guard.stats.ooms for guard in guards] == [3, 2]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("rows", [range(3), Stream()])
def test_a_loader_that_skips_its_first_batches_is_still_the_guards(rows):
    accelerator = fresh_accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    guard = guard_for(accelerator)

    assert len(list(skip_first_batches(prepared(accelerator, rows), 1))) == 2
    assert guard.stats.ooms


def test_accelerates_function_is_put_back_after_the_last_guard():
    accelerator = fresh_accelerator()
    guards = [guard_for(accelerator), guard_for(accelerator)]
    accelerator.register_for_checkpointing(guards[1])

    del guards[0]
    gc.collect()
    assert len(list(prepared(accelerator))) == guards[0].stats.ooms
    del guards, accelerator
    gc.collect()

    assert data_loader.send_to_device is send_to_device


def test_a_callbacks_own_loop_gets_its_oom_during_a_guarded_run(tmp_path):
    class Loops(TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(torch.OutOfMemoryError):
                list(prepared(trainer.accelerator))

    model = trainers.causal()
    trainer = trainers.trainer_for(
        model, trainers.samples(model, 4), tmp_path, given={"callbacks": [Loops()]}
    )
    guard = guard_trainer(trainer)

    trainer.train()

    assert trainer.state.global_step == 1 and not guard.stats.ooms
    assert data_loader.send_to_device is send_to_device
