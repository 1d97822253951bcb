"""Losses that couple the samples, under a limit, against the unguarded run without one."""

import copy
import random
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import oomguard
from tests import runs, tinydevice
from tests.effort import slow_except
from tests.remedies.workloads import SGD, Tower, Workload, in_batch_negatives, two_towers

pytestmark = pytest.mark.usefixtures("device")

ONLY_CHUNKING = {"remedies": ["chunking"]}


def small_towers(**shape):
    return two_towers(**{"rows": 64, "tokens": 8, "layers": 2} | shape)


def assert_chunked_exactly(workload, share=1 / 4, steps=2, **options):
    guarded = workload.train(steps, guard=options, limit=workload.share(share))

    guarded.assert_same_as(workload.train(steps))
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"
    assert f"{steps} of {steps} batches chunked" in guarded.guard.report()
    return guarded


def stop_of(workload, share=1 / 4):
    with pytest.raises(oomguard.OutOfRemedies) as stop:
        workload.train(1, guard=ONLY_CHUNKING, limit=workload.share(share))
    return str(stop.value)


def text_and_images(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 12, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text | {"max_position_embeddings": 12, "projection_size": 16},
        vision_config={**sizes, "image_size": 8, "patch_size": 2},
        projection_dim=8,
    )
    model = getattr(transformers, f"{kind}Model")(config).double().train()
    batch = {"input_ids": torch.randint(12, (48, 12)), "pixel_values": torch.randn(48, 3, 8, 8).double()}
    return Workload(model, batch, lambda model, batch: model(**batch, return_loss=True).loss)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_text_and_image_towers_with_default_options(kind):
    assert_chunked_exactly(text_and_images(kind), share=1 / 6)


def test_simclr_without_batch_norm():
    layers = [nn.Sequential(nn.Conv2d(n, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()) for n in (3, 8, 8)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).double()

    def loss(model, batch):
        views = F.normalize(model(torch.cat(batch)), dim=1)
        scores = (views @ views.T / 0.1).fill_diagonal_(-torch.inf)
        return F.cross_entropy(scores, torch.arange(len(views)).roll(len(views) // 2))

    assert_chunked_exactly(Workload(model, tuple(torch.randn(2, 24, 3, 8, 8).double()), loss), share=1 / 6)


def test_dropout_is_the_same_in_the_forward_pass_and_its_recomputation():
    """The loss is linear in `scale`, so each sample's gradient there shows which mask its backward had."""
    model = nn.Sequential(
        nn.Linear(4, 256), nn.Dropout(0.5), nn.Tanh(), nn.Linear(256, 1, bias=False)
    ).double()
    inputs, guard = torch.randn(256, 4).double(), oomguard.Guard(model, **ONLY_CHUNKING)

    with tinydevice.free(400_000):
        loss = guard.backward(lambda part: model(part).sum(), inputs)

    assert guard.stats.ooms
    torch.testing.assert_close((model[-1].weight * model[-1].weight.grad).sum(), loss)


def test_chunking_comes_off_when_memory_returns():
    workload = small_towers()
    guarded = workload.train(2, guard=ONLY_CHUNKING, limit=workload.share(1 / 4))
    rows = []
    guarded.model.queries.embed.forward = partial(_noting_rows, guarded.model.queries.embed.forward, rows)

    for _ in range(40):
        guarded.guard.backward(lambda part: guarded.model(*part), workload.batch)

    assert rows[0] < 64 and rows[-3:] == [64] * 3


def _noting_rows(forward, rows, tokens):
    rows.append(len(tokens))
    return forward(tokens)


@pytest.mark.slow
def test_evaluation_of_a_coupled_loss():
    workload = small_towers(rows=48, tokens=32)
    model, guard = workload.model.eval(), oomguard.Guard(workload.model)
    with torch.no_grad():
        expected, needed = model(*workload.batch), tinydevice.needed_by(lambda: model(*workload.batch))

        with tinydevice.free(needed // 4):
            loss = guard.run(lambda part: model(*part), workload.batch)

    assert guard.stats.ooms and not guard.stats.caveats
    torch.testing.assert_close(loss, expected, **runs.EXACT)


@pytest.mark.parametrize("hooked", ["queries", "queries.layers.0"])
def test_a_hook_that_collects_features_sees_the_whole_batch_once(hooked):
    def loss(model, batch):
        features = []
        with model.get_submodule(hooked).register_forward_hook(lambda *call: features.append(call[2])):
            value = model(*batch)
        (seen,) = features
        assert len(seen) == len(batch[0])
        return value + seen.var(0).mean()

    workload = small_towers()
    workload.loss = loss

    assert_chunked_exactly(workload, **ONLY_CHUNKING)


class Centred(Tower):
    def forward(self, tokens):
        embeddings = super().forward(tokens)
        return embeddings - embeddings.mean(0)


class CoupledInBackward(Tower):
    def forward(self, tokens):
        embeddings = super().forward(tokens)
        return embeddings + (embeddings.mean(0) - embeddings.mean(0).detach())


class Counting(Tower):
    calls = 0

    def forward(self, tokens):
        self.calls += 1
        return super().forward(tokens) + self.calls


class ByPosition(Tower):
    def forward(self, tokens):
        return super().forward(tokens) + torch.arange(len(tokens)).unsqueeze(1) / 64


class SharedNoise(Tower):
    def forward(self, tokens):
        return super().forward(tokens) + torch.rand(16)


class SometimesMixed(Tower):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.generator = random.Random(0)  # Its third number is the first below a half.

    def forward(self, tokens):
        embeddings = super().forward(tokens)
        return embeddings + (self.generator.random() < 0.5) * embeddings.flip(0) / 2


class SomeMixed(Tower):
    def forward(self, tokens):
        embeddings = super().forward(tokens)
        return embeddings + (torch.rand(len(tokens), 1) < 0.3) * embeddings.flip(0) / 2


@pytest.mark.parametrize(
    "tower",
    slow_except(
        [Centred, Counting],
        [Centred, CoupledInBackward, Counting, ByPosition, SharedNoise, SometimesMixed, SomeMixed],
    ),
)
def test_the_layers_inside_a_module_that_is_not_independent_are_chunked_instead(tower):
    assert_chunked_exactly(small_towers(tower=tower), share=1 / 3, **ONLY_CHUNKING)


def one_tower(tower, loss):
    return Workload(tower(16, 2).double(), small_towers().batch[0], loss)


def contrast(embeddings):
    return in_batch_negatives(embeddings, embeddings.roll(1, 0))


class Reporting(Tower):
    def forward(self, tokens, report):
        embeddings = super().forward(tokens)
        report(embeddings)
        return embeddings


def with_a_callback(model, tokens):
    seen = []
    return contrast(model(tokens, seen.append)) + seen[-1].square().mean()


def with_an_outer_total(model, tokens):
    total = torch.zeros(16).double()
    return contrast(model(tokens, lambda embeddings: total.add_(embeddings.detach().mean(0))) + total)


def with_a_number(model, tokens):
    seen = []
    return contrast(model(tokens, lambda embeddings: seen.append(embeddings.mean(0)[0].item()))) * sum(seen)


@pytest.mark.parametrize("loss", [with_a_callback, with_an_outer_total, with_a_number])
def test_what_a_module_hands_on_beside_its_output_is_of_the_whole_batch(loss):
    assert_chunked_exactly(one_tower(Reporting, loss), share=1 / 3, **ONLY_CHUNKING)


def test_the_check_leaves_no_weights_without_a_gradient_in_a_cache():
    def loss(model, tokens):
        with parametrize.cached():
            return contrast(model(tokens))

    workload = one_tower(Tower, loss)
    parametrizations.weight_norm(workload.model.layers[0].linear1)

    assert_chunked_exactly(workload, share=0.8, **ONLY_CHUNKING)


def test_a_cache_of_constants_does_not_keep_a_module_whole():
    offsets = cache(lambda rows: torch.ones(rows, 16))

    class Caching(Mixing):
        def forward(self, tokens):
            return self.down(self.up(self.embed(tokens)).tanh()).mean(1) + offsets(len(tokens))

    assert_chunked_exactly(one_tower(Caching, lambda model, tokens: contrast(model(tokens))), share=1 / 2)


def test_a_tensor_that_the_step_has_computed_and_put_on_the_module():
    class Prompted(Tower):
        def forward(self, tokens):
            return super().forward(tokens) + self.prompt

    def loss(model, tokens):
        model.prompt = model.embed.weight.tanh().mean(0)
        return contrast(model(tokens))

    assert_chunked_exactly(one_tower(Prompted, loss), **ONLY_CHUNKING)


class Mixing(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(20, width), nn.Linear(width, 256), nn.Linear(256, width)

    def forward(self, tokens):
        hidden = self.up(self.embed(tokens)).tanh()
        return self.down(hidden * hidden.mean(0)).mean(1)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.calls = nn.Linear(16, 16), nn.Linear(16, 16), 0

    def forward(self, state):
        self.calls += 1
        return self.second(self.first(state))


def test_a_module_that_changes_its_state_and_runs_many_times_does_not_restart_the_step_for_ever():
    def loss(model, tokens):
        attempts.append(None)
        assert len(attempts) < 20
        state = model["tower"](tokens)
        return contrast(state) + sum(model["cell"](state[:2].detach()).mean() for _ in range(140))

    attempts, model = [], nn.ModuleDict({"tower": Tower(16, 2), "cell": Cell()}).double()

    assert_chunked_exactly(Workload(model, small_towers().batch[0], loss), 1 / 2, 1, **ONLY_CHUNKING)


def test_a_number_that_switches_mixing_on_is_checked_at_once():
    class Mixup(Tower):
        def forward(self, tokens, share):
            embeddings = super().forward(tokens)
            return embeddings + share * embeddings.flip(0)

    def loss(model, tokens):
        return contrast(model(tokens, 0.0)) + contrast(model(tokens, 0.3))

    assert_chunked_exactly(one_tower(Mixup, loss), share=1 / 3, **ONLY_CHUNKING)


def test_parameters_that_the_step_has_computed():
    def loss(model, tokens):
        fast = {name: 0.9 * parameter for name, parameter in model.named_parameters()}
        return contrast(torch.func.functional_call(model, fast, (tokens,)))

    assert_chunked_exactly(one_tower(Tower, loss), share=0.8, **ONLY_CHUNKING)


def test_a_joined_output_keeps_its_order_in_memory():
    class Transposed(Tower):
        def forward(self, tokens):
            return self.layers[1](self.layers[0](self.embed(tokens))).mT

    workload = one_tower(Transposed, lambda model, tokens: contrast(model(tokens).mT.view(len(tokens), -1)))

    assert_chunked_exactly(workload, share=1 / 2, **ONLY_CHUNKING)


def test_the_diagnosis_says_why_a_module_could_not_be_chunked():
    assert "`queries` could not run in chunks, because a sample's output or gradient" in stop_of(
        small_towers(tower=Mixing)
    )


def test_batch_norm_in_training_mode_is_never_chunked():
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2)).double()
    workload = Workload(
        model, torch.randn(512, 4).double(), lambda model, batch: model(batch).square().mean()
    )

    assert "no submodule that treats each sample on its own" in stop_of(workload)


def test_a_module_that_starts_to_couple_its_samples_makes_the_run_unchecked():
    class Later(Tower):
        def forward(self, tokens):
            embeddings = super().forward(tokens)
            return embeddings + (tokens.max() > 9) * embeddings.mean(0)

    workload = small_towers(tower=Later)
    batches = [tuple(one % 10 for one in workload.batch)] + [workload.batch] * 7

    guard = runs.train(
        workload.model,
        batches,
        workload.loss,
        guard=ONLY_CHUNKING,
        optimizer=SGD,
        limit=workload.share(1 / 3),
    ).guard

    assert guard.stats.verdict == "unchecked" and "until a repeated check found" in guard.report()


class WithTokens(Tower):
    def forward(self, tokens):
        hidden = self.layers[1](self.layers[0](self.embed(tokens)))
        return {"pooled": hidden.mean(1), "tokens": hidden}


@pytest.mark.parametrize("uses_tokens", [False, True])
def test_a_large_output_is_right_when_the_step_uses_it(uses_tokens):
    def loss(model, batch):
        first, second = model(batch[0]), model(batch[1])
        extra = first["tokens"][:, 0].square().mean() if uses_tokens else 0
        return in_batch_negatives(first["pooled"], second["pooled"]) + extra

    workload = Workload(WithTokens(16, 2).double(), small_towers().batch, loss)

    assert_chunked_exactly(workload, **ONLY_CHUNKING)


def reversing_the_gradient(outputs):
    outputs["tokens"].register_hook(torch.neg)
    return 0


def with_a_penalty(outputs):
    (gradient,) = torch.autograd.grad(outputs["pooled"].square().sum(), outputs["tokens"], create_graph=True)
    return gradient.square().mean()


def in_torchscript(outputs):
    return torch.jit.trace(lambda hidden: hidden.square().mean(), torch.ones(1))(outputs["tokens"])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("extra", [reversing_the_gradient, with_a_penalty, in_torchscript])
def test_an_output_that_another_is_computed_from(extra):
    def loss(model, tokens):
        outputs = model(tokens)
        return extra(outputs) + contrast(outputs["pooled"])

    assert_chunked_exactly(one_tower(WithTokens, loss), share=0.7, steps=1, **ONLY_CHUNKING)


def test_the_model_is_left_as_it_was():
    workload = small_towers()
    guarded = assert_chunked_exactly(workload, **ONLY_CHUNKING)

    assert not any("forward" in vars(module) for module in copy.deepcopy(guarded.model).modules())


def test_on_a_cpu_offload_says_that_it_cannot_help():
    workload = small_towers()

    with pytest.raises(oomguard.OutOfRemedies, match=r'"offload" could not be used: .* share one memory'):
        workload.train(1, guard={"remedies": ["offload"]}, limit=workload.share(1 / 4))


def test_many_chunks_in_bf16_add_up_as_accurately_as_the_whole_batch():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(), nn.Linear(128, 2))
    batch = torch.rand(256, 128, 8)

    def loss(model, batch):
        features = model(batch).float()
        return features.mean() + features.var(0).sum()

    def gradient(dtype, limited=False):
        own, rows = copy.deepcopy(model).to(dtype), batch.to(dtype)
        if limited:
            guard = oomguard.Guard(own, **ONLY_CHUNKING)
            with tinydevice.free(tinydevice.needed_by(lambda: loss(own, rows)) // 6):
                guard.backward(partial(loss, own), rows)
            assert guard.stats.ooms and guard.stats.remedies == ("chunking",)
        else:
            loss(own, rows).backward()
        return torch.cat([one.grad.flatten().float() for one in own.parameters()])

    exact = gradient(torch.float32)
    whole, chunked = ((gradient(torch.bfloat16, limited) - exact).norm() for limited in (False, True))

    assert chunked < 1.2 * whole
