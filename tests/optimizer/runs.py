"""The ways in which people reach `optimizer.step`, and the gradients that they bring to it."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.optimizer.harness import Run, active_modes


class LateGradient(Run):
    def make_gradients(self):
        super().make_gradients()
        if self.steps < 2:
            self.weights[1].grad = None


class SparseGradient(Run):
    def make_gradients(self):
        for weight in self.weights:
            rows, values = torch.tensor([[0, 3, 0]]), torch.randn(3, weight.shape[1], dtype=self.dtype)
            weight.grad = torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)


class FlatBuffers(Run):
    """Gradients as in DDP's buckets, and weights too. The views of a buffer share one version."""

    def views(self):
        sizes = [rows * columns for rows, columns in self.shapes]
        pieces = torch.randn(sum(sizes), dtype=self.dtype).split(sizes)
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def make_weights(self):
        return [torch.nn.Parameter(view) for view in self.views()]

    def make_gradients(self):
        for weight, view in zip(self.weights, self.views(), strict=True):
            weight.grad = view


class MixedDtypes(Run):
    def make_weights(self):
        dtypes = (torch.float64, torch.bfloat16, torch.float32)
        return [torch.nn.Parameter(torch.randn(s, dtype=d)) for s, d in zip(self.shapes, dtypes, strict=True)]


class ChannelsLast(Run):
    shapes = ((), (0, 3), (2, 3, 4, 5), (7,))

    def make_weights(self):
        weights = super().make_weights()
        weights[2].data = weights[2].data.contiguous(memory_format=torch.channels_last)
        return weights


class Complex(Run):
    dtype = torch.complex128


class Sharded(Run):
    """Needs a process group."""

    def shard(self, shape):
        return distribute_tensor(torch.randn(shape, dtype=self.dtype), self.mesh, [Shard(0)])

    def make_weights(self):
        self.mesh = init_device_mesh("cpu", (1,))
        return [torch.nn.Parameter(self.shard(shape)) for shape in self.shapes]

    def make_gradients(self):
        for weight in self.weights:
            weight.grad = self.shard(weight.shape)


class Clipped(Run):
    def clip(self):
        if self.guarded:
            return self.updates.clip_grad_norm_(self.weights, 0.5)
        return torch.nn.utils.clip_grad_norm_(self.weights, 0.5)

    def update(self):
        self.norm = self.clip()
        super().update()

    def contents(self):
        return [*super().contents(), getattr(self, "norm", None)]


class ClippedByAnyAction(Clipped):
    def clip(self):
        def action():
            return torch.nn.utils.clip_grad_norm_(self.weights, 0.5)

        return self.updates.run(action) if self.guarded else action()


class Scaled(Run):
    """The second step overflows, and the scale grows after each of the others."""

    dtype = torch.float32

    def __init__(self, make_optimizer, guarded=True):
        super().__init__(make_optimizer, guarded)
        self.scaler = torch.amp.GradScaler(self.weights[0].device.type, init_scale=4.0, growth_interval=1)
        self.scaler.scale(torch.ones(()))

    def make_gradients(self):
        super().make_gradients()
        if self.steps == 1:
            self.weights[0].grad[0, 0] = torch.inf

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ScaledAndClipped(Scaled, Clipped):
    def update(self):
        self.scaler.unscale_(self.optimizer)
        self.norm = self.clip()
        super().update()


class Hooked(Run):
    """Step hooks that count their calls, allocate, and write to tensors."""

    def __init__(self, make_optimizer, guarded=True):
        super().__init__(make_optimizer, guarded)
        self.hook_calls = []
        self.average = torch.zeros_like(self.weights[0])
        self.optimizer.register_step_pre_hook(self.before)
        self.optimizer.register_step_post_hook(self.after)

    def before(self, *_):
        self.hook_calls.append("before")
        self.weights[1].data.mul_(0.9).add_(self.weights[1].detach().sin())

    def after(self, *_):
        self.hook_calls.append("after")
        self.average.mul_(0.5).add_(self.weights[0].detach() * 0.5)

    def contents(self):
        return [*super().contents(), self.hook_calls, self.average]


class Wrapped(Run):
    """Somebody's own wrapper around `step`, with work on both sides of it."""

    def __init__(self, make_optimizer, guarded=True):
        super().__init__(make_optimizer, guarded)
        step = self.optimizer.step

        def wrapper(*args):
            self.weights[0].data.mul_(0.9)
            step(*args)
            self.weights[1].data.mul_(0.9)

        self.optimizer.step = wrapper


class WithClosure(Run):
    """Gradients appear only in the closure, which allocates nothing: it is guarded by other means."""

    calls = calls_in_finished_steps = 0

    def make_gradients(self):
        self.optimizer.zero_grad()
        self.gradients = [torch.empty_like(weight) for weight in self.weights]
        self.loss = torch.zeros((), dtype=self.dtype)

    def closure(self):
        assert not active_modes()
        self.calls += 1
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            assert weight.untyped_storage().nbytes() == weight.nbytes
            weight.grad = gradient.copy_(weight.detach()).sin_()
        return self.loss.fill_(10 / self.calls)

    def update(self):
        assert self.optimizer.step(closure=self.closure) is self.loss
        self.calls_in_finished_steps = self.calls

    def contents(self):
        return [*super().contents(), self.calls_in_finished_steps]
