"""Optimizers whose arithmetic is not in torch's operators, as those of bitsandbytes and apex."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from oomguard.errors import CannotRecover
from oomguard.optimizer import offload
from tests.runs import warnings_in
from tests.update.harness import Run, step_with_room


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


class WithOwnKernel(WithOwnOperator):
    """Notes the addresses that C++ would get."""

    def launch(self, tensors):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.addresses = [tensor.data_ptr() for tensor in itertools.chain(*tensors)]
        assert all(self.addresses), "a kernel got a null pointer"


class FromApex(WithOwnKernel):
    __module__ = "apex.optimizers"

    def step(self):
        self.norm = torch.stack([weight.grad.norm() for weight in self.param_groups[0]["params"]])
        super().step()


@pytest.mark.parametrize(("step", "torn"), [(0, False), (1, True)])
def test_an_operator_that_may_have_written_half_is_never_run_twice(device, step, torn):
    run = Run(WithOwnOperator).train(step)
    before = run.snapshot()
    run.prepare()
    device.fail_in(1 if step else len(run.weights) + 1)

    with pytest.raises(CannotRecover, match=r"tests::momentum_step.*cannot be run twice") as stop:
        run.step()

    assert stop.value.torn == torn and (run.snapshot() == before) != torn


@pytest.mark.parametrize("optimizer", [WithOwnKernel, FromApex])
def test_a_kernel_never_finds_its_tensors_moved_away(device, caplog, optimizer):
    run = Run(optimizer)
    run.prepare()

    assert step_with_room(run, run.weights[0].nbytes + 64) == "undone"
    assert len(warnings_in(caplog)) == (optimizer is FromApex)


def test_a_storage_on_mps_is_never_resized():
    storage = SimpleNamespace(nbytes=lambda: 4, resizable=lambda: True, device=torch.device("mps"))

    assert not offload._can_move(storage)


def test_an_optimizer_that_begins_with_a_cast_is_no_such_optimizer(device):
    class InBf16(Run):
        dtype, shapes = torch.bfloat16, ((8, 6),) * 8

    class Casting(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad.float())

    run = InBf16(Casting)
    run.prepare()

    assert step_with_room(run, 100) == "recovered"
    assert run.snapshot() == InBf16(Casting, guarded=False).train(1).snapshot()
