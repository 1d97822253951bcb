"""Turns of the retry loop and the undo that few runs take."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_geometric.data import Batch, Data
from transformers import BatchEncoding

import oomguard
from oomguard import Guard, OutOfRemedies
from oomguard.snapshot.tensors import SMALL_BYTES
from tests import runs
from tests.runs import (
    EXACT,
    CallLogger,
    failing_once,
    network,
    padded_batches,
    room_for,
    token_loss,
    train,
    warnings_in,
)

pytestmark = pytest.mark.any_device
ONE_KERNEL_ON_CUDA = pytest.mark.cpu_only("CUDA has only one attention kernel for float64.")


def test_a_failed_try_at_growing_back_does_not_stop_a_run_with_gradient_hooks(device):
    model, batches, calls = network(), padded_batches(40, 8), CallLogger()

    def loss(model, batch):
        calls.append(None)
        if len(calls) == 1:
            device.fail_in(0)
        value = token_loss(model, batch)
        if len(batch[0]) == 8:
            device.fail_in(9)  # Once the last layer has its gradients.
        return value

    guarded = train(model, batches, loss, guard=runs.ONLY_SPLIT, optimizer=runs.stepping_in_backward)

    guarded.assert_same_as(train(model, batches, optimizer=runs.stepping_in_backward))
    assert "in backward" in guarded.guard.report() and guarded.guard.stats.exact


def test_an_interrupted_batch_leaves_the_earlier_gradients_of_its_window():
    def interrupt(gradient):
        raise KeyboardInterrupt

    def interrupted(batch):
        hidden = model[0](batch[0])
        hidden.register_hook(interrupt)
        return token_loss(model[1:], (hidden, batch[1]))

    model, (first, second) = network(), padded_batches(2, 4)
    guard = Guard(model)
    guard.backward(lambda batch: token_loss(model, batch), first)
    before = {name: gradient.clone() for name, gradient in runs.gradients(model).items()}

    with pytest.raises(KeyboardInterrupt):
        guard.backward(interrupted, second)

    torch.testing.assert_close(runs.gradients(model), before, **EXACT)


def test_a_guarded_call_inside_a_step_belongs_to_the_outer_one(device):
    model, teacher, batch = network(), network(), padded_batches(1, 16)[0]
    guard, expected = Guard(model, **runs.ONLY_SPLIT), network()
    expected.load_state_dict(model.state_dict())
    F.mse_loss(expected(batch[0]), teacher(batch[0]).detach()).backward()

    with room_for(6, model, batch):
        guard.backward(lambda part: F.mse_loss(model(part[0]), guard.run(teacher, part[0])), batch)

    torch.testing.assert_close(runs.gradients(model), runs.gradients(expected), **EXACT)
    assert guard.stats.ooms
    with pytest.raises(RuntimeError, match="inside a guarded step"):
        guard.backward(lambda part: guard.backward(lambda inner: token_loss(model, inner), part), batch)


def with_large_buffer():
    model = network()
    model.register_buffer("queue", torch.zeros(SMALL_BYTES))
    return model


def enqueueing_from(first_call):
    calls = CallLogger()

    def loss(model, batch):
        calls.append(None)
        if len(calls) >= first_call:
            model.queue.add_(1)
        return token_loss(model, batch)

    return loss


@pytest.mark.parametrize(("changes_from", "fails_at"), [(1, 1), (1, 4), (3, 5)])
def test_a_large_buffer_that_is_known_to_change_is_restored(device, changes_from, fails_at):
    model, batches = with_large_buffer(), padded_batches(6, 1)

    guarded = train(
        model, batches, failing_once(device, enqueueing_from(changes_from), fails_at), guard={"remedies": []}
    )

    guarded.assert_same_as(train(model, batches, enqueueing_from(changes_from)))
    assert guarded.guard.stats.ooms == 1


def test_a_large_buffer_that_first_changes_in_a_failed_attempt_stops_the_run(device):
    loss = failing_once(device, enqueueing_from(4), 4)

    with pytest.raises(OutOfRemedies, match="`queue`, which is large") as stop:
        train(with_large_buffer(), padded_batches(6, 1), loss, guard={})

    assert isinstance(stop.value.__cause__, torch.OutOfMemoryError)


def test_a_large_buffer_that_begins_to_change_through_data(device):
    def loss(model, batch):
        if batch[2] >= 3:
            model.queue.data[7:9] += 1
        return token_loss(model, batch[:2]) * model.queue[8].exp()

    model, batches = with_large_buffer(), [(*batch, i) for i, batch in enumerate(padded_batches(10, 1))]

    with pytest.raises(OutOfRemedies, match="`queue`, which is large"):
        train(model, batches, failing_once(device, loss, 4), guard={"remedies": []})
    guarded = train(model, batches, failing_once(device, loss, 9), guard={"remedies": []})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1


@pytest.mark.parametrize("options", [{"remedies": []}, {"remedies": ["split"]}])
@pytest.mark.parametrize("highest", [10.0, 1.0])
def test_a_weight_that_the_step_clamps(device, highest, options):
    def loss(model, batch):
        with torch.no_grad():
            model.scale.clamp_(0, highest)
        return token_loss(model, batch) / model.scale

    model, batches = network(), padded_batches(8, 8)
    model.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    guarded = train(model, batches, failing_once(device, loss, 2), guard=options)

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1 and guarded.guard.stats.exact


def test_a_weight_that_the_step_sets_from_its_rows_keeps_the_batch_whole():
    def loss(model, batch):
        if next(writes, False):
            with torch.no_grad():
                model[0].bias.fill_(batch[0].mean())
        return token_loss(model, batch)

    model, batches, writes = network(), padded_batches(1, 8), iter([True] * 100)

    train(model, batches, loss, guard={"micro_batch_size": 4}).assert_same_as(train(model, batches, loss))

    writes = iter([True])
    with pytest.raises(OutOfRemedies, match=r"changes the weights of `0\.bias`, and did not do so again"):
        train(model, batches, loss, guard={"micro_batch_size": 4})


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


@pytest.mark.parametrize("remedy", ["split", "checkpointing"])
def test_a_tensor_subclass(device, remedy):
    def loss(model, batch):
        inputs = batch[0].as_subclass(Tagged)
        inputs.spacing = 0.5
        return token_loss(model, (inputs, batch[1])) + model(inputs).square().mean()

    model, batches = network(), padded_batches(2, 8)
    model[1] = model[3] = BySpacing()

    guarded = train(model, batches, failing_once(device, loss), guard={"remedies": [remedy]})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.remedies == (remedy,) and guarded.guard.stats.exact


def test_train_and_eval_modes_go_back(device):
    def loss(model, batch):
        assert model.training
        model.eval()
        return failing(model, batch)

    model, batches, failing = network(), padded_batches(1, 1), failing_once(device, token_loss)

    guarded = train(model, batches, loss, guard={})

    guarded.assert_same_as(train(model, batches))
    assert guarded.guard.stats.ooms == 1


def test_a_layer_that_is_added_later_is_guarded_too(device):
    model, (first, second) = network(), padded_batches(2, 4)
    guard = Guard(model, remedies=[])
    guard.backward(lambda batch: token_loss(model, batch), first)
    model.insert(0, nn.BatchNorm1d(runs.POSITIONS).double())
    loss, unguarded = failing_once(device, token_loss), copy.deepcopy(model)
    token_loss(unguarded, second).backward()

    guard.backward(lambda batch: loss(model, batch), second)

    runs.assert_same_weights(model, unguarded)
    assert guard.stats.ooms == 1 and model[0].num_batches_tracked == 1


def test_sparse_gradients_in_a_window(device):
    def loss(model, batch):
        return token_loss(model, (batch[1].clamp(min=0), batch[1]))

    model = nn.Sequential(nn.Embedding(runs.CLASSES, runs.FEATURES, sparse=True), network()).double()
    batches, options = padded_batches(4, 16), {"window": 2, "optimizer": torch.optim.SGD}

    guarded = train(model, batches, loss, guard={}, limit=room_for(6, model, batches[0], loss), **options)

    guarded.assert_same_as(train(model, batches, loss, **options))
    assert guarded.guard.stats.ooms and guarded.guard.stats.exact


def test_a_batch_that_cannot_be_cut_to_the_size_that_is_set_stops_the_run():
    model = network()

    with pytest.raises(OutOfRemedies, match=r"micro_batch_size=2 is set.*cannot be cut"):
        Guard(model, micro_batch_size=2).run(
            lambda batch: model(batch[0]), (*padded_batches(1, 4)[0], torch.ones(3))
        )


def test_batch_norm_that_the_guard_was_not_given_cannot_take_single_samples():
    model, norm = network(), nn.BatchNorm1d(runs.CLASSES).double()

    with pytest.raises(OutOfRemedies, match="Only single samples fit"):
        Guard(model, micro_batch_size=1).run(lambda x: norm(model(x).mean(1)), padded_batches(1, 4)[0][0])


def test_an_evaluation_batch_that_cannot_fit_is_skipped(full_host, device, caplog):
    model, inputs = network(), padded_batches(1, 4, 400)[0][0]
    guard = Guard(model, on_failure="skip", wait=0)

    with device.free(6000):
        assert guard.run(model, inputs) is None

    assert guard.stats.skipped_batches == 1 and guard.stats.exact and "skipped" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (lambda m, b: [token_loss(m, b)], {}, TypeError, "returned a list with no loss"),
        (lambda m, b: m(b[0]).mean((1, 2)), {}, OutOfRemedies, "Reduce it to a single number"),
        (token_loss, {"weighting": lambda batch: -1}, OutOfRemedies, "a count of 0 or more"),
    ],
)
def test_a_step_that_returns_the_wrong_thing_is_told_so(loss, options, error, message):
    with pytest.raises(error, match=message):
        train(network(), padded_batches(1, 4), loss, guard={"micro_batch_size": 2, **options})


def test_a_step_needs_an_optimizer():
    with pytest.raises(ValueError, match="no optimizer to step"):
        Guard(network()).step()


def test_a_scaler_does_not_step_for_a_skipped_batch(full_host, device):
    model, batch = network(), padded_batches(1, 4, 400)[0]
    guard = Guard(model, runs.adamw(model.parameters()), torch.amp.GradScaler("cpu"), on_failure="skip")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with device.free(6000):
        guard.backward(lambda part: token_loss(model, part), batch)

    guard.step()

    torch.testing.assert_close(model.state_dict(), before, **EXACT)
    assert guard.stats.skipped_batches == 1


NOISES = {
    "randint": lambda x: x * torch.randint(1, 3, x.shape),
    "randperm": lambda x: x[:, :, torch.randperm(x.shape[-1])],
    "multinomial": lambda x: x + torch.multinomial(x[:, 0].softmax(-1), 1)[:, None],
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "gumbel": lambda x: F.gumbel_softmax(x),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_for_each_sample_is_checked_and_not_taken_for_coupling(name):
    def loss(model, batch):
        return token_loss(model, (NOISES[name](batch[0]), batch[1]))

    guard = train(network(), padded_batches(1, 12), loss, guard={"micro_batch_size": 6}).guard

    assert "Result: exact." in guard.report()


def with_a_jacobian(model, batch):
    outputs, pull_back = torch.func.vjp(model[-1], batch[0])
    return token_loss(model[-1], batch) + pull_back(torch.ones_like(outputs))[0].square().mean()


def with_a_setting_that_backward_lacks(model, batch):
    with sdpa_kernel(SDPBackend.MATH):
        return token_loss(model, batch)


@pytest.mark.parametrize(
    "loss", [with_a_jacobian, pytest.param(with_a_setting_that_backward_lacks, marks=ONE_KERNEL_ON_CUDA)]
)
def test_a_step_that_cannot_be_checkpointed_is_split_instead(device, caplog, loss):
    layers = (nn.TransformerEncoderLayer(runs.FEATURES, 2, 8, 0.0, batch_first=True) for _ in range(2))
    model, batches = nn.Sequential(*layers, network()).double(), padded_batches(3, 16)
    options = {"remedies": ["checkpointing", "split"]}

    guarded = train(model, batches, failing_once(device, loss), guard=options)

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1 and "without activation checkpointing" in warnings_in(caplog)[0]


@pytest.mark.parametrize("kind", ["dict", "nested", "namespace", "encoding", "tensordict", "graphs"])
def test_activations_that_a_failed_step_left_in_its_batch_are_freed(device, kind):
    def loss(model, batch):
        fields = batch[0]["inner"] if kind == "nested" else vars(batch) if kind == "namespace" else batch
        fields["hidden"] = fields["x"]
        for layer in model:
            fields["hidden"] = layer(fields["hidden"])
        return fields["hidden"].square().mean()

    model, inputs = nn.Sequential(network(), *(nn.Tanh() for _ in range(20))), padded_batches(1, 16)[0][0]
    build = {
        "dict": dict,
        "nested": lambda x: ({"inner": {"x": x}}, x),
        "namespace": SimpleNamespace,
        "encoding": lambda x: BatchEncoding({"x": x}),
        "tensordict": lambda x: TensorDict(x=x, batch_size=[16]),
        "graphs": lambda x: Batch.from_data_list([Data(x=nodes) for nodes in x]),
    }[kind]
    batch = build(x=inputs)
    needed = device.needed_by(lambda: train(model, [build(x=inputs)], loss))

    guarded = train(model, [batch], loss, guard=runs.ONLY_SPLIT, limit=device.free(0.75 * needed))

    guarded.assert_same_as(train(model, [build(x=inputs)], loss))
    assert guarded.guard.stats.ooms and guarded.guard.stats.micro_batch_size == 8


def test_parts_of_a_time_major_batch_can_be_viewed():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).view(-1, runs.CLASSES), batch[1].view(-1))

    model = network()
    batches = [tuple(field.transpose(0, 1).contiguous() for field in padded_batches(1, 12)[0])] * 3

    guarded = train(model, batches, loss, guard={"micro_batch_size": 6, "batch_dim": 1})

    guarded.assert_same_as(train(model, batches, loss))


@pytest.mark.parametrize("call", [1, 2])
def test_a_buffer_that_is_resized_in_place(device, call):
    def loss(model, batch):
        model.seen.resize_(len(model.seen) + 1)[-1] = batch[0].mean()
        return token_loss(model, batch) * model.seen.sum()

    model, batches = network(), padded_batches(3, 1)
    model.register_buffer("seen", torch.empty(0, dtype=torch.float64))

    guarded = train(model, batches, failing_once(device, loss, call), guard={})

    guarded.assert_same_as(train(model, batches, loss))
    assert guarded.guard.stats.ooms == 1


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


def test_a_lazy_registry_within_the_steps_reach_stays_unloaded():
    class Registry(dict):
        def values(self):
            raise AssertionError("This would import every model.")

    registry, model = Registry(scale=2.0), torch.nn.Linear(1, 1)

    oomguard.Guard(model).backward(lambda rows: model(rows).sum() * registry["scale"], torch.ones(1, 1))

    assert model.bias.grad == 2
