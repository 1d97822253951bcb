"""Small training runs with made-up gradients, so that every allocation under test is the update's own."""

import copy
import gc

import torch
from torch.utils._pytree import tree_flatten

from oomguard.engine.optimizer_step import GuardedUpdates
from oomguard.errors import CannotRecover
from oomguard.model_index import ModelIndex
from oomguard.options import Options
from oomguard.paging.offloader import Offloader
from tests import effort, tinydevice
from tests.sweeps import allocations, refusing

SHAPES = ((8, 6), (5, 4), (6, 7))


def guarded_updates(on_oom, wait=lambda: False):
    """A `GuardedUpdates` that belongs to no guard."""
    return GuardedUpdates(on_oom, wait, Offloader(ModelIndex(torch.nn.Module()), Options()))


class Run:
    """Weights, an optimizer and a `GuardedUpdates`. Subclasses change the gradients or the update."""

    shapes = SHAPES
    dtype = torch.float64

    def __init__(self, make_optimizer, guarded=True):
        torch.manual_seed(0)
        self.weights = self.make_weights()
        self.optimizer = make_optimizer(self.weights)
        self.scaler = None
        self.guarded = guarded
        self.ooms = 0
        self.updates = guarded_updates(self.count_oom)
        self.steps = 0

    def count_oom(self, error):
        self.ooms += 1

    def make_weights(self):
        return [torch.nn.Parameter(torch.randn(shape, dtype=self.dtype)) for shape in self.shapes]

    def make_gradients(self):
        for weight in self.weights:
            weight.grad = torch.randn_like(weight)

    def update(self):
        self.optimizer.step()

    def prepare(self):
        torch.manual_seed(self.steps + 1)
        self.make_gradients()

    def step(self):
        self.steps += 1
        if not self.guarded:
            return self.update()
        with self.updates.protecting(self.optimizer, self.scaler):
            return self.update()

    def train(self, steps):
        for _ in range(steps):
            self.prepare()
            self.step()
        return self

    def skip_to(self, step):
        """Unguarded, which is quicker."""
        self.guarded = False
        self.train(step)
        self.guarded = True
        return self

    def contents(self):
        return [self.weights, self.optimizer.state_dict(), self.scaler and self.scaler.state_dict()]

    def snapshot(self):
        leaves, structure = tree_flatten(self.contents())
        return str(structure), [as_python(leaf) for leaf in leaves]


def active_modes():
    """How many there are, but for the one that sets the default device."""
    default_device = torch.get_default_device().type != "cpu"
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack() - default_device


def as_python(leaf):
    if not isinstance(leaf, torch.Tensor):
        return copy.deepcopy(leaf)
    local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
    return repr(local.detach().to_dense().tolist())  # As text, so that NaN equals NaN.


def refuse_each_allocation(make_run, step, smallest=1):
    """Every run must end, one step after the given one, bit for bit as without a guard."""
    expected = make_run(guarded=False).train(step + 2).snapshot()
    for allocation in allocations():
        run = make_run().skip_to(step)
        run.prepare()
        failures = tinydevice.failures()
        with refusing(allocation, smallest):
            run.step()
        fired = tinydevice.failures() - failures
        assert run.ooms == fired, f"allocation {allocation}"
        assert run.train(1).snapshot() == expected, f"allocation {allocation}"
        if not fired:
            return allocation


def lower_the_capacity(make_run, step, stride=160):
    """Returns "healthy", "recovered", "undone" or "partly updated" for each room. None is wrong."""
    reference = make_run(guarded=False).train(step)
    before = reference.snapshot()
    reference.prepare()
    needed = tinydevice.needed_by(reference.step)
    expected = reference.snapshot()
    outcomes = []
    for room in [*range(needed + stride, 0, -stride * effort.stride()), 0]:
        run = make_run().skip_to(step)
        run.prepare()
        outcome = step_with_room(run, room)
        after = run.snapshot()  # Even partly updated, everything can be read.
        assert outcome == "partly updated" or after == (before if outcome == "undone" else expected), (
            f"room {room}"
        )
        outcomes.append(outcome)
    return outcomes


def step_with_room(run, room):
    gc.collect()
    tinydevice.set_capacity(tinydevice.live() + room)
    try:
        run.step()
    except CannotRecover as error:
        assert isinstance(error.__cause__, torch.OutOfMemoryError)
        return "partly updated" if error.partly_updated else "undone"
    finally:
        tinydevice.set_capacity(None)
    return "recovered" if run.ooms else "healthy"
