"""A checkpointed run is the unguarded run, whatever the blocks do."""

import copy
import dataclasses
import functools
import gc
import pickle
import random

import numpy
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

from oomguard.diagnostics.device import drop_failed_backward
from oomguard.errors import CannotRecover
from oomguard.remedies.checkpointing import find_blocks
from tests import runs
from tests.remedies.models import UNet, flat_net, residual_net
from tests.remedies.simulation import planner_for, whole
from tests.runs import (
    CallLogger,
    network,
    padded_batches,
    survive_one_oom,
    token_loss,
    warnings_in,
)

pytestmark = pytest.mark.any_device

EVERY_BLOCK = whole(blocks=1000)


def train(model, loss_of, plan):
    """Everything that two steps leave behind. The second runs on what the first showed of each block."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(1)
    remedies = planner_for(model)
    for _ in range(2):
        with remedies.around_attempt(plan.levels):
            loss_of(model).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return gradients, model.state_dict(), torch.rand(1), random.random(), numpy.random.rand()


def assert_unchanged(model, loss_of, plan=EVERY_BLOCK):
    assert find_blocks(model)
    expected = train(copy.deepcopy(model), loss_of, whole())
    assert any(gradient is not None for gradient in expected[0].values())
    torch.testing.assert_close(train(model, loss_of, plan), expected, rtol=0, atol=1e-12)


def on_random(*shape):
    return lambda model: model(torch.randn(*shape, dtype=torch.float64)).square().mean()


@pytest.mark.parametrize("build", [lambda: flat_net(7, 2), lambda: residual_net(5, 2), lambda: UNet(2, 2)])
def test_image_models_with_every_number_of_blocks(build):
    for count in range(1, len(find_blocks(build())) + 1):
        assert_unchanged(build().double(), on_random(2, 3, 8, 8), whole(count))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(self.before(x)).tanh())


class Dropping(Layer):
    def before(self, x):
        return nn.functional.dropout(x, 0.3) * random.random() * numpy.random.rand()


class OwnGenerator(Layer):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(3)

    def before(self, x):
        return x + torch.rand(4, generator=self.generator)


class OwnHostGenerators(Layer):
    def __init__(self):
        super().__init__()
        self.python, self.numpy = random.Random(3), numpy.random.default_rng(3)

    def before(self, x):
        return x * self.python.random() + self.numpy.random()


class Caching(Layer):
    def __init__(self):
        super().__init__()
        self.seen, self.tables = set(), {}

    def before(self, x):
        if len(x) not in self.seen:
            self.seen.add(len(x))
            self.tables[len(x)] = torch.arange(len(x))[:, None]
        return x + self.tables[len(x)]


class StartsInPlace(Layer):
    def before(self, x):
        return x.sub_(0.1).relu_()


class Counting(Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(1, 4))
        self.register_buffer("replaced", torch.ones(4))

    def before(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0, keepdim=True), 0.5)
        self.replaced = self.replaced * 0.9
        return (x - self.mean) * self.replaced / self.calls


class Codebook(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.ones(20_000, 4))

    def before(self, x):
        self.codes.data.lerp_(x.detach().mean(0), 0.5)
        return x * self.codes.mean(0)


class Spectral(Layer):
    def __init__(self):
        super().__init__()
        self.old = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.new = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def before(self, x):
        return self.new(self.old(x))


class AlreadyCheckpoints(Layer):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def before(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class AlreadyCheckpointsReentrant(AlreadyCheckpoints):
    reentrant = True


def stack_of(kind):
    return nn.Sequential(nn.Linear(4, 4), *(kind() for _ in range(5))).double()


@pytest.mark.parametrize(
    "kind",
    [
        Dropping,
        OwnGenerator,
        OwnHostGenerators,
        Caching,
        StartsInPlace,
        Counting,
        Codebook,
        Spectral,
        AlreadyCheckpoints,
        AlreadyCheckpointsReentrant,
    ],
)
def test_blocks_with_side_effects(kind):
    assert_unchanged(stack_of(kind), on_random(6, 4))


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


@pytest.mark.parametrize("carrier", [Slotted, Data])
def test_blocks_that_pass_one_object_along(carrier):
    class Updating(Layer):
        def forward(self, state):
            state.x = state.x + self.second(self.first(state.x).tanh())
            return state

    def loss_of(model):
        return model[1](carrier(x=model[0](torch.randn(6, 4, dtype=torch.float64)))).x.square().mean()

    layers = nn.Sequential(*(Updating() for _ in range(4)))
    assert_unchanged(nn.ModuleList([nn.Linear(4, 4), layers]).double(), loss_of)


def test_weights_that_are_frozen_for_one_pass():
    def loss_of(model):
        model[1:].requires_grad_(False)
        frozen = on_random(4, 4)(model)
        model.requires_grad_(True)
        return frozen + on_random(4, 4)(model)

    assert_unchanged(stack_of(Dropping), loss_of)


def test_a_hook_that_is_gone_by_the_backward_pass():
    def loss_of(model):
        with model[2].first.register_forward_hook(lambda _, inputs, output: output * 1.01):
            return on_random(6, 4)(model)

    assert_unchanged(stack_of(Dropping), loss_of)


def test_one_block_run_several_times():
    block = Counting()
    assert_unchanged(nn.Sequential(nn.Linear(4, 4), block, block, block).double(), on_random(6, 4))


def test_a_gradient_penalty():
    def penalty(model):
        x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_unchanged(stack_of(Counting), penalty)


def test_modes_switched_between_forward_and_backward():
    def loss_of(model):
        loss = on_random(2, 3, 8, 8)(model.train())
        model.eval()
        return loss

    assert_unchanged(residual_net(3, 2).double(), loss_of)


class Dense(Layer):
    def forward(self, features, *, notes):
        notes["depth"] += 1
        features.append(self.second(self.first(sum(features)).tanh()) / notes["depth"])
        notes["unused"] = features[-1].exp()


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Dense() for _ in range(3))

    def forward(self, x):
        features, notes = [x], {"depth": 0}
        for block in self.blocks:
            block(features, notes=notes)
        return features[-1]


def test_blocks_that_change_their_arguments():
    assert_unchanged(DenseNet().double(), on_random(6, 4))


AUXILIARY = []


class Balancing(Layer):
    def before(self, x):
        AUXILIARY.append(x.square().mean())
        return x


def test_losses_collected_in_a_global_list():
    def loss_of(model):
        loss = on_random(6, 4)(model) + sum(AUXILIARY)
        AUXILIARY.clear()
        return loss

    assert_unchanged(stack_of(Balancing), loss_of)


class Distilling(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.body, self.features = stack_of(Dropping), []
        hooks = {
            "method": self.collect,
            "closure": lambda module, args, output: self.features.append(output.square().mean()),
            "partial": functools.partial(Distilling.collect, self),
        }
        for block in self.body[1:]:
            block.first.register_forward_hook(hooks[style])

    def collect(self, module, args, output):
        self.features.append(output.square().mean())

    def forward(self, x):
        output = self.body(x) + sum(self.features)
        self.features.clear()
        return output


@pytest.mark.parametrize("style", ["method", "closure", "partial"])
def test_features_collected_by_hooks(style):
    def result(plan):
        torch.manual_seed(0)
        return train(Distilling(style), on_random(6, 4), plan)

    torch.testing.assert_close(result(EVERY_BLOCK), result(whole()), rtol=0, atol=1e-12)


def test_outputs_kept_in_arguments_do_not_leak(device):
    model, x = DenseNet(), torch.randn(64, 4)
    remedies = planner_for(model)

    def attempt():
        with remedies.around_attempt(EVERY_BLOCK.levels):
            model(x).sum().backward()
            model(x)

    attempt()
    gc.collect()
    before = device.live()
    attempt()
    assert device.live() == before


def language_model(name, **changes):
    sizes = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    extra = {
        "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
        "llama": {"intermediate_size": 16, "attention_dropout": 0.1},
        "t5": {"d_ff": 16, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    }
    config = transformers.AutoConfig.for_model(name, **sizes, **extra[name], **changes)
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config).double().train()


def on_tokens(model):
    tokens = torch.randint(1, 30, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return model(input_ids=tokens, attention_mask=mask, labels=tokens, use_cache=True).loss


def test_a_loss_on_transformers_attentions():
    def loss_of(model):
        output = model(torch.randint(1, 30, (2, 6)), output_attentions=True, output_hidden_states=True)
        return sum(tensor.square().mean() for tensor in (*output.attentions, *output.hidden_states))

    assert_unchanged(language_model("llama", attn_implementation="eager"), loss_of)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_transformers_with_their_cache_on(name):
    model = language_model(name)
    kinds = {type(block.module).__name__ for block in find_blocks(model)}
    assert kinds == {{"gpt2": "GPT2Block", "llama": "LlamaDecoderLayer", "t5": "T5Block"}[name]}
    assert_unchanged(model, on_tokens)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Its newer name is not in every supported version.
def test_transformers_that_checkpoint_already():
    model = language_model("gpt2")
    model.gradient_checkpointing_enable()
    assert_unchanged(model, on_tokens)


@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_adapters_on_a_frozen_model(method):
    lora = peft.LoraConfig(r=2, lora_dropout=0.2, init_lora_weights=False, task_type="CAUSAL_LM")
    prefix = peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    model = peft.get_peft_model(language_model("llama"), lora if method == "lora" else prefix).double()
    assert_unchanged(model, on_tokens)
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters() if weight.requires_grad)


def test_torchs_own_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    assert_unchanged(nn.TransformerEncoder(layer, 3).double(), on_random(2, 5, 4))


def run_checkpointed(model):
    with planner_for(model).around_attempt(EVERY_BLOCK.levels):
        on_random(6, 4)(model).backward()


def test_hidden_state_is_refused_by_name():
    outside = CallLogger([torch.Generator(torch.get_default_device())])

    class Hidden(Layer):
        def before(self, x):
            return x + torch.randn(4, generator=outside[0])

    with pytest.raises(CannotRecover, match=r"block \S+ cannot be checkpointed.*another output.*blocks="):
        run_checkpointed(stack_of(Hidden))


def test_weights_that_forward_updates_are_refused():
    class Decaying(Layer):
        def before(self, x):
            self.first.bias.data.mul_(0.999)
            return x

    with pytest.raises(CannotRecover, match="updates its weights") as caught:
        run_checkpointed(stack_of(Decaying))
    assert caught.value.partly_updated


def test_a_backward_pass_after_the_attempt_is_refused():
    model = stack_of(Dropping)
    with planner_for(model).around_attempt(EVERY_BLOCK.levels):
        loss = on_random(6, 4)(model)
    with pytest.raises(CannotRecover, match="after the guarded step"):
        loss.backward()


def test_an_input_overwritten_later_is_refused():
    class Doubling(Layer):
        def before(self, x):
            return 2 * x

    class Overwrites(DenseNet):
        def forward(self, x):
            for block in self.blocks:
                x += block(x)
            return x

    model = Overwrites()
    model.blocks = nn.ModuleList([Doubling(), Doubling()])
    with pytest.raises(CannotRecover, match="changed in place after it ran"):
        run_checkpointed(model.double())


def test_the_model_is_untouched_after_a_failure_at_any_allocation(device):
    model, x = residual_net(3, 2), torch.randn(2, 3, 4, 4)
    remedies = planner_for(model)
    attributes = [set(vars(module)) for module in model.modules()]
    buffers = [id(buffer) for buffer in model.buffers()]

    def attempt():
        with remedies.around_attempt(EVERY_BLOCK.levels):
            model(x).sum().backward()

    attempt()
    start = device.allocations()
    attempt()
    count = device.allocations() - start
    gc.collect()
    held = device.live()
    for allocation in range(0, count, 5):
        device.fail_in(allocation)
        with pytest.raises(torch.OutOfMemoryError):
            attempt()
        drop_failed_backward([x.device])
        assert device.live() == held
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert [id(buffer) for buffer in model.buffers()] == buffers
    pickle.dumps(model)


def test_a_compiled_model_is_checkpointed_and_never_compiled_again(device):
    graphs = []
    model, x = residual_net(6, 8), torch.randn(1, 3, 32, 32)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    remedies = planner_for(compiled)

    def needed(plan):
        with remedies.around_attempt(plan.levels):
            return device.needed_by(lambda: compiled(x).sum().backward())

    plain, checkpointed, *_ = [needed(whole(blocks)) for blocks in (0, 100, 2, 0, 100)]
    assert len(graphs) == 1
    assert checkpointed < 0.7 * plain


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@pytest.mark.cpu_only("Its mesh is the CPU's.")
def test_distributed_wrappers(one_rank, wrapper):
    model = wrapped = stack_of(Counting)
    expected, *_ = train(copy.deepcopy(model), on_random(6, 4), whole())
    if wrapper == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model[1:], model):
            fully_shard(module, mesh=one_rank)
        assert [block.module for block in find_blocks(model)] == list(model)[1:]
    found, *_ = train(wrapped, on_random(6, 4), EVERY_BLOCK)
    found = [gradient.full_tensor() if wrapper == "FSDP2" else gradient for gradient in found.values()]
    torch.testing.assert_close(found, list(expected.values()), rtol=0, atol=1e-12)


ONE_KERNEL_ON_CUDA = pytest.mark.cpu_only("CUDA has only one attention kernel for float64.")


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

    survive_one_oom(model, batches, loss, guard=options)

    assert "without activation checkpointing" in warnings_in(caplog)[0]
