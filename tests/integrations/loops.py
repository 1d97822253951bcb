"""An Accelerate loop, with and without a guard."""

import copy
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import oomguard
from tests import runs, tinydevice
from tests.integrations.modules import loader


def fresh_accelerator(**options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(**{"cpu": tinydevice.DEVICE == "cpu"} | options)


def accelerated(model, batches, *, guard=None, limit=None, accelerator=None, optimizer=runs.adamw, **options):
    accelerator = accelerator or fresh_accelerator(**options)
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, batches, schedule = accelerator.prepare(model, optimizer, loader(batches), schedule)
    guard = None if guard is None else oomguard.AccelerateGuard(accelerator, model, optimizer, **guard)
    losses = []
    with limit or nullcontext():
        for batch in batches:
            with accelerator.accumulate(model):
                if guard:
                    loss = guard.backward(lambda part: runs.token_loss(model, part), batch)
                    guard.clip_grad_norm_(0.05)
                    guard.step()
                else:
                    loss = runs.token_loss(model, batch)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.05)
                    optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                losses += [loss.item(), *schedule.get_last_lr()]
    return runs.Trained(model, losses, guard)
