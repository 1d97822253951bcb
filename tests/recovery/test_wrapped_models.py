"""Models that are scripted, offloaded or wrapped, and tensor subclasses, as far as a CPU can show them."""

import copy

import accelerate
import pytest
import torch
from torch import nn

from oomguard import Guard, OOMGuard
from tests import runs
from tests.integrations.modules import Tagger, loader, trainer_with
from tests.runs import (
    EXACT,
    network,
    padded_batches,
    room_for,
    survive_one_oom,
    token_loss,
    warnings_in,
)


def test_a_batch_is_never_moved_to_where_offloaded_weights_rest():
    model, (batch,) = accelerate.cpu_offload(network(), execution_device="cpu"), padded_batches(1, 6)

    torch.testing.assert_close(Guard(model, micro_batch_size=2).run(model, batch[0]), model(batch[0]))


def compiled_in_place(model):
    model.compile(mode="reduce-overhead")
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, options={"triton.cudagraphs": True})
    return model


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (compiled_in_place, "CUDA graphs"),
        (with_compiled_forward, "CUDA graphs"),
        (lambda model: torch.compile(model, backend="cudagraphs"), "CUDA graphs"),
        (nn.DataParallel, "DataParallel"),
        (torch.compile, None),
    ],
)
def test_a_set_up_with_limits_gets_one_warning_and_still_recovers_on_a_cpu(device, caplog, wrap, name):
    model, (batch,) = network(), padded_batches(1, 16)
    limit, expected = room_for(5, model, batch), token_loss(model, batch)
    guard = Guard(model := wrap(model))

    with torch.compiler.set_stance("force_eager"), limit:
        loss = guard.backward(lambda part: token_loss(model, part), batch)

    torch.testing.assert_close(loss, expected, **runs.EXACT)
    *warnings, recovery = warnings_in(caplog)
    assert "Running it" in recovery and [name in line for line in warnings] == [True] * bool(name)


@pytest.mark.parametrize("compiles", ["the module", "the step"])
def test_cuda_graphs_are_also_found_where_no_wrapper_shows_them(caplog, compiles):
    module, batches = Tagger(), padded_batches(2, 4)
    step = torch.compile(lambda part: token_loss(module.network, part), mode="reduce-overhead")
    module = torch.compile(module, mode="reduce-overhead") if compiles == "the module" else module

    with torch.compiler.set_stance("force_eager"):
        if compiles == "the module":
            trainer_with(OOMGuard()).fit(module, loader(batches))
        else:
            Guard(module).backward(step, batches[0])

    assert ["CUDA graphs" in line for line in warnings_in(caplog)] == [True]


class Tagged(torch.Tensor):
    """As MONAI's `MetaTensor`: every result is of this class, and has its input's attributes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.spacing = next((one.spacing for one in args if hasattr(one, "spacing")), 1.0)
        return result


class BySpacing(nn.Tanh):
    def forward(self, x):
        return super().forward(x * x.spacing)


@pytest.mark.any_device
@pytest.mark.parametrize("remedy", ["split", "checkpointing"])
def test_a_tensor_subclass(device, remedy):
    def loss(model, batch):
        inputs = batch[0].as_subclass(Tagged)
        inputs.spacing = 0.5
        return token_loss(model, (inputs, batch[1])) + model(inputs).square().mean()

    model, batches = network(), padded_batches(2, 8)
    model[1] = model[3] = BySpacing()

    guard = survive_one_oom(model, batches, loss, guard={"remedies": [remedy]})

    assert guard.stats.remedies == (remedy,) and guard.stats.exact


@pytest.mark.any_device
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cpu_only("The emulator cannot run TorchScript's fused kernels.")
def test_a_scripted_model(device):
    model, batch = network(), padded_batches(1, 16)[0]
    scripted = torch.jit.script(copy.deepcopy(model))
    guard = Guard(scripted)
    token_loss(model, batch).backward()

    with room_for(6, network(), batch):
        guard.backward(lambda part: token_loss(scripted, part), batch)

    torch.testing.assert_close(runs.gradients(scripted), runs.gradients(model), **EXACT)
    assert guard.stats.ooms
