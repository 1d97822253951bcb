"""A training job whose rank 1 can be made to fail, and a sweep of that failure over a step."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import oomguard
from tests import effort, runs, tinydevice
from tests.distributed.workers import process_group


class Summed(torch.autograd.Function):
    """The sum over the ranks. Its backward pass is a collective too."""

    @staticmethod
    def forward(ctx, tensor):
        dist.all_reduce(tensor := tensor.clone(memory_format=torch.contiguous_format))
        return tensor

    backward = forward


class SyncedNorm(nn.Module):
    """What SyncBatchNorm does, which itself refuses to run on a CPU."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width).double())
        self.register_buffer("running_mean", torch.zeros(width).double())

    def forward(self, hidden):
        rows = hidden.flatten(0, -2)
        mean, square = (
            Summed.apply(torch.stack([rows.mean(0), rows.square().mean(0)])) / dist.get_world_size()
        )
        self.running_mean.lerp_(mean.detach(), 0.1)
        return (hidden - mean) * (square - mean.square() + 1e-5).rsqrt() * self.weight


class Network(nn.Module):
    def __init__(self, buffers=False, spare=False, tied=False, synced=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = runs.network(8)
        if synced:
            for index in (1, 3):
                self.layers[index] = nn.Sequential(SyncedNorm(8), self.layers[index])
        self.spare = nn.Linear(3, 3).double() if spare else None
        self.tied = tied
        # Differs between the ranks until DDP broadcasts it, and shows in the weights if it is not.
        self.register_buffer("shift", torch.zeros(runs.FEATURES).double() if buffers else None)

    def forward(self, inputs):
        hidden = self.layers[:2](inputs if self.shift is None else inputs + self.shift)
        return self.layers[2:](self.layers[2](hidden) if self.tied else hidden)


def twice_loss(model, batch):
    return runs.token_loss(model, batch) + runs.token_loss(model, (batch[0].flip(1), batch[1]))


def with_penalty(model, batch):
    scores = model(batch[0])
    return nn.functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten()) + scores.square().mean()


@dataclass
class Job:
    kind: str = "ddp"
    network: dict = field(default_factory=dict)
    wrapping: dict = field(default_factory=dict)
    comm_hook: bool = False
    window: int = 1
    batches: int = 4
    rows: int = 6
    loss: object = runs.token_loss
    options: dict = field(default_factory=dict)

    def build(self):
        model = Network(**self.network).to(tinydevice.DEVICE)
        if self.kind == "fsdp":
            mesh = DeviceMesh.from_group(dist.group.WORLD, tinydevice.DEVICE)  # Or CUDA would get NCCL.
            for layer in model.layers[::2]:
                fully_shard(layer, **{"mesh": mesh} | self.wrapping)
            return fully_shard(model, **{"mesh": mesh} | self.wrapping)
        # One bucket for each parameter, so that some are on their way when the failure comes.
        model = DistributedDataParallel(model, bucket_cap_mb=1e-5, **self.wrapping)
        if self.comm_hook:
            model.register_comm_hook(None, allreduce_hook)
        return model

    def data(self):
        torch.manual_seed(dist.get_rank())
        return runs.on_device(runs.padded_batches(self.batches, self.rows))

    def run(self, guarded, around=lambda index: nullcontext(), batches=None):
        """Returns the weights and losses, and the guard. `around(index)` surrounds each batch."""
        model, batches = self.build(), batches or self.data()
        optimizer = runs.adamw(model.parameters())
        guard = oomguard.Guard(model, optimizer, **self.options) if guarded else None
        losses = []
        for index, batch in enumerate(batches):
            steps = (index + 1) % self.window == 0
            for buffer in model.buffers():
                buffer.add_(0.1 * (1 + dist.get_rank()))
            with around(index), self._syncing(model, steps):
                if guard:
                    loss = guard.backward(lambda part: self.loss(model, part), batch)
                    losses.append(None if loss is None else loss.item())
                else:
                    losses.append(runs.backward(self.loss(model, batch)))
                if steps:
                    (guard or optimizer).step()
                    optimizer.zero_grad()
        return ([local(parameter) for parameter in model.parameters()], losses), guard

    def _syncing(self, model, syncs):
        if self.kind == "fsdp":
            model.set_requires_gradient_sync(syncs)
        return nullcontext() if syncs or self.kind == "fsdp" else model.no_sync()


def three_steps(model, optimizer, loss, batch, options, limit):
    """Train a wrapped model on one batch, and return the guard. `options=None` is without one."""
    guard = None if options is None else oomguard.Guard(model, optimizer, wait=0, **options)
    with limit:
        for _ in range(3):
            guard.backward(lambda part: loss(model, part), batch) if guard else loss(model, batch).backward()
            (guard or optimizer).step()
            optimizer.zero_grad()
    return guard


def local(parameter):
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).tolist()


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, **runs.EXACT)


def short_of_memory(free, ranks=(1,), batches=range(100)):
    return lambda index: (
        tinydevice.free(free) if dist.get_rank() in ranks and index in batches else nullcontext()
    )


class Refusal:
    """Refuses the n-th allocation of one batch on one rank."""

    def __init__(self, batch, n, rank=1):
        self._batch, self._n, self._rank = batch, n, rank
        self._before = tinydevice.failures()

    @property
    def fired(self):
        return tinydevice.failures() > self._before

    @contextmanager
    def __call__(self, index):
        if tinydevice.DEVICE == "cuda":
            tinydevice.set_smallest(1)  # There, a loss or a count takes the device's memory too.
        tinydevice.fail_in(self._n if index == self._batch and dist.get_rank() == self._rank else None)
        yield
        tinydevice.fail_in(None)


def sweep(job, batch, stride=1):
    """Refuse each allocation of one batch on rank 1 in turn. Counts the exact runs and the stops.

    Each run of a quick sweep counts for those that were passed over.
    """
    with process_group():
        expected, _ = job.run(guarded=False)
    outcomes, step = Counter(), max(stride, effort.stride())
    for n in range(0, 10_000, step):
        try:
            if not _run_refusing(job, Refusal(batch, n), expected):
                return outcomes
            outcomes["exact"] += step // stride
        except oomguard.OutOfRemedies as error:
            assert "rank 1" in str(error), error
            outcomes[str(error).partition("inside DDP's own ")[2].partition(",")[0] or str(error)] += 1
    raise AssertionError("the step never ran out of allocations")


def _run_refusing(job, refusal, expected):
    """Returns whether there was such an allocation to refuse."""
    with process_group():
        result, guard = job.run(guarded=True, around=refusal)
        assert_same(result, expected)
        assert guard.stats.exact and (guard.stats.ooms > 0 or not refusal.fired)
        fired = torch.tensor(int(refusal.fired))
        dist.all_reduce(fired)
        return bool(fired)
