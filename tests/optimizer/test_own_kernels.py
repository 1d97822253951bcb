"""Optimizers whose arithmetic is not in torch's operators, as those of bitsandbytes."""

import pytest
import torch

from oomguard.errors import CannotRecover
from tests.optimizer.harness import Run


@torch.library.custom_op("tests::momentum_step", mutates_args=["weight", "momentum"])
def momentum_step(weight: torch.Tensor, gradient: torch.Tensor, momentum: torch.Tensor) -> None:
    momentum.add_(gradient)
    weight.sub_(momentum * 0.1)  # Allocates after a write.


class WithOwnOperator(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        self.launch([(weight, weight.grad, self.state[weight]["momentum"]) for weight in weights])

    def launch(self, tensors):
        for group in tensors:
            momentum_step(*group)


@pytest.mark.parametrize(("step", "partly_updated"), [(0, False), (1, True)])
def test_an_operator_that_may_have_written_half_is_never_run_twice(device, step, partly_updated):
    run = Run(WithOwnOperator).train(step)
    before = run.snapshot()
    run.prepare()
    device.fail_in(1 if step else len(run.weights) + 1)

    with pytest.raises(CannotRecover, match=r"tests::momentum_step.*cannot be run twice") as stop:
        run.step()

    assert stop.value.partly_updated == partly_updated and (run.snapshot() == before) != partly_updated
