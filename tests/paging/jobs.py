"""Whole jobs that need far more than their card has, for the tests and the benchmark."""

import copy
import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from oomguard.paging.page_table import page_tables
from oomguard.testing import memory_limit
from tests import emucuda
from tests.remedies import workloads
from tests.remedies.models import UNet

MIB = 2**20
IDENTICAL = {"rtol": 0, "atol": 0}
# On a GPU cuDNN and cuBLAS choose their kernels by the room for a workspace, and some add in any order.
SAME = IDENTICAL if emucuda.active() else {"rtol": 1e-6, "atol": 1e-8}


def start_cublas():
    """Its workspaces take up to 64 MiB, which no test's limit should count."""
    ones = torch.ones(8, 8, device="cuda", requires_grad=True)
    F.linear(ones, ones, ones[0]).sum().backward()


def card(size):
    """A card with this much free: a real capacity on the emulator, and a memory fraction on a GPU."""
    start_cublas()
    gc.collect()
    for known in page_tables.values():
        known.ceilings.clear()  # What did not fit on the last test's card may fit on this one.
    return emucuda.capacity(int(size)) if emucuda.active() else memory_limit(int(size), "cuda")


def on_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@dataclass
class Job:
    """The model and the batch start on the host."""

    model: nn.Module
    batch: tuple
    loss: Callable
    optimizer: Callable = workloads.SGD

    def steps(self, guard=None):
        """Yields the model and the guard before the first step, and after each."""
        torch.manual_seed(1)
        with nullcontext() if guard is None else oomguard.offload():
            model = copy.deepcopy(self.model).cuda()
        optimizer = self.optimizer([one for one in model.parameters() if one.requires_grad])
        guard = None if guard is None else oomguard.Guard(model, optimizer, wait=0, **guard)
        loss = partial(self.loss, model)
        while True:
            yield model, guard
            if guard is None:
                loss([tensor.cuda() for tensor in self.batch]).backward()
            else:
                guard.backward(loss, self.batch)
            (guard or optimizer).step()
            optimizer.zero_grad()

    def train(self, count=3, guard=None):
        """Returns the weights on the host, and the guard."""
        steps = self.steps(guard)
        for _ in range(count + 1):
            model, guard = next(steps)
        return on_host(model), guard

    def need(self):
        """The most that the unguarded run holds, its weights included."""
        start_cublas()
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.train(2)
        return torch.cuda.max_memory_allocated() - before


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, hidden):
        return hidden + F.gelu(self.base(hidden) + self.up(self.down(hidden)))


def regression(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def lora(layers=24, width=768):
    torch.manual_seed(0)
    model = nn.Sequential(*(Adapted(width) for _ in range(layers))).double()
    return Job(model, tuple(torch.randn(2, 4, width).double()), regression, torch.optim.AdamW)


def full_training(layers=24, width=768, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))
    batch = tuple(torch.randn(2, 4, width).double())
    return Job(model.double(), batch, regression, partial(torch.optim.AdamW, **options))


def stack():
    """Its activations dominate, and each is small beside the card."""
    job = full_training(layers=48, width=64)
    job.batch, job.optimizer = tuple(torch.randn(2, 8192, 64).double()), torch.optim.SGD
    return job


def resnet(rows=48, pixels=128):
    workload = workloads.resnet(width=4, rows=rows, pixels=pixels)
    return Job(workload.model.cpu(), tuple(one.cpu() for one in workload.batch), workload.loss)


def unet(pixels=384):
    torch.manual_seed(0)
    image = torch.randn(1, 3, pixels, pixels).double()
    return Job(UNet(8, levels=4).double(), (image,), lambda model, batch: model(batch[0]).square().mean())


class MessagePassing(nn.Module):
    def __init__(self, width=32, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, nodes, edges):
        for layer in self.layers:
            messages = layer(nodes)[edges[0]].tanh()
            nodes = F.dropout(nodes + nodes.new_zeros(nodes.shape).index_add_(0, edges[1], messages) / 8, 0.1)
        return nodes


def graph(nodes=10_000):
    torch.manual_seed(0)
    batch = torch.randn(nodes, 32).double(), torch.randint(nodes, (2, 8 * nodes))
    return Job(MessagePassing().double(), batch, lambda model, batch: model(*batch).square().mean())
