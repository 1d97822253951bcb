"""A Fabric loop, with and without a guard."""

import copy
from contextlib import nullcontext

import torch

import oomguard
from tests import runs


def woven(fabric, model, batches, *, guard=None, limit=None, window=2, optimizer=runs.adamw):
    def loss_of(part):
        return runs.token_loss(model, part) / window

    model = fabric.setup_module(copy.deepcopy(model))
    optimizer = fabric.setup_optimizers(optimizer(model.parameters()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    guard = None if guard is None else oomguard.FabricGuard(fabric, model, optimizer, **guard)
    figures = []
    with limit or nullcontext():
        for index, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(model, enabled=index % window != 0):
                if guard:
                    figures.append(guard.backward(loss_of, batch).item())
                else:
                    fabric.backward(loss := loss_of(batch))
                    figures.append(loss.item())
            if index % window == 0:
                if guard:
                    norm = guard.clip_grad_norm_(0.05)
                else:
                    norm = fabric.clip_gradients(model, optimizer, max_norm=0.05)
                (guard or optimizer).step()
                schedule.step()
                optimizer.zero_grad()
                figures += [norm.item(), *schedule.get_last_lr()]
    trained = runs.Trained(model, figures, guard)
    trained.optimizer = optimizer
    return trained
