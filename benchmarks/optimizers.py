"""A healthy optimizer step alone, guarded over unguarded, with 110 parameter tensors."""

from functools import partial

import pytorch_optimizer
import torch
from torch import optim

import oomguard
from benchmarks.models import loss_of, transformer
from benchmarks.timing import comparison, interleaved


class Subclass(optim.AdamW):
    pass


def hooked(parameters, lr):
    optimizer = optim.AdamW(parameters, lr)
    optimizer.register_step_pre_hook(lambda *_: None)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


class CompiledLion(optim.Optimizer):
    """Compiles the update of one parameter, as torchao's optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.update = torch.compile(self.update, dynamic=True)

    @staticmethod
    def update(parameter, gradient, average, lr):
        parameter.sub_(average.lerp(gradient, 0.1).sign() * lr)
        average.lerp_(gradient, 0.01)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["average"] = torch.zeros_like(parameter)
                tensors = (parameter, parameter.grad, state["average"])
                self.update(*(tensor.detach().flatten().detach() for tensor in tensors), group["lr"])


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "an empty subclass of AdamW": Subclass,
    "AdamW with step hooks": hooked,
    "Adafactor": optim.Adafactor,
    "Adafactor with weight decay": partial(optim.Adafactor, weight_decay=0.1),
    "Adadelta": optim.Adadelta,
    "pytorch_optimizer.Lion": pytorch_optimizer.Lion,
}
SLOW_TO_START = {"a Lion that uses torch.compile": CompiledLion}


def measure(quick):
    for name, make in (OPTIMIZERS if quick else OPTIMIZERS | SLOW_TO_START).items():
        model, batch = transformer(layers=1) if quick else transformer()
        loss_of(model, batch).backward()
        optimizer = make(model.parameters(), lr=1e-6)
        pairs = interleaved(optimizer.step, oomguard.Guard(model, optimizer).step, 1 if quick else 100)
        yield {"optimizer": name, **comparison(pairs)}
