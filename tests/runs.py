"""Small models and loops, for comparing a guarded run under a limit with an unguarded one without."""

import copy
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from tests import tinydevice

EXACT = {"rtol": 0, "atol": 1e-9}
ONLY_SPLIT = {"remedies": ["split"]}
ANY_SPLIT = ONLY_SPLIT | {"strict": False}
POSITIONS, FEATURES, CLASSES = 40, 6, 5


def network(width=16):
    """Takes (rows, POSITIONS, FEATURES), so that its activations outweigh its weights."""
    layers = [nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES)).double()


def padded_batches(count, rows, positions=POSITIONS):
    """Rows of uneven length, with -100 as the label of padding."""
    batches = []
    for _ in range(count):
        labels = torch.randint(CLASSES, (rows, positions))
        labels[torch.arange(positions) >= torch.randint(1, positions + 1, (rows, 1))] = -100
        batches.append((torch.randn(rows, positions, FEATURES, dtype=torch.float64), labels))
    return batches


def on_device(batches):
    return [tuple(field.to(tinydevice.DEVICE) for field in batch) for batch in batches]


def token_loss(model, batch, **options):
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten(), **options)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def train(model, batches, loss=token_loss, *, guard=None, window=1, clip=None, optimizer=adamw, limit=None):
    """Train a copy of `model`. `guard` holds the guard's options, or is None for an unguarded run."""
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters())
    guard = None if guard is None else oomguard.Guard(model, optimizer, **guard)
    losses = []
    with limit or nullcontext():
        for index, batch in enumerate(batches, 1):
            if guard:
                losses.append(guard.backward(lambda part: loss(model, part), batch).item())
            else:
                losses.append(backward(loss(model, batch)))
            if index % window == 0:
                if clip and guard:
                    guard.clip_grad_norm_(clip)
                elif clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                (guard or optimizer).step()
                optimizer.zero_grad()
    return Trained(model, losses, guard)


class Trained:
    def __init__(self, model, losses, guard):
        self.model, self.losses, self.guard = model, losses, guard

    def assert_same_as(self, other, **tolerance):
        assert_same_weights(self.model, other.model, **tolerance)
        torch.testing.assert_close(self.losses, other.losses, **(tolerance or EXACT), equal_nan=True)


def backward(loss):
    loss.backward()
    return loss.item()


def assert_same_weights(model, other, **tolerance):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **(tolerance or EXACT))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def room_for(rows, model, batch, loss=token_loss):
    """A limit under which about `rows` rows of this batch train at once, beside AdamW's state."""
    model = copy.deepcopy(model)
    part = torch.utils._pytree.tree_map(lambda tensor: tensor[:rows], batch)
    with torch.random.fork_rng():
        needed = tinydevice.needed_by(lambda: loss(model, part).backward())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    copy_of_part = sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(part))
    return tinydevice.free(needed + copy_of_part + 4 * weights)


class CallLogger(list):
    """The guard leaves an object of such a name alone, so it keeps the calls of failed attempts too."""


def failing_once(device, loss, call=1):
    """The loss, with an OOM a little way into its backward pass on one call."""
    calls = CallLogger()

    def failing(model, batch):
        calls.append(None)
        value = loss(model, batch)
        if len(calls) == call:
            device.fail_in(9)
        return value

    return failing


def survive_one_oom(model, batches, loss=token_loss, *, call=1, guard=(), **options):
    """Check that an OOM in this call of the loss changes nothing, and return the guard."""
    guarded = train(model, batches, failing_once(tinydevice, loss, call), guard=dict(guard), **options)
    guarded.assert_same_as(train(model, batches, loss, **options))
    assert guarded.guard.stats.ooms == 1
    return guarded.guard


def stepping_in_backward(parameters):
    def step(parameter):
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    parameters = list(parameters)
    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(step)
    return torch.optim.SGD(parameters)


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "oomguard" and r.levelname == "WARNING"]
