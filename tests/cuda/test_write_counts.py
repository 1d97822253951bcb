"""The contract behind a replayed step: on each device that is trusted, versions count every write once."""

import pytest
import torch

from oomguard import Guard
from oomguard.engine import optimizer_replay
from oomguard.engine.optimizer_replay import PROVED_DEVICES
from oomguard.operators import Call, OperatorMode
from oomguard.writes import counting_writes, foreach_writers, is_counted, versions_of
from tests.optimizer.optimizers import FORMS, forms_of

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with")
DEVICES = [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in PROVED_DEVICES]
UNFUSED = [form for form in FORMS if form != "fused"]  # A fused kernel is followed by its step counters.
OTHER_SETTINGS = {"maximize": True, "nesterov": True, "momentum": 0.9, "weight_decay": 0.1, "t0": 0}
OTHER_SETTINGS["decoupled_weight_decay"] = True
REPLAYED = [
    *forms_of(optimizer_replay.REPLAYABLE, UNFUSED),
    *forms_of(optimizer_replay.REPLAYABLE, UNFUSED, OTHER_SETTINGS),
]


def after_one_step(make_optimizer, on):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape, device=on)) for shape in ((3, 2), (3, 2), (4,))]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = make_optimizer(weights)
    optimizer.step()
    states = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return optimizer, [*weights, *(weight.grad for weight in weights), *states]


def assert_each_write_is_counted(make_optimizer, on):
    optimizer, tensors = after_one_step(make_optimizer, on)
    seen = dict.fromkeys(map(torch.Tensor.untyped_storage, tensors), 0)

    class Counting(OperatorMode):
        def run(self, op, args, kwargs):
            for storage in seen.keys() & map(torch.Tensor.untyped_storage, Call(op, args, kwargs).targets()):
                assert is_counted(op), op
                seen[storage] += 1
            return op(*args, **kwargs)

    with Counting():
        optimizer.step()
    optimizer, tensors = after_one_step(make_optimizer, on)
    before = versions_of(tensors)
    with counting_writes(tensors[0].device):
        optimizer.step()
    counted = [after - earlier for earlier, after in zip(before, versions_of(tensors), strict=True)]
    assert counted == list(seen.values()) and any(counted)


@pytest.mark.parametrize("make_optimizer", [one for one in REPLAYED if "capturable" not in one.id])
def test_versions_count_the_writes_of_a_step_on_a_cpu(make_optimizer):
    assert_each_write_is_counted(make_optimizer, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("make_optimizer", REPLAYED)
def test_versions_count_the_writes_of_a_step_on_cuda(make_optimizer):
    assert_each_write_is_counted(make_optimizer, "cuda")


@pytest.mark.parametrize("on", DEVICES)
def test_every_foreach_operator_adds_one(on):
    def tensors():
        return [torch.full((4,), 0.5, device=on) for _ in range(2)]

    def argument(schema):
        samples = {"List[Tensor]": tensors(), "List[number]": [1.0, 2.0], "number": 2.0}
        samples["Tensor"] = torch.ones(2) if schema.name == "scalars" else torch.ones((), device=on)
        return samples[str(schema.type)]

    for operator in foreach_writers():
        written, *others = (
            argument(one) for one in operator._schema.arguments if not one.has_default_value()
        )
        with counting_writes(written[0].device):
            operator(written, *others)
        assert versions_of(written) == [1, 1], operator
    assert len(foreach_writers()) > 50


@pytest.mark.cuda
def test_outside_the_guard_torch_counts_as_it_did():
    weights, targets = [torch.zeros(2, device="cuda")], [torch.ones(2, device="cuda")]
    with counting_writes(weights[0].device):
        pass
    torch._foreach_lerp_(weights, targets, 0.5)
    assert versions_of(weights) == [0] and weights[0].tolist() == [0.5, 0.5]


@pytest.mark.cuda
@pytest.mark.parametrize("size", [None, 2])
def test_a_step_may_still_write_unseen_to_what_autograd_has_saved(size):
    model, scale = torch.nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")

    def loss(batch):
        value = (model(batch) * scale).sum()
        torch._foreach_lerp_([scale], [torch.ones_like(scale)], 0.1)
        return value

    Guard(model, micro_batch_size=size).backward(loss, torch.ones(3, 2, device="cuda"))

    assert model.bias.grad.tolist() == [3, 3]


def test_a_device_without_this_proof_is_never_replayed(monkeypatch):
    optimizer, _ = after_one_step(torch.optim.AdamW, "cpu")
    modes = []
    monkeypatch.setattr(optimizer_replay, "PROVED_DEVICES", ())
    sqrt = torch.Tensor.sqrt
    monkeypatch.setattr(
        torch.Tensor, "sqrt", lambda x: modes.append(torch._C._len_torch_dispatch_stack()) or sqrt(x)
    )

    Guard(torch.nn.ParameterList(optimizer.param_groups[0]["params"]), optimizer).step()

    assert modes and all(modes)
